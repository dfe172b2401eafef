# SPDX-License-Identifier: MIT
"""Runs set against each other: two of them, or the repeats of a study."""
