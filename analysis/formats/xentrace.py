# SPDX-License-Identifier: MIT
"""Read the binary output of xentrace.

The file has no header. It is a series of windows, each holding one CPU's records, so it is not in time
order and the CPUs need not cover the same span. A vCPU that ran on a CPU whose window is missing seems to
wait for as long as the gap, so only the span that every CPU covers is trusted. xentrace empties the CPUs'
buffers in rounds, by rising number, and skips the empty ones. So a CPU with no window in a round was idle.
"""

import bisect
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.errors import UserError

LOST_RECORDS = 0x1F001
PADDING = 0x1F002
WINDOW = 0x1F003
RUNSTATE = 0x21001
RUNSTATE_MASK = 0xFFFF00F
RUNNING, RUNNABLE, BLOCKED, OFFLINE = range(4)
IDLE_DOMAIN = 0x7FFF
CREDIT_EVENTS = {
    0x22002: "accounting starts",
    0x22003: "accounting stops",
    0x22004: "stolen by another CPU",
    0x22005: "CPU picked",
    0x22007: "boost",
    0x22008: "unboost",
    0x22202: "put in the run queue",
    0x22207: "credit reset",
    0x2220D: "woken, and looked for a CPU to preempt",
    0x2220F: "moved to another run queue",
    0x22214: "picked for having the most credit",
    0x22216: "kept on its CPU by the rate limit",
}
CREDIT2 = 0x22200
"""Its records begin here, and name a vCPU in one word."""
FAVOURS = {0x22007: "was boosted", 0x22214: "had the most credit", 0x22216: "was kept on by the rate limit"}
MAX_BYTES = 2 << 30
_MAX_WORDS = 7
_WINDOW_HEAD = WINDOW | 2 << 28


class Window(NamedTuple):
    cpu: int
    records: int


@dataclass(frozen=True)
class Xentrace:
    """Records sorted by TSC. One written without a TSC has that of the record before it on its CPU."""

    tsc: NDArray[np.int64]
    cpu: NDArray[np.int32]
    event: NDArray[np.uint32]
    words: NDArray[np.uint32]
    has_tsc: NDArray[np.bool_]
    windows: int
    truncated: bool
    covered: tuple[int, int]
    """The first and last TSC of the span that every CPU covers."""

    @property
    def lost(self) -> int:
        return int(self.words[self.event == LOST_RECORDS, 0].sum())

    def runstates(self) -> pd.DataFrame:
        """A row per change of a vCPU's state: tsc, cpu, domain, vcpu, old, new."""
        rows = (self.event & RUNSTATE_MASK) == RUNSTATE
        event, who = self.event[rows].astype(np.int64), self.words[rows, 0].astype(np.int64)
        return pd.DataFrame(
            {
                "tsc": self.tsc[rows],
                "cpu": self.cpu[rows],
                "domain": who >> 16,
                "vcpu": who & 0xFFFF,
                "old": event >> 8 & 0xF,
                "new": event >> 4 & 0xF,
            }
        )


def looks_like(head: bytes) -> bool:
    return head[:4] == _WINDOW_HEAD.to_bytes(4, "little")


def read(path: Path) -> Xentrace:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: over the limit of 2 GiB; record fewer events (xentrace -e 0x21000)")
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from error
    if not looks_like(data):
        raise UserError(f"{path}: not xentrace data; give the binary file that xentrace wrote")
    words = np.frombuffer(data, "<u4", len(data) // 4)
    starts, cpus, windows, truncated = _walk(path, words)
    head = words[starts]
    has_tsc = head >> 31 == 1
    if not has_tsc.any():
        raise UserError(f"{path}: holds no record with a time; record for longer")
    padded = np.concatenate([words, np.zeros(_MAX_WORDS + 2, np.uint32)])
    raw = padded[starts + 1].astype(np.int64) | padded[starts + 2].astype(np.int64) << 32
    by_cpu = pd.Series(pd.arrays.IntegerArray(raw, ~has_tsc)).groupby(cpus)
    covered = int(raw[has_tsc].min()), _covered_until(raw * has_tsc, windows, truncated)
    tsc = by_cpu.ffill().fillna(by_cpu.transform("min")).fillna(covered[0]).to_numpy(np.int64)
    column = np.arange(_MAX_WORDS)
    extra = padded[(starts + 1 + 2 * has_tsc)[:, None] + column] * (column < (head >> 28 & 7)[:, None])
    order = np.argsort(tsc, kind="stable")
    return Xentrace(
        tsc=tsc[order],
        cpu=cpus[order],
        event=(head & 0xFFFFFFF)[order],
        words=extra[order],
        has_tsc=has_tsc[order],
        windows=len(windows),
        truncated=truncated or len(data) % 4 != 0,
        covered=covered,
    )


def _covered_until(tsc: NDArray[np.int64], windows: list[Window], truncated: bool) -> int:
    """A CPU is covered up to the latest record that the file held when its buffer was last looked at."""
    cpus = [window.cpu for window in windows]
    latest = np.maximum.accumulate(np.r_[0, tsc])[np.cumsum([window.records for window in windows])]
    rounds = [0, 0, *(at for at in range(1, len(cpus)) if cpus[at] <= cpus[at - 1])]
    previous, last = rounds[-2:]
    until = []
    for cpu in set(cpus):
        if cpu in cpus[previous:] or truncated:
            # The last round may have been cut short before it came to this CPU.
            end = len(cpus) if cpu <= cpus[-1] else last
            start = last if cpu <= cpus[-1] else previous
            until.append(latest[max(start + bisect.bisect(cpus[start:end], cpu) - 1, 0)])
    return int(min(until))


def _walk(
    path: Path, words: NDArray[np.uint32]
) -> tuple[NDArray[np.int64], NDArray[np.int32], list[Window], bool]:
    """Find where each whole record starts, and its CPU."""
    sizes = (1 + (words >> 28 & 7) + 2 * (words >> 31)).astype(np.uint8).tobytes()
    starts: list[int] = []
    cpus, counts = [], []
    at, truncated = 0, False
    while at < len(words) and not truncated:
        if words[at] != _WINDOW_HEAD:
            raise UserError(f"{path}: damaged at byte {4 * at}, where a window should open; copy it again")
        if at + 3 > len(words):
            truncated = True
            break
        cpus.append(int(words[at + 1]) & 0xFFFF)
        end = at + 3 + int(words[at + 2]) // 4
        truncated, end = end > len(words), min(end, len(words))
        at, before = at + 3, len(starts)
        while at < end and at + sizes[at] <= end:
            starts.append(at)
            at += sizes[at]
        counts.append(len(starts) - before)
        at = end
    windows = list(map(Window, cpus, counts))
    return np.array(starts, np.int64), np.repeat(np.array(cpus, np.int32), counts), windows, truncated


def summarize(trace: Xentrace) -> dict[str, Any]:
    """What `inspect` prints. Times are in TSC cycles: the file does not hold the rate."""
    changes = trace.runstates()
    before = changes.groupby(["domain", "vcpu"])[["tsc", "new"]].shift(fill_value=-1)
    gap = (before["new"] >= 0) & (before["new"] != changes["old"])
    waited = (before["new"] == RUNNABLE) & (changes["old"] == RUNNABLE) & (changes["new"] == RUNNING)
    waited &= changes["domain"] != IDLE_DOMAIN
    sound = trusted(trace, before["tsc"].to_numpy(), changes["tsc"].to_numpy())
    cycles = (changes["tsc"] - before["tsc"])[waited & sound].groupby(changes["domain"])
    transitions = Counter(f"{old}>{new}" for old, new in zip(changes["old"], changes["new"], strict=True))
    stamped = trace.tsc[trace.has_tsc]
    return {
        "tool": "xentrace",
        "windows": trace.windows,
        "cpus": np.unique(trace.cpu).tolist(),
        "records": len(trace.tsc),
        "no_tsc": int((~trace.has_tsc).sum()),
        "lost": trace.lost,
        "wrap": int((trace.event == PADDING).sum()),
        "truncated": trace.truncated,
        "tsc_min": int(stamped.min()),
        "tsc_max": int(stamped.max()),
        "covered_by_every_cpu": {"from_tsc": trace.covered[0], "to_tsc": trace.covered[1]},
        "runstate": len(changes),
        "transitions": dict(sorted(transitions.items())),
        "state_gaps": int(gap.sum()),
        "runnable_to_running_cycles": {
            f"d{domain}": {"n": len(c), "min": int(c.min()), "max": int(c.max()), "sum": int(c.sum())}
            for domain, c in cycles
        },
        "untrusted_waits": int((waited & ~sound).sum()),
        "credit_scheduler": {
            name: count
            for event, name in CREDIT_EVENTS.items()
            if (count := int((trace.event == event).sum()))
        },
    }


def trusted(trace: Xentrace, start: NDArray[Any], end: NDArray[Any]) -> NDArray[np.bool_]:
    """Spans that missing records cannot have stretched."""
    sound = end <= trace.covered[1]
    lost = trace.event == LOST_RECORDS
    for words, until in zip(trace.words[lost].tolist(), trace.tsc[lost], strict=True):
        sound &= (end < words[2] | words[3] << 32) | (start > until)
    return sound
