# SPDX-License-Identifier: MIT
"""What calibration is given, and what it says about each clock."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

TSC_MODULUS = 1 << 64


class CalibrationError(ValueError):
    """Input that cannot be calibrated. The message is one line with the cause and the mend."""


def signed(value: int) -> int:
    """A 64-bit counter value as the int64 with the same bits."""
    return (value + (1 << 63)) % TSC_MODULUS - (1 << 63)


def ticks_since(tsc: NDArray[np.integer], base: int) -> Ints:
    """`tsc - base` modulo 2^64: small enough to survive the step to floats."""
    tsc = np.asarray(tsc)
    bits = tsc.view(np.int64) if tsc.dtype == np.uint64 else tsc.astype(np.int64, copy=False)
    return bits - np.int64(signed(base))


@dataclass(frozen=True)
class Clock:
    """One node's TSC during one epoch."""

    name: str
    hz: float
    first_tsc: int
    last_tsc: int
    wall_ns: int | None = None
    """The time of day at `first_tsc`. It places a clock that no packet ties to the others."""

    def nominal_ns(self, tsc: NDArray[np.integer]) -> Floats:
        return np.multiply(ticks_since(tsc, self.first_tsc), 1e9 / self.hz, dtype=np.float64)

    @property
    def span_ns(self) -> float:
        return signed(self.last_tsc - self.first_tsc) * 1e9 / self.hz


@dataclass(frozen=True)
class Crossings:
    """Packets that left at `tx_tsc` on the clock `src` and arrived at `rx_tsc` on the clock `dst`."""

    src: str
    dst: str
    tx_tsc: NDArray[np.integer]
    rx_tsc: NDArray[np.integer]


@dataclass(frozen=True)
class ExactLink:
    """KVM's own formula: `guest = (host * ratio >> frac_bits) + offset`, modulo 2^64."""

    guest: str
    host: str
    offset: int
    ratio: int = 1
    frac_bits: int = 0

    def guest_tsc(self, host_tsc: int) -> int:
        return (((host_tsc % TSC_MODULUS) * self.ratio >> self.frac_bits) + self.offset) % TSC_MODULUS

    def host_ticks(self, guest_tsc: NDArray[np.integer], host_base: int) -> Ints:
        """The host's ticks since `host_base` at each reading of the guest."""
        ticks = ticks_since(guest_tsc, self.guest_tsc(host_base))
        if self.ratio == 1 << self.frac_bits:
            return ticks
        return np.rint(ticks * ((1 << self.frac_bits) / self.ratio)).astype(np.int64)


@dataclass(frozen=True)
class Relation:
    """How one clock was put on the timeline."""

    clock: str
    peer: str | None
    method: str
    """reference, exact, two-way, one-way, paper or none."""
    error_ns: float = 0.0
    """The median bound against the peer; infinite where packets do not bound it."""
    max_error_ns: float = 0.0
    drift_ppm: float = 0.0
    """How much faster than the peer it ran, after allowing for their nominal rates."""
    packets: int = 0
    unsolved_windows: int = 0
    min_round_trip_ns: float = float("nan")
    """The fastest trips of both directions added up, which needs no offset."""
