"""`numpy.partition`, `argpartition` and `lexsort`."""

import numpy as np
import pytest

import ndfold as nf
from ndfold.plan import exchanges

RNG = np.random.default_rng(0)


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(exchanges, "SHORTEST_RUN", 400)
    monkeypatch.setattr(exchanges, "USUAL_SLICE", 4)


@pytest.mark.parametrize("kth", [0, -4, 20, [1, 4], [-2, 37], [0, -1]], ids=str)
@pytest.mark.parametrize(("dtype", "axis"), [("f2", 0), ("f8", -1), ("i1", None), ("?", 0), ("c8", 1)])
def test_partitions(dtype, axis, kth):
    x = RNG.integers(-9, 9, (40, 41)).astype(dtype)
    if x.dtype.kind == "f":
        x[RNG.random(x.shape) < 0.05] = np.nan
    with nf.options(backend="numpy", prevent_unpack=True):
        lazy = nf.asarray(x, 16)
        values, places = nf.compute(np.partition(lazy, kth, axis), np.argpartition(lazy, kth, axis))
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    assert (np.moveaxis(np.sort(places, axis), axis, -1) == np.arange(x.shape[axis])).all()
    wanted = np.sort(x, axis)
    for found in values, np.take_along_axis(x, places, axis):
        np.testing.assert_array_equal(found.take(kth, axis), wanted.take(kth, axis), strict=True)
        for k in np.ravel(kth):
            for part, same in zip(np.split(found, [k], axis), np.split(wanted, [k], axis), strict=True):
                np.testing.assert_array_equal(np.sort(part, axis), same)


@pytest.mark.parametrize("function", [np.partition, np.argpartition])
@pytest.mark.parametrize(("kth", "kept"), [(5, np.s_[:5]), (-5, np.s_[-5:])])
def test_the_few_at_an_end_take_no_sort(function, kth, kept, short_runs):
    x = RNG.random(1000)
    found = function(nf.asarray(x), kth)[kept]
    assert [each.reductions for each in found.explain().passes] == [("top_k",), ()]
    np.testing.assert_array_equal(np.sort(found.compute()), np.sort(function(x, kth)[kept]))


@pytest.mark.parametrize("dtypes", ["i1 ?", "f4 i4", "f8 u1 f2 i8 i8"])
def test_a_long_lexsort(dtypes, short_runs):
    keys = [RNG.integers(-2, 2, 1000).astype(each) for each in dtypes.split()]
    np.testing.assert_array_equal(np.lexsort(tuple(map(nf.asarray, keys))).compute(), np.lexsort(keys))
