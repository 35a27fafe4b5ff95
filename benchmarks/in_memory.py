"""The six jobs on 1 GiB in memory, against PyTorch and torch.compile."""

from functools import partial
from statistics import geometric_mean

import numpy as np

import ndfold as nf
from benchmarks.measuring import RUNS, Target, best
from benchmarks.reductions import JOBS, PEER_TOLERANCE

SPIN = 0.03  # seconds. PyTorch's threads keep the cores busy for about half of this after each call


def torch_jobs(torch):
    def entropy(x):
        return -(x * x.log()).sum()

    def ten_statistics(x):
        size, whole = x.abs(), x.logsumexp((0, 1))
        extremes = x.min(), x.max(), size.max(), size.min()
        return x.sum(), *extremes, size.sum(), norm2(x), entropy(x), whole, (x > 0.5).count_nonzero()

    def norm2(x):
        return torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=1))  # at once, it drifts by 10%

    return {
        "sum": lambda x: x.sum(),
        "norm2": norm2,
        "entropy": entropy,
        "row logsumexp": lambda x: x.logsumexp(-1),
        "column variance": lambda x: x.var(0, correction=0),
        "ten statistics": ten_statistics,
    }


def run(data):
    import torch

    values = np.load(data.matrix(1))
    tensor, ratios = torch.from_numpy(values), []
    print(f"torch {torch.__version__}, {values.nbytes / 2**20:,.0f} MiB, best of {RUNS}, seconds")
    print(f"{'':<16}{'ndfold':>8}{'torch':>9}{'compiled':>9}{'ratio':>8}")
    for name, theirs in torch_jobs(torch).items():
        ours = JOBS[name][0]
        (seconds, result), *others = best(
            lambda ours=ours: nf.compute(ours(nf.asarray(values)))[0],
            partial(theirs, tensor),
            partial(torch.compile(theirs), tensor),
            pause=SPIN,
        )
        for _, expected in others:
            np.testing.assert_allclose(result, np.asarray(expected, "f8"), 10 * PEER_TOLERANCE, err_msg=name)
        ratios.append(min(each for each, _ in others) / seconds)
        print(
            f"{name:<16}{seconds:8.3f}", *(f"{s:8.3f}" for s, _ in others), f"{ratios[-1]:6.2f}x", flush=True
        )
    return [
        Target("speed over PyTorch in memory, geometric mean", geometric_mean(ratios), "at least", 1.7, "x"),
        Target("speed over PyTorch in memory, worst job", min(ratios), "at least", 0.7, "x"),
    ]
