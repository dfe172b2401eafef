# SPDX-License-Identifier: MIT
"""What a run's calibrations add up to: the table of clocks, and what to warn about."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from timecapsule.analysis.journeys.clockfit import Calibrator, clock_parts
from timecapsule.calib import Relation

WEAKEST_LAST = ("reference", "exact", "two-way", "paper", "one-way", "none")


def clock_table(calibrator: Calibrator, relations: Sequence[Relation]) -> pd.DataFrame:
    """A row for each node and epoch. Over several windows, the weakest method that had packets stands."""
    names, rows = [node.name for node in calibrator.nodes], []
    for clock in sorted({relation.clock for relation in relations}, key=clock_parts):
        own = [relation for relation in relations if relation.clock == clock]
        own = [relation for relation in own if relation.peer] or own
        weakest = max(own, key=lambda relation: WEAKEST_LAST.index(relation.method))
        fits = pd.DataFrame(map(asdict, own))
        node, epoch = clock_parts(clock)
        rows.append(
            {
                "node": names[node],
                "peer": weakest.peer and names[clock_parts(weakest.peer)[0]],
                "epoch": epoch,
                "method": weakest.method,
                "error_ns": float(np.quantile(fits["error_ns"], 0.5, method="lower")),
                "max_error_ns": fits["max_error_ns"].max(),
                "drift_ppm": fits["drift_ppm"].median(),
                "packets": fits["packets"].sum(),
                "unsolved_windows": fits["unsolved_windows"].sum(),
                "min_round_trip_ns": fits["min_round_trip_ns"].min(),
            }
        )
        if software := [each.error_ns for each in calibrator.software_relations if each.clock == clock]:
            rows[-1]["software_error_ns"] = float(np.quantile(software, 0.5, method="lower"))
    return pd.DataFrame(rows)


def clock_warnings(calibrator: Calibrator, table: pd.DataFrame) -> list[str]:
    found = []
    for row in table.to_dict("records"):
        node, peer = row["node"], row["peer"]
        if row["method"] == "one-way":
            found.append(
                f"{node}: packets went only one way between it and {peer}, so times between them "
                "are delay above the minimum. Trace some traffic in the other direction too, such as ping."
            )
        elif row["method"] == "none":
            found.append(f"{node}: no packet ties its clock to the others, so the time of day places it.")
        if row["unsolved_windows"]:
            found.append(
                f"{node}: in {row['unsolved_windows']} windows no offset to {peer} fits all packets, "
                "so segments between the two may be negative there."
            )
    found += [
        f"{calibrator.nodes[node].name}: a new clock epoch began at {time_ns / 1e9:.3f} s, as after "
        "a save and restore, a migration or a suspend. Each epoch is calibrated by itself, and journeys "
        "that span two include the pause."
        for (node, _), time_ns in sorted(calibrator.epoch_starts.items())
    ]
    found += [
        f"{name}: none of its host's TSC offsets fits all its packets and vCPUs, so its clock is estimated."
        for name in sorted(calibrator.refused_offsets)
    ]
    return list(dict.fromkeys(found))
