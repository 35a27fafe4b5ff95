"""ND4J's sixteen conditions."""

import math

import numpy as np
import pytest
from reductions.oracles import BF16

import ndfold as nf

# In the order of ND4J's modes. Python compares integers and floats exactly.
DEFINITIONS = {
    "eps_eq": lambda x, c, eps: x == c or abs(x - c) <= eps,
    "eps_ne": lambda x, c, eps: abs(x - c) > eps,
    "lt": lambda x, c, _: x < c,
    "gt": lambda x, c, _: x > c,
    "le": lambda x, c, _: x <= c,
    "ge": lambda x, c, _: x >= c,
    "abs_lt": lambda x, c, _: abs(x) < c,
    "abs_gt": lambda x, c, _: abs(x) > c,
    "inf": lambda x, *_: math.isinf(x),
    "nan": lambda x, *_: math.isnan(x),
    "eq": lambda x, c, _: x == c,
    "ne": lambda x, c, _: x != c,
    "abs_ge": lambda x, c, _: abs(x) >= c,
    "abs_le": lambda x, c, _: abs(x) <= c,
    "finite": lambda x, *_: math.isfinite(x),
    "not_finite": lambda x, *_: not math.isfinite(x),
}
FLOATS = [2.5, np.nan, -np.inf, -3, -2, -0.0, 1.5, 2, 1.25, np.inf, 2, 3, np.nan]


@pytest.mark.parametrize(
    ("dtype", "values", "compared"),
    [
        *((dtype, FLOATS, [2, np.inf, np.nan]) for dtype in ("float16", BF16, "float32", "float64")),
        ("int8", [-128, 127, 2, -2, 0, 3, 2], [2, -128, 128, 2.5, -1000]),
        ("uint64", [0, 2**64 - 1, 2**64 - 2, 2], [2, -1, 2**64 - 1]),
        ("int64", [-(2**63), 2**63 - 1, 2**60, 2**60 + 1], [2**60, 2**63]),
        ("bool", [False, True, True, False], [1, 2, True]),
    ],
    ids=lambda given: "" if isinstance(given, list) else str(given),
)
def test_every_condition(backend, dtype, values, compared):
    x = nf.asarray(np.array(values, dtype), chunks=3)
    for value in compared:
        lazy, answers = {}, {}
        for mode, (name, holds) in enumerate(DEFINITIONS.items()):
            hits = [i for i, v in enumerate(values) if holds(v, value, 0.5)]
            answers[name] = (len(hits), min(hits, default=-1), max(hits, default=-1))
            lazy[name] = (
                x.match_condition(mode, value, 0.5),
                x.first_index(name, value, 0.5),
                x.last_index(name, value, 0.5),
            )
        assert nf.compute(lazy)[0] == answers, value


@pytest.mark.parametrize("dtype", ["float16", BF16, "float32", "float64"], ids=str)
@pytest.mark.parametrize("value", [0.1, 1e10, 1000.25])
def test_a_number_is_either_within_eps_or_not(backend, dtype, value):
    x = nf.asarray(np.array([0.1, np.inf, 1000, 0], dtype))
    near, far = nf.compute(x.match_condition("eps_eq", value), x.match_condition("eps_ne", value))
    assert near + far == 4


def test_the_value_may_be_an_array(backend):
    x = np.array([[1, 5, np.nan], [4, 2, 9]])
    np.testing.assert_array_equal(nf.match_condition(x, "gt", [[2], [3]], axis=1).compute(), [1, 2])
    np.testing.assert_array_equal(nf.match_condition(x, "ne", 5, axis=1, skipna=True).compute(), [1, 3])


@pytest.mark.parametrize("condition", ["greater", 16, -1, None, 2.0, True])
def test_an_unknown_condition_is_refused(no_compute, condition):
    with pytest.raises(ValueError, match="Unknown condition"):
        nf.match_condition([1], condition, 1)


def test_a_comparison_needs_a_value_and_an_order(no_compute):
    with pytest.raises(ValueError, match="needs a value"):
        nf.first_index([1], "gt")
    with pytest.raises(TypeError, match="not defined for complex"):
        nf.first_index([1j], "gt", 0)
