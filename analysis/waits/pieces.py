# SPDX-License-Identifier: MIT
"""Gathers the pieces of segments with their words, and makes the frame `waits` of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, labels, mix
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
        self._found = [pd.DataFrame({name: np.empty(0, np.int64) for name in [*_NUMBERS, "words"]})]
        self._words: list[Words] = []

    def add(self, pieces: pd.DataFrame, facts: Sequence[Array], describe: Callable[..., Words]) -> None:
        """Keep the pieces, with words that are made once for each distinct combination of facts."""
        codes, distinct = pd.factorize(mix(*facts))
        example = np.empty(len(distinct), np.int64)
        example[codes] = np.arange(len(codes))
        numbers = pieces.reindex(columns=_NUMBERS, fill_value=0)
        self._found.append(numbers.assign(words=codes + len(self._words)))
        self._words += [describe(*(fact[row].item() for fact in facts)) for row in example]

    def frame(self, segments: Sequence[Segment]) -> pd.DataFrame:
        pieces = pd.concat(self._found).sort_values(["journey", "start"])
        codes, segment = pieces["words"].to_numpy(), pieces["segment"].to_numpy()
        words = pd.DataFrame(self._words, columns=list(Words._fields))
        columns: dict[str, Any] = {
            "journey": pieces["journey"].to_numpy(),
            "segment": labels(segment, [each.name for each in segments]),
            "layer": labels(segment, [each.layer for each in segments]),
            "start_ns": pieces["start"].to_numpy(),
            "duration_ns": (pieces["end"] - pieces["start"]).to_numpy(),
            "state": labels(pieces["state"].to_numpy(), STATES),
            "cpu": pieces["cpu"].to_numpy(),
            "own": words.pop("own").to_numpy(bool)[codes],
        }
        columns |= {name: labels(codes, words[name].tolist()) for name in map(str, words)}
        columns["activity"] = labels(pieces["activity"].to_numpy(), [each.word for each in Activity])
        return pd.DataFrame(columns | {name: pieces[name].to_numpy(float) for name in ("exits", "exit_ns")})
