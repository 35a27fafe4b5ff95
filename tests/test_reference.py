"""docs/reference.md has every public name, and is what the docstrings now give."""

import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import ndfold as nf

generator = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_reference.py")))


def test_the_page_is_current():
    stale = generator.PAGE.read_text(encoding="utf-8") != generator.page()
    assert not stale, "docs/reference.md is out of date. Run: python docs/make_reference.py"


def test_every_public_name_is_listed():
    names = {name for name, value in vars(nf).items() if not inspect.ismodule(value)}
    names |= {*dir(nf.Array), *nf.linalg.__all__, *nf.fft.__all__}
    listed = {"Array", *re.findall(r"`(?:\w+\.)?(\w+)[(`]", generator.page())}
    assert not {name for name in names - listed if not name.startswith("_")}


def test_a_public_name_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(nf.nearest, "__doc__", None)
    with pytest.raises(ValueError, match="nearest is public, and has no docstring"):
        generator.page()
