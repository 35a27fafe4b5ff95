"""Random expressions, each built beside a NumPy mirror. NDFOLD_SEEDS=2000 runs more of them.

Values are distinct integers, so a misplaced element shows and the comparison is exact.
"""

import math
import operator
import os
import random

import numpy as np
import pytest

import ndfold as nf

SEEDS = range(int(os.environ.get("NDFOLD_SEEDS", 100)))
MODULUS = 1_000_003  # keeps sums from overflowing


class Builder:
    """Each method gives a pair: a lazy array and its mirror."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.used = random.Random(seed), folder, 0

    def shape(self):
        lengths = self.rng.choices([0, 1, 2, 3, 4, 5, 7, 19], [1, 4, 6, 8, 8, 8, 6, 3], k=3)
        return tuple(lengths[: self.rng.choice([0, 1, 1, 2, 2, 2, 3, 3])])

    def source(self, shape):
        rng, size = self.rng, math.prod(shape)
        values = np.array(rng.sample(range(self.used, self.used + size), size), "i8").reshape(shape)
        self.used += size + 1
        chunks = rng.choice([None, tuple(rng.choice([2, 3, 5, -1]) for _ in shape)])
        stored = values.astype(rng.choice(["<i8", ">i8"]), order=rng.choice("CF"))
        kind = rng.choice(["memory", "reversed", "file", "generated"])
        if kind == "file":
            np.save(self.folder / f"{self.used}.npy", stored)
            return nf.open(self.folder / f"{self.used}.npy", chunks=chunks), values
        if kind == "generated":
            x = (nf.random(shape, seed=self.used) * MODULUS).astype("i8")
            with nf.options(backend="numpy"):
                return nf.asarray(x, chunks), np.asarray(x)
        if kind == "reversed" and shape:
            stored = stored[::-1].copy()[::-1]
        return nf.asarray(stored, chunks), values

    def span(self, n, length=None):
        rng = self.rng
        if length is None:
            length = rng.randint(min(n, 1) if rng.random() < 0.95 else 0, n)
        if not length:
            return slice(n, None)
        step = rng.choice([s for s in (1, 1, 2, 3, 4, 6) if s * (length - 1) < n])
        first = rng.randint(0, n - 1 - step * (length - 1))
        last = first + step * (length - 1)
        return slice(first, last + 1, step) if rng.random() < 0.7 else slice(last, first - n - 1, -step)

    def key(self, shape):
        rng = self.rng
        parts = [
            rng.choices([slice(None), self.span(n), rng.randrange(-n, n) if n else slice(0)], [2, 5, 1])[0]
            for n in shape
        ]
        if rng.random() < 0.3:
            start = rng.randint(0, len(parts))
            parts[start : start + rng.randint(0, 1)] = [...]
        if rng.random() < 0.2:
            parts.insert(rng.randint(0, len(parts)), None)
        return tuple(parts)

    def fitting(self, shape, near):
        """An operand that broadcasts to `shape`, and is often made from the pair `near`."""
        rng, (x, mirror) = self.rng, near
        if rng.random() < 0.4 or mirror.ndim != len(shape) or any(map(operator.lt, mirror.shape, shape)):
            own = tuple(n if rng.random() < 0.8 else 1 for n in shape[rng.choice([0, 0, 1]) :])
            x, mirror = self.source(own)
        else:
            key = tuple(map(self.span, mirror.shape, shape))
            x, mirror = x[key], mirror[key]
        for step in rng.choices([self.assigned, self.centred, self.combined], k=rng.choice([0, 0, 1])):
            x, mirror = step(x, np.asarray(mirror))
        return x, mirror

    def indexed(self, x, mirror):
        key = self.key(mirror.shape)
        return x[key], mirror[key]

    def transposed(self, x, mirror):
        order = self.rng.sample(range(x.ndim), x.ndim)
        return x.transpose(order), mirror.transpose(order)

    def broadcast(self, x, mirror):
        shape = [2] * (x.ndim < 3) + [3 if n == 1 else n for n in x.shape]
        return nf.broadcast_to(x, shape), np.broadcast_to(mirror, shape)

    def combined(self, x, mirror):
        y, other = self.fitting(x.shape, (x, mirror))
        return 3 * x - y, 3 * mirror - other

    def assigned(self, x, mirror):
        key = self.key(mirror.shape)
        y, other = self.fitting(mirror[key].shape, (x, mirror))
        x, mirror = x.copy(), mirror.copy()
        how = self.rng.choice(["set", "add", "add", "number"])
        if how == "add":
            x[key] += y
            mirror[key] += np.array(other)
        else:
            x[key], mirror[key] = (y, np.array(other)) if how == "set" else (-self.used, -self.used)
        return x, mirror

    def reduced(self, x, mirror, keepdims=None):
        rng = self.rng
        axis = tuple(rng.sample(range(x.ndim), min(x.ndim, rng.choice([0, 1, 1, 1, 1, 2, 3]))))
        name = rng.choice(["sum", "max", "min", "argmax"]) if mirror.size else "sum"
        if name == "argmax":
            axis = axis[0] if len(axis) == 1 else None
        how = {"axis": axis, "keepdims": keepdims or rng.random() < 0.5}
        return getattr(nf, name)(x % MODULUS, **how), getattr(np, name)(mirror % MODULUS, **how)

    def centred(self, x, mirror):
        y, other = self.reduced(x, mirror, True)
        return x - 2 * y, mirror - 2 * other

    def chain(self):
        steps = [self.indexed, self.assigned, self.centred] * 2
        steps += [self.transposed, self.broadcast, self.combined, self.reduced, self.assigned]
        made = [self.source(self.shape())]
        for step in self.rng.choices(steps, k=self.rng.randint(2, 6)):
            x, mirror = step(*made[-1])
            made.append((x, np.asarray(mirror)))
        return made


@pytest.mark.parametrize("seed", SEEDS)
def test_random_expression(backend, seed, tmp_path):
    builder = Builder(f"{backend} {seed}", tmp_path)
    made, rng = builder.chain(), builder.rng
    wanted = [made[-1], *rng.sample(made, rng.choice([0, 0, 1]))]
    with nf.options(element_threshold=rng.choice([None, 8, 64]), tad_threshold=rng.choice([1, 8])):
        results = nf.compute(*[x for x, _ in wanted])
        for got, (x, mirror) in zip(results, wanted, strict=True):
            assert (x.shape, x.dtype) == (mirror.shape, mirror.dtype)
            np.testing.assert_array_equal(got, mirror, strict=True)
        if seed % 4 == 0:
            nf.save(made[-1][0], tmp_path / "saved.npy")
            np.testing.assert_array_equal(np.load(tmp_path / "saved.npy"), made[-1][1], strict=True)
