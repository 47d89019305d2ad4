"""Pages in Chromium, on a desk and on a phone."""

import shutil
import sys
from contextlib import contextmanager

import pytest

needs_chromium = pytest.mark.skipif(
    not shutil.which("chromium") or sys.platform != "linux", reason="needs chromium"
)


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def each_width(page):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
        yield width


def right_edge(element):
    box = element.bounding_box()
    return box["x"] + box["width"]
