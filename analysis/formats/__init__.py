# SPDX-License-Identifier: MIT
"""Readers, one for each kind of file."""
