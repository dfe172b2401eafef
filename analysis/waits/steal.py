# SPDX-License-Identifier: MIT
"""A guest's own account of the time for which its hypervisor kept it off the CPU.

The guest notes its total as traced packets come in, so all that is known is how much was stolen between two
packets. It is taken to be spread evenly between them.
"""

import numpy as np

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.groups import Source


def stolen_ns(source: Source, node: int, cpu: Array, start: Array, end: Array) -> Array:
    """For each of these stretches of a vCPU."""
    batch, stolen = source.batch, np.zeros(len(cpu), np.int64)
    at = batch.events_of(Point.STOLEN_TIME)
    notes = batch.take(at[batch.site[at] >> 8 == node])
    for number in np.intersect1d(cpu, notes["a"]).tolist():
        own = np.sort(notes[notes["a"] == number], order="tsc")
        time, asked = source.fit.ns(node, own["tsc"]), cpu == number
        # Linux adds to the total only at its next tick. More than the time that passed is from earlier.
        total = np.maximum.accumulate((own["c"] - time)[::-1])[::-1] + time
        between = np.interp(end[asked], time, total) - np.interp(start[asked], time, total)
        stolen[asked] = np.clip(between, 0, (end - start)[asked])
    return stolen
