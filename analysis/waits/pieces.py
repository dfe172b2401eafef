# SPDX-License-Identifier: MIT
"""Gathers the pieces of segments with their words, and makes the frame `waits` of them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import NOTHING, Array, labels, mix
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.waits.stacks import Activity
from timecapsule.analysis.waits.tracks import STATES

_NUMBERS = ["journey", "segment", "start", "end", "state", "cpu", "activity", "exits", "exit_ns"]


class Words(NamedTuple):
    node: str
    thread: str
    kind: str
    culprit: str = ""
    own: bool = False
    detail: str = ""
    stack: str = ""
    waker: str = ""
    waker_stack: str = ""
    exit: str = ""


class Pieces:
    def __init__(self) -> None:
        self._found = [dict.fromkeys([*_NUMBERS, "words"], NOTHING)]
        self._words: list[Words] = []

    def add(self, pieces: pd.DataFrame, facts: Sequence[Array], describe: Callable[..., Words]) -> None:
        """Keep the pieces, with words that are made once for each distinct combination of facts."""
        codes, distinct = pd.factorize(mix(*facts))
        example = np.empty(len(distinct), np.int64)
        example[codes] = np.arange(len(codes))
        absent = np.zeros(len(pieces), np.int64)
        numbers = {name: pieces[name].to_numpy() if name in pieces else absent for name in _NUMBERS}
        self._found.append(numbers | {"words": codes + len(self._words)})
        self._words += [describe(*(fact[row].item() for fact in facts)) for row in example]

    def frame(self, segments: Sequence[Segment]) -> pd.DataFrame:
        pieces = {name: np.concatenate([each[name] for each in self._found]) for name in self._found[0]}
        order = np.lexsort((pieces["start"], pieces["journey"]))
        pieces = {name: column[order] for name, column in pieces.items()}
        codes, segment = pieces["words"], pieces["segment"]
        words = {name: [getattr(each, name) for each in self._words] for name in Words._fields}
        columns: dict[str, Any] = {
            "journey": pieces["journey"],
            "segment": labels(segment, [each.name for each in segments]),
            "layer": labels(segment, [each.layer for each in segments]),
            "start_ns": pieces["start"],
            "duration_ns": pieces["end"] - pieces["start"],
            "state": labels(pieces["state"], STATES),
            "cpu": pieces["cpu"],
            "own": np.array(words.pop("own"), bool)[codes],
        }
        columns |= {name: labels(codes, texts) for name, texts in words.items()}
        columns["activity"] = labels(pieces["activity"], [each.word for each in Activity])
        columns |= {name: pieces[name].astype(float) for name in ("exits", "exit_ns")}
        return pd.DataFrame(columns, copy=False)


_empty = cache(lambda: Pieces().frame([]))


def no_waits() -> pd.DataFrame:
    """The frame with no rows, which is the usual answer, and dear to make anew."""
    return _empty().copy(deep=False)
