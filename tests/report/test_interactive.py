# SPDX-License-Identifier: MIT
"""The interactive page, used with a mouse in a real browser."""

import re

import pytest
from playwright.sync_api import expect

import timecapsule
from tests.support.browser import opened
from tests.support.kept import kept, unpack
from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.analysis.report import interactive, model
from timecapsule.analysis.summary import summarize
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.units import format_ns


def page_of(trace, folder):
    (folder / "page.html").write_bytes(interactive.render(model.build(trace, Selection()))[interactive.NAME])
    return opened(folder / "page.html")


def span(page):
    return page.evaluate("document.getElementById('plot').layout.xaxis.range")


def place(page, seconds):
    page.locator("#plot").scroll_into_view_if_needed()
    box, (first, last) = page.locator("#plot .nsewdrag").bounding_box(), span(page)
    return box["x"] + box["width"] * (seconds - first) / (last - first), box["y"] + box["height"] / 2


def zoom(page, first, last):
    page.mouse.move(*place(page, first))
    page.mouse.down()
    page.mouse.move(*place(page, last), steps=4)
    page.mouse.up()


def click(page, seconds, title):
    page.mouse.click(*place(page, seconds))
    page.wait_for_selector(f"#chosen h3:has-text('{title}')")
    return page.inner_text("#chosen")


def test_zoom_and_click_a_spike_of_a_real_run(tmp_path):
    trace = timecapsule.load(unpack(kept("long-ruleset"), tmp_path))
    journeys = trace.journeys.query("direction == 'guest-a → guest-b' and status == 'complete'")
    slowest, *others = journeys.nlargest(6, "total_ns").itertuples()
    spike = max(others, key=lambda other: abs(other.start_ns - slowest.start_ns))
    at = spike.start_ns / 1e9
    with page_of(trace, tmp_path) as page:
        page.wait_for_selector("body[data-ready]")
        page.select_option("#direction", label="guest-a → guest-b")
        page.wait_for_selector(f"#chosen h3:has-text('Journey {slowest.journey}:')")
        whole, all_of_them = span(page), page.inner_text("#shown")
        zoom(page, max(at - 0.2, whole[0] + 0.02), min(at + 0.2, whole[1] - 0.02))
        expect(page.locator("#shown")).not_to_have_text(all_of_them, timeout=30_000)
        assert span(page)[1] - span(page)[0] < 0.5
        assert int(re.match(r"\d+", page.inner_text("#shown"))[0]) < len(journeys) / 5
        said = click(page, at + 0.002, f"Journey {spike.journey}: {format_ns(spike.total_ns)}")
        segments = trace.segments[trace.segments["journey"] == spike.journey]
        assert page.locator("#chosen .fall > :first-child").all_inner_texts() == segments["segment"].tolist()
        assert format_ns(segments["duration_ns"].max()) in said and "nft_do_chain" in said
        page.click("#whole")
        assert span(page) == pytest.approx(whole)


@pytest.mark.parametrize(
    ("name", "words"),
    [("slow-handler", ["asleep", "guest-b → guest-a"]), ("mtu-blackhole", ["It was never answered"])],
)
def test_a_request_has_its_parts_and_their_journeys(tmp_path, name, words):
    trace = timecapsule.load(unpack(kept(name), tmp_path))
    (slowest,) = trace.requests.nlargest(1, "total_ns").itertuples()
    with page_of(trace, tmp_path) as page:
        page.wait_for_selector("body[data-ready]")
        said = page.inner_text("#chosen")
        assert said.startswith(f"Request {slowest.request}: {format_ns(slowest.total_ns)}")
        assert all(word in said for word in words), said
        page.set_viewport_size({"width": 420, "height": 800})
        expect(page.locator("html")).to_have_js_property("scrollWidth", 420, timeout=30_000)


def test_a_lone_spike_in_a_sampled_run_can_be_hit(tmp_path, monkeypatch):
    extra = {("host-b", "vcpu.run"): lambda trip: (trip == 12_345) * 5e6 + (trip == 777) * 2e6}
    monkeypatch.setattr(summarize, "SAMPLE", 4000)
    monkeypatch.setattr(interactive, "EXPLAINED", 50)
    trace = timecapsule.load(write_run(tmp_path, 40_000, interval_ns=10**7, extra_ns=extra))
    second = trace.round_trips.nlargest(2, "total_ns").iloc[1]
    with page_of(trace, tmp_path) as page:
        page.wait_for_selector("body[data-ready]")
        assert "of the 20,000 that were traced" in page.inner_text("#shown")
        said = click(page, second["start_ns"] / 1e9 + 0.6, f"of journey {second['request']}:")
        assert "CPU 0/KVM" in said and "runnable for 2.00 ms" in said


def test_where_the_page_goes(cli, steady, tmp_path):
    assert cli("report", steady, "--interactive", "--from", "0.1s").refused("give -o")
    assert cli("report", steady, "--interactive", "--json", "-o", tmp_path).json["journeys"]["complete"]
    assert "<script" in (tmp_path / "interactive.html").read_text()
    assert "<script" not in (tmp_path / "report.html").read_text()
