import re
import shutil

import pytest

import ndfold as nf

HOSTILE = "<img src=x onerror=document.title='taken'>&amp;\".npy"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE = 120_000  # milliseconds


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if found is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET, timeout=PATIENCE)


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        opened.set_default_timeout(PATIENCE)
        yield opened


def test_the_page_follows_a_computation_and_keeps_its_names_as_text(site, table, held, page):
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{site.url}/ndfold")
    page.get_by_text("Nothing is running").wait_for()

    with held(table(HOSTILE).logsumexp().compute) as computing:
        card = page.locator("#running article", has_text=re.compile(r"logsumexp[12] of \d+ tasks"))
        text = card.text_content()
    computing.result()
    assert HOSTILE in text and "GB/s" in text

    page.get_by_text("Nothing is running").wait_for()
    cells = page.locator("#recent tr:first-child td").all_text_contents()
    assert cells[:5] == ["done", "logsumexp", HOSTILE, "logsumexp", "16.0 MiB"]
    page.locator("#workers tr", has_text=re.compile("llvm.*CPU")).first.wait_for()
    assert page.locator("#workers tr").count() == 2
    assert page.title() == "ndfold" and page.locator("img").count() == 0
    assert not problems
    assert all(url.startswith(f"{site.url}/ndfold") for url in requests)


def test_the_page_works_under_a_prefix_in_both_themes_and_notices_a_lost_scheduler(small_cluster, page):
    with small_cluster("/team/dask") as (client, site):
        nf.arange(5).var().compute(scheduler=client)
        page.goto(f"{site.url}/ndfold/")
        page.locator("#recent tr", has_text="var").wait_for()
        assert page.url == f"{site.url}/ndfold"
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
    page.get_by_text("disconnected").wait_for()
