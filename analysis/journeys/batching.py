# SPDX-License-Identifier: MIT
"""Working through a long run in bounded memory.

Blocks are taken in batches by time. A journey that may not be over yet is held back: its records are
joined again with the next batch, so one that stalls for a minute is still complete.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from timecapsule.analysis.arrays import Array, find, ranges
from timecapsule.analysis.formats.capture import Block
from timecapsule.analysis.formats.points import Trait
from timecapsule.analysis.formats.records import Flag, Type
from timecapsule.analysis.journeys.assembly import MARGIN_NS, PARTIAL, Assembly
from timecapsule.analysis.journeys.batch import Batch, Leftover, read_batch
from timecapsule.analysis.journeys.clockfit import Calibrator, RoughClocks
from timecapsule.analysis.journeys.legs import Legs
from timecapsule.analysis.journeys.sites import Door, Sites

BATCH_RECORDS = 2_500_000
PATIENCE_NS = 120e9
MAX_WAITING = 20_000
"""Unfinished journeys wait this long for their next stamp, and at most this many at a time."""
EVENT_CONTEXT_NS, MAX_EVENT_CONTEXT = 5e9, 50_000


@dataclass(frozen=True)
class Stretch:
    blocks: list[list[Block]]
    start_ns: float
    whole_until_ns: float
    """Every record written before this is in these blocks or earlier ones; infinite at the end."""


def plan(rough: RoughClocks, budget: int) -> list[Stretch]:
    entries = []
    for index, node in enumerate(rough.nodes):
        opened: dict[int, float] = {}
        for block, written in zip(node.blocks, rough.ns(index, node.block_ticks).tolist(), strict=True):
            entries.append((opened.get(block.cpu, 0.0), index, block))
            opened[block.cpu] = max(written, opened.get(block.cpu, 0.0))
    entries.sort(key=lambda entry: entry[0])
    stretches, start, size = [], 0.0, 0
    blocks: list[list[Block]] = [[] for _ in rough.nodes]
    for opened_ns, index, block in entries:
        if size >= budget and opened_ns > start:
            stretches.append(Stretch(blocks, start, opened_ns))
            blocks, start, size = [[] for _ in rough.nodes], opened_ns, 0
        blocks[index].append(block)
        size += block.count
    return [*stretches, Stretch(blocks, start, np.inf)]


def _spans(rough: RoughClocks, stretch: Stretch) -> list[tuple[int, int]]:
    """The ticks that each node's clock must cover."""
    spans = []
    for index, node in enumerate(rough.nodes):
        ticks = np.r_[0, node.block_ticks]
        times = rough.ns(index, ticks)
        first = int(np.searchsorted(np.maximum.accumulate(times), stretch.start_ns, "right")) - 1
        last = int(np.searchsorted(np.maximum.accumulate(times), stretch.whole_until_ns))
        spans.append((int(ticks[max(first, 0)]), int(ticks[min(last, len(ticks) - 1)])))
    return spans


def _held_back(assembly: Assembly, horizon_ns: float) -> Array:
    late = assembly.end_ns >= horizon_ns
    waiting = np.flatnonzero(
        (assembly.status == PARTIAL) & ~late & (assembly.end_ns > horizon_ns - PATIENCE_NS)
    )
    # One that is still inside a node is likelier to go on than one that left for somewhere untraced.
    inside = assembly.legs.exit[assembly.last_leg[waiting]] == Door.NONE
    queued = assembly.sites.having(Trait.BACKEND_QUEUE)[assembly.last_site[waiting]]
    late[waiting[np.lexsort((assembly.end_ns[waiting], inside | queued))[-MAX_WAITING:]]] = True
    # Journeys that start in one leg would be found again together, so they stay together.
    roots = np.zeros(assembly.legs.size, bool)
    roots[assembly.first_leg[late]] = True
    return roots[assembly.first_leg]


def _unsent(assembly: Assembly) -> Array:
    """Socket records of sends whose last byte has not left yet."""
    contents, batch = assembly.contents, assembly.batch
    sends = np.flatnonzero(batch.sites.having(Trait.TCP_SEND)[batch.site[contents.socket_at]])
    if not len(sends):
        return sends
    sent = assembly.item[assembly.legs.has(Flag.LOCAL)[assembly.first_leg]]
    return contents.socket_at[sends[~contents.within(sent, contents.socket_high[sends] - 1)]]


def _records_of(batch: Batch, part: slice, ids: Array) -> Array:
    """Positions of these legs' records. Two bytes of the journey id rule out most records cheaply."""
    likely = np.zeros(1 << 16, bool)
    likely[ids >> 16 & 0xFFFF] = True
    at = np.flatnonzero(likely.take(batch.id_bits[part])) + part.start
    return at[(find(ids, batch.records["id"][at]) >= 0) & (batch.type[at] <= Type.CARRIED.value)]


def _leftovers(
    assembly: Assembly, held: Array, rough: RoughClocks, horizon_ns: float
) -> tuple[list[Leftover], int]:
    """What each node hands on, and how many stamps are given up because their leg never began."""
    batch, legs, contents = assembly.batch, assembly.legs, assembly.contents
    kept = np.append(assembly.joins.pieces & (assembly.leg_ns >= horizon_ns - MARGIN_NS), False)
    if (pieces := np.flatnonzero(kept)).size:
        kept[pieces] = ~contents.within(assembly.item[~held], contents.high[pieces] - 1)
    kept[assembly.path[:, held]] = True
    kept[legs.parent[kept[:-1]]] = True
    keep = np.zeros(len(batch.records), bool)
    keep[assembly.at[ranges(assembly.start[held], assembly.count[held])]] = True
    sockets, strays, unsent = (
        (at, batch.records["tsc"][at]) for at in (contents.socket_at, legs.stray_at, _unsent(assembly))
    )
    left = []
    for node in range(len(batch.nodes)):
        part = slice(*batch.bounds[node : node + 2])
        keep[_records_of(batch, part, legs.id[legs.of_node[node]][kept[legs.of_node[node]]])] = True
        for (at, ticks), age_ns, most in (
            ((batch.events.at, batch.events.ticks), EVENT_CONTEXT_NS, MAX_EVENT_CONTEXT),
            (sockets, MARGIN_NS, len(keep)),
            (strays, MARGIN_NS, len(keep)),
            (unsent, PATIENCE_NS, MAX_WAITING),
        ):
            own = dict(batch.by_node(at))[node]
            at, ticks = at[own], ticks[own]
            since, latest = (rough.ticks(node, horizon_ns - age) for age in (age_ns, MARGIN_NS))
            if len(at) > most:
                since = min(max(np.partition(ticks, -most)[-most], since), latest)
            keep[at[ticks >= since]] = True
        at = np.flatnonzero(keep[part]) + part.start
        left.append(Leftover(batch.take(at), batch.cpu[at]))
    return left, int((~keep[legs.stray_at]).sum())


class Assembled(NamedTuple):
    assembly: Assembly
    ended: Array
    """The journeys that end in this batch."""
    held: Array
    """Those that will be joined again with the next."""
    horizon_ns: float
    """No journey that is still unknown can begin before this."""
    strays: int
    """Stamps that belong to no leg."""


def assemble(stretches: Sequence[Stretch], calibrator: Calibrator) -> Iterator[Assembled]:
    """The next batch is read in a thread while the caller works on this one.

    It is not calibrated until it is asked for, as that changes what the nodes know of each other.
    """
    sites = Sites(calibrator.nodes)

    def read(stretch: Stretch, left: list[Leftover]) -> Legs:
        return Legs(*read_batch(sites, stretch.blocks, left))

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read, stretches[0], [Leftover() for _ in sites.nodes])
        for stretch, following in zip_longest(stretches, stretches[1:]):
            calibrator.next_batch()
            horizon_ns = stretch.whole_until_ns - MARGIN_NS
            assembly = Assembly(coming.result(), calibrator, _spans(calibrator.rough, stretch), horizon_ns)
            rows = assembly.real
            if following is None:
                yield Assembled(assembly, rows, rows[:0], horizon_ns, len(assembly.legs.stray_at))
                return
            held = _held_back(assembly, horizon_ns)
            left, strays = _leftovers(assembly, held, calibrator.rough, horizon_ns)
            coming = pool.submit(read, following, left)
            yield Assembled(assembly, rows[~held[rows]], rows[held[rows]], horizon_ns, strays)
            del assembly
