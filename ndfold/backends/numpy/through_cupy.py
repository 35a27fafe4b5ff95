"""One elementwise op by CuPy's functions, with NumPy's meaning.

Where CuPy's function means something else, the op's expansion is evaluated, with a call for each step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.complex_expansions import COMPLEX_RULES
from ndfold.backends.device_expansions import Rule, device_rule, kinds
from ndfold.backends.numpy import subnormals
from ndfold.backends.workspace import Workspace, aligned
from ndfold.ir.dtypes import DType
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction, trace

# Makes the one call that has an instruction's name, given its arguments and the array for its result.
Apply = Callable[[Instruction, Sequence[Any], Any], None]

# An expansion takes so many elements at once: enough to repay its launches, with temporaries of 32 MiB.
SLAB_ELEMENTS = 2**22

# The real ops that CuPy gets wrong, with the kinds of their arguments.
_DIFFERENT = {
    Op.FLOOR_DIVIDE: ("f", "i"),  # it floors a rounded quotient, and overflows at the lowest integer over -1
    Op.REMAINDER: ("f", "i"),  # it subtracts a multiple of that
    Op.FMOD: ("i", "u"),  # it converts to double
    Op.RECIPROCAL: ("i",),  # at 0
    Op.LEFT_SHIFT: ("i", "u"),  # C leaves a count past the width undefined
    Op.RIGHT_SHIFT: ("i", "u"),
    Op.NEXTAFTER: ("narrow",),  # from an infinity, and between zeros
    Op.ERF: ("f",),  # it is not among NumPy's functions
    Op.ERFC: ("f",),
}
_PLAIN_SHIFTS = {Op.SHIFT_UP: Op.LEFT_SHIFT, Op.SHIFT_DOWN: Op.RIGHT_SHIFT}


class _Expansion(NamedTuple):
    code: tuple[Instruction, ...]  # whose last is the result
    slots: dict[int, int]  # the temporary that holds each other computed value
    temporaries: list[DType]


def _rule(op: Op, takes: tuple[DType, ...]) -> Rule | None:
    if kinds(takes) == "c":
        return COMPLEX_RULES.get(op)
    return device_rule(op, takes) if kinds(takes) in _DIFFERENT.get(op, ()) else None


@cache
def _expansion(op: Op, takes: tuple[DType, ...]) -> _Expansion | None:
    """A temporary is used again once its value is no longer needed."""
    if (rule := _rule(op, takes)) is None:
        return None
    code = tuple(i._replace(op=_PLAIN_SHIFTS.get(i.op, i.op)) for i in trace(rule, *takes).instructions)
    last_use = {arg: n for n, instruction in enumerate(code) for arg in instruction.args}
    slots, temporaries, free = dict[int, int](), list[DType](), defaultdict[DType, list[int]](list)
    for n, (_, args, dtype, _) in enumerate(code[:-1]):
        if args and not free[dtype]:
            free[dtype].append(len(temporaries))
            temporaries.append(dtype)
        if args:
            slots[n] = free[dtype].pop()
        for arg in dict.fromkeys(args):
            if arg in slots and last_use[arg] == n:
                free[code[arg].dtype].append(slots[arg])
    return _Expansion(code, slots, temporaries)


def _needs_doubles(instruction: Instruction, takes: Sequence[DType]) -> bool:
    """A large floored quotient depends on how each step rounds, so only its steps are done in double."""
    return instruction.op is not Op.FLOOR_DIVIDE and subnormals.at_risk(instruction, takes)


def spare_bytes(
    instruction: Instruction, takes: Sequence[DType], elements: int, within: Op | None = None
) -> int:
    """What `Evaluator.run` takes from the workspace."""
    if _needs_doubles(instruction, takes):
        *doubles, gives = map(subnormals.widened, (*takes, instruction.dtype))
        inner = spare_bytes(instruction._replace(dtype=gives), doubles, elements, within)
        return subnormals.spare_bytes([*takes, instruction.dtype], elements) + inner
    if instruction.op is within or not (expansion := _expansion(instruction.op, tuple(takes))):
        return 0
    code, slab = expansion.code, min(elements, SLAB_ELEMENTS)
    steps = (spare_bytes(i, [code[a].dtype for a in i.args], slab, instruction.op) for i in code if i.args)
    return sum(aligned(slab * dtype.itemsize) for dtype in expansion.temporaries) + max(steps)


class Evaluator(NamedTuple):
    apply: Apply
    workspace: Workspace

    def run(self, instruction: Instruction, args: Sequence[Any], out: Any, within: Op | None = None) -> None:
        """`within` is the op whose expansion this is a step of. There, that op is CuPy's own."""
        op, takes = instruction.op, tuple(arg.dtype for arg in args)
        if _needs_doubles(instruction, takes):

            def on_doubles(doubles: Sequence[Any], result: Any) -> None:
                self.run(instruction._replace(dtype=result.dtype), doubles, result, within)

            subnormals.in_double(op, on_doubles, args, out, self.workspace)
        elif op is not within and (expansion := _expansion(op, takes)):
            for some_args, some_out in _slabs(args, out):
                with self.workspace.scope():
                    self._expand(op, expansion, some_args, some_out)
        else:
            self.apply(instruction, args, out)

    def _expand(self, op: Op, expansion: _Expansion, args: Sequence[Any], out: Any) -> None:
        values = self._known(expansion.code, args)
        temporaries = [self.workspace.take(out.shape, dtype) for dtype in expansion.temporaries]
        for n, step in _steps(expansion.code, values):
            values[n] = temporaries[expansion.slots[n]] if n in expansion.slots else out
            self.run(step, [values[arg] for arg in step.args], values[n], op)

    def _known(self, code: Sequence[Instruction], args: Sequence[Any]) -> dict[int, Any]:
        """The arguments, and the values short of the result that follow from numbers alone."""
        values: dict[int, Any] = {}
        for n, instruction in enumerate(code[:-1]):
            given = [values.get(arg) for arg in instruction.args]
            if not given:
                values[n] = args[instruction.attr] if instruction.op is Op.ARGUMENT else instruction.value
            elif all(isinstance(each, np.generic) for each in given):
                number = np.empty((), instruction.dtype)
                with np.errstate(all="ignore"):
                    self.apply(instruction, given, number)
                values[n] = number[()]
        return values


def _steps(code: Sequence[Instruction], known: dict[int, Any]) -> list[tuple[int, Instruction]]:
    """What is left to compute, in order. A choice that a number settles needs only one of its sides."""
    needed, steps = {len(code) - 1}, []
    for n, step in reversed(list(enumerate(code))):
        if n in needed and n not in known:
            if step.op is Op.WHERE and isinstance(condition := known.get(step.args[0]), np.generic):
                step = Instruction(Op.OUTPUT, (step.args[1 if condition else 2],), step.dtype)
            steps.append((n, step))
            needed.update(step.args)
    return steps[::-1]


def _slabs(args: Sequence[Any], out: Any) -> Iterator[tuple[Sequence[Any], Any]]:
    """Halve the slowest axis until the parts are small enough. An argument may be broadcast along it."""
    if out.size <= SLAB_ELEMENTS:
        yield args, out
        return
    axis = next(axis for axis, length in enumerate(out.shape) if length > 1)
    middle = out.shape[axis] // 2
    for half in slice(middle), slice(middle, None):
        key = (*[slice(None)] * axis, half)
        yield from _slabs([x[key] if x.ndim and x.shape[axis] > 1 else x for x in args], out[key])
