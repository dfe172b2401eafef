# SPDX-License-Identifier: MIT
"""Reduces a run, in one pass, to what fits in a report."""
