# SPDX-License-Identifier: MIT
"""Checks that a C file uses only those that stand before it in ORDER, which rules out any circle.

Usage: python scripts/c_order.py [TOP]

x.c and x.h count as one. To use a file is to include its header, or to name a function or variable that
it defines: a call needs no include where the declaration is elsewhere, or the files are compiled as one.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ORDER = {
    "kmod": [
        "features compat rare abi points capsule_format",  # the kernels, and the formats
        "table packet ring slots names hook",  # the ground
        "settings provider",  # what a recording was started with
        "stack late sleep busy",  # evidence of what held a packet up
        "filter sample verdict",  # choosing packets
        "histogram held",  # what a recording that is always on keeps in place of records
        "flight stamp fingerprint leg napi prelude sender stream",  # what is remembered between hooks
        "device order capsule hardware",  # devices, the capsules that may go there, and their own stamps
        "tcp fine probe socket receive lift transmit drop connection sched",  # the hooks
        "session proc main unit",  # control
    ],
    "recorder": [
        "util cpus json",  # the ground
        "btf types filter probe options",  # from the command line to a configuration
        "status rings hooks",  # talking to the modules
        "node vms network phc stamping",  # describing the node
        "block pool queue evidence histograms drain capture",  # from the rings to the file
        "main",
    ],
}

INCLUDE = re.compile(r'^#include "(\w+)\.[ch]"', re.MULTILINE)
COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\])\'', re.DOTALL)
# At a line's start: a macro such as DEFINE_MUTEX(name), or a type and one or more names.
DEFINITION = re.compile(
    r"^(?:static )?(?:DEFINE|DECLARE|LIST)_\w+\((?:.*, )?(\w+)\)"
    r"|^[a-z_][\w *]*?[ *](\w+(?:, \w+)*)(?: __read_mostly)?(?:[(\[;,]| =)",
    re.MULTILINE,
)


def shared_names(path: Path, code: str) -> Iterator[str]:
    """What the file defines and others can reach. In kmod/'s one unit, that includes its static tc_*."""
    for found in DEFINITION.finditer(code):
        names = (found[1] or found[2]).split(", ")
        if found[0].startswith("static"):
            yield from (name for name in names if name.startswith(("tc_", "__tc_")))
        elif path.suffix == ".c":
            yield from names


def faults(folder: Path, order: list[str]) -> Iterator[str]:
    texts = {path: path.read_text() for path in sorted(folder.glob("*.[ch]"))}
    if strays := {path.stem for path in texts} ^ set(order):
        yield f"{folder.name}: the files and the order disagree about {', '.join(sorted(strays))}"
        return
    codes = {path: COMMENT_OR_STRING.sub(" ", text) for path, text in texts.items()}
    # features.c is never linked.
    linked = {path: code for path, code in codes.items() if path.name != "features.c"}
    owners = {name: path.stem for path, code in linked.items() for name in shared_names(path, code)}
    for path, code in linked.items():
        later = order[order.index(path.stem) + 1 :]
        where = f"{folder.name}/{path.name}"
        for unit in INCLUDE.findall(texts[path]):
            if unit in later:
                yield f"{where}: includes {unit}, which comes later"
        for name in sorted(set(re.findall(r"\w+", code))):
            if owners.get(name) in later:
                yield f"{where}: uses {name} of {owners[name]}, which comes later"


def main() -> int:
    top = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    found = [fault for name, rows in ORDER.items() for fault in faults(top / name, " ".join(rows).split())]
    for fault in found:
        print(f"{fault}; see ORDER in scripts/c_order.py", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
