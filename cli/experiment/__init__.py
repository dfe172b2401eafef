# SPDX-License-Identifier: MIT
"""Decides what a run will do. Nothing here changes a node."""
