# SPDX-License-Identifier: MIT
"""Names the cause of each delay."""
