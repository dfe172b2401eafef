# SPDX-License-Identifier: MIT
"""CSV and Parquet: a row for each stamp, in journey order."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from timecapsule.analysis.export import Part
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
_ROW_GROUP = 500_000


def _batches(trace: Trace, part: Part, for_spreadsheets: bool) -> Iterable[pa.Table]:
    stamps, journeys = part.window.stamps, part.window.journeys
    row = pd.Index(journeys["journey"]).get_indexer(stamps["journey"])
    first = np.diff(row, prepend=-1) != 0
    labels = pd.Categorical(trace.flows["label"])
    stamps = stamps.assign(
        error_ns=np.ceil(stamps["error_ns"]),
        duration_ns=pd.arrays.IntegerArray(np.diff(stamps["time_ns"], prepend=0), first),
        flow=labels.take(journeys["flow"].to_numpy()[row], allow_fill=True),
        status=journeys["status"].array.take(row),
    )[part.keep[row]]
    if for_spreadsheets:
        stamps = stamps.assign(**{name: stamps[name].map(_no_formula) for name in ("node", "point")})
    for at in range(0, len(stamps), _ROW_GROUP):
        table = pa.Table.from_pandas(stamps.iloc[at : at + _ROW_GROUP], preserve_index=False)
        yield table.select(SCHEMA.names).replace_schema_metadata().cast(SCHEMA)


def _no_formula(text: str) -> str:
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def write_csv(trace: Trace, parts: Iterable[Part], file: BinaryIO) -> None:
    file.write(",".join(SCHEMA.names).encode() + b"\n")
    for part in parts:
        for table in _batches(trace, part, for_spreadsheets=True):
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def write_parquet(trace: Trace, parts: Iterable[Part], file: BinaryIO) -> None:
    texts = [field.name for field in SCHEMA if field.type == pa.string()]
    with pyarrow.parquet.ParquetWriter(file, SCHEMA, compression="zstd", use_dictionary=texts) as writer:
        for part in parts:
            for table in _batches(trace, part, for_spreadsheets=False):
                writer.write_table(table)
