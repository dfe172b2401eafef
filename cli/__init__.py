# SPDX-License-Identifier: MIT
"""The timecapsule command, and all that knows about machines."""
