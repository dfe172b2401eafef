# SPDX-License-Identifier: MIT
"""`make soak`: the long tests, in parts of at most 40 minutes.

    python -m tests.support.soak [PART... | status]

Without a name, it runs the parts that have not passed on this commit. Passes are kept in out/soak/.
"""

import re
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest"]
_DEBUG = r".*(kvm-debug|-debug\])"  # in the id of a test on the `debug` kernel
_RATE = r"findings.py::test_nine_runs.*\[({})\]"
_UNDERNEATH = "freeze|host-swap|long-ruleset|proxy-arp-delay|irq-coalescing|container-quota|clear-refs"
# Each part's tests, as a pattern for what follows `test_` in their files' names, and then their ids.
PARTS = {
    "build": r"kernels.py::test_the_modules_compile",  # first, since it fetches and builds the kernels
    "kernels": r"kernels.py::test_(quiet|a_tree)|install",
    "first-run": r"first_run|packaging",
    "journeys": r"journeys|points",
    "harm": r"payloads|order|harm|capsule_fuzz",
    "limits": r"limits|hooks|nics|always_on",
    "runs": r"experiments|failures|gone|lifetime",
    "hardware": r"hardware",
    "studies": r"studies",
    "scenarios": r"scenarios|schedulers",
    "paths": rf"paths(?!{_DEBUG})",
    "paths-debug": rf"paths{_DEBUG}",
    "stress": rf"(stress|hostile)(?!{_DEBUG})",
    "stress-debug": rf"(stress|hostile){_DEBUG}",
    "findings-cpu": _RATE.format("cpu-hog|backend-starved|softirq-starved|throttled"),
    "findings-queues": _RATE.format("colocated-bulk|bufferbloat|tap-overflow|ovs-upcalls"),
    "findings-ends": _RATE.format("slow-reader|lossy-tcp|wire-spikes|quiet"),
    "findings-rest": _RATE.format("cpu-hog-xen") + r"|findings.py::test_(a_live|two_faults|compare)",
    "stalls": r"stalls.py::test_(each_context|a_crowd|no_stacks)",
    "stalls-debug": r"stalls.py::test_stacks_are_taken_safely",
    "findings-stalls": rf"stalls.py::test_nine_runs.*\[({_UNDERNEATH})",
    "findings-inside": rf"stalls.py::test_nine_runs.*\[(?!{_UNDERNEATH})",
    "connections": r"requests.py::test_(how|a_)",
    "requests": r"requests.py::test_ten.*\[(?!nginx|redis)",
    "requests-real": r"requests.py::test_ten.*\[(nginx|redis)",
    "survival": r"survival",
}


def soak_tests():
    command = [*PYTEST, "--collect-only", "--verbosity=-1", "-m", "soak"]
    done = subprocess.run(command, cwd=TOP, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return [line for line in done.stdout.splitlines() if re.match(r"tests/\S+\.py::", line)]


def parts_of(test):
    return [part for part, pattern in PARTS.items() if re.match(rf"tests/\w+/test_(?:{pattern})", test)]


def _git(*words):
    return subprocess.check_output(["git", *words], cwd=TOP, text=True).strip()


def clean_commit():
    """The commit that is checked out, or None if the tree differs from it."""
    return None if _git("status", "--porcelain") else _git("rev-parse", "--short=12", "HEAD")


def _mark(commit, part):
    return TOP / "out/soak" / commit / part


def passed():
    commit = clean_commit()
    return [part for part in PARTS if commit and _mark(commit, part).exists()]


def run(part):
    commit = clean_commit()
    tests = [test for test in soak_tests() if part in parts_of(test)]
    good = subprocess.run([*PYTEST, "--durations=5", *tests], cwd=TOP).returncode == 0
    if commit and commit == clean_commit():
        mark = _mark(commit, part)
        mark.parent.mkdir(parents=True, exist_ok=True)
        if good:
            mark.touch()
        else:
            mark.unlink(missing_ok=True)
    return good


def main(names):
    if names == ["status"]:
        names = []
    elif not set(names) <= set(PARTS):
        sys.exit(f"soak: no such part; choose from {', '.join(PARTS)}, or status")
    elif not names:
        names = [part for part in PARTS if part not in passed()]
    failed = [part for part in names if not run(part)]
    commit, done = clean_commit(), passed()
    print(f"Soak on commit {commit}:" if commit else "The tree has uncommitted changes, so no pass counts:")
    for part in PARTS:
        print(f"  {part:16} {'FAILED' if part in failed else 'passed' if part in done else '-'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
