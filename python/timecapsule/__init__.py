# SPDX-License-Identifier: MIT
"""Time Capsule: an in-band packet latency tracer for virtualized Linux hosts."""
