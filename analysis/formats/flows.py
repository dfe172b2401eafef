# SPDX-License-Identifier: MIT
"""The table of flows, from the names that the nodes recorded."""

import ipaddress
import struct
from collections.abc import Sequence

import pandas as pd

from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.records import PROTOCOLS, Name

FLOW = struct.Struct("<BBHH2x16s16s")


def _row(hashed: int, name: bytes | None) -> tuple[str, str, int, str, int, str]:
    if name is None or len(name) < FLOW.size:
        return "unknown", "", 0, "", 0, f"flow {hashed:08x}"
    version, number, sport, dport, *addresses = FLOW.unpack_from(name)
    src, dst = (str(ipaddress.ip_address(each[:4] if version == 4 else each)) for each in addresses)
    protocol = PROTOCOLS.get(number, str(number))
    if protocol == "icmp":
        return protocol, src, sport, dst, dport, f"icmp {src} → {dst} id {sport}"
    left, right = ("", "") if version == 4 else ("[", "]")
    return (
        protocol,
        src,
        sport,
        dst,
        dport,
        f"{protocol} {left}{src}{right}:{sport} → {left}{dst}{right}:{dport}",
    )


def flow_table(nodes: Sequence[Node]) -> pd.DataFrame:
    names = {hashed: name for node in nodes for hashed, name in node.names[Name.FLOW].items()}
    hashes = set[int]().union(*(node.flows for node in nodes))
    rows = sorted((*_row(hashed, names.get(hashed)), hashed) for hashed in hashes)
    position = {row[:5]: index for index, row in enumerate(rows) if row[1]}
    flows = pd.DataFrame(rows, columns=["protocol", "src", "sport", "dst", "dport", "label", "hash"])
    flows["reverse"] = [position.get((row[0], row[3], row[4], row[1], row[2]), -1) for row in rows]
    return flows.astype(dict.fromkeys(("sport", "dport", "hash", "reverse"), "int64")).rename_axis("flow")
