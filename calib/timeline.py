# SPDX-License-Identifier: MIT
"""One timeline for many clocks: exact where KVM tells the offset, estimated elsewhere."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from timecapsule.calib.estimator import Curves, Pair, Tie, Trips
from timecapsule.calib.model import CalibrationError, Clock, Crossings, ExactLink, Floats, Ints, Relation

METHODS = ("auto", "paper")


class Timeline:
    """Nanoseconds at the rate of the reference clock, with 0 at its first reading."""

    def __init__(
        self, clocks: Sequence[Clock], crossings: Iterable[Crossings], exact: Iterable[ExactLink], method: str
    ) -> None:
        self.clocks = {clock.name: clock for clock in clocks}
        self._exact = {link.guest: link for link in exact} if method == "auto" else {}
        self._roots = [clock for clock in clocks if clock.name not in self._exact]
        self._index = {clock.name: index for index, clock in enumerate(self._roots)}
        for name in self._exact:
            self._index[name] = self._index[self._chain(name)[-1].host]
        self._packets: dict[frozenset[str], int] = defaultdict(int)

        walls = [clock.wall_ns for clock in self._roots]
        starts = [0.0 if wall is None or walls[0] is None else float(wall - walls[0]) for wall in walls]
        self._curves = Curves([clock.span_ns for clock in self._roots], starts, self._trips(crossings))
        if method == "auto":
            self._curves.follow_drift()
        self._limits = self._curves.limits()
        self.relations = self._relations(method)
        self._curves.trips = {}

    def _chain(self, name: str) -> list[ExactLink]:
        """The exact links from a guest down to the machine that it runs on."""
        chain: list[ExactLink] = []
        while name in self._exact:
            if self._exact[name] in chain:
                raise CalibrationError(f"{name} is given as its own host: leave out one of the exact links")
            chain.append(self._exact[name])
            name = chain[-1].host
        return chain

    def _nominal_ns(self, name: str, tsc: NDArray[np.integer]) -> Floats:
        for link in self._chain(name):
            base = self.clocks[link.host].first_tsc
            tsc = link.host_ticks(tsc, base).view(np.uint64) + np.uint64(base % (1 << 64))
        return self._roots[self._index[name]].nominal_ns(tsc)

    def _trips(self, crossings: Iterable[Crossings]) -> Trips:
        parts: dict[Pair, list[tuple[Floats, Floats]]] = defaultdict(list)
        for each in crossings:
            self._packets[frozenset((each.src, each.dst))] += len(each.tx_tsc)
            pair = self._index[each.src], self._index[each.dst]
            if pair[0] != pair[1] and len(each.tx_tsc):
                sent, arrived = (
                    self._nominal_ns(each.src, each.tx_tsc),
                    self._nominal_ns(each.dst, each.rx_tsc),
                )
                parts[pair].append((sent, arrived))
        return {
            pair: (np.concatenate([sent for sent, _ in each]), np.concatenate([came for _, came in each]))
            for pair, each in parts.items()
        }

    def _relations(self, method: str) -> dict[str, Relation]:
        found = {self._roots[tie.clock].name: self._relation(tie, method) for tie in self._curves.ties}
        for name, link in self._exact.items():
            found[name] = Relation(
                name, link.host, "exact", packets=self._packets[frozenset((name, link.host))]
            )
        return {name: found[name] for name in self.clocks}

    def _relation(self, tie: Tie, method: str) -> Relation:
        curves, clock, peer = self._curves, self._roots[tie.clock], self._roots[tie.peer]
        if tie.clock == 0:
            return Relation(clock.name, None, "reference")
        if tie.clock == tie.peer:
            return Relation(clock.name, None, "none", np.inf, np.inf)
        pairs = [pair for pair in ((tie.clock, tie.peer), (tie.peer, tie.clock)) if pair in curves.trips]
        times = np.concatenate([curves.fastest(pair).time for pair in pairs])
        errors = self.error_ns(clock.name, times, peer.name)
        round_trips = curves.round_trips(tie.clock, tie.peer)
        solved = round_trips[np.isfinite(round_trips) & (round_trips >= 0)]
        unsolved = int(curves.unsolved(tie.clock, tie.peer).sum())
        if method == "auto" and not unsolved:
            unsolved = sum(int((curves.fastest(pair, bins_per_knot=1).delay < 0).sum()) for pair in pairs)
        ends = [curves.knots[0], curves.knots[-1]] if np.ptp(times) == 0 else [times.min(), times.max()]
        own, other = (
            np.ptp(np.interp(ends, curves.knots, curves.readings[n])) for n in (tie.clock, tie.peer)
        )
        return Relation(
            clock.name,
            peer.name,
            "paper" if method == "paper" else "two-way" if tie.two_way else "one-way",
            error_ns=float(np.quantile(errors, 0.5, method="lower")),
            max_error_ns=float(errors.max()),
            drift_ppm=float((own / other - 1) * 1e6),
            packets=sum(len(curves.trips[pair][0]) for pair in pairs),
            unsolved_windows=unsolved,
            min_round_trip_ns=float(solved.min()) if len(solved) else float("nan"),
        )

    def to_ns(self, name: str, tsc: NDArray[np.integer]) -> Ints:
        """Readings of one clock on the timeline, rounded to whole nanoseconds. Order is kept."""
        time = self._nominal_ns(name, tsc)
        if self._index[name]:
            time = self._curves.time(self._index[name], time)
        return np.rint(time, out=time).astype(np.int64)

    def same_oscillator(self, one: str, other: str) -> bool:
        """Whether times on the two clocks compare with no error."""
        return self._index[one] == self._index[other]

    def overstated_ns(self, src: str, dst: str, time_ns: Ints | Floats) -> Floats:
        """The most by which a delay from `src` to `dst` at these times can be too long."""
        limit = self._limits[self._index[src], self._index[dst]]
        unbounded = np.isinf(limit)
        if unbounded.all() or not limit.any():
            return np.full(np.shape(time_ns), limit[0])
        bound = np.ceil(np.interp(time_ns, self._curves.knots, np.where(unbounded, 0, limit)))
        if unbounded.any():
            bound[np.interp(time_ns, self._curves.knots, unbounded) > 0] = np.inf
        return bound

    def error_ns(self, name: str, time_ns: Ints | Floats, against: str | None = None) -> Floats:
        """How far the clock can be off, either way, against another (by default the reference)."""
        against = against or self._roots[0].name
        return np.maximum(
            self.overstated_ns(name, against, time_ns), self.overstated_ns(against, name, time_ns)
        )


def calibrate(
    clocks: Sequence[Clock],
    crossings: Iterable[Crossings],
    exact: Iterable[ExactLink] = (),
    method: str = "auto",
) -> Timeline:
    """Put clocks on one timeline. The first that is no exact link's guest is the reference."""
    if method not in METHODS:
        raise CalibrationError(f"there is no calibration method {method!r}: use {' or '.join(METHODS)}")
    for clock in clocks:
        if not 1e3 <= clock.hz <= 1e12:
            raise CalibrationError(
                f"{clock.name} cannot tick at {clock.hz:g} Hz: give its TSC rate, like 2.4e9"
            )
    return Timeline(clocks, crossings, exact, method)
