# SPDX-License-Identifier: MIT
"""The emulated cluster: two hosts with real KVM or Xen, a guest on each, and a wire between them."""

from .cluster import Lab, take_down, using_lab
from .config import LabConfig, LabError
from .kernels import KERNELS

__all__ = ["KERNELS", "Lab", "LabConfig", "LabError", "take_down", "using_lab"]
