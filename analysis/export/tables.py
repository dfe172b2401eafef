# SPDX-License-Identifier: MIT
"""CSV and Parquet: a row for each stamp, in journey order; or a row for each request."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from timecapsule.analysis.export import Part
from timecapsule.analysis.requests.parts import PARTS, REQUEST_LAYERS
from timecapsule.analysis.requests.table import SERVER_STATES, STEPS
from timecapsule.analysis.trace import Trace

SCHEMA = pa.schema(
    {
        "journey": pa.int64(),
        "node": pa.string(),
        "point": pa.string(),
        "layer": pa.string(),
        "time_ns": pa.int64(),
        "error_ns": pa.float64(),
        "carried": pa.int8(),
        "cpu": pa.int32(),
        "value": pa.int32(),
        "duration_ns": pa.int64(),
        "flow": pa.string(),
        "status": pa.string(),
    }
)
_TIMES = ("start", "end", "total", *PARTS, *(f"server_{state}" for state in SERVER_STATES))
REQUEST_SCHEMA = pa.schema(
    {"request": pa.int64()}
    | dict.fromkeys(("flow", "client", "server"), pa.string())
    | dict.fromkeys(("answered", "overlapped"), pa.bool_())
    | {f"{name}_ns": pa.int64() for name in _TIMES}
    | {f"layer_{layer}_ns": pa.int64() for layer in REQUEST_LAYERS}
    | dict.fromkeys(
        ("request_bytes", "reply_bytes", "retransmits", *(f"{x}_journey" for x in STEPS)), pa.int64()
    )
    | dict.fromkeys(("last_node", "last_point", "drop_reason"), pa.string())
)
_ROW_GROUP = 500_000


def _stamps(trace: Trace, part: Part) -> pd.DataFrame:
    stamps, journeys = part.window.stamps, part.window.journeys
    row = pd.Index(journeys["journey"]).get_indexer(stamps["journey"])
    first = np.diff(row, prepend=-1) != 0
    return stamps.assign(
        error_ns=np.ceil(stamps["error_ns"]),
        duration_ns=pd.arrays.IntegerArray(np.diff(stamps["time_ns"], prepend=0), first),
        flow=trace.flow_table.labels(journeys["flow"].to_numpy()).take(row),
        status=journeys["status"].array.take(row),
    )[part.keep[row]]


def _requests(trace: Trace, part: Part) -> pd.DataFrame:
    table = part.window.request_table
    layers = {
        f"layer_{name}_ns": ns for name, ns in zip(REQUEST_LAYERS, table.layer_ns.sum(axis=0), strict=True)
    }
    return table.frame.assign(flow=trace.flow_table.labels(table.frame["flow"].to_numpy()), **layers)[
        part.requests
    ]


def _batches(trace: Trace, part: Part, requests: bool, for_spreadsheets: bool) -> Iterable[pa.Table]:
    rows, schema = (_requests(trace, part), REQUEST_SCHEMA) if requests else (_stamps(trace, part), SCHEMA)
    if for_spreadsheets:
        texts = (field.name for field in schema if field.type == pa.string())
        rows = rows.assign(**{name: rows[name].map(no_formula, na_action="ignore") for name in texts})
    for at in range(0, len(rows), _ROW_GROUP):
        table = pa.Table.from_pandas(rows.iloc[at : at + _ROW_GROUP], preserve_index=False)
        yield table.select(schema.names).replace_schema_metadata().cast(schema)


def no_formula(text: str) -> str:
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def write_csv(trace: Trace, parts: Iterable[Part], file: BinaryIO, requests: bool = False) -> None:
    file.write(",".join((REQUEST_SCHEMA if requests else SCHEMA).names).encode() + b"\n")
    for part in parts:
        for table in _batches(trace, part, requests, for_spreadsheets=True):
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def write_parquet(trace: Trace, parts: Iterable[Part], file: BinaryIO, requests: bool = False) -> None:
    schema = REQUEST_SCHEMA if requests else SCHEMA
    texts = [field.name for field in schema if field.type == pa.string()]
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd", use_dictionary=texts) as writer:
        for part in parts:
            for table in _batches(trace, part, requests, for_spreadsheets=False):
                writer.write_table(table)
