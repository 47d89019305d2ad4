import re
import sys
from pathlib import Path

from browser import browser_page, each_width, needs_chromium, right_edge
from PIL import Image
from servers import free_port, running

import cite

HOSTILE = "<img src=x onerror=\"document.title='run'\"> **red** {{7}} ${1+1} circle" + "s" * 80


def listening(port):
    """The local addresses, in the kernel's notation, on which the port is open."""
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return {row[1] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


@needs_chromium
def test_the_page_in_a_browser(trained, shapes_root, tmp_path):
    from playwright.sync_api import expect

    port, photo = free_port(), shapes_root / "flickr30k-images/test0.jpg"
    address, elsewhere = f"http://127.0.0.1:{port}/", []

    def only_the_demo(route):
        if route.request.url.startswith(address):
            route.continue_()
        else:
            elsewhere.append(route.request.url)
            route.abort()

    command = [
        "env",
        f"TMPDIR={tmp_path}",
        sys.executable,
        "-m",
        "cite",
        "demo",
        "--port",
        port,
        "--checkpoint",
        trained[1],
    ]
    with running(command, port, tmp_path / "log"), browser_page() as page:
        assert listening(port) == {f"0100007F:{port:04X}"}
        expect.set_options(timeout=30_000)
        page.route("**/*", only_the_demo)
        page.goto(address)
        page.get_by_role("button", name="Find").click()
        expect(page.get_by_text("Choose a photo first.")).to_be_visible()

        def upload(path):
            if (clear := page.get_by_label("Clear")).count():
                clear.click()
            page.locator("input[type=file]").set_input_files(path)

        (tmp_path / "notes.jpg").write_text("no photo")
        upload(tmp_path / "notes.jpg")
        expect(page.locator(".refusal")).to_have_text(re.compile("^notes.jpg cannot be read"))
        upload(photo)
        expect(page.locator("img[src$='.jpeg']")).to_be_visible()
        page.get_by_role("button", name="Find").click()
        expect(page.get_by_text("Type a phrase to find")).to_be_visible()
        page.get_by_label("One a line").fill(HOSTILE)
        page.get_by_role("button", name="Find").click()
        (hit,) = cite.load(trained[1]).ground(photo, HOSTILE)
        for text in (HOSTILE, ", ".join(f"{value:.0f}" for value in hit.box)):
            expect(page.get_by_text(text).last).to_be_visible()
        assert page.title() == "CITE" and not page.locator("img[src=x]").count()
        expect(page.locator("img[src$='.jpeg']")).to_be_visible()
        for width in each_width(page):
            assert right_edge(page.locator(".hits td").last) <= width

        page.get_by_label("One a line").fill("")
        page.get_by_label("Caption").fill("A red circle next to a blue square")
        page.get_by_role("button", name="Find").click()
        expect(page.get_by_text("a blue square", exact=True).last).to_be_visible()
        assert list(tmp_path.glob("cite-demo-*/*/test0.jpg"))

        Image.open(photo).save(tmp_path / "phone.heic")
        upload(tmp_path / "phone.heic")
        expect(page.locator(".hits")).to_have_count(0)
        expect(page.locator("img[src$='.jpeg']")).to_be_visible()
    assert not elsewhere and not list(tmp_path.glob("cite-demo-*"))
    assert not re.search("Warning|Traceback", (tmp_path / "log").read_text())
