# SPDX-License-Identifier: MIT
"""One-way delays with bounds, for a table of packets that anything may have timed."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from timecapsule.calib.model import CalibrationError, Clock, Crossings, Ints, Relation, ticks_since
from timecapsule.calib.steps import find_steps
from timecapsule.calib.timeline import calibrate

COLUMNS = ("src", "dst", "tx_tsc", "rx_tsc")
MAX_BYTES = 1 << 30
MAX_NODES = 64
MAX_EPOCHS = 100
RATE_TOLERANCE = 1e-4
"""The reference runs at its nominal rate only as nearly as a crystal does, which stretches every delay."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HEADER = re.compile(r"^(?=.*\btx_tsc\b)(?=.*\brx_tsc\b).*$", re.MULTILINE | re.IGNORECASE)


def read_pairs(path: Path) -> pd.DataFrame:
    """The file's rows as text, so that they can be written back unchanged."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CalibrationError("larger than 1 GiB: split it by time")
        data = path.read_bytes()
    except OSError as error:
        raise CalibrationError(f"{error.strerror}: give a CSV file of packets") from error
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = _COLOUR.sub("", io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read())
    header = _HEADER.search(text, 0, 1 << 16)
    mend = f"the first row must name the columns {', '.join(COLUMNS)}"
    if not header:
        raise CalibrationError(f"no header found: {mend}")
    try:
        rows = pd.read_csv(
            io.StringIO(text[header.start() :]),
            sep=max(",;\t", key=header[0].count),
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        cause = str(error).strip().rpartition(": ")[2]
        raise CalibrationError(f"{cause}: mend or remove that row") from error
    rows = rows[(rows.fillna("") != "").any(axis="columns")]
    names = [name.strip().lower() if name.strip().lower() in COLUMNS else name for name in rows.iloc[0]]
    for name in COLUMNS:
        if names.count(name) != 1:
            raise CalibrationError(f"{names.count(name)} columns are called {name}: {mend}")
    if len(rows) == 1:
        raise CalibrationError("no packets below the header: add a row for each packet")
    return rows.iloc[1:].set_axis(names, axis="columns").reset_index(drop=True)


def _counter(column: pd.Series) -> Ints:
    if pd.api.types.is_integer_dtype(column):
        return ticks_since(column.to_numpy(), 0)
    text = column.astype(str).str.strip()
    too_large = (text.str.len() == 20) & (text > str((1 << 64) - 1))
    bad = np.flatnonzero(~text.str.fullmatch(r"[0-9]{1,20}").fillna(False) | too_large)
    if len(bad):
        raise CalibrationError(
            f"row {bad[0] + 1} has {column.name} {text.iloc[bad[0]][:40]!r}: "
            "write each TSC reading in full, as a whole number below 2^64"
        )
    return np.array(text.tolist(), dtype=np.uint64).view(np.int64)


class _Packets:
    def __init__(self, table: pd.DataFrame, hz: Mapping[str, float]) -> None:
        ends = pd.concat([table["src"], table["dst"]]).astype(str).str.strip()
        codes, names = pd.factorize(ends)
        self.names, self.hz = list(names), hz
        self.node = codes.reshape(2, -1)
        self.tsc = np.stack([_counter(table["tx_tsc"]), _counter(table["rx_tsc"])])
        if len(names) > MAX_NODES:
            raise CalibrationError(
                f"{len(names)} nodes, but at most {MAX_NODES} fit one timeline: split the file"
            )
        for name in self.names:
            if name not in hz:
                raise CalibrationError(f"no TSC rate for the node {name!r}: add --hz {name}=HZ")

    def clock(self, node: int, rows: Ints) -> Clock:
        tsc = self.tsc[:, rows][self.node[:, rows] == node]
        since, base = ticks_since(tsc, int(tsc[0])), int(tsc[0])
        name = self.names[node]
        return Clock(name, self.hz[name], base + int(since.min()), base + int(since.max()))

    def by_pair(self, rows: Ints, directed: bool) -> dict[tuple[int, int], Ints]:
        src, dst = self.node[:, rows] if directed else np.sort(self.node[:, rows], axis=0)
        code = src * MAX_NODES + dst
        return {divmod(int(each), MAX_NODES): rows[code == each] for each in np.unique(code)}

    def epochs(self, a: int, b: int, rows: Ints) -> Ints:
        """Either clock may have jumped, even backwards; the steady one gives the fewer epochs."""
        outbound = self.node[0, rows] == a
        sent, arrived = self.tsc[:, rows]
        on_a = self.clock(a, rows).nominal_ns(np.where(outbound, sent, arrived))
        on_b = self.clock(b, rows).nominal_ns(np.where(outbound, arrived, sent))
        options = [find_steps(on_a, on_b, outbound), find_steps(on_b, on_a, ~outbound)]

        def roughness(epochs: Ints) -> float:
            return float(pd.Series(on_b - on_a).groupby(epochs).transform("std").mean() * (epochs.max() + 1))

        return min(options, key=roughness)

    def stretches(self) -> list[Ints]:
        """Sets of rows that one fit may cover: a pair with a jump is fitted epoch by epoch."""
        steady, stretches = [], []
        for (a, b), rows in self.by_pair(np.arange(self.node.shape[1]), directed=False).items():
            epochs = self.epochs(a, b, rows) if a != b else np.zeros(1, np.int64)
            if epochs.max() >= MAX_EPOCHS:
                raise CalibrationError(
                    f"the clocks of {self.names[a]} and {self.names[b]} jump {epochs.max()} times: "
                    "check --hz, and that each row's two readings are of the same packet"
                )
            if epochs.any():
                stretches += [rows[epochs == epoch] for epoch in range(epochs.max() + 1)]
            else:
                steady.append(rows)
        return ([np.concatenate(steady)] if steady else []) + stretches


def calibrate_pairs(
    table: pd.DataFrame, hz: Mapping[str, float], method: str = "auto"
) -> tuple[pd.DataFrame, list[Relation]]:
    """The table with `delay_ns`, `low_ns` and `high_ns` added, and how each clock was fitted."""
    packets = _Packets(table, hz)
    delay, low, high = np.zeros(len(table), np.int64), np.zeros(len(table)), np.zeros(len(table))
    relations: list[Relation] = []
    for stretch in packets.stretches():
        clocks = [packets.clock(node, stretch) for node in np.unique(packets.node[:, stretch])]
        directions = [
            (Crossings(packets.names[src], packets.names[dst], *packets.tsc[:, rows]), rows)
            for (src, dst), rows in packets.by_pair(stretch, directed=True).items()
        ]
        timeline = calibrate(clocks, [crossings for crossings, _ in directions], method=method)
        relations += timeline.relations.values()
        for each, rows in directions:
            sent = timeline.to_ns(each.src, each.tx_tsc)
            delay[rows] = timeline.to_ns(each.dst, each.rx_tsc) - sent
            # The packet's own arrival is one of the limits: its true delay is not below zero.
            low[rows] = np.maximum(delay[rows] - timeline.overstated_ns(each.src, each.dst, sent), 0)
            high[rows] = delay[rows] + timeline.overstated_ns(each.dst, each.src, sent)
    low, high = np.floor(low * (1 - RATE_TOLERANCE)), np.ceil(high * (1 + RATE_TOLERANCE))
    upper = high if np.isinf(high).any() else high.astype(np.int64)
    return table.assign(delay_ns=delay, low_ns=low.astype(np.int64), high_ns=upper), relations
