"""Elementwise maths on 256 MiB from a file. Most jobs end in a maximum along rows.

The peers take a memory map of the same file. Both times include opening, and making the result.
"""

from functools import partial

import numpy as np
from scipy.special import erf, expit

import ndfold as nf
from benchmarks import breadth_sides
from benchmarks.breadth_sides import GIBIBYTES, by_dask
from benchmarks.data import row_blocks


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def gelu_by_products(x):
    """A peer's quickest spelling: NumPy's ``x**3`` is a general power, and slow where `x` is negative."""
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * (x * x * x))))


def job(path, function, peers_function=None, whole=False):
    def finished(function, x):
        return function(x) if whole else function(x).max(axis=1)

    theirs = partial(finished, peers_function or function)

    def by_numpy():
        x = np.load(path, mmap_mode="r")
        return theirs(x) if whole else np.concatenate([theirs(block) for block in row_blocks(x)])

    peers = {"NumPy": by_numpy, "dask.array": partial(by_dask, theirs, [path])}
    return lambda: finished(function, nf.open(path)).compute(), peers


def jobs(data):
    """Our call and the peers', by the job's name. The runner compares their results."""
    positive = data.matrix(GIBIBYTES)
    signed = breadth_sides.signed(data)
    doubles = data.derived("signed-float64", positive, lambda x: 8 * x[::2].astype("f8") - 4)
    integers = data.derived("int32", positive, lambda x: (2e9 * x - 1e9).astype("i4"))
    longs = data.derived("int64", positive, lambda x: (2e18 * x[::2] - 1e18).astype("i8"))
    complexes = data.derived("complex64", positive, lambda x: x.view("c8"))
    return {
        "GELU by tanh": job(signed, gelu, gelu_by_products),
        "GELU by tanh, whole result": job(signed, gelu, gelu_by_products, whole=True),
        "GELU by erf": job(signed, lambda x: 0.5 * x * (1 + erf(x * 0.5**0.5))),
        "SiLU by expit": job(signed, lambda x: x * expit(x), lambda x: x / (1 + np.exp(-x))),
        "cube": job(signed, lambda x: x**3, lambda x: x * x * x),
        "power of 2.2": job(positive, lambda x: x**2.2),
        "tanh": job(signed, np.tanh),
        "expm1": job(signed, np.expm1),
        "sin": job(signed, np.sin),
        "cos of float64": job(doubles, np.cos),
        "int32 // 7": job(integers, lambda x: x // 7),
        "int32 % 1000003": job(integers, lambda x: x % 1000003, lambda x: x - x // 1000003 * 1000003),
        "int64 % 1000003": job(longs, lambda x: x % 1000003, lambda x: x - x // 1000003 * 1000003),
        "complex abs": job(complexes, abs),
        "complex power spectrum": job(complexes, lambda z: (z * z.conj()).real),
        "complex arithmetic, whole result": job(complexes, lambda z: (z * z + 1j) / (z + 2), whole=True),
    }
