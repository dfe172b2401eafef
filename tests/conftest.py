# SPDX-License-Identifier: MIT
import json
import signal
import sys
from dataclasses import dataclass

import pytest

from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def refused(self, *words):
        return (
            self.status == 1
            and not self.out
            and self.err.count("\n") == 1
            and all(w in self.err for w in words)
        )


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["timecapsule", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Outcome(exit_.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def spiky(tmp_path_factory):
    """Generated: 1,000 round trips 1 ms apart, and every 50th request waits 300 µs for host-b's vCPU."""
    extra = {("host-b", "vcpu.run"): lambda trip: (trip % 50 == 0) * 3e5}
    return write_run(tmp_path_factory.mktemp("spiky"), 2000, interval_ns=10**6, extra_ns=extra)


@pytest.fixture(scope="session")
def steady(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("steady"), 2000, seed=1, interval_ns=10**6)
