"""Everyday jobs of many kinds, each against the fastest of its peers, with the results compared."""

from importlib import import_module
from statistics import geometric_mean

import numpy as np
import scipy.sparse

from benchmarks.measuring import Target, best, fastest, timed, without_result

# Each has a module, whose `jobs` gives our call and the peers' calls by the name of the job.
FAMILIES = (
    "statistics",
    "losses",
    "maths",
    "windows",
    "shapes",
    "selection",
    "order",
    "algebra",
    "sparse",
    "recipes",
    "small",
    "xarray",
    "commands",
)
RUNS = 3
PAUSE = 0.05  # in seconds, before each run: the threads of BLAS spin after a call
PATIENCE = 10  # seconds; a job that takes longer is run only once
TOLERANCE = 1e-3  # of the largest value. The peers mostly stay in float32
CHECKED_AT_ONCE = 2**16  # elements. Temporaries that stay in the cache make the comparison quick


def check(ours, theirs, name):
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            check(*pair, name)
    elif scipy.sparse.issparse(ours):
        assert abs(ours - theirs).max() <= TOLERANCE * abs(theirs).max(), name
    else:
        ours, theirs = np.ravel(ours), np.ravel(theirs)
        assert ours.shape == theirs.shape, name
        bound = 0 if ours.dtype.kind in "biu" else TOLERANCE * np.nanmax(abs(theirs))
        for start in range(0, len(ours), CHECKED_AT_ONCE):
            a, b = ours[start : start + CHECKED_AT_ONCE], theirs[start : start + CHECKED_AT_ONCE]
            is_near = np.array_equal(a, b) or (bound and np.allclose(a, b, 0, bound, equal_nan=True))
            assert is_near, f"{name}: {a} is not {b}"


def ratio(name, ours, peers, bound=None):
    """The fastest peer's time over ours. A `bound` is a name, and a call of the work that no side avoids."""
    peer = fastest(peers)
    own, result = timed(ours)
    check(result, peers[peer](), name)
    del result
    if own < PATIENCE:
        (own, _), (theirs, _) = best(
            *map(without_result, (ours, peers[peer])), runs=RUNS, pause=PAUSE, are_warm=True
        )
    else:
        [(theirs, _)] = best(without_result(peers[peer]), runs=RUNS, pause=PAUSE, are_warm=True)
    floor = (
        f"; {bound[0]} alone {best(bound[1], runs=RUNS, pause=PAUSE, are_warm=True)[0][0]:.4f}"
        if bound
        else ""
    )
    print(f"{name:<44}{own:8.4f}{theirs:8.4f}{theirs / own:7.3g}x  {peer}{floor}", flush=True)
    return theirs / own


def run(data, families=FAMILIES):
    print(f"warm page cache, best of {RUNS}, seconds")
    print(f"{'':<44}{'ndfold':>8}{'peer':>8}{'ratio':>8}")
    ratios = []
    for family in families:
        jobs = import_module(f"benchmarks.breadth_{family}").jobs(data)
        found = [ratio(name, *sides) for name, sides in jobs.items()]
        print(f"{f'-- {family}, geometric mean of {len(found)}':<60}{geometric_mean(found):7.3g}x\n")
        ratios += found
    return [
        Target(f"{len(ratios)} everyday jobs, geometric mean", geometric_mean(ratios), "at least", 2.5, "x"),
        Target(f"{len(ratios)} everyday jobs, worst", min(ratios), "at least", 0.8, "x"),
    ]
