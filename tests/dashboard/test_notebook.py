from dataclasses import replace
from xml.etree import ElementTree

import pytest

import ndfold as nf
from ndfold.plan.planner import Planner

HOSTILE = "<img src=x onerror=alert(1)>&amp;.npy"


def rows(shown):
    table = ElementTree.fromstring(shown._repr_html_())
    assert {element.tag for element in table.iter()} == {"table", "thead", "tbody", "tr", "th", "td"}
    return [(name.text, value.text) for name, value in table.find("tbody")]


def test_an_array_shows_its_sources_as_text_and_plans_nothing(table, monkeypatch):
    x, y = table(HOSTILE), table("y.npy")
    monkeypatch.setattr(Planner, "plan", lambda *_: pytest.fail("something was planned"))
    assert rows((x - y.mean(axis=0) * x)[:256]) == [
        ("shape", "(256, 1024)"),
        ("dtype", "float32"),
        ("size", "1.00 MiB"),
        ("sources", HOSTILE),
        (None, "y.npy"),
    ]


def test_a_long_list_of_sources_is_cut_short(tmp_path):
    for number in range(11):
        nf.save(nf.arange(2), tmp_path / f"{number}.npy")
    assert rows(sum(map(nf.open, tmp_path.glob("*.npy"))))[-1] == (None, "and 3 more")


def test_a_plan_shows_the_lines_of_its_text(table, no_compute):
    x = table()
    plan = replace((x - x.mean(axis=0)).norm2().explain(), refusal=f"{HOSTILE} is too large")
    shown = [f"{name or ''} {text}".split() for name, text in rows(plan)]
    assert shown == [line.split() for line in repr(plan).splitlines()]
    assert rows(plan)[-1] == ("refused", f"{HOSTILE} is too large")
