# SPDX-License-Identifier: MIT
"""The emulated cluster behind the demo and the tests."""
