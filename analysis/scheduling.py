# SPDX-License-Identifier: MIT
"""Who kept a packet waiting."""

import pandas as pd


class XenTraces:
    def __init__(self, nodes: object) -> None:
        self.warnings: list[str] = []


def explain_waits(source: object, groups: object, xen: object) -> pd.DataFrame:
    names = "journey segment layer node start_ns duration_ns thread kind state culprit own cpu detail"
    return pd.DataFrame(columns=names.split())
