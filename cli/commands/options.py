# SPDX-License-Identifier: MIT
"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Ssh = Annotated[
    str | None, typer.Option("--ssh", metavar="DESTINATION", help="Work on that node instead of this one.")
]
SshConfig = Annotated[
    Path | None, typer.Option("--ssh-config", "-F", metavar="FILE", help="OpenSSH's configuration file.")
]
Modules = Annotated[
    Path | None, typer.Option("--modules", metavar="DIR", help="Modules built elsewhere: DIR/RELEASE/*.ko.")
]


def _option(name: str, metavar: str, help_: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help_, rich_help_panel="Selection")


Sources = Annotated[list[Path], typer.Argument(metavar="RUN", help="A run's folder, or capture files.")]
Flow = Annotated[str | None, _option("--flow", "WORDS", "Flows with this protocol, address and port.")]
Way = Annotated[
    str | None, _option("--direction", "FROM:TO", "From one node to another; either may be empty.")
]
Since = Annotated[
    str | None, _option("--from", "TIME", "Sent this long after the recording began, as in 2.5s.")
]
Until = Annotated[str | None, _option("--to", "TIME", "Sent before this time.")]
MinLatency = Annotated[str | None, _option("--min-latency", "DURATION", "At least this slow, as in 500us.")]
Method = Annotated[Literal["auto", "paper"], typer.Option(help="How to calibrate the clocks.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Text = Annotated[bool, typer.Option("--text", help="Print 72-column plain text, for a mailing list.")]
Anonymize = Annotated[bool, typer.Option("--anonymize", help="Replace addresses and names.")]
