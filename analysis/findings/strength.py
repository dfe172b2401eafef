# SPDX-License-Identifier: MIT
"""How much it takes for a delay to be a finding, and for its cause to be named."""

from dataclasses import dataclass

LEAST_SHARE, FAIR_SHARE, LARGE_SHARE = 0.05, 0.15, 0.3
"""Of the excess time of all journeys."""
CLEAR, LONG, STALL = 5, 10, 20
"""A delay's length, in usual journeys."""
RECURRING_SPIKES, RECURRING_JOURNEYS, HABITUAL = 3, 20, 20
BEHIND = ("vcpu-wait", "backend-wait", "softirq-wait")
BY_SEGMENT_ALONE = ("wire", "slow-reader", "slow-server")
"""Without a culprit or a sleeping thread, these causes rest only on where the time went."""


@dataclass(frozen=True)
class Strength:
    times_usual: float
    share: float
    spikes: int
    """Neighbouring journeys that one stall delayed are one spike."""
    journeys: int
    throughout: bool
    fired: bool = False
    """It fired a flight recorder, so the user has said that it matters."""

    @property
    def recurs(self) -> bool:
        return self.spikes >= RECURRING_SPIKES or self.journeys >= RECURRING_JOURNEYS

    @property
    def has_a_pattern(self) -> bool:
        return self.throughout or (self.recurs and self.times_usual >= CLEAR and self.share >= LARGE_SHARE)

    @property
    def is_long(self) -> bool:
        return self.fired or self.times_usual >= CLEAR

    def worth_showing(self, cause: str, culprit: object = None) -> bool:
        if self.fired:
            return True
        if self.times_usual < 1:
            # Chance does not put one task in the way so often.
            habitual = self.spikes >= HABITUAL and self.share >= LARGE_SHARE and self.times_usual >= 1 / 2
            return (self.throughout and cause == "queueing") or (
                habitual and cause in BEHIND and bool(culprit)
            )
        often = self.recurs and (self.share >= FAIR_SHARE or self.times_usual >= LONG)
        once = self.times_usual >= STALL and self.share >= LARGE_SHARE
        return self.throughout or often or once

    def bears_out(self, cause: str, evidence: object) -> bool:
        """A pause of the whole machine can land in any segment, so a segment alone must show a pattern."""
        if cause == "interrupt-deferred":  # the NIC's own stamp says that the packet was there
            return bool(evidence) or self.throughout or (self.recurs and self.share >= LARGE_SHARE)
        return cause not in BY_SEGMENT_ALONE or bool(evidence) or self.has_a_pattern
