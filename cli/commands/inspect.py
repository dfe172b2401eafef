# SPDX-License-Identifier: MIT
"""timecapsule inspect"""

import json
from pathlib import Path
from typing import Annotated

import typer


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The kind is told from the content.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe a capture, the output of sockperf, netperf or ping, or xentrace data."""
    from timecapsule.analysis.formats.inspection import describe, outline

    facts = describe(file)
    print(json.dumps(facts, indent=2) if as_json else "\n".join(outline(facts)))
