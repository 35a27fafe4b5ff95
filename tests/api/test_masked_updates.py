import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.array import assigning, masked_updates

UPDATES = [
    "x[x > 2] *= 2",
    "m = y < 0; x[m] = x[m] * y[m] + 0.5",
    "m = x > 0; x[m] -= x[m][0] + y[2, 3]",
    "x[x[:, 0] > 0] -= 1",
    "x[1:][y[1:] > 0] = -y[1:][y[1:] > 0]",
    "m = x > 0; old = x[m]; x += 1; x[m] = old",
]
WITH_POSITIONS = [
    "m = x > 0; x[m] = x[m][::-1]",
    "m = x > 0; x[m] -= x[m].max()",
    "m = y >= 0; x[m] = 2 ** y[m]",
    "x[x > 0] = y[x[::-1] > 0]",
    "x[:, x[0] > 0] *= 2",
    "x[x > 99] *= 2",
]


@pytest.mark.parametrize("shape", [(6, 5), (300, 400)])
@pytest.mark.parametrize("statement", UPDATES + WITH_POSITIONS)
def test_as_numpy(statement, shape, monkeypatch):
    x, y = np.random.default_rng(0).integers(-9, 9, (2, *shape))
    lazy = {"x": nf.asarray(x, copy=True), "y": nf.asarray(y, copy=True)}
    if statement in UPDATES:
        monkeypatch.delattr(assigning, "FEW_POSITIONS")
    exec(statement, lazy)
    exec(statement, {"x": x, "y": y})
    assert_array_equal(lazy["x"].compute(), x, strict=True)


def test_nothing_outlives_its_selection():
    x = nf.arange(10**5)
    gc.collect()
    before = len(masked_updates._ORIGINS)
    assert x[x > 5].shape and x[:9][x[:9] >= 0].shape
    gc.collect()
    assert len(masked_updates._ORIGINS) == before
