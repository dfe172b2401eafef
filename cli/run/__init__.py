# SPDX-License-Identifier: MIT
"""Carries a plan out."""
