# SPDX-License-Identifier: MIT
"""Work on one machine, and the programs that run there."""
