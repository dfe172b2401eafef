# SPDX-License-Identifier: MIT
"""The `timecapsule` command: registers the subcommands, and turns expected failures into one line."""

import importlib
import os
import signal
import sys
from typing import Annotated

import typer

from timecapsule.cli import commands
from timecapsule.errors import UserError

# The modules of commands/, in the order of `--help`: one node, then a cluster, then results.
COMMANDS = "doctor load unload record top init run collect calibrate report show compare export inspect lab"
ANALYSING = ("report", "show", "compare", "export")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"timecapsule {version('timecapsule')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Follow packets from VM to VM, and show where their time went."""


def build_app(only: str | None = None) -> typer.Typer:
    """Register every subcommand, or just `only` if there is one of that name, which starts faster."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
    app.callback()(_root)
    names = COMMANDS.split()
    for name in [only] if only in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def _fail(message: str) -> None:
    print(f"timecapsule: {message}", file=sys.stderr)
    sys.exit(1)


def main() -> None:
    if sys.platform == "win32":
        _fail("Windows is not supported; use WSL, in which all of it works as on Linux")
    # A plain `kill` or a closed terminal unwinds like Ctrl-C, so that nodes are put back.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    name = sys.argv[1] if len(sys.argv) > 1 else None
    if name in ANALYSING:
        from timecapsule.analysis.runtime import dedicate

        dedicate()
    try:
        build_app(name)(prog_name="timecapsule")
    except UserError as error:
        _fail(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SystemExit as exit_:
        if exit_.code == 128 + signal.SIGINT:
            print("timecapsule: interrupted", file=sys.stderr)
        raise


if __name__ == "__main__":
    main()
