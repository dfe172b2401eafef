# SPDX-License-Identifier: MIT
"""Progress lines, on standard error."""

import sys


def say(text: str) -> None:
    print(f"lab: {text}", file=sys.stderr, flush=True)
