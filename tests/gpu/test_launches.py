"""Slices long enough to be split among threads, and the rounds that fold the splits' results."""

from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.array import expression
from ndfold.backends.cuda.launches import arrange, partial_bytes
from ndfold.backends.fused_loop import FusedLoop
from ndfold.backends.protocol import Address
from ndfold.execution.computation import Computation
from ndfold.ir.indexing import volume

ADDRESSES = defaultdict(lambda: Address(0, 0))


def fused_loops(array):
    """Each fused loop that the cuda backend would run on a block, with that block's shape."""
    for stage in Computation([expression(array)], [None], supposing="cuda").plan.stages:
        steps = stage.program.each_block.steps
        yield from ((step, stage.program.block) for step in steps if isinstance(step, FusedLoop))


def rounds(array):
    return max(len(arrange(fused_loop, block, ADDRESSES)[0]) for fused_loop, block in fused_loops(array))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "axis", "least_rounds"),
    [
        ((100_003,), None, 2),
        ((3, 20_001), 1, 2),
        ((9001, 7), 0, 3),
        ((3, 700, 5), 1, 2),
        ((90, 3, 211), (0, 2), 2),
        ((40, 3, 31, 6), (0, 2), 2),
    ],
)
def test_slices_split_over_several_rounds(backend, thread_order, shape, axis, least_rounds):
    data = np.random.default_rng(0).integers(-(2**20), 2**20, shape).astype("f4")
    x = nf.asarray(data)
    assert rounds(x.sum(axis)) >= least_rounds
    total, compensated, low, var = nf.compute(x.sum(axis), x.astype("f8").sum(axis), x.min(axis), x.var(axis))
    exact = data.sum(axis, "i8")
    assert_array_equal(total, exact.astype("f4"))
    assert_array_equal(compensated, exact)
    assert_array_equal(low, data.min(axis))
    assert_allclose(var, data.var(axis, "f8"), rtol=2**-23)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_one_slice_over_three_rounds(backend):
    data = np.random.default_rng(0).integers(0, 2**16, 2**23, "i4")
    x = nf.asarray(data).astype("f4").sum()
    assert rounds(x) == 3
    assert x.compute() == np.float32(data.sum())


def test_the_bytes_planned_for_splits_cover_every_block():
    rng, split = np.random.default_rng(0), 0
    for _ in range(150):
        rank = int(rng.integers(1, 5))
        shape = tuple(int(2 ** (27 * share)) + 1 for share in rng.dirichlet([0.7] * rank))
        axis = tuple(a for a in range(rank) if rng.random() < 0.6) or (0,)
        x = nf.random(shape, seed=0).astype(rng.choice(["f2", "f4", "f8"]))
        for fused_loop, block in fused_loops(rng.choice([nf.sum, nf.prod, nf.var])(x, axis)):
            short = [tuple(int(rng.choice([1, n, rng.integers(n) + 1])) for n in block) for _ in range(8)]
            for lengths in block, *short:
                calls, used = arrange(fused_loop, lengths, ADDRESSES)
                assert used <= partial_bytes(fused_loop, block), (block, lengths, axis)
                assert volume(lengths, fused_loop.axes) < 2**31
                assert all(call.threads < 2**31 for call in calls)
                split += used > 0
    assert split > 300


def test_bits_do_not_depend_on_thresholds_or_threads(backend):
    x = nf.asarray(np.random.default_rng(0).lognormal(0, 1, (120, 301)), chunks=(50, 128))
    results, seen = [x.var(), x.prod(axis=0), x.logsumexp(axis=1)], set()
    for elements, slices, workers in [(10**9, 8, 1), (1, 10**6, 2), (9000, 1, 3)]:
        with nf.options(element_threshold=elements, tad_threshold=slices):
            seen.add(b"".join(result.tobytes() for result in nf.compute(*results, num_workers=workers)))
    assert len(seen) == 1
