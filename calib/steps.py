# SPDX-License-Identifier: MIT
"""Finding where one of two clocks jumped, from the packets between them.

Packets one way put a ceiling on the offset and packets the other way a floor. If the floor rises
above the ceiling of a moment ago, or the ceiling falls below the floor, no drift explains it. Jumps
shorter than a round trip cannot be seen this way; they show as windows with no solution.
"""

import numpy as np
from numpy.typing import NDArray

from timecapsule.calib.model import Floats, Ints

MAX_RATE_ERROR = 5e-3
WITNESSES = 3
"""A jump must be borne out by this many packets in a row; fewer are taken for stray ones."""
MAX_CONTRADICTIONS = 200


def find_steps(ordered_ns: Floats, other_ns: Floats, outbound: NDArray[np.bool_]) -> Ints:
    """Number each packet's epoch, from 0 in the order of a clock that never went backwards.

    The times are each packet's nominal nanoseconds on that clock and on the other; `outbound` marks
    the packets that left the first one's node.
    """
    order = np.argsort(ordered_ns, kind="stable")
    time, offset, out = ordered_ns[order], (other_ns - ordered_ns)[order], outbound[order]
    if min(_contradiction(time, offset, out), _contradiction(time, -offset, ~out)) == len(order):
        return np.zeros(len(order), np.int64)
    cuts, rest = [], np.arange(len(order))
    for _ in range(MAX_CONTRADICTIONS):
        rise = _contradiction(time[rest], offset[rest], out[rest])
        fall = _contradiction(time[rest], -offset[rest], ~out[rest])
        if min(rise, fall) == len(rest):
            break
        at, sign = (rise, 1) if rise < fall else (fall, -1)
        cut = _cut(sign * offset[rest], out[rest] == (sign > 0), at)
        if cut is None:
            rest = np.delete(rest, at)
        else:
            cuts.append(rest[cut])
            rest = rest[cut:]
    epochs = np.empty(len(order), np.int64)
    epochs[order] = np.searchsorted(cuts, np.arange(len(order)), side="right")
    return epochs


def _contradiction(time: Floats, offset: Floats, is_ceiling: NDArray[np.bool_]) -> int:
    """The first floor that is above an earlier ceiling, or the length if there is none."""
    level = offset - MAX_RATE_ERROR * time
    above = ~is_ceiling & (level > np.minimum.accumulate(np.where(is_ceiling, level, np.inf)) + 2)
    return int(above.argmax()) if above.any() else len(time)


def _cut(offset: Floats, is_ceiling: NDArray[np.bool_], at: int) -> int | None:
    """The first packet after the jump that the floor `at` shows, if the next floors show it too."""
    last_old = np.flatnonzero(is_ceiling[:at] & (offset[:at] < offset[at]))[-1]
    floors = offset[at:][~is_ceiling[at:]][:WITNESSES]
    if len(floors) < WITNESSES or floors.min() <= offset[last_old]:
        return None
    return int(last_old + 1 + np.diff(offset[last_old : at + 1]).argmax())
