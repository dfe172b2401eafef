# SPDX-License-Identifier: MIT
"""Usage: python -m bench [kvm] [xen] [analysis] [survey]

Measures those parts, all by default, into out/bench.json. Parts that are left out keep their figures.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench import analysis, overhead, survey
from timecapsule.errors import UserError

TOP = Path(__file__).parent.parent
OUTPUT = TOP / "out/bench.json"
PARTS = ("kvm", "xen", "analysis", "survey")


def main(parts: list[str]) -> None:
    if set(parts) - set(PARTS):
        sys.exit(__doc__)
    figures: dict[str, Any] = json.loads(OUTPUT.read_text()) if parts and OUTPUT.exists() else {}
    OUTPUT.parent.mkdir(exist_ok=True)
    for part in parts or PARTS:
        if part == "analysis":
            figures[part] = analysis.measure()
        elif part == "survey":
            figures[part] = survey.measure()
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
