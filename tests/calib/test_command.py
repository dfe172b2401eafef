# SPDX-License-Identifier: MIT
"""`timecapsule calibrate`, as a user runs it."""

import io
import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.cli.main import build_app
from timecapsule.errors import UserError

BASE = 1 << 63
ROWS = [f"a,b,{BASE + n * 10**6},{n * 2 * 10**6 + 40_000},=x" for n in range(50)]
ROWS += [f"b,a,{n * 2 * 10**6 + 100_000},{BASE + n * 10**6 + 70_000},007" for n in range(50)]
TEXT = "\n".join(["src,dst,tx_tsc,rx_tsc,note", *ROWS]) + "\n"
RATES = ["--hz", "a=1e9", "--hz", "b=2000000000"]


def calibrate(*arguments):
    result = CliRunner().invoke(
        build_app("calibrate"), ["calibrate", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace(",", ";").encode(),
        (TEXT.replace("tx_tsc", "TX_TSC") + ",,,,\n").encode(),
        f"\x1b[32muser@box\x1b[0m$ cat pairs.csv\n{TEXT}\n\n".encode(),
    ],
    ids=["plain", "crlf-bom", "utf-16", "semicolons", "spreadsheet", "prompt"],
)
def test_rows_come_back_unchanged_with_their_delays(tmp_path, content):
    (tmp_path / "in.csv").write_bytes(content)
    calibrate("--pairs", tmp_path / "in.csv", *RATES, "-o", tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.rsplit(",", 3)[0] for line in lines] == TEXT.splitlines()
    out = pd.read_csv(tmp_path / "out.csv")
    assert set(out["delay_ns"]) == {20_000}
    assert set(out["low_ns"]) == {0}
    assert out["high_ns"].median() == pytest.approx(40_000, abs=20)


def test_rates_may_follow_one_option_and_output_may_be_piped(tmp_path):
    (tmp_path / "in.csv").write_text(TEXT)
    assert (
        len(pd.read_csv(io.StringIO(calibrate("--pairs", tmp_path / "in.csv", "--hz", "a=1e9", "b=2e9"))))
        == 100
    )


@pytest.mark.parametrize(
    ("text", "rates", "message"),
    [
        ("", RATES, "no header"),
        ("src,dst,tx_tsc,rx_tsc\n", RATES, "no packets"),
        (TEXT.replace("dst", "to"), RATES, "called dst"),
        (TEXT + "a,b,1.2e+18,5,x\n", RATES, "row 101 has tx_tsc '1.2e"),
        (TEXT + f"a,b,5,{1 << 64},x\n", RATES, "row 101 has rx_tsc"),
        (TEXT + "a,b,5\n", RATES, "row 101 has rx_tsc"),
        (TEXT + "a,b,1,2,3,4\n", RATES, "line 102"),
        (TEXT, RATES[:2], "add --hz b=HZ"),
        (TEXT, ["--hz", "a=2.4", "--hz", "b=nan"], "cannot tick at 2.4 Hz"),
        (TEXT, ["--hz", "fast"], "not a node's TSC rate"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_bad_input_gets_one_line_and_no_output(tmp_path, text, rates, message):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(UserError, match=message) as error:
        calibrate("--pairs", tmp_path / "in.csv", *rates, "-o", tmp_path / "out.csv")
    assert "\n" not in str(error.value)
    assert not (tmp_path / "out.csv").exists()


def test_the_input_is_never_overwritten(tmp_path):
    (tmp_path / "in.csv").write_text(TEXT)
    with pytest.raises(UserError, match="that is the input"):
        calibrate("--pairs", tmp_path / "in.csv", *RATES, "-o", tmp_path / "in.csv")
    assert (tmp_path / "in.csv").read_text() == TEXT


def test_a_run(tmp_path):
    clocks = {row["node"]: row for row in json.loads(calibrate(write_run(tmp_path, 4000), "--json"))}
    assert (clocks["guest-b"]["method"], clocks["guest-b"]["peer"]) == ("exact", "host-b")
    assert clocks["host-b"]["drift_ppm"] == pytest.approx(-30, abs=0.5)
    assert calibrate(tmp_path, "--method", "paper").count("paper") == 3
