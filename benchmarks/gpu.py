"""Measure ndfold on one GPU against its targets. The exit status is 1 if any is missed."""

import argparse
import importlib
import sys
from functools import partial

import dask
import dask.array as da
import numpy as np

import ndfold as nf
from benchmarks.measuring import RUNS, Target, best
from benchmarks.reductions import ten_statistics
from ndfold.backends.discovery import named

COLUMNS = 2**14
DEVICE_BYTES = 15 * 2**29  # under 2**31 elements, so that the peers can index with 32 bits
HOST_BYTES = 2**32
PEER_COPIES = 6  # of the data, which the peers' temporaries may take
PEER_CHUNKS = 16
PEER_TOLERANCE = 1e-3  # they accumulate in float32


def norm2(xp, x):
    return xp.sqrt((x * x).sum())


def entropy(xp, x):
    return -(x * xp.log(x)).sum()


def logsumexp(xp, x):
    peak = x.max()
    return peak + xp.log(xp.exp(x - peak).sum())


def peer_statistics(xp, x):
    size = abs(x)
    extremes = x.min(), x.max(), size.max(), size.min()
    return x.sum(), *extremes, size.sum(), norm2(xp, x), entropy(xp, x), logsumexp(xp, x), (x > 0.5).sum()


# ndfold's expression, and the peers' in terms of an array library.
JOBS = {
    "sum": (nf.sum, lambda xp, x: x.sum()),
    "norm2": (nf.norm2, norm2),
    "entropy": (nf.entropy, entropy),
    "logsumexp": (nf.logsumexp, logsumexp),
    "ten statistics": (ten_statistics, peer_statistics),
}


def numbers(results):
    """Fetching them waits for the device."""
    return [result.item() for result in (results if isinstance(results, tuple) else (results,))]


def fetched(function, *args):
    return numbers(function(*args))


def with_ndfold(job, data):
    return numbers(*nf.compute(job(nf.asarray(data))))


def peers(data):
    """By name, a function that turns a job into a call."""
    chunked = da.from_array(data, (-(-len(data) // PEER_CHUNKS), -1), name=False, asarray=False)
    found = {
        "CuPy": lambda job: partial(fetched, job, np, data),  # NumPy's functions hand its arrays to CuPy
        "dask.array": lambda job: partial(fetched, lambda: dask.compute(job(np, chunked))[0]),
    }
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        print("torch.compile is left out: PyTorch is not installed")
        return found
    if not torch.cuda.is_available():
        print("torch.compile is left out: this PyTorch cannot use the GPU")
        return found
    tensor = torch.from_dlpack(data)
    return found | {"torch.compile": lambda job: partial(fetched, torch.compile(job), torch, tensor)}


def filled(empty, nbytes):
    """A float32 matrix of values above 0, so that the peers' logarithms are finite."""
    data = empty((max(int(nbytes) // (4 * COLUMNS), 1), COLUMNS), np.float32)
    nf.store(nf.random(data.shape, seed=0, dtype=np.float32) + 2**-20, data)
    return data


def copy_rate(cupy, copy, nbytes):
    def finished():
        copy()
        cupy.cuda.Device().synchronize()

    [(seconds, _)] = best(finished)
    return nbytes / seconds


def on_the_device(cupy, scale):
    data = filled(cupy.empty, min(scale * DEVICE_BYTES, cupy.cuda.Device().mem_info[0] / PEER_COPIES))
    bandwidth = copy_rate(cupy, partial(np.copyto, cupy.empty(data.shape, data.dtype), data), 2 * data.nbytes)
    print(
        f"{data.nbytes / 2**20:,.0f} MiB on the device; a copy reads and writes {bandwidth / 1e9:,.1f} GB/s"
    )
    others, targets = peers(data), []
    print(f"{'milliseconds':<16}", *(f"{name:>14}" for name in ("ndfold", *others)))
    for name, (ours, theirs) in JOBS.items():
        runs = best(partial(with_ndfold, ours, data), *(call_of(theirs) for call_of in others.values()))
        (seconds, cupy_seconds, *_), (result, *answers) = zip(*runs, strict=True)
        for peer, answer in zip(others, answers, strict=True):
            np.testing.assert_allclose(
                result, answer, PEER_TOLERANCE, equal_nan=False, err_msg=f"{peer} {name}"
            )
        print(f"{name:<16}", *(f"{1000 * taken:14.2f}" for taken, _ in runs), flush=True)
        if name == "ten statistics":
            targets.append(Target(f"{name}, speed over CuPy", cupy_seconds / seconds, "at least", 5, "x"))
        else:
            share = 100 * data.nbytes / seconds / bandwidth
            targets.append(Target(f"{name}, share of the device's bandwidth", share, "at least", 85, "%"))
    return targets


def from_the_host(cupy, scale):
    data = filled(np.empty, min(scale * HOST_BYTES, cupy.cuda.Device().mem_info[0] / 2))
    pinned = importlib.import_module("cupyx").empty_pinned(data.shape, data.dtype)
    pinned[...] = data
    rate = copy_rate(cupy, partial(cupy.empty(data.shape, data.dtype).set, pinned), data.nbytes)
    [(seconds, result)] = best(partial(with_ndfold, nf.sum, data))
    np.testing.assert_allclose(result, data.sum(dtype=np.float64), 1e-6)
    print(
        f"{data.nbytes / 2**20:,.0f} MiB in ordinary host memory: "
        f"summed at {data.nbytes / seconds / 1e9:,.1f} GB/s; a pinned copy moves {rate / 1e9:,.1f} GB/s"
    )
    share = 100 * data.nbytes / seconds / rate
    return [Target("sum from host memory, share of the pinned copy rate", share, "at least", 80, "%")]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each size, for a quick trial")
    scale = parser.parse_args().scale
    if not scale > 0:
        parser.error("--scale must be above 0")
    if obstacle := named("cuda").obstacle():
        parser.error(f"the cuda backend cannot run: {obstacle}")
    cupy = importlib.import_module("cupy")
    print(f"{named('cuda').device()}, best of {RUNS}; ndfold's times include planning")
    with nf.options(backend="cuda", progress=False):
        targets = on_the_device(cupy, scale)
        cupy.get_default_memory_pool().free_all_blocks()
        targets += from_the_host(cupy, scale)
    print("\n== targets, set for an H100 at scale 1", *targets, sep="\n")
    return 0 if all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
