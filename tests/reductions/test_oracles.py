"""Every reduction against its definition."""

from inspect import signature

import numpy as np
import pytest
from reductions.comparing import calls, check, defined_for, random_values
from reductions.oracles import DTYPES, ENTROPIES, NEED_ELEMENTS, ORACLES, PAIRS, REAL_ONLY

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS

F32, F64 = np.dtype("float32"), np.dtype("float64")


def test_every_reduction_has_an_oracle():
    assert set(ORACLES) == set(REDUCTIONS)


def test_every_reduction_is_a_function_and_a_method():
    for name, function in REDUCTIONS.items():
        assert getattr(nf, name) is function
        assert getattr(nf.Array, name).__doc__ == function.__doc__
        assert [*signature(getattr(nf.Array, name)).parameters][1:] == [*signature(function).parameters][1:]


@pytest.mark.parametrize("seed", range(len(DTYPES) + 3))
def test_random_cases(backend, seed):
    rng, dtype = np.random.default_rng(seed), [*DTYPES, F32, F32, F64][seed]
    shape = tuple(rng.permutation([rng.integers(15, 38), *rng.integers(2, 4, seed % 3)]).tolist())
    x, y = (np.asarray(random_values(rng, shape, dtype), order=rng.choice(["C", "F"])) for _ in range(2))
    axes = [int(a - len(shape) * rng.integers(2)) for a in rng.permutation(len(shape))]
    options = {
        "axis": [None, axes[0], axes[-1], tuple(axes[:2])][rng.integers(4)],
        "keepdims": bool(rng.integers(2)),
        "chunks": tuple(int(rng.integers(n // 3, n)) + 1 for n in shape) if seed % 4 else None,
    }
    if rng.random() < 0.5:
        options["where"] = rng.random(shape[rng.integers(len(shape)) :]) < 0.6
    if dtype.kind not in "biu" and seed % 2:
        x[rng.random(shape) < 0.1], y[rng.random(shape) < 0.1], options["skipna"] = np.nan, np.nan, True
    check(calls(defined_for(dtype), rng), x, y, **options)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("skipna", [False, True])
def test_every_short_slice_of_special_values(backend, dtype, skipna):
    special = np.array([np.nan, np.inf, -np.inf, 0, 0.5, -2], dtype)
    x = np.stack(np.meshgrid(*[special] * 3), axis=-1).reshape(-1, 3)
    y = np.random.default_rng(0).choice(special, x.shape, p=[0.04, 0.04, 0.04, 0.08, 0.4, 0.4])
    wanted = [*calls(REDUCTIONS), ("entropy", {"normalize": True}), ("bias", {"mean": 1})]
    check(wanted, x, y, axis=1, chunks=(-1, 2), skipna=skipna)


def test_every_ragged_length(backend):
    rng = np.random.default_rng(1)
    for length in range(1, 50):
        # All below zero and none in a vector's padding, so a lane that leaks in shows.
        x = (-1 - rng.random((2, length))).astype(F32)
        for axis in (0, 1):
            check(["sum", "max", "argmax", "absmin", "prod", "var", "logsumexp"], x, axis=axis)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("normalize", [False, True])
def test_entropies_of_probabilities(backend, dtype, normalize):
    x = np.random.default_rng(2).dirichlet([0.3] * 37, 5).astype(dtype)
    x[:, ::5] = 0
    check(sorted(ENTROPIES), x, axis=1, chunks=(5, 20), normalize=normalize)


def test_rank_zero_and_no_axes(backend):
    check(calls(REDUCTIONS), np.array(0.25, F32), np.array(-3, F32))
    check(calls(REDUCTIONS), np.array([0.25, -2, 0], F32), np.array([1, -2, 3], F32), axis=())


@pytest.mark.parametrize(("shape", "axis"), [((0,), None), ((3, 0), 1), ((0, 3), 1)])
def test_empty_arrays(backend, shape, axis):
    x = np.empty(shape, F32)
    check(calls(name for name in REDUCTIONS if name not in NEED_ELEMENTS or shape[-1]), x, x, axis=axis)


@pytest.mark.parametrize("name", sorted(NEED_ELEMENTS))
def test_an_extreme_of_an_empty_axis_is_refused(no_compute, name):
    with pytest.raises(ValueError, match=f"{name} of an empty axis"):
        REDUCTIONS[name](np.empty((3, 0)), axis=1)


@pytest.mark.parametrize("name", sorted(REAL_ONLY))
def test_complex_input_is_refused_where_it_has_no_meaning(no_compute, name):
    with pytest.raises(TypeError, match=f"{name} is not defined for complex128"):
        REDUCTIONS[name](*[[1j]] * (1 + (name in PAIRS)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis": 2}, ValueError, "axis"),
        ({"axis": (0, -2)}, ValueError, "axis"),
        ({"where": [1, 0, 1]}, TypeError, "where must be a boolean"),
        ({"where": [True, False]}, ValueError, "where has shape"),
    ],
)
def test_bad_arguments_are_named(no_compute, arguments, error, message):
    for name, parameters in calls(REDUCTIONS):
        with pytest.raises(error, match=f"(?i){message}"):
            REDUCTIONS[name](*[np.ones((2, 3))] * (1 + (name in PAIRS)), **parameters, **arguments)


def test_default_axes(no_compute):
    for name, parameters in calls(REDUCTIONS):
        result = REDUCTIONS[name](*[np.ones((2, 3))] * (1 + (name in PAIRS)), **parameters)
        assert result.shape == ((2,) if name == "vecdot" else ())
