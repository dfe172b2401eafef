# SPDX-License-Identifier: MIT
"""Clocks in, one timeline with error bounds out."""
