# SPDX-License-Identifier: MIT
"""A run's progress on standard error, and the notes and errors that go into its manifest."""

import sys
import time


class Journal:
    def __init__(self, study: "Journal | None" = None) -> None:
        """A run of a study keeps the study's time, and does not repeat a note that an earlier run printed."""
        self.notes: list[str] = []
        self.errors: list[str] = []
        self._began: float = study._began if study else time.monotonic()
        self._printed: set[str] = study._printed if study else set()

    def step(self, text: str) -> None:
        try:
            sys.stderr.write(f"[{time.monotonic() - self._began:5.1f} s] {text}\n")
        except OSError:  # a closed terminal must not keep the nodes from being put back
            return

    def note(self, text: str) -> None:
        self.notes.append(text)
        if text not in self._printed:
            self._printed.add(text)
            self.step(text)

    def error(self, text: str) -> None:
        """Errors are printed together when the run has ended."""
        if text not in self.errors:
            self.errors.append(text)
