# SPDX-License-Identifier: MIT
"""Shows one node live."""
