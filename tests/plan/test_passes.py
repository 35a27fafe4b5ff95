"""What is fused, how often data is read, and how blocks are shaped."""

import math

import numpy as np
import pytest

import ndfold as nf

pytestmark = pytest.mark.usefixtures("no_compute")


def sparse_file(path, shape, fortran=False):
    np.lib.format.open_memmap(path, "w+", "f4", shape, fortran).flush()
    return nf.open(path)


@pytest.fixture
def x(tmp_path):
    return sparse_file(tmp_path / "x.npy", (20_000, 1000))


def reads(x, *arrays):
    return nf.explain(*arrays, scheduler="threads").bytes_read / x.nbytes


def test_sibling_reductions_share_one_read(x):
    assert reads(x, x.min(), x.norm2(), x.entropy(), x.logsumexp(), (x * 2).var(), x.T.argmax()) == 1
    assert reads(x, x.sum(), x.mean(axis=0), x.max(axis=1), x.softmax()) == 1
    assert reads(x, x.max() - x.min(), x.logsumexp(axis=1).mean()) == 1


def test_a_reduction_that_joins_two_sources_joins_their_passes(x, tmp_path):
    y = sparse_file(tmp_path / "y.npy", x.shape)
    assert reads(x, x.sum(), y.sum(), nf.euclidean_distance(x, y)) == 2


def test_opening_a_file_twice_shares_the_read(x, tmp_path):
    assert reads(x, x.sum(), nf.open(tmp_path / "." / "x.npy").max()) == 1


def test_slices_that_fit_in_a_block_are_reduced_and_transformed_in_one_pass(x):
    centred = x - x.mean(axis=1)[:, None]
    for result in x.softmax(), x.T.log_softmax(axis=0), centred.norm2():
        assert len(result.explain(scheduler="threads").passes) == 1
        assert reads(x, result) == 1


def test_a_later_pass_reads_again(x):
    assert reads(x, (x - x.mean(axis=0)).norm2()) == 2
    assert reads(x, ((x - x.mean(axis=0)) / x.std(axis=0)).absmax()) == 2


def test_indexing_is_pushed_through_operations_and_reductions(x):
    assert reads(x, (nf.exp(x) + 1).T[:, ::4][:500].sum()) == 1 / 8
    assert reads(x, x.logsumexp(axis=1)[:200]) == 1 / 100
    assert reads(x, x.var(axis=0)[::-10]) == pytest.approx(1, 0.01)  # short gaps are read too


def test_an_update_in_place_reads_its_array_once(x):
    x[5:-5:3] += 1
    assert reads(x, x.sum()) == 1


def test_blocks_follow_the_order_of_the_file(tmp_path):
    x = sparse_file(tmp_path / "f.npy", (1000, 20_000), fortran=True)
    [only] = x.sum().explain(scheduler="threads").passes
    assert only.shape == (20_000, 1000) and only.block[1] == 1000


def test_a_transposed_operand_gets_long_runs_too(tmp_path):
    s = sparse_file(tmp_path / "s.npy", (8000, 8000))
    [only] = (s + s.T).sum().explain(scheduler="threads").passes
    assert min(only.block) >= 512


def test_chunks_set_the_grid():
    [only] = nf.asarray(np.ones((30, 40)), chunks=(7, -1)).sum().explain(scheduler="threads").passes
    assert only.block == (7, 40)


@pytest.mark.parametrize("seed", range(200))
def test_blocks_are_bounded_and_not_needlessly_small(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(n) for n in 10 ** rng.uniform(0.3, 4.5, rng.integers(1, 5)))
    axes = tuple(int(a) for a in np.flatnonzero(rng.random(len(shape)) < 0.5))
    with nf.options(backend="llvm", element_threshold=2**62):
        first = nf.random(shape, seed=0).max(axes).max().explain(scheduler="threads").passes[0]
    assert min(math.prod(shape), 2**17) <= math.prod(first.block) <= 2**20


def test_the_grid_is_long_where_that_saves_reading_again(x):
    centres = np.ones((16, 1, 1000), "f4")
    explained = ((x - centres) ** 2).sum(axis=2).min(axis=1).explain(scheduler="threads")
    assert explained.bytes_read < 1.01 * x.nbytes and not explained.bytes_shared
