"""Order statistics and histograms.

Values are compared as keys: unsigned integers in the same order, from which the values come back.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ndfold.ir import dtypes
from ndfold.ir.dtypes import C128, F32, F64, I64, NARROW, U32, U64, DType, is_exact
from ndfold.ir.functions import equal, isnan, widened
from ndfold.ir.node import Expr, bitcast, cast, const, require, where
from ndfold.ir.ops import LibraryName
from ndfold.reductions.declaration import LibraryOp, State, Tile, library_call
from ndfold.reductions.quantile_methods import rank_of


def key_bits(dtype: DType) -> int:
    """How many bits a key has. A narrow float is keyed by the leading bits of its float32."""
    if dtype in NARROW:
        return 9 + max(dtypes.precision(dtype) - 1, 1)
    return 8 * dtype.itemsize


def key_of(x: Expr) -> Expr:
    """The key of each value. -0.0 has the key of 0.0, and NaN has any key."""
    bits = key_bits(x.dtype)
    wide, half = U64 if bits > 32 else U32, 1 << (bits - 1)
    if is_exact(x.dtype):
        return cast(x, wide) + const(half if x.dtype.kind == "i" else 0, wide)
    x = widened(x)
    size = bitcast(abs(x), wide) >> (8 * wide.itemsize - bits)
    return where(x < 0, half - size, half + size)


def value_of(key: Expr, dtype: DType) -> Expr:
    bits = key_bits(dtype)
    wide, half = U64 if bits > 32 else U32, 1 << (bits - 1)
    key = cast(key, wide)
    if is_exact(dtype):
        return cast(key - const(half if dtype.kind == "i" else 0, wide), dtype)
    size = where(key < half, half - key, key - half) << (8 * wide.itemsize - bits)
    magnitude = bitcast(size, F64 if bits > 32 else F32)
    return where(key < half, -magnitude, magnitude)


def no_value(dtype: DType) -> Expr:
    """The quantile of nothing. Integers have no NaN, so their slices are checked for that afterwards."""
    return const(0 if is_exact(dtype) else float("nan"), dtype)


def masked_key(x: Expr, mask: Expr | None) -> Expr:
    """Keys that put NaN, and what does not count, last."""
    key, last = key_of(x), (1 << key_bits(x.dtype)) - 1
    key = key if mask is None else where(mask, key, last)
    return key if is_exact(x.dtype) else where(isnan(x), last, key)


def merit_of(x: Expr, largest: bool) -> Expr:
    """Keys that are greatest for the largest values, or for the smallest. NaN has the least."""
    key = key_of(x) if largest else ~key_of(x)
    return key if is_exact(x.dtype) else where(isnan(x), 0, key)


def value_of_merit(key: Expr, dtype: DType, largest: bool) -> Expr:
    value = value_of(key if largest else ~key, dtype)
    return value if is_exact(dtype) else where(equal(key, 0), float("nan"), value)


def _nans(tile: Tile, x: Expr) -> Expr:
    return const(0, I64) if is_exact(x.dtype) else tile.count(isnan(x))


def _last_is_nan(tile: Tile, x: Expr, shift: int = 0) -> bool:
    """Whether a key whose bits from `shift` up are all set can only be a NaN's.

    The greatest key then shows whether there is a NaN, which saves the read that would count them.
    """
    if is_exact(x.dtype) or tile.mask is not None:
        return False
    # The key of infinity starts with as many set bits as a float has for its sign and exponent.
    return key_bits(x.dtype) - shift > (12 if x.dtype == F64 else 9)


def _located(bins: Expr, rank: Expr) -> list[Expr]:
    """The bin that holds `rank`, and the rank within that bin."""
    return library_call(LibraryName.LOCATE, [bins, rank], [I64, I64], across=True, folds="across")


@dataclass(frozen=True)
class Select(LibraryOp):
    """The keys just below and above each quantile, in one pass, for slices that fit in a block.

    Siblings that differ in `wanted` share one state. The `count` is 0 where there is a NaN.
    """

    name, takes_complex, trailing, whole_slices = "quantile", False, 1, True
    wanted: Literal["low", "high", "count"]
    method: str

    def fold(self, tile: Tile, x: Expr, fraction: Expr) -> State:
        key, count = masked_key(x, tile.mask), tile.count()
        ranks = [rank_of(self.method, fraction, upper, count) for upper in (0, 1)]
        if _last_is_nan(tile, x):
            low, high, greatest = library_call(LibraryName.SELECT, [key, *ranks, count - 1], [key.dtype] * 3)
            has_nan = equal(greatest, (1 << key_bits(x.dtype)) - 1)
        else:
            low, high = library_call(LibraryName.SELECT, [key, *ranks], [key.dtype] * 2)
            has_nan = _nans(tile, x) > 0
        return State(low=low, high=high, count=where(has_nan, 0, count))

    def finish(self, state: State) -> Expr:
        found: Expr = getattr(state, self.wanted)
        return found

    def result_dtype(self, dtype: DType) -> DType:
        return I64 if self.wanted == "count" else U64 if key_bits(dtype) > 32 else U32


@dataclass(frozen=True)
class FirstDigit(LibraryOp):
    """The first pass of a radix selection: it counts the keys' bits from `shift` up, in bins.

    It gives the leading bits of each wanted key, and that key's rank among those which share them.
    """

    name, takes_complex, trailing, counts = "quantile", False, 2, True
    wanted: Literal["key", "rank", "count"]
    method: str
    shift: int

    def fold(self, tile: Tile, x: Expr, fraction: Expr, upper: Expr) -> State:
        key = masked_key(x, tile.mask)
        [bins] = library_call(LibraryName.TALLY, [key >> self.shift, const(0, key.dtype)], [I64], across=True)
        sums = State(bins=bins, count=tile.count())
        if not _last_is_nan(tile, x, self.shift):
            sums.nans = _nans(tile, x)
        return State(sums=sums, fraction=fraction, upper=upper, dtype=x.dtype)

    def merge(self, a: State, b: State) -> State:
        return State(**{**vars(a), "sums": a.sums + b.sums})

    def finish(self, state: State) -> Expr:
        bins, count = state.sums.bins, state.sums.count
        if self.wanted == "count" and hasattr(state.sums, "nans"):
            return where(state.sums.nans > 0, 0, count)
        if self.wanted == "count":
            last = (1 << (key_bits(state.dtype) - self.shift)) - 1
            return where(equal(_located(bins, count - 1)[0], last), 0, count)
        rank = rank_of(self.method, state.fraction, state.upper, count)
        digit, rank = _located(bins, rank)
        return rank if self.wanted == "rank" else digit

    def result_dtype(self, dtype: DType) -> DType:
        return U64 if self.wanted == "key" else I64


@dataclass(frozen=True)
class NextDigit(FirstDigit):
    """A later pass, which counts `bits` more among the keys that start with `known`."""

    bits: int

    def fold(self, tile: Tile, x: Expr, known: Expr, rank: Expr) -> State:
        key = masked_key(x, tile.mask)
        base = cast(known << self.bits, key.dtype)
        [bins] = library_call(LibraryName.TALLY, [key >> self.shift, base], [I64], across=True)
        return State(sums=bins, base=base, rank=rank)

    def finish(self, state: State) -> Expr:
        digit, rank = _located(state.sums, state.rank)
        return rank if self.wanted == "rank" else cast(state.base, U64) + cast(digit, U64)


@dataclass(frozen=True)
class TopK(LibraryOp):
    """The keys or the positions of the best values along one axis."""

    name, takes_complex, trailing, keeps_best = "top_k", False, 1, True
    largest: bool
    positions: bool

    def fold(self, tile: Tile, x: Expr) -> State:
        key = merit_of(x, self.largest)
        keys, positions = library_call(LibraryName.TOP, [key], [key.dtype, I64], across=True)
        return State(keys=keys, positions=positions, dtype=x.dtype)

    def merge(self, a: State, b: State) -> State:
        given = [a.keys, a.positions, b.keys, b.positions]
        keys, positions = library_call(
            LibraryName.MERGE_TOP, given, [a.keys.dtype, I64], across=True, folds=None
        )
        return State(keys=keys, positions=positions)

    def finish(self, state: State) -> Expr:
        if self.positions:
            return state.positions  # type: ignore[no-any-return]
        return value_of_merit(state.keys, state.dtype, self.largest)

    def result_dtype(self, dtype: DType) -> DType:
        return I64 if self.positions else dtype


@dataclass(frozen=True)
class Distinct(LibraryOp):
    """As many of one slice's least distinct values as the last axis holds, or their counts; then zeros."""

    name, trailing = "unique", 1
    gives_counts: bool

    def fold(self, tile: Tile, x: Expr) -> State:
        values, counts = library_call(LibraryName.DISTINCT, [x], [x.dtype, I64], across=True)
        return State(values=values, counts=counts)

    def merge(self, a: State, b: State) -> State:
        given, parts = [a.values, a.counts, b.values, b.counts], [a.values.dtype, I64]
        values, counts = library_call(LibraryName.MERGE_DISTINCT, given, parts, across=True, folds=None)
        return State(values=values, counts=counts)

    def finish(self, state: State) -> Expr:
        found: Expr = state.counts if self.gives_counts else state.values
        return found

    def result_dtype(self, dtype: DType) -> DType:
        return I64 if self.gives_counts else dtype


@dataclass(frozen=True)
class Histogram(LibraryOp):
    """Counts or weights in many uneven bins, whose left edges lie along the last axis.

    To count those by sorting is several times quicker than to search for each label. `dtype` is the result's.
    """

    name, takes_complex, trailing = "histogram", False, 1
    dtype: DType

    def fold(self, tile: Tile, x: Expr, left: Expr, last: Expr, *weights: Expr) -> Expr:
        wide = self.dtype if is_exact(self.dtype) else C128 if self.dtype.kind == "c" else F64
        counted = const(True, dtypes.BOOL) if tile.mask is None else tile.mask
        given = [x, left, last, counted, *(cast(weight, wide) for weight in weights)]
        return library_call(LibraryName.HISTOGRAM, given, [wide], across=True)[0]

    def finish(self, state: Expr) -> Expr:
        return state

    def result_dtype(self, dtype: DType) -> DType:
        return self.dtype


class TakeAlongAxis(LibraryOp):
    """The value at a position along the reduced axis."""

    name = "take_along_axis"

    def fold(self, tile: Tile, x: Expr, index: Expr) -> State:
        value, found = library_call(LibraryName.TAKE, [x, index], [x.dtype, dtypes.BOOL])
        return State(value=value, found=found)

    def merge(self, a: State, b: State) -> State:
        return State(value=where(a.found, a.value, b.value), found=a.found | b.found)

    def finish(self, state: State) -> Expr:
        return require(state.found, state.value, IndexError, "take_along_axis: an index is out of bounds.")

    def result_dtype(self, dtype: DType) -> DType:
        return dtype
