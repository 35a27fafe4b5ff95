import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE = 120_000  # milliseconds
MARKUP = "</title></h3><img/src=x/onerror=document.title='taken'><script>alert(1)</script>&amp;\""


@pytest.fixture
def page():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if found is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=QUIET, timeout=PATIENCE)
        opened = browser.new_page()
        opened.set_default_timeout(PATIENCE)
        yield opened


def test_the_page_puts_trouble_first_and_keeps_names_as_text(ndfold, page):
    ramp, long, file = np.arange(100.0), "long" * 5000, "<b>&lt;.safetensors"
    tensors = {
        "far": np.append(ramp, 1e4),
        "farther": np.append(ramp, -1e6),
        "one infinity": np.append(ramp, np.inf),
        "only nan": ramp * np.nan,
        **dict.fromkeys([MARKUP, "é\x1b[2J\u202e", long], ramp),
    }
    save_file(tensors, file)
    assert ndfold(f"describe {file} --html out.html").status == 0

    problems, requests, url = [], [], Path("out.html").resolve().as_uri()
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    names = page.locator("h3").all_text_contents()
    assert names[:4] == ["only nan", "one infinity", "farther", "far"]
    assert set(names[4:]) == {MARKUP, r"é\x1b[2J\u202e", long}
    assert page.locator(".flag").all_text_contents() == ["100 NaN", "1 infinity", "1 outlier", "1 outlier"]
    assert page.locator("#totals dd").all_text_contents() == ["7", "703", "2", "2"]
    assert page.locator("path.far").count() == 2
    assert page.title() == page.locator("h1").text_content() == file
    assert page.locator("img, script, link").count() == 0
    assert (problems, requests) == ([], [url])

    chart, bars = (page.locator(part).last.bounding_box() for part in ("svg", "path.bars"))
    assert bars["width"] > 0.95 * chart["width"] > 200 and bars["height"] > 0.95 * chart["height"] > 50
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert all(card.bounding_box()["height"] < 400 for card in page.locator("article").all())
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_replacing_a_page_needs_overwrite(ndfold):
    Path("out.html").write_text("old")
    refusal = "ndfold: out.html exists. To replace it, pass --overwrite.\n"
    assert ndfold("describe y.npy --html out.html") == (1, "", refusal)
    assert Path("out.html").read_text() == "old"
    assert ndfold("describe y.npy --html out.html --overwrite") == ndfold("describe y.npy")
    assert Path("out.html").read_text().endswith("</html>\n")


def test_a_failed_write_leaves_the_old_page(ndfold, monkeypatch):
    def half_written(path, text, encoding):
        path.write_bytes(text[:100].encode())
        raise OSError("No space left on device")

    Path("out.html").write_text("old")
    before = set(os.listdir())
    monkeypatch.setattr(Path, "write_text", half_written)
    assert ndfold("describe y.npy --html out.html --overwrite")[:2] == (1, "")
    assert Path("out.html").read_text() == "old" and set(os.listdir()) == before
