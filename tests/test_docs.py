"""The examples in docstrings and in the manual run, and give what they show."""

import doctest
import re
from pathlib import Path

import dask
import numpy as np
import pytest

import ndfold as nf

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = sorted(name for name, value in vars(nf).items() if name[0] != "_" and callable(value))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"ndfold": {}}):
        yield


def run_examples(text, name):
    test = doctest.DocTestParser().get_doctest(text, {"nf": nf, "np": np}, name, name, 0)
    return doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings(name):
    public = getattr(nf, name)
    failed, attempted = run_examples(public.__doc__, name)
    assert not failed
    assert attempted or issubclass(public, Exception)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page):
    text = page.read_text(encoding="utf-8")
    assert not run_examples("\n\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), page.name).failed


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
