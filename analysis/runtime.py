# SPDX-License-Identifier: MIT
"""Settings for a process that does nothing but analyse. The library leaves its caller's process alone."""

import atexit
import ctypes
import gc
import logging
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def dedicate() -> None:
    """Call this before numpy is imported."""
    # The matrices are small, and OpenBLAS's threads spin while they wait for the next.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Plots need no backend, and matplotlib's import fails on one that is not installed, such as a notebook's.
    os.environ.pop("MPLBACKEND", None)
    # It would also log remarks on the user's matplotlibrc, which the plots ignore, and on its font cache.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    # Most objects come from imports and live to the end, so looking for cycles among them is wasted.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # A thread gives up the GIL in each numpy call, and could wait 5 ms each time to get it back.
    sys.setswitchinterval(0.0002)
    # Each window frees what the next one needs. glibc would hand it back, for the kernel to zero again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_ARENA_MAX, 1)
