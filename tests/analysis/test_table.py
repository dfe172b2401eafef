# SPDX-License-Identifier: MIT
"""The analysis and the modules mean the same by their numbers and names."""

import re

import pytest

from tests.support.install import TOP
from timecapsule.analysis.formats import records
from timecapsule.analysis.formats.points import TABLE, Point, Trait, parse_table
from timecapsule.sources import SOURCE

ABI = (SOURCE / "kmod/abi.h").read_text()
POINTS = (SOURCE / "kmod/points.h").read_text()


@pytest.mark.parametrize(("prefix", "ours"), [("TC_RECORD_", records.Type), ("TC_NAME_", records.Name)])
def test_enums(prefix, ours):
    (members,) = re.findall(rf"{{\s*({prefix}\w+ = 1,[^}}]*)", ABI)
    assert dict(enumerate(re.findall(rf"{prefix}(\w+)", members), 1)) == {each: each.name for each in ours}


def test_the_flags_of_a_leg():
    theirs = {name: int(bit, 16) for name, bit in re.findall(r"TC_LEG_(\w+)\s+(0x\w+)", ABI)}
    assert theirs == {flag.name: flag for flag in records.Flag}


def test_every_row_is_read_and_has_a_number_of_its_own():
    numbers = [int(number) for number in re.findall(r"\bX\((\d+),", POINTS)]
    assert [row.number for row in TABLE.values()] == numbers
    assert len(set(numbers)) == len(numbers)
    assert set(Point) <= set(TABLE)


def test_a_row_may_span_lines():
    (row,) = parse_table('\tX(9, A, "a.b", FINE, handover, node, wire, \\\n\t  TURN(3), NIC, EXIT)').values()
    assert (row.name, row.across, row.turn, row.traits) == ("a.b", "wire", 3, Trait.NIC | Trait.EXIT)


def test_only_the_table_spells_a_point_s_name():
    quoted = re.compile("|".join(f'"{re.escape(name)}"' for name in TABLE))
    files = (SOURCE.parent / "analysis").rglob("*.py")
    assert {path.name for path in files if quoted.search(path.read_text())} == {"points.py", "synthetic.py"}


def test_the_docs_name_every_point_of_a_packet():
    text = (TOP / "docs/points.md").read_text()
    assert [name for name, row in TABLE.items() if row.kind != "event" and f"`{name}`" not in text] == []
