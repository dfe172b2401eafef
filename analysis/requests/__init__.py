# SPDX-License-Identifier: MIT
"""Pairs what clients ask with what servers answer, and splits each request's time."""
