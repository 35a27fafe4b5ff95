"""Every reduction of a sparse array against its definition on the dense values."""

from contextlib import nullcontext

import numpy as np
import pytest
from reductions.comparing import calls, defined_for
from reductions.oracles import BF16, ENTROPIES, NEED_ELEMENTS, PAIRS, POSITIONS, expected

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS
from tests.sparse.mirrors import mirrored, never_densified

NAN, INF = np.nan, np.inf
EACH_KIND_OF_FOLD = ("sum", "prod", "max", "argmin", "any", "var")


def check(wanted, x, y=None, *, sparsely=True, where=(None, None), **options):
    """`x`, `y` and `where` are each a lazy array with its dense mirror."""
    labels, lazy, answers = [], [], []
    with never_densified() if sparsely else nullcontext():
        for call in wanted:
            name, parameters = (call, {}) if isinstance(call, str) else call
            arrays, dense = zip(*(x, y)[: 1 + (name in PAIRS)], strict=True)
            answer = expected(name, *dense, where=where[1], **options, **parameters)
            result = REDUCTIONS[name](*arrays, where=where[0], **options, **parameters)
            if answer.error:
                with pytest.raises(answer.error):
                    result.compute()
            else:
                labels.append(call)
                lazy.append(result)
                answers.append(answer)
        results = zip(labels, answers, nf.compute(*lazy), strict=True)
    faults = [f"{call}: {fault}" for call, answer, actual in results if (fault := answer.fault(actual))]
    assert not faults, "\n".join(faults)


CASES = [
    ("f8", 0, (5, 13), 1),
    ("f8", 0, (4, 9), 0),
    ("f8", 0.25, (3, 1, 4, 3), (3, 0)),
    ("f8", NAN, (4, 5), -1),
    ("f8", INF, (4, 1, 5), 2),
    ("f8", -INF, (3, 4, 3), (0, 2)),
    ("f4", 0, (41,), None),
    ("f4", -3, (3, 4, 5), None),
    ("f2", 0, (3, 5, 2), 1),
    (BF16, 2, (4, 7), 1),
    ("c16", 1 - 2j, (4, 6), 1),
    ("?", True, (5, 4), 0),
    ("i1", -128, (4, 6), 1),
    ("u8", 0, (4, 6), 1),
]


@pytest.mark.parametrize(("dtype", "fill", "shape", "axis"), CASES, ids=str)
def test_every_reduction(backend, dtype, fill, shape, axis):
    rng = np.random.default_rng(sum(shape))
    x, y = mirrored(rng, shape, dtype, fill), mirrored(rng, shape, dtype)
    names = defined_for(np.dtype(dtype))
    if backend == "llvm" and dtype != "f8":  # each dtype compiles anew, for seconds
        names = [name for name in names if name in EACH_KIND_OF_FOLD]
    check(calls(names), x, y, axis=axis, keepdims=len(shape) == 3)


@pytest.mark.parametrize("fill", [0, NAN])
def test_skipna(backend, fill):
    rng = np.random.default_rng(1)
    (x, dense), y = mirrored(rng, (5, 9), fill=fill), mirrored(rng, (5, 9))
    holed = nf.where(x > 1, NAN, x), np.where(dense > 1, NAN, dense)
    check(calls(EACH_KIND_OF_FOLD if backend == "llvm" else REDUCTIONS, rng), holed, y, axis=1, skipna=True)


@pytest.mark.parametrize("mask", ["stored", "implicit", "rows", "columns"])
def test_where(backend, mask):
    rng = np.random.default_rng(2)
    x, y = mirrored(rng, (5, 9)), mirrored(rng, (5, 9))
    rows, columns = np.array([[1], [1], [0], [1], [1]], bool), rng.random(9) < 0.6
    where = {
        "stored": (x[0] != 0, x[1] != 0),
        "implicit": (x[0] <= 0, x[1] <= 0),
        "rows": (rows, rows),
        "columns": (columns, columns),
    }[mask]
    names = ["sum", "mean", "var", "max", "argmin", "last_index", "logsumexp", "euclidean_distance"]
    check(calls(names), x, y, axis=1, where=where, sparsely=mask != "columns")


@pytest.mark.parametrize("normalize", [False, True])
def test_entropies_of_positive_values(backend, normalize):
    x, dense = mirrored(np.random.default_rng(3), (5, 30))
    check(sorted(ENTROPIES), (abs(x), abs(dense)), axis=1, normalize=normalize)


@pytest.mark.parametrize("chunks", [7, 1000])
def test_positions_in_every_pattern_of_a_short_row(backend, chunks):
    dense = np.stack(np.meshgrid(*[[-2.0, 0, 2, NAN]] * 4), axis=-1).reshape(-1, 4)
    stored = ~np.isnan(dense)  # so some zeros are stored, and tie with the implicit ones
    x = nf.coo(dense[stored], np.argwhere(stored), dense.shape, chunks=chunks), np.nan_to_num(dense)
    check(sorted(POSITIONS), x, axis=1)
    check(calls(["first_index", "last_index"]), (2 - abs(x[0]), 2 - abs(x[1])), axis=1)


@pytest.mark.parametrize("seed", range(12))
def test_random_views_and_axes(backend, seed):
    rng = np.random.default_rng(seed)
    x, dense = mirrored(rng, tuple(rng.integers(3, 6, 1 + seed % 4).tolist()), chunks=11)
    choices = [slice(None), slice(1, None), slice(None, None, -1), slice(None, None, 2), -1]
    key = (*(choices[rng.integers(4 + bool(a))] for a in range(x.ndim)), None)
    order = rng.permutation(dense[key].ndim).tolist()
    axis = tuple(a for a in range(len(order)) if rng.random() < 0.5)
    view = x[key].transpose(order), dense[key].transpose(order)
    check(calls(["sum", "var", "argmax", "last_index"]), view, axis=axis)


@pytest.mark.parametrize(("shape", "axis"), [((0,), None), ((3, 0), 1), ((0, 3), 1), ((1, 1), 0)])
def test_axes_of_length_zero_and_one(shape, axis):
    x = mirrored(np.random.default_rng(4), shape, density=1)
    names = (name for name in REDUCTIONS if name not in NEED_ELEMENTS or shape[-1])
    check(calls(names), x, x, axis=axis, sparsely=False)


@pytest.mark.parametrize("density", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_nothing_stored_and_everything_stored(backend, density, axis):
    x = mirrored(np.random.default_rng(5), (2, 6), fill=-1.5, density=density)
    check(calls(["sum", "var", "argmax", "last_index"]), x, axis=axis)


def test_describe():
    x, dense = mirrored(np.random.default_rng(6), (6, 7))
    with never_densified():
        described = nf.describe(x)
    for name, value in nf.describe(dense).items():
        assert described[name] == pytest.approx(value, rel=1e-14, nan_ok=True), name
