# SPDX-License-Identifier: MIT
"""Time Capsule: an in-band packet latency tracer for virtualized Linux hosts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timecapsule.analysis.study.model import Study, load_study
    from timecapsule.analysis.trace import Trace, load

__all__ = ["Study", "Trace", "load", "load_study"]


def __getattr__(name: str) -> Any:
    # Commands that need no analysis should not wait for pandas to load.
    if name in __all__:
        module = "study.model" if name in ("Study", "load_study") else "trace"
        return getattr(importlib.import_module(f"timecapsule.analysis.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
