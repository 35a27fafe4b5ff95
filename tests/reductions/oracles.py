"""Each reduction's definition on one slice, in Python integers and 300-bit mpmath numbers."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import mpmath
import numpy as np

from ndfold.api.reductions import REDUCTIONS

mp = mpmath.mp.clone()
mp.prec = 300
NAN, INF = math.nan, math.inf

BF16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("float16"), BF16, np.dtype("float32"), np.dtype("float64")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, np.dtype("complex64"), np.dtype("complex128")]

PAIRS = {"vecdot", "cosine_similarity"} | {name for name in REDUCTIONS if name.endswith("_distance")}
CONDITIONAL = {"match_condition", "first_index", "last_index"}
POSITIONS = {"argmax", "argmin", "argabsmax", "argabsmin"}
ENTROPIES = {"entropy", "shannon_entropy", "log_entropy"}
NEED_ELEMENTS = {"min", "max", "absmin"} | POSITIONS
REAL_ONLY = {"min", "max", "argmin", "argmax", "logsumexp", "softmax_entropy", *ENTROPIES}
REAL_ONLY |= {"cosine_similarity", "cosine_distance", "jaccard_distance"}


class Sized(NamedTuple):
    """A value whose error is judged against the size of its terms, rather than its own."""

    value: Any
    size: Any


def _isnan(v):
    return v != v


def _total(terms):
    return Sized(sum(terms), sum(map(abs, terms)))


def _ratio(a, b):
    return mp.mpmathify(a) / b if b else a * INF


def _mean(terms):
    return Sized(*(_ratio(part, len(terms)) for part in _total(terms)))


def _position(best, keys):
    nans = [i for i, key in enumerate(keys) if _isnan(key)]
    return nans[0] if nans else keys.index(best(keys)) if keys else None


def _extreme(best, keys, empty=NAN):
    return keys[_position(best, keys)] if keys else empty


def _magnitudes(x):
    return [abs(v) for v in x]


def _norm2(x):
    return mp.sqrt(sum(abs(v) ** 2 for v in x))


def _var(x, ddof=0):
    mean = _mean(x).value
    return mp.mpf(sum(abs(v - mean) ** 2 for v in x)) / (len(x) - ddof) if len(x) > ddof else NAN


def _bias(x, mean=None):
    if mean is None:
        return 0 if all(map(mp.isfinite, x)) else NAN
    return Sized(sum(v - mp.mpf(mean) for v in x), sum(abs(v) + abs(mean) for v in x))


def _log_mass(x):
    """The peak, and log Σ exp(x - peak), which keeps a remainder of any smallness."""
    top = _position(max, x)
    return x[top], mp.log1p(sum(mp.exp(v - x[top]) for i, v in enumerate(x) if i != top))


def _logsumexp(x):
    if not mp.isfinite(_extreme(max, x, -INF)):
        return _extreme(max, x, -INF)
    return _total(_log_mass(x))


def _softmax_entropy(x):
    if not mp.isfinite(_extreme(max, x)):
        return NAN
    peak, log_mass = _log_mass(x)
    logs = [v - peak - log_mass for v in x if v != -INF]
    return -sum(mp.exp(v) * v for v in logs)


def _entropy(x, normalize=False):
    if not all(v >= 0 for v in x):
        return Sized(NAN, NAN)
    if normalize:
        return _total([_softmax_entropy([mp.log(v) for v in x])])
    return _total([-v * mp.log(v) for v in x if v])


def _log_entropy(x, normalize=False):
    value, size = _entropy(x, normalize)
    if not value > 0:
        return -INF if value == 0 else NAN
    return Sized(mp.log(value), abs(mp.log(value)) + size / value)


def _cosine(x, y):
    return _ratio(sum(a * b for a, b in zip(x, y, strict=True)), _norm2(x) * _norm2(y))


def _differences(x, y):
    return [abs(a - b) for a, b in zip(x, y, strict=True)]


def _jaccard(x, y):
    union = _total([_extreme(max, pair) for pair in zip(x, y, strict=True)])
    value = _ratio(sum(_differences(x, y)), union.value)
    return Sized(value, abs(value) * _ratio(union.size, abs(union.value)) if value else 0)


def _hamming(x, y):
    return NAN if any(map(_isnan, x + y)) else _mean([int(a != b) for a, b in zip(x, y, strict=True)])


def _matching(x, condition, value):
    assert condition == "abs_gt", "test_conditions.py covers the others"
    return [i for i, v in enumerate(x) if abs(v) > value]


ORACLES = {
    "sum": _total,
    "prod": lambda x: Sized(math.prod(x), abs(math.prod(x)) * (1 + math.isqrt(len(x)))),
    "mean": _mean,
    "absmean": lambda x: _mean(_magnitudes(x)),
    **dict.fromkeys(("abssum", "norm1"), lambda x: _total(_magnitudes(x))),
    "norm2": _norm2,
    "bias": _bias,
    "min": lambda x: _extreme(min, x),
    "max": lambda x: _extreme(max, x),
    "absmin": lambda x: _extreme(min, _magnitudes(x)),
    **dict.fromkeys(("absmax", "normmax"), lambda x: _extreme(max, _magnitudes(x), 0)),
    "argmin": lambda x: _position(min, x),
    "argmax": lambda x: _position(max, x),
    "argabsmin": lambda x: _position(min, _magnitudes(x)),
    "argabsmax": lambda x: _position(max, _magnitudes(x)),
    "var": _var,
    "std": lambda x, ddof=0: mp.sqrt(_var(x, ddof)),
    "logsumexp": _logsumexp,
    "softmax_entropy": _softmax_entropy,
    "entropy": _entropy,
    "shannon_entropy": lambda x, normalize=False: Sized(*(v / mp.ln2 for v in _entropy(x, normalize))),
    "log_entropy": _log_entropy,
    "any": lambda x: any(v != 0 for v in x),
    "all": lambda x: all(v != 0 for v in x),
    "count_nonzero": lambda x: sum(v != 0 for v in x),
    "match_condition": lambda x, **test: len(_matching(x, **test)),
    "first_index": lambda x, **test: min(_matching(x, **test), default=None),
    "last_index": lambda x, **test: max(_matching(x, **test), default=None),
    "vecdot": lambda x, y: _total([a.conjugate() * b for a, b in zip(x, y, strict=True)]),
    "euclidean_distance": lambda x, y: _norm2(_differences(x, y)),
    "manhattan_distance": lambda x, y: _total(_differences(x, y)),
    "cosine_similarity": lambda x, y: Sized(_cosine(x, y), 1),
    "cosine_distance": lambda x, y: Sized(1 - _cosine(x, y), 1),
    "jaccard_distance": _jaccard,
    "hamming_distance": _hamming,
}


def result_dtype(name, dtype):
    exact = dtype.kind in "biu"
    floating = np.dtype("f8") if exact else np.dtype("f4") if dtype.itemsize == 2 else dtype
    real = np.empty(0, floating).real.dtype
    summed = np.dtype("u8" if dtype.kind == "u" else "i8")
    if name in {"any", "all"}:
        return np.dtype(bool)
    if name in {"count_nonzero"} | CONDITIONAL | POSITIONS:
        return np.dtype("i8")
    if name in {"min", "max"}:
        return dtype
    if name in {"absmin", "absmax", "normmax"} and exact:
        return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "i" else dtype
    if name in {"sum", "prod", "vecdot", "abssum", "norm1", "manhattan_distance"} and exact:
        return summed
    return floating if name in {"sum", "prod", "vecdot", "mean", "bias"} else real


def _numbers(values):
    if values.dtype.kind in "biu":
        return [int(v) for v in values.tolist()]
    return [mp.mpmathify(v) for v in values.astype(complex if values.dtype.kind == "c" else float).tolist()]


class Expected(NamedTuple):
    """`error` is what computing it must raise, if anything."""

    values: Any
    tolerances: Any
    error: type | None = None

    def fault(self, actual):
        """What is wrong with a result, or None."""
        if (actual.dtype, actual.shape) != (self.values.dtype, self.values.shape):
            return f"{actual.dtype}{actual.shape} is not {self.values.dtype}{self.values.shape}"
        with np.errstate(all="ignore"):
            right = (actual == self.values) | (_isnan(actual) & _isnan(self.values))
            if actual.dtype.kind in "fc":
                right |= np.isfinite(self.values) & (abs(actual - self.values) <= self.tolerances)
        wrong = ~np.asarray(right)
        return f"{np.asarray(actual)[wrong][:4]} is not {self.values[wrong][:4]}" if wrong.any() else None


def expected(name, *inputs, axis=None, keepdims=False, where=None, skipna=False, **parameters):
    shape, dtype = inputs[0].shape, result_dtype(name, inputs[0].dtype)
    axes = sorted(range(len(shape)) if axis is None else {a % len(shape) for a in np.atleast_1d(axis)})
    kept = [a for a in range(len(shape)) if a not in axes]
    mask = np.broadcast_to(True if where is None else where, shape)
    for x in inputs if skipna else ():
        mask = mask & ~_isnan(x)
    rows = math.prod(shape[a] for a in kept), math.prod(shape[a] for a in axes)
    masks, *slices = (np.transpose(x, kept + axes).reshape(rows) for x in (mask, *inputs))
    values, sizes = [], []
    for mask, *given in zip(masks, *slices, strict=True):
        value = ORACLES[name](*(_numbers(x[mask]) for x in given), **parameters)
        if name in POSITIONS | {"first_index", "last_index"}:
            value = -1 if value is None else int(np.flatnonzero(mask)[value])
        value, size = value if isinstance(value, Sized) else (value, abs(value))
        values.append(value)
        sizes.append(size)
    shape = [1 if a in axes else n for a, n in enumerate(shape) if keepdims or a in kept]
    if dtype.kind in "biu":
        if any(map(_isnan, values)):
            return Expected(None, None, ValueError)
        if dtype.kind != "b" and not all(np.iinfo(dtype).min <= v <= np.iinfo(dtype).max for v in values):
            return Expected(None, None, OverflowError)
        return Expected(np.array(values, dtype).reshape(shape), 0)
    info = ml_dtypes.finfo(dtype)
    bound = 1e-14 if info.bits == 64 else 1e-6
    if name not in ENTROPIES | {"logsumexp", "softmax_entropy"}:
        bound = 0 if name in {"min", "max"} else 4 * float(info.eps)
    tolerances = [float(size * bound) + float(info.smallest_subnormal) * bool(bound) for size in sizes]
    with np.errstate(over="ignore"):
        rounded = np.array([complex(v) if dtype.kind == "c" else float(v) for v in values]).astype(dtype)
    return Expected(rounded.reshape(shape), np.reshape(tolerances, shape))
