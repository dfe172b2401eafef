# SPDX-License-Identifier: MIT
"""A node's events, which belong to no packet, as a frame."""

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, labels
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.points import Trait
from timecapsule.analysis.formats.records import Name, Type
from timecapsule.analysis.journeys.groups import Source


def task_name(node: Node, thread: int) -> str:
    return "idle" if thread == 0 else node.text(Name.TASK, thread) or f"thread {thread}"


def task_names(node: Node, threads: Array) -> pd.Categorical:
    """None where the thread is -1."""
    codes, distinct = pd.factorize(threads)
    return labels(np.where(threads < 0, -1, codes), [task_name(node, each) for each in distinct.tolist()])


def event_frame(source: Source, node: int) -> pd.DataFrame:
    batch = source.batch
    at = batch.of_type(Type.EVENT, node)
    at = at[at >= batch.fresh[node]]
    at = at[np.argsort(batch.records["tsc"][at], kind="stable")]
    records, site = batch.take(at), batch.site[at]
    of_id = source.sites.having(Trait.THREAD_IN_ID)[site]
    of_b = source.sites.having(Trait.THREAD_IN_B)[site]
    thread = np.select([of_id, of_b], [records["id"], records["b"]], -1)
    columns = {
        "time_ns": source.fit.ns(node, records["tsc"]),
        "cpu": batch.cpu[at].astype(np.int32),
        "point": labels(site, source.sites.name),
        "thread": thread,
        "task": task_names(batch.nodes[node], thread),
    }
    return pd.DataFrame(columns | {name: records[name].astype(np.int64) for name in ("id", "a", "b", "c")})
