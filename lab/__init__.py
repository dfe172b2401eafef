# SPDX-License-Identifier: MIT
"""The emulated cluster: two hosts with real KVM or Xen, a guest on each, and a wire between them."""

from timecapsule.lab.cluster import Lab, take_down, using_lab
from timecapsule.lab.config import LabConfig, LabError
from timecapsule.lab.kernels import KERNELS

__all__ = ["KERNELS", "Lab", "LabConfig", "LabError", "take_down", "using_lab"]
