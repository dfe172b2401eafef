# SPDX-License-Identifier: MIT
"""The offsets of several clocks, as piecewise linear curves over common knots.

Each window gives the middle between the fastest trips of both directions. A window whose fastest round
trip is slower than the best of the run had a queue in it, and its middle may be off by half the
difference, so it counts for less. One least-squares fit over all pairs then weighs the windows against
how little a crystal wanders, which also averages around loops. Last, a linear programme moves the
curves as little as it can until no packet arrives before it left.

It can be wrong where the fastest trips differ by direction. Nothing in the packets shows that, so the
bounds do not use the estimate's assumptions: they come from causality alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from timecapsule.calib import envelope
from timecapsule.calib.envelope import Samples
from timecapsule.calib.model import Floats

TYPICAL_WANDER = 2e-16
TYPICAL_RATE_ERROR = 2e-4
PACKETS_PER_KNOT = 250
MIN_SPACING_NS, MAX_SPACING_NS = 0.125e9, 0.5e9
MIN_KNOTS, MAX_KNOTS = 9, 20_000
PAPER_WINDOW_NS = 1e9
BEND_COST = 30.0

Pair = tuple[int, int]
Trips = dict[Pair, tuple[Floats, Floats]]
"""For each (source, destination): nominal nanoseconds at sending and at arrival, each on its own clock."""


@dataclass(frozen=True)
class Tie:
    """The pair through which a clock is reached from the reference."""

    clock: int
    peer: int
    two_way: bool


def span_tree(count: int, trips: Trips) -> list[Tie]:
    """Ties in the order of discovery from clock 0; a clock that none reaches is its own peer."""
    ties = [Tie(0, 0, True)]
    while len(ties) < count:
        placed = {tie.clock for tie in ties}
        options = []
        for (src, dst), (sent, _) in trips.items():
            if (src in placed) != (dst in placed):
                back = len(trips[dst, src][0]) if (dst, src) in trips else 0
                tie = Tie(dst, src, back > 0) if src in placed else Tie(src, dst, back > 0)
                options.append(((min(back, len(sent)), len(sent)), tie))
        alone = min(set(range(count)) - placed)
        ties.append(max(options, key=lambda option: option[0])[1] if options else Tie(alone, alone, True))
    return ties


def _fixed_offset(tie: Tie, trips: Trips, window_ns: float) -> float:
    """What to add to the clock to get its peer's time, from the fastest of the first packets."""
    limits = []
    for pair, sign in (((tie.peer, tie.clock), -1), ((tie.clock, tie.peer), +1)):
        if pair in trips:
            sent, arrived = trips[pair]
            limits.append(sign * (arrived - sent)[sent <= sent.min() + window_ns].min())
    return float(np.mean(limits))


def _least_squares(system: sparse.coo_array, weights: Floats, wanted: Floats) -> Floats:
    """The `x` that brings `weights * (system @ x)` nearest to `wanted`.

    It solves the augmented form, since normal equations would square weights that span nine decades.
    """
    height, width = system.shape
    used, diagonal = weights[system.row] != 0, np.arange(height)
    row, column = system.row[used], height + system.col[used]
    values = weights[row] * system.data[used]
    places = np.concatenate([diagonal, row, column]), np.concatenate([diagonal, column, row])
    entries = np.concatenate([np.full(height, 1e-3), values, values])
    augmented = sparse.csc_array((entries, np.array(places, np.int32)), shape=(height + width,) * 2)
    return spsolve(augmented, np.concatenate([wanted, np.zeros(width)]))[height:]


class Curves:
    """Clock `n` read `readings[n, k]` nominal nanoseconds at the timeline's `knots[k]`."""

    def __init__(self, spans_ns: list[float], starts_ns: list[float], trips: Trips) -> None:
        """Start with the paper's method: nominal rates and one fixed offset for each clock."""
        self.trips = trips
        self.ties = span_tree(len(spans_ns), trips)
        starts = np.array(starts_ns, float)
        for tie in self.ties:
            if tie.peer != tie.clock:
                starts[tie.clock] = starts[tie.peer] + _fixed_offset(tie, trips, PAPER_WINDOW_NS)
        first, last = starts.min(), (starts + spans_ns).max()
        margin = 1000 + (last - first) * envelope.MAX_RATE_ERROR
        count = int(np.clip((last - first) / self._wanted_spacing() + 2, MIN_KNOTS, MAX_KNOTS))
        self.knots = np.linspace(first - margin, last + margin, count)
        self.spacing = float(self.knots[1] - self.knots[0])
        self.readings = self.knots - starts[:, None]
        self._fastest: dict[tuple[Pair, int], Samples] = {}
        """Answers of `fastest` since the readings last moved."""

    def _wanted_spacing(self) -> float:
        intervals = [np.ptp(sent) / len(sent) for sent, _ in self.trips.values()]
        spacing = PACKETS_PER_KNOT * float(np.median(intervals)) if intervals else np.inf
        return float(np.clip(spacing, MIN_SPACING_NS, MAX_SPACING_NS))

    def time(self, clock: int, nominal_ns: Floats) -> Floats:
        """Timeline nanoseconds. Beyond the knots a clock runs at its mean rate."""
        readings, reach = self.readings[clock], 1e4
        own, common = reach * (readings[-1] - readings[0]), reach * (self.knots[-1] - self.knots[0])
        return np.interp(
            nominal_ns,
            np.concatenate([readings[:1] - own, readings, readings[-1:] + own]),
            np.concatenate([self.knots[:1] - common, self.knots, self.knots[-1:] + common]),
        )

    def fastest(self, pair: Pair, bins_per_knot: int = 2) -> Samples:
        if (pair, bins_per_knot) not in self._fastest:
            self._fastest[pair, bins_per_knot] = self._find_fastest(pair, bins_per_knot)
        return self._fastest[pair, bins_per_knot]

    def _find_fastest(self, pair: Pair, bins_per_knot: int) -> Samples:
        if pair not in self.trips:
            return Samples(np.empty(0), np.empty(0))
        sent, arrived = (self.time(clock, ns) for clock, ns in zip(pair, self.trips[pair], strict=True))
        # Both directions are timed on the same clock, so that a long delay does not skew them.
        time = sent if pair[0] < pair[1] else arrived
        time = np.clip(time, self.knots[0], self.knots[-1])
        return envelope.fastest(time, arrived - sent, self.knots[0], self.spacing / bins_per_knot)

    def pairs(self) -> list[Pair]:
        return sorted({(min(pair), max(pair)) for pair in self.trips})

    def round_trips(self, a: int, b: int) -> Floats:
        """The fastest round trip around each knot."""
        there, back = (envelope.hull(self.fastest(pair), self.knots) for pair in ((a, b), (b, a)))
        return there + back

    def unsolved(self, a: int, b: int) -> np.ndarray:
        """The knots at which no offset fits the packets, even with the most wander."""
        there, back = (envelope.ceiling(self._raw(pair), self.knots) for pair in ((a, b), (b, a)))
        return there + back < 0

    def _bends(self, pair: Pair) -> Floats:
        """What the estimate adds to the pair's delays at each knot, beyond a straight line."""
        added = self.readings[pair[0]] - self.readings[pair[1]]
        return added - np.linspace(added[0], added[-1], len(added))

    def _raw(self, pair: Pair) -> Samples:
        """The fastest packets without the estimate's bends: only against these is the truth smooth."""
        samples = self.fastest(pair)
        return Samples(samples.time, samples.delay - np.interp(samples.time, self.knots, self._bends(pair)))

    def follow_drift(self) -> None:
        if not self.trips:
            return
        for step in range(6 if all(tie.two_way for tie in self.ties) else 12):
            if np.abs(self._refit(first=step == 0)).max() < 2:
                break
        self._restore_causality()

    def _observe(self, a: int, b: int, first: bool) -> tuple[Floats, Floats]:
        """By how much `b` is late against `a` at each knot, and how far that may be out."""
        there, back = self.fastest((a, b)), self.fastest((b, a))
        hulls = [envelope.hull(samples, self.knots) for samples in (there, back) if len(samples)]
        if not np.isfinite(sum(hulls)).any():
            # Too few packets for any window: let the fastest speak for the nearest knot.
            present = [samples for samples in (there, back) if len(samples)]
            nearest = np.abs(self.knots - present[0].time[present[0].delay.argmin()]).argmin()
            for values, samples in zip(hulls, present, strict=True):
                values[:] = np.inf
                values[nearest] = samples.delay.min()
        known = np.isfinite(sum(hulls))
        hulls = [np.where(known, values, 0.0) for values in hulls]
        if len(hulls) == 2:
            late, waited = (hulls[0] - hulls[1]) / 2, (hulls[0] + hulls[1]) / 2
            if (known & (waited >= 0)).any():
                known &= waited >= 0
        else:
            late, waited = hulls[0] if len(there) else -hulls[0], hulls[0]
            if first:
                return late, np.where(known, 1 + np.ptp(waited[known]), np.inf)
        excess = waited - waited[known].min()
        noise = 2 + np.quantile(excess[known], 0.25)
        if known.sum() < MIN_KNOTS:
            noise += abs(waited[known].min()) / 4
        return late, np.where(known, noise + excess, np.inf)

    def _difference(self, a: int, b: int) -> sparse.csr_array:
        """The matrix that takes all clocks' shifts to `b`'s less `a`'s, at each knot."""
        count = len(self.knots)
        rows, columns = (
            np.tile(np.arange(count), 2),
            np.r_[b * count : (b + 1) * count, a * count : (a + 1) * count],
        )
        return sparse.csr_array(
            (np.repeat([1.0, -1.0], count), (rows, columns)), shape=(count, self.readings.size)
        )

    def _free(self) -> np.ndarray:
        """Which shifts may move: all but those of the clocks that others are measured against."""
        free = np.ones(self.readings.shape, bool)
        free[[tie.clock for tie in self.ties if tie.peer == tie.clock]] = False
        return free.ravel()

    @cached_property
    def _prior(self) -> sparse.csr_array:
        """Takes the difference of two clocks to how unlikely its bends and its rate are."""
        count = len(self.knots)
        slope = sparse.csr_array(([-1.0, 1.0], ([0, 0], [0, count - 1])), shape=(1, count))
        return sparse.vstack(
            [
                self._bend() / max(TYPICAL_WANDER * self.spacing**2, 1.0),
                slope / (TYPICAL_RATE_ERROR * self.spacing * count),
            ]
        )

    def _fitted_pairs(self) -> Iterator[tuple[int, int, bool]]:
        """The pairs whose packets count, and whether each is a tie, to which the prior applies too."""
        ties = {(min(t.clock, t.peer), max(t.clock, t.peer)) for t in self.ties}
        for a, b in self.pairs():
            if (a, b) in ties or ((a, b) in self.trips and (b, a) in self.trips):
                yield a, b, (a, b) in ties

    @cached_property
    def _system(self) -> sparse.coo_array:
        """The fit's rows over the free shifts, unweighted: only the weights change from step to step."""
        rows = []
        for a, b, tied in self._fitted_pairs():
            difference = self._difference(a, b)
            rows += [difference, self._prior @ difference] if tied else [difference]
        return sparse.vstack(rows, format="csr")[:, self._free()].tocoo()

    def _refit(self, first: bool) -> Floats:
        weights, wanted = [], []
        for a, b, tied in self._fitted_pairs():
            late, spread = self._observe(a, b, first)
            weights.append(1 / spread)
            wanted.append(-late / spread)
            if tied:
                wanted.append(self._prior @ (self.readings[b] - self.readings[a]))
                weights.append(np.ones(len(wanted[-1])))
        shift = np.zeros(self.readings.size)
        shift[self._free()] = _least_squares(self._system, np.concatenate(weights), np.concatenate(wanted))
        self._shift(shift)
        return shift

    def _shift(self, shift: Floats) -> None:
        """Make each clock's stamps later by `shift`, unless time would then run backwards."""
        self._fastest.clear()
        for clock, values in enumerate(shift.reshape(self.readings.shape)):
            moved = self.readings[clock] - values
            if (np.diff(moved) > 0).all():
                self.readings[clock] = moved

    def _solvable(self, pair: Pair) -> Samples:
        """The fastest packets, but for those near a window that has no solution."""
        samples = self.fastest(pair, bins_per_knot=16)
        unsolved = np.convolve(self.unsolved(*pair), np.ones(5), "same")
        keep = np.interp(samples.time, self.knots, unsolved) == 0
        return Samples(samples.time[keep], samples.delay[keep])

    def _at(self, time: Floats) -> sparse.csr_array:
        """The matrix that interpolates values at the knots to these times."""
        position = (time - self.knots[0]) / self.spacing
        left = np.clip(position.astype(int), 0, len(self.knots) - 2)
        weights, row = np.r_[left + 1 - position, position - left], np.tile(np.arange(len(time)), 2)
        return sparse.csr_array((weights, (row, np.r_[left, left + 1])), shape=(len(time), len(self.knots)))

    def _restore_causality(self) -> None:
        for _ in range(8):
            if all(self.fastest(pair).delay.min() > 0.05 for pair in self.trips):
                return
            samples = {pair: self._solvable(pair) for pair in self.trips}
            delay = np.concatenate([each.delay for each in samples.values()])
            if not len(delay) or delay.min() > 0.05:
                return
            gain = sparse.vstack([self._at(s.time) @ self._difference(*p) for p, s in samples.items()])
            close = delay < 1 - 8 * delay.min()
            shift = self._least_shift(gain.tocsr()[close], 0.4 - delay[close])
            if shift is None:
                return
            self._shift(shift)

    def _least_shift(self, gain: sparse.csr_array, wanted: Floats) -> Floats | None:
        """The smallest and smoothest shift with `gain @ shift >= wanted`."""
        from scipy.optimize import linprog  # a slow import that most runs do not need

        free = self._free()
        bend = sparse.kron(sparse.eye_array(sum(tie.peer != tie.clock for tie in self.ties)), self._bend())
        gain, (height, width) = gain[:, free], bend.shape
        answer = linprog(
            np.r_[np.ones(2 * width), np.full(2 * height, BEND_COST)],
            A_ub=sparse.hstack([-gain, gain, sparse.csr_array((len(wanted), 2 * height))]),
            b_ub=-wanted,
            A_eq=sparse.hstack([bend, -bend, sparse.eye_array(height), -sparse.eye_array(height)]),
            b_eq=np.zeros(height),
        )
        if not answer.success:
            return None
        shift = np.zeros(free.shape)
        shift[free] = answer.x[:width] - answer.x[width : 2 * width]
        return shift

    def _bend(self) -> sparse.dia_array:
        count = len(self.knots)
        return sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(count - 2, count))

    def limits(self) -> Floats:
        """`[a, b, k]`: the most by which a delay from `a` to `b` can be overstated at knot `k`."""
        count = len(self.readings)
        limits = np.full((count, count, len(self.knots)), np.inf)
        for a, b in self.pairs():
            raw = {pair: self._raw(pair) for pair in ((a, b), (b, a))}
            for pair, ours in raw.items():
                limit = envelope.upper_limit(ours, raw[pair[1], pair[0]], self.knots) + self._bends(pair)
                limits[pair] = limit + envelope.MAX_WANDER * self.spacing**2 / 8 + 1
        limits[np.arange(count), np.arange(count)] = 0
        # A detour through a third clock can be the tighter bound. Where the packets contradict each
        # other there is no bound at all.
        limits[limits + limits.transpose(1, 0, 2) < 0] = np.inf
        for via in range(count):
            limits = np.minimum(limits, limits[:, via, None] + limits[None, via])
        limits[limits + limits.transpose(1, 0, 2) < 0] = np.inf
        limits[np.arange(count), np.arange(count)] = 0
        return limits
