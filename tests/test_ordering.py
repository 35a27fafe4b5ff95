"""Ordering a list of positions."""

import numpy as np
import pytest

from ndfold.ordering import stable_order


@pytest.mark.parametrize("count", [0, 7, 1023, 1024, 2**15, 2**15 + 1])
@pytest.mark.parametrize(("dtype", "stop"), [("i4", 9), ("i4", 2**31), ("i8", 2**53), ("i8", 2**63)])
def test_it_is_numpys_stable_order(count, dtype, stop):
    positions = np.random.default_rng(0).integers(0, stop, count, dtype)
    np.testing.assert_array_equal(stable_order(positions), positions.argsort(stable=True))
