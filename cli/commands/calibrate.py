# SPDX-License-Identifier: MIT
"""timecapsule calibrate"""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from timecapsule.analysis.output import replacing
from timecapsule.errors import UserError

if TYPE_CHECKING:
    import pandas as pd


class Method(StrEnum):
    auto = "auto"
    paper = "paper"


def command(
    run: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]", help="A run, or capture files.")
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(metavar="PAIRS.csv", help="Packets with src, dst, tx_tsc and rx_tsc, in place of RUN."),
    ] = None,
    hz: Annotated[
        list[str] | None, typer.Option(metavar="NODE=HZ", help="Each node's TSC rate, with --pairs.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.csv", help="Write the result here as CSV.")
    ] = None,
    method: Annotated[
        Method, typer.Option(help="paper: one fixed offset and the nominal rates.")
    ] = Method.auto,
    exact: Annotated[bool, typer.Option(help="Use KVM's own TSC offsets for its guests.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the clocks as JSON.")] = False,
) -> None:
    """Put the nodes' clocks on one timeline, and show how far each can be off."""
    if pairs is not None:
        # In `--hz a=1e9 b=2e9`, the second rate arrives as an argument.
        clocks = _calibrate_pairs(pairs, [*(hz or []), *map(str, run or [])], output, method)
        if output is None:
            return
    elif not run or hz:
        raise UserError("calibrate needs a run, or else --pairs PAIRS.csv with --hz NODE=HZ for each node")
    else:
        from timecapsule import load

        trace = load(run, method.value, exact=exact)
        clocks = trace.clocks
        for warning in trace.warnings:
            print(warning, file=sys.stderr)
        if output is not None:
            _write(clocks, output)
    print(clocks.to_json(orient="records", indent=2) if as_json else _table(clocks))


def _rates(settings: list[str]) -> dict[str, float]:
    rates = {}
    for setting in settings:
        node, _, rate = setting.rpartition("=")
        try:
            rates[node] = float(rate)
        except ValueError:
            node = ""
        if not node:
            raise UserError(f"{setting!r} is not a node's TSC rate: write it like --hz host-a=2.4e9")
    return rates


def _calibrate_pairs(path: Path, settings: list[str], output: Path | None, method: Method) -> "pd.DataFrame":
    from dataclasses import asdict

    import pandas as pd

    from timecapsule.calib import CalibrationError
    from timecapsule.calib.pairs import calibrate_pairs, read_pairs

    rates = _rates(settings)
    try:
        delays, relations = calibrate_pairs(read_pairs(path), rates, method.value)
    except CalibrationError as error:
        raise UserError(f"{path}: {error}") from error
    if output is not None and output.exists() and output.samefile(path):
        raise UserError(f"{output}: that is the input: choose another name with -o")
    _write(delays, output)
    for each in relations:
        if each.method == "one-way":
            print(
                f"{each.clock} and {each.peer}: one-way traffic, so delay_ns is delay above the minimum.",
                file=sys.stderr,
            )
        if each.unsolved_windows:
            print(
                f"{each.clock} and {each.peer}: no offset fits in {each.unsolved_windows} windows.",
                file=sys.stderr,
            )
    clocks = pd.DataFrame(map(asdict, relations)).rename(columns={"clock": "node"})
    return clocks.assign(epoch=clocks.groupby("node").cumcount())


def _write(frame: "pd.DataFrame", output: Path | None) -> None:
    if output is None:
        frame.to_csv(sys.stdout, index=False)
        return
    with replacing(output) as temporary:
        frame.to_csv(temporary, index=False)


def _table(clocks: "pd.DataFrame") -> str:
    import numpy as np

    from timecapsule.analysis.units import format_ns

    def bound(ns: float) -> str:
        return "unbounded" if np.isinf(ns) else f"±{format_ns(ns)}" if ns else "0"

    estimated = clocks["method"].isin(["two-way", "one-way"])
    table = clocks[["node", "epoch", "method"]].assign(
        against=clocks["peer"].fillna("-"),
        error=clocks["error_ns"].map(bound),
        worst=clocks["max_error_ns"].map(bound),
        drift=clocks["drift_ppm"].map("{:+.2f} ppm".format).where(estimated, "-"),
        packets=clocks["packets"].map("{:,}".format),
        unsolved=clocks["unsolved_windows"],
    )
    table["both ways"] = clocks["min_round_trip_ns"].map(lambda ns: "-" if np.isnan(ns) else format_ns(ns))
    return table.to_string(index=False)
