# SPDX-License-Identifier: MIT
"""A page in a real browser, which must have nothing to complain of and nothing to fetch."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def opened(path):
    chromium = shutil.which("chromium")
    assert chromium, "run scripts/setup --tests"
    with sync_playwright() as playwright:
        browser, events = playwright.chromium.launch(executable_path=chromium), []
        page = browser.new_page(viewport={"width": 1100, "height": 900})
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(path.as_uri())
        yield page
        seen = [str(event) for event in events if not str(event).startswith("data:")]
        assert seen == [path.as_uri()], seen
