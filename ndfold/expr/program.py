"""A flat form of expressions, which hashes, compares and pickles at any depth.

A lowered program runs on one block. Beside the elementwise ops it has these, by `attr`:

    read    (number, axes)            a tile of an input
    state   (side, number, axes)      a field of an incoming state
    index   (offset, steps)           offset + Σ step * position, over the pairs (axis, step)
    size    axes                      how many positions the block has along those axes
    fold    (name, axes, part)        one part of a primitive fold, within the block
    bulk    (name, axes, across, part)  one part of an operation on whole tiles
    output  (number, axes)            its argument, as a tile of a result
    keep    (number, axes)            its argument, as a field of the outgoing state
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Axes, axes_of
from ndfold.expr.node import Expr, node, nodes

V = TypeVar("V")

# The axes of a ragged block, in which each entry belongs to one slice and each fold is over a slice.
SLICES, ENTRIES = frozenset({0}), frozenset({1})


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...]
    dtype: DType
    attr: Any = None

    @property
    def value(self) -> Any:
        """The number that a `const` or a `scalar` holds."""
        return np.frombuffer(self.attr, self.dtype)[0]


class Program(NamedTuple):
    """Instructions that refer to earlier ones by position, and the positions of the results."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def evaluate(self, step: Callable[[Instruction, list[V]], V]) -> list[V]:
        values: list[V] = []
        for instruction in self.instructions:
            values.append(step(instruction, [values[i] for i in instruction.args]))
        return [values[i] for i in self.results]

    def call(self, given: Sequence[V], step: Callable[[Instruction, list[V]], V]) -> list[V]:
        """Evaluate a traced function on `given`."""
        return self.evaluate(lambda i, args: given[i.attr] if i.op == "argument" else step(i, args))


def flatten(roots: Sequence[Expr]) -> Program:
    position = {expr: i for i, expr in enumerate(nodes(*roots))}
    instructions = tuple(
        Instruction(e.op, tuple([position[arg] for arg in e.args]), e.dtype, e.attr) for e in position
    )
    return Program(instructions, tuple(position[root] for root in roots))


def rebuild(instruction: Instruction, args: list[Expr]) -> Expr:
    return node(instruction.op, tuple(args), instruction.dtype, instruction.attr)


def arguments(dtypes: Sequence[DType], first: int = 0) -> list[Expr]:
    return [node("argument", (), dtype, i) for i, dtype in enumerate(dtypes, first)]


@cache
def trace(function: Callable[..., Any], *dtypes: DType) -> Program:
    """What `function` computes from arguments of these dtypes."""
    results = function(*arguments(dtypes))
    return flatten([results] if isinstance(results, Expr) else results)


def varying_axes(program: Program, ragged: bool = False) -> list[Axes]:
    """For each instruction of a lowered program, the axes along which its value varies."""
    found: list[Axes] = []
    for op, args, _, attr in program.instructions:
        if op in ("read", "state", "output", "keep"):
            axes = attr[-1]
        elif op == "load":  # which the planner has yet to make a read
            axes = axes_of(attr[1])
        elif op == "index":
            axes = frozenset(axis for axis, _ in attr[1])
        else:
            axes = frozenset().union(*[found[i] for i in args])
        if op == "bulk":
            axes = (axes | attr[2]) - attr[1]
        elif op == "fold":
            axes = SLICES if ragged and attr[1] else axes - attr[1]
        found.append(ENTRIES if ragged and axes > ENTRIES else axes)
    return found
