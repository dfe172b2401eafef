# SPDX-License-Identifier: MIT
"""Says who held the CPU while a packet waited."""
