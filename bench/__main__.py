# SPDX-License-Identifier: MIT
"""Usage: python -m bench [recorder] [kvm] [xen] [analysis] [survey] [study] [page]

Measures those parts into out/bench.json: by default all but `page`, which needs the tests' browser. Parts
that are left out keep their figures.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import analysis, overhead, page, recorder, study, survey
from timecapsule.errors import UserError

TOP = Path(__file__).parent.parent
OUTPUT = TOP / "out/bench.json"
PARTS = ("recorder", "kvm", "xen", "analysis", "survey", "study")
OTHERS: dict[str, Callable[[], dict[str, Any]]] = {
    "analysis": analysis.measure,
    "survey": survey.measure,
    "study": study.measure,
    "recorder": recorder.measure,
    "page": page.measure,
}


def main(parts: list[str]) -> None:
    if set(parts) - {*PARTS, *OTHERS}:
        sys.exit(__doc__)
    figures: dict[str, Any] = json.loads(OUTPUT.read_text()) if parts and OUTPUT.exists() else {}
    OUTPUT.parent.mkdir(exist_ok=True)
    for part in parts or PARTS:
        if part in OTHERS:
            figures[part] = OTHERS[part]()
        else:
            figures.setdefault("overhead", {})[part] = overhead.measure("kvm" if part == "kvm" else "xen")
        OUTPUT.write_text(json.dumps(figures, indent=2) + "\n")
    print(OUTPUT)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"bench: {error}")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
