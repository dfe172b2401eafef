# SPDX-License-Identifier: MIT
"""`timecapsule record`: becomes the recorder, with the same arguments, or runs it on another node."""

import argparse
import os
import signal
import sys
from pathlib import Path

from timecapsule.errors import UserError

# The recorder parses its own arguments, --help too.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
OWN_HELP = """Options of `timecapsule record` alone:
  --ssh DESTINATION        record on that node, loading the modules if needed, and fetch the capture
  -F FILE, --modules DIR   with --ssh: OpenSSH's configuration, and modules built elsewhere
"""


def _over_ssh(options: list[str], command: list[str]) -> int:
    from timecapsule.cli.node.recording import record
    from timecapsule.cli.node.single import shell_for

    parser = argparse.ArgumentParser(
        "timecapsule record", add_help=False, allow_abbrev=False, exit_on_error=False
    )
    for flags in ("--ssh", "--ssh-config -F", "--modules", "--output -o", "--node", "--daemon"):
        parser.add_argument(*flags.split())
    parser.add_argument("--force", action="store_true")
    try:
        given, rest = parser.parse_known_args(options)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}; see --help") from None
    if given.daemon or given.output == "-":
        raise UserError("--ssh fetches the capture when the recorder ends; leave out --daemon and -o -")
    output = Path(given.output or f"{given.node or given.ssh.rpartition('@')[2]}.tcap")
    config, modules = (Path(path) if path else None for path in (given.ssh_config, given.modules))
    named = ["--node", given.node] if given.node else []
    with shell_for(given.ssh, config) as shell:
        return record(shell, output, given.force, modules, [*named, *rest, *command])


def command() -> None:
    """Record a node's stamps into a capture: [--ssh DESTINATION] [OPTION...] [FILTER] [-- COMMAND]."""
    from timecapsule.cli.node.builds import recorder_program

    # From sys.argv, since the parser drops the "--" that comes before a command.
    words = sys.argv[sys.argv.index("record") + 1 :]
    options = words[: words.index("--")] if "--" in words else words
    if {"-h", "--help"} & set(options):
        print(OWN_HELP, flush=True)
        words = ["--help"]
    elif any(word.partition("=")[0] == "--ssh" for word in options):
        sys.exit(_over_ssh(options, words[len(options) :]))
    if sys.platform != "linux":
        raise UserError("the recorder runs only on Linux; give --ssh DESTINATION")
    program = recorder_program()
    # Python ignores these, and a recorded command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program.name, *words])
