# SPDX-License-Identifier: MIT
"""Time Capsule: an in-band packet latency tracer for virtualized Linux hosts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timecapsule.analysis.trace import Trace, load

__all__ = ["Trace", "load"]


def __getattr__(name: str) -> Any:
    # Commands that need no analysis should not wait for pandas to load.
    if name in __all__:
        from timecapsule.analysis import trace

        return getattr(trace, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
