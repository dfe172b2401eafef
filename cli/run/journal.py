# SPDX-License-Identifier: MIT
"""A run's progress on standard error, and the notes and errors that go into its manifest."""

import sys
import time


class Journal:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.errors: list[str] = []
        self._began = time.monotonic()

    def step(self, text: str) -> None:
        try:
            sys.stderr.write(f"[{time.monotonic() - self._began:5.1f} s] {text}\n")
        except OSError:  # a closed terminal must not keep the nodes from being put back
            return

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.step(text)

    def error(self, text: str) -> None:
        """Errors are printed together when the run has ended."""
        if text not in self.errors:
            self.errors.append(text)
