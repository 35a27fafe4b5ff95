"""A tour of ndfold, on a file of logits that it makes in a temporary folder."""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import ndfold as nf

VOCABULARY = 50_257  # GPT-2's
MEMORY_LIMIT = "64MiB"


@contextmanager
def step(title):
    print(f"\n== {title}")
    start = time.perf_counter()
    yield
    print(f"({time.perf_counter() - start:.2f} s)")


def tour(folder, tokens):
    logits, standardised = folder / "logits.npy", folder / "standardised.npy"

    with step("Make a file of logits, a block at a time"):
        nf.save(4 * nf.random((tokens, VOCABULARY), seed=0, dtype="float32", distribution="normal"), logits)
        x = nf.open(logits)
        print(f"{logits.stat().st_size / 2**20:.0f} MiB: {x}")

    with step("x.logsumexp(axis=-1).compute()"):
        totals = x.logsumexp(axis=-1).compute()
        first_rows = np.load(logits, mmap_mode="r")[:4].astype("float64")
        print("ndfold:", totals[:4])
        print("NumPy: ", np.logaddexp.reduce(first_rows, axis=-1).astype("float32"))

    with step("Three reductions share one read: nf.explain(...)"):
        print(nf.explain(x.logsumexp(axis=-1), x.argmax(axis=-1), x.softmax_entropy(axis=-1)))

    with step("nf.describe(x)"):
        for name, value in nf.describe(x).items():
            print(f"{name:<7}{value!s:>14}")

    with (
        step(f"Standardise each column and save, within {MEMORY_LIMIT}"),
        nf.options(memory_limit=MEMORY_LIMIT),
    ):
        nf.save((x - x.mean(axis=0)) / x.std(axis=0), standardised)
        z = nf.open(standardised)
        mean, std = nf.compute(z.mean(), z.std())
        print(f"{standardised.stat().st_size / 2**20:.0f} MiB with mean {mean:z.4f} and std {std:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1536, help="rows of logits, 196 KiB each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ndfold-demo-") as folder:
        tour(Path(folder), args.tokens)
