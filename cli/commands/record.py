# SPDX-License-Identifier: MIT
"""`timecapsule record`: becomes the recorder, with the same arguments."""

import os
import signal
import sys

# The recorder parses its own arguments, --help too.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def command() -> None:
    """Record this node's stamps into a capture: [OPTION...] [FILTER] [-- COMMAND]."""
    from timecapsule.cli.node.builds import recorder_program

    program = recorder_program()
    # Python ignores these, and a recorded command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # From sys.argv, since the parser drops the "--" that comes before a command.
    os.execv(program, [program.name, *sys.argv[sys.argv.index("record") + 1 :]])
