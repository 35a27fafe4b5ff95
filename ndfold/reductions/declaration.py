"""What a reduction declares, and how a declaration becomes three programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

from ndfold.ir import dtypes
from ndfold.ir.attributes import DeclaredLibraryPart, FoldPart, LibraryPart, Search
from ndfold.ir.dtypes import BOOL, F64, I32, I64, DType
from ndfold.ir.folds import FOLDS
from ndfold.ir.functions import equal, maximum
from ndfold.ir.indexing import Axes
from ndfold.ir.node import Expr, cast, const, node, where
from ndfold.ir.ops import FoldName, LibraryName, Op
from ndfold.ir.program import Instruction, Program, arguments, flatten, rebuild


class State(SimpleNamespace):
    """Named fields: expressions, nested states, or plain values that every tile shares."""

    def __add__(self, other: Any) -> Any:
        return type(self)(**{name: f + getattr(other, name) for name, f in vars(self).items()})


@dataclass(frozen=True)
class Tile:
    """The part of one slice that lies in one block. Its folds skip what `mask` excludes."""

    mask: Expr | None
    precise: bool  # the result has 64 bits, so float64 alone is not twice its precision
    vast: bool = False  # a whole slice has 2**63 elements or more, so counts are floats
    stepwise: bool = False  # states will merge a few elements at a time, so their rounding errors add up

    @property
    def position(self) -> Expr:
        """Each element's flat C-order index within the whole slice."""
        return node(Op.POSITION, (), I64)

    def fold(self, name: FoldName, *parts: Expr) -> list[Expr]:
        """A primitive fold (see `ir.folds`) of a value given by its parts."""
        if self.mask is not None:
            neutral = zip(parts, FOLDS[name].identity(parts[0].dtype), strict=True)
            parts = tuple(where(self.mask, x, const(value, x.dtype)) for x, value in neutral)
        return [node(Op.FOLD, parts, x.dtype, FoldPart(name, frozenset(), i)) for i, x in enumerate(parts)]

    def total(self, x: Expr) -> Expr:
        return self.fold(FoldName.SUM, x)[0]

    def centre(self, x: Expr) -> Expr:
        """The mean of `x`, a float64, or where that saves a loop, a value within 4 deviations of the mean.

        The mean of a sixteenth of the values is that near, whichever they are.
        """
        if self.precise or self.stepwise or self.mask is not None:
            return self.total(x) / maximum(self.count(), 1)
        # Unlike a constant 1, this one varies as `x` does, so the same fused loop counts it.
        [total] = self.fold(FoldName.SAMPLE, x)
        [count] = self.fold(FoldName.SAMPLE, cast(equal(x, x), F64))
        return total / maximum(count, 1)

    def largest(self, x: Expr) -> Expr:
        return self.fold(FoldName.MAX, x)[0]

    def smallest(self, x: Expr) -> Expr:
        return self.fold(FoldName.MIN, x)[0]

    def count(self, condition: Expr | None = None) -> Expr:
        """How many elements meet `condition`, or how many there are."""
        if condition is None and self.mask is None:
            return cast(node(Op.SIZE, (), I64), F64 if self.vast else I64)
        # A tile has fewer than 2**31 elements, and narrower lanes count faster.
        return cast(
            self.total(const(1, I32) if condition is None else cast(condition, I32)),
            F64 if self.vast else I64,
        )


@dataclass(frozen=True)
class Reduction:
    """A reduction. Subclasses are frozen dataclasses whose fields are its parameters.

    The law: ``merge(fold(a), fold(b))`` finishes as ``fold(a and b)`` does, up to rounding, in
    either order, also when a mask leaves `a` or `b` empty.
    """

    name: ClassVar[str]
    takes_complex: ClassVar[bool] = True
    needs_elements: ClassVar[bool] = False  # an axis of length 0 is an error

    def fold(self, tile: Tile, *inputs: Any, **_: Any) -> Any:
        """The state of one tile. A fold may use the result of an earlier one."""
        raise NotImplementedError

    def merge(self, a: Any, b: Any) -> Any:
        """The state of two tiles together. By default, states add."""
        return a + b

    def finish(self, state: Any) -> Expr:
        """The result, which is then cast to `result_dtype`."""
        raise NotImplementedError

    def result_dtype(self, dtype: DType) -> DType:
        """The result's dtype, given the first input's. By default it is a real float."""
        return dtypes.real(dtypes.floating(dtype))


class LibraryOp(Reduction):
    """A reduction by `library_call`. Its inputs are broadcast to a shape that no tile ever fills."""

    trailing: ClassVar[int] = 0  # axes of ranks or bins, which come last and are never cut
    counts: ClassVar[bool] = False  # only its state has the last axis, and its result has length 1 there
    walks: ClassVar[bool] = False  # the last axis is one of data, so work grows with its length
    whole_slices: ClassVar[bool] = False  # its states cannot be merged, so a block must hold whole slices
    keeps_best: ClassVar[bool] = False  # a merge sorts its ranks, so a block should fold many times as many

    def whole_axes(self, reduced: Sequence[int]) -> Sequence[int]:
        """Those of the `reduced` axes that blocks must not cut."""
        return reduced if self.whole_slices else ()


class Segmented(LibraryOp):
    """A reduction into groups, which lie along the last axis. Its state is made of `SEGMENT`s."""

    trailing = 1


def library_call(
    name: LibraryName,
    args: Sequence[Expr],
    parts: Sequence[DType],
    across: bool = False,
    folds: Literal["slice", "across"] | None = "slice",
    search: Search | None = None,
) -> list[Expr]:
    """The parts of an operation of `backends.library`. It may work `across` the reduction's last axis."""
    return [
        node(Op.LIBRARY, tuple(args), dtype, DeclaredLibraryPart(name, folds, across, i, search))
        for i, dtype in enumerate(parts)
    ]


class Traced(NamedTuple):
    """A declaration's three programs, for given input dtypes. States are flat lists of fields."""

    fold: Program
    merge: Program
    finish: Program

    @property
    def positional(self) -> bool:
        return any(instruction.op is Op.POSITION for instruction in self.fold.instructions)

    def placed(self, axes: Axes, last: Axes) -> Traced:
        """These programs, whose segments and library operations fold `axes` and work across `last`."""

        def with_axes(i: Instruction) -> Instruction:
            if i.op is Op.SEGMENT:
                return i._replace(attr=i.attr._replace(axes=axes, across=last))
            if i.op is not Op.LIBRARY:
                return i
            name, folds, across, part, search = i.attr
            folded = {"slice": axes, "across": last, None: frozenset()}[folds]
            return i._replace(attr=LibraryPart(name, folded, last if across else frozenset(), part, search))

        programs = (tuple(map(with_axes, p.instructions)) for p in self)
        return Traced(*(Program(code, p.results) for code, p in zip(programs, self, strict=True)))

    def folded(self, inputs: Sequence[Expr], axes: Axes, position: Expr) -> list[Expr]:
        """The fields of the state of lowered `inputs`, folded along `axes`."""

        def bind(instruction: Instruction, args: list[Expr]) -> Expr:
            if instruction.op is Op.POSITION:
                return position
            if instruction.op is Op.SIZE:
                instruction = instruction._replace(attr=axes)
            elif instruction.op is Op.FOLD:
                instruction = instruction._replace(attr=instruction.attr._replace(axes=axes))
            return rebuild(instruction, args)

        return self.fold.call(inputs, bind)

    def merged(self, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return self.merge.call([*a, *b], rebuild)

    def finished(self, fields: Sequence[Expr]) -> Expr:
        return self.finish.call(fields, rebuild)[0]


def traced(reduce: Expr, vast: bool = False, stepwise: bool = False) -> Traced:
    """The programs of a `REDUCE` node. `Tile` explains the flags."""
    reduction, masked = reduce.attr.reduction, reduce.attr.masked
    inputs = reduce.args[:-1] if masked else reduce.args
    return traced_for(reduction, tuple(x.dtype for x in inputs), masked, vast, stepwise)


@lru_cache(maxsize=4096)
def traced_for(
    reduction: Reduction, given: tuple[DType, ...], masked: bool, vast: bool = False, stepwise: bool = False
) -> Traced:
    *inputs, mask = arguments([*given, BOOL])
    precise = dtypes.real(dtypes.floating(given[0])) == F64
    state = reduction.fold(Tile(mask if masked else None, precise, vast, stepwise), *inputs)
    fields = list(_fields(state))
    types = [field.dtype for field in fields]
    a = _refilled(state, iter(arguments(types)))
    b = _refilled(state, iter(arguments(types, len(types))))
    merged = [cast(x, t) for x, t in zip(_fields(reduction.merge(a, b)), types, strict=True)]
    result = cast(reduction.finish(a), reduction.result_dtype(given[0]))
    return Traced(flatten(fields), flatten(merged), flatten([result]))


def _fields(state: Any) -> Iterator[Expr]:
    if isinstance(state, Expr):
        yield state
    elif isinstance(state, State):
        for name in sorted(vars(state)):
            yield from _fields(getattr(state, name))
    elif isinstance(state, list):
        for part in state:
            yield from _fields(part)


def _refilled(state: Any, fields: Iterator[Expr]) -> Any:
    """A state like `state`, whose expressions are taken from `fields`."""
    if isinstance(state, Expr):
        return next(fields)
    if isinstance(state, State):
        return type(state)(**{k: _refilled(getattr(state, k), fields) for k in sorted(vars(state))})
    return [_refilled(part, fields) for part in state] if isinstance(state, list) else state
