# SPDX-License-Identifier: MIT
"""Where the C sources are, in a checkout and in an installed package alike."""

from pathlib import Path

SOURCE = Path(__file__).with_name("source")
