"""The rules of each level of the intermediate form, and a check of them that the tests run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum

from ndfold.ir import attributes
from ndfold.ir.dtypes import BOOL, DType
from ndfold.ir.node import Expr
from ndfold.ir.ops import ELEMENTWISE, UFUNCS, WALKS, FoldName, LibraryName, Op, signature
from ndfold.ir.program import Instruction
from ndfold.ir.rewriting import nodes

_NOTHING = type(None)
_EVERYWHERE = dict.fromkeys(ELEMENTWISE, _NOTHING) | {Op.REQUIRE: attributes.Failure, Op.CONST: bytes}
_WALKS = dict.fromkeys(WALKS, attributes.Walk)
_IN_A_DOMAIN = _WALKS | {Op.SCALAR: bytes, Op.INDEX: attributes.Affine}
_IN_A_BLOCK = {Op.SIZE: frozenset, Op.FOLD: attributes.FoldPart, Op.LIBRARY: attributes.LibraryPart}


class Level(Enum):
    """The ops of each level beside the elementwise ones, each with the type of its attribute."""

    ARRAY = _IN_A_DOMAIN | {
        Op.SOURCE: object,  # a `Stored`, which this package does not know
        Op.VIEW: tuple,  # an `IndexMap` into its argument
        Op.UPDATE: tuple,  # an `IndexMap` from the assigned value into the array
        Op.REDUCE: attributes.Reduce,
        Op.CONCAT: int,  # the axis
        Op.REGROUP: attributes.Regroup,
        Op.WINDOWS: attributes.Windows,
        Op.COMPRESS: int,  # the length of a run
        Op.STITCH: attributes.Windows,
        Op.INSERT: _NOTHING,
        Op.LOOKUP: bool,  # whether the index is a vector that ascends
        Op.WHOLE: int,  # the axis
        Op.LIBRARY: attributes.LibraryPart,  # it folds nothing, and walks `across` an axis
        Op.GRID: tuple,  # the block's shape
        Op.DENSE: _NOTHING,
        Op.MATERIALIZE: tuple | None,  # if it is exchanged, the order of its axes
        Op.MERGE: attributes.Merge,
    }
    FORMULA = _IN_A_DOMAIN | _IN_A_BLOCK | {Op.LOAD: attributes.Load}
    PROGRAM = (
        _IN_A_DOMAIN
        | _IN_A_BLOCK
        | dict.fromkeys([Op.READ, Op.OUTPUT, Op.KEEP], attributes.Slot)
        | {Op.STATE: attributes.StateField}
    )
    KERNEL = _WALKS | dict.fromkeys([Op.TILE, Op.COUNTER, Op.PARAMETER], int) | {Op.FOLD: attributes.FoldPart}


def verify(roots: Iterable[Expr], level: Level) -> None:
    """Raise `ValueError` unless the expressions are well formed at `level`."""
    for x in nodes(*roots):
        _check_node(x, x.args, level)
        if level is not Level.ARRAY:
            _require(not x.shape, x, "has a shape")
        elif x.op is Op.VIEW:
            _check_view(x)
        elif x.op in ELEMENTWISE or x.op in (*WALKS, Op.WHOLE, Op.GRID, Op.DENSE, Op.MATERIALIZE):
            _require(all(arg.shape == x.shape for arg in x.args), x, "has arguments of another shape")


def verify_instructions(code: Sequence[Instruction], level: Level) -> None:
    """Raise `ValueError` unless a program, or the body of a kernel, is well formed at `level`."""
    for n, instruction in enumerate(code):
        _require(all(0 <= arg < n for arg in instruction.args), instruction, "uses a later value")
        _check_node(instruction, [code[arg] for arg in instruction.args], level)


def _check_node(x: Expr | Instruction, args: Sequence[Expr | Instruction], level: Level) -> None:
    expected = (_EVERYWHERE | level.value).get(x.op) if isinstance(x.op, Op) else None
    if expected is None:
        raise ValueError(f"{x.op!r} is not an op of the {level.name.lower()} level.")
    name = getattr(expected, "__name__", expected)
    _require(isinstance(x.attr, expected), x, f"has an attribute that is not of type {name}")
    takes = tuple(arg.dtype for arg in args)
    if x.op in UFUNCS:
        _require(_is_signature(x.op, takes, x.dtype), x, "has dtypes that its ufunc does not")
    elif x.op is Op.WHERE:
        _require(takes == (BOOL, x.dtype, x.dtype), x, "does not choose between values of its dtype")
    elif x.op is Op.FOLD:
        _require(isinstance(x.attr.name, FoldName), x, "names no primitive fold")
        _require(x.attr.part in range(len(args)), x, "is a part that its fold does not have")
    elif x.op in WALKS:
        state = tuple(field.dtype for field in x.attr.identity)
        _require(takes[-len(state) :] == state, x, "does not end with the fields of its state")
        _require(x.dtype == state[x.attr.part], x, "is not of its field's dtype")
    elif x.op is Op.LIBRARY:
        _require(isinstance(x.attr.name, LibraryName), x, "names no library operation")


def _is_signature(op: Op, takes: tuple[DType, ...], gives: DType) -> bool:
    try:
        return signature(op, takes) == (takes, gives)
    except TypeError:
        return False


def _check_view(x: Expr) -> None:
    _require(len(x.attr) == len(x.args[0].shape), x, "does not map each axis of its argument")
    for (axis, source, _), length in zip(x.attr, x.args[0].shape, strict=True):
        is_inside = not source or (source[0] in range(length) and source[-1] in range(length))
        _require(is_inside, x, "reaches outside its argument")
        _require(axis is None or axis in range(len(x.shape)), x, "maps to an axis that it does not have")
        _require(axis is None or len(source) == x.shape[axis], x, "has a map of the wrong length")


def _require(holds: bool, x: Expr | Instruction, fault: str) -> None:
    if not holds:
        raise ValueError(f"A node of the op {x.op} and the dtype {x.dtype} {fault}.")
