"""Grouping a program's values into steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field

from ndfold.backends.fused_loop import FusedLoop, cost
from ndfold.backends.library_call import LibraryCall, block_start, folded_axes
from ndfold.backends.protocol import Backend
from ndfold.ir.indexing import Axes, Shape
from ndfold.ir.ops import WALKS, FoldName, Op
from ndfold.ir.program import ENTRIES, SLICES, Instruction, Program, varying_axes

SCALARS = (Op.CONST, Op.SCALAR, Op.SIZE)
RESULTS = (Op.OUTPUT, Op.KEEP)
IN_STATE = (Op.KEEP, Op.SEGMENT)  # their tiles are fields of the outgoing state

# Costs are in vector instructions. A value that costs more than RECOMPUTE_COST is computed in one fused
# loop and stored for the others. The limits keep compile times short and running values in registers.
RECOMPUTE_COST = 12
CALL_COST = 64  # the same, for a value that only calls use
LOOP_COST = 240
LOOP_FOLDS = 16


@dataclass
class Group:
    """A step while it is being filled."""

    compiled: bool
    axes: Axes
    samples: bool
    walk: Hashable = None  # what all its walks have in common
    reduced: Axes | None = None
    members: list[int] = field(default_factory=list)
    body: set[int] = field(default_factory=set)
    cost: int = 0
    folds: int = 0
    merge: Program | None = None  # as `FusedLoop.merge`


def is_compiled(instruction: Instruction, code: Sequence[Instruction], backend: Backend) -> bool:
    if instruction.op in (Op.READ, Op.STATE, Op.LIBRARY):
        return False
    merge = instruction.attr.combine.instructions if instruction.op in WALKS else ()
    if merge and any(i.dtype.kind == "c" for i in merge):
        return False
    return backend.compiles(instruction, tuple([code[a].dtype for a in instruction.args])) and all(
        i.op is Op.ARGUMENT or is_compiled(i, merge, backend) for i in merge
    )


class Grouper:
    """Groups values into steps. A root is computed in one step, and any other value wherever it is used."""

    def __init__(
        self, program: Program, backend: Backend, ragged: bool, max_tiles: int, block: Shape
    ) -> None:
        self.max_tiles = max_tiles
        self.code = code = program.instructions
        self.axes, self.ragged = varying_axes(program, ragged), ragged
        candidates = (n for n, i in enumerate(code) if i.op in (Op.LIBRARY, Op.SEGMENT) and not ragged)
        self.calls = {n for n in candidates if backend.compiles_call(LibraryCall(code, n, self.axes, block))}
        self.compiled = [n in self.calls or is_compiled(i, code, backend) for n, i in enumerate(code)]
        if any(
            i.op in WALKS for i in code
        ):  # their loops take in their neighbours, and hold no complex values
            for n, instruction in enumerate(code):
                self.compiled[n] &= n in self.calls or all(
                    code[k].dtype.kind != "c" for k in (n, *instruction.args)
                )
        self.roots = self.calls | {
            n for n, i in enumerate(code) if not self.compiled[n] or i.op in (Op.FOLD, *WALKS, *RESULTS)
        }
        for n, instruction in enumerate(code):
            for arg in instruction.args:
                hoisted = code[arg].args and self.axes[arg] != self.loop_axes(n)
                # A segment takes one label at a time, so those are computed first, in vectors.
                is_label = instruction.op is Op.SEGMENT and arg == instruction.args[0]
                if hoisted or (is_label and n not in self.calls) or not self.compiled[n]:
                    self.roots.add(arg)
        self.roots -= {n for n, i in enumerate(code) if i.op in SCALARS}
        # What only calls use is computed inside their kernels, which saves a tile of the block's size.
        needed_elsewhere = set[int]()
        for n in reversed(range(len(code))):
            if n not in self.calls and (n in self.roots or n in needed_elsewhere):
                needed_elsewhere.update(code[n].args)
        self.inlined: list[set[int]] = []  # for each value, itself and all that is recomputed for it
        for n, instruction in enumerate(code):
            inlined = {n}.union(*[self.inlined[a] for a in instruction.args if a not in self.roots])
            self.inlined.append(inlined)
            if self.cost(inlined) > (RECOMPUTE_COST if n in needed_elsewhere else CALL_COST):
                self.roots.add(n)

    def loop_axes(self, n: int) -> Axes:
        """The axes of the loop that computes a value."""
        instruction = self.code[n]
        if n in self.calls:
            return self.axes[instruction.args[0]] | folded_axes(instruction)
        if instruction.op is Op.SEGMENT:
            return self.axes[n].union(instruction.attr.axes).difference(instruction.attr.across)
        if instruction.op is not Op.FOLD or not instruction.attr.axes:
            return self.axes[n]
        return ENTRIES if self.ragged else self.axes[n] | instruction.attr.axes

    def cost(self, values: set[int]) -> int:
        return cost([self.code[n] for n in values])

    def samples(self, n: int) -> bool:
        instruction = self.code[n]
        return instruction.op is Op.FOLD and instruction.attr.name is FoldName.SAMPLE and not self.ragged

    def walk(self, n: int) -> Hashable:
        """Walks for which this is equal can share a loop. It is None for any other value."""
        op, args, _, attr = self.code[n]
        if op not in WALKS:
            return None
        return (
            op,
            attr.reverse,
            attr.before,
            attr.after,
            attr.skips_ends,
            args[:2] if op is Op.SEGMENT else (),
        )

    def may_join(self, n: int, group: Group) -> bool:
        """A loop that walks also computes what follows from its results, unless those are states or folds."""
        if group.walk is None or self.code[n].op in (Op.FOLD, *WALKS):
            return group.walk == self.walk(n)
        follows = not self.needs(self.inlined[n]).isdisjoint(group.members)
        return follows and self.code[group.members[0]].op is not Op.SEGMENT

    def in_order(self) -> list[int]:
        """The roots. Samples and their users go first, so that other folds can join the users' loops."""
        early = set[int]()
        for n, instruction in enumerate(self.code):
            if self.samples(n) or early.intersection(instruction.args):
                early.add(n)
        for n in reversed(range(len(self.code))):
            early.update(self.code[n].args if n in early else ())
        # The widest walks go last, so that all else which their results meet is ready to join their loops.
        widest: list[int] = []
        for n, (op, args, _, _) in enumerate(self.code):
            widest.append(max([len(self.axes[n]) if op in WALKS else 0, *[widest[arg] for arg in args]]))
        return sorted(self.roots, key=lambda n: (widest[n], n not in early, n))

    def needs(self, values: set[int]) -> set[int]:
        """The roots that `values` take from other steps."""
        return {a for n in values for a in self.code[n].args if a in self.roots} - values

    def groups(self) -> list[Group]:
        units: dict[object, list[int]] = defaultdict(list)  # the parts of a fold stay together
        for n in self.in_order():
            op, args, _, attr = self.code[n]
            if op not in (Op.READ, Op.STATE):
                units[(args, attr._replace(part=0)) if op in (Op.FOLD, Op.LIBRARY, *WALKS) else n].append(n)
        groups: list[Group] = []
        group_of: dict[int, int] = {}
        for members in units.values():
            first = members[0]
            body = self.inlined[first] | set(members)
            walk = self.walk(first)
            reduced = self.code[first].attr.axes if walk or self.code[first].op is Op.FOLD else None
            folds = len(members) if reduced is not None else 0
            # A fold's result is ready only once its loop has ended, and a walk reads rows out of turn.
            earlier = (a for a in self.needs(body) if a in group_of)
            ready = (group_of[a] + (bool(walk) or self.code[a].op is Op.FOLD) for a in earlier)
            axes, samples = self.loop_axes(first), self.samples(first)
            joins = self.compiled[first] and first not in self.calls
            for number in range(max(ready, default=0), len(groups)) if joins else ():
                group = groups[number]
                if (
                    group.compiled
                    and group.members[0] not in self.calls
                    and (group.axes, group.samples) == (axes, samples)
                    and self.may_join(first, group)
                    and (reduced is None or group.reduced in (None, reduced))
                    and group.cost + self.cost(body - group.body) <= LOOP_COST
                    and group.folds + folds <= LOOP_FOLDS
                    and sum(self.axes[a] == axes for a in self.needs(group.body | body)) <= self.max_tiles
                ):
                    break
            else:
                number, group = len(groups), Group(self.compiled[first], axes, samples, walk)
                groups.append(group)
            group.members += members
            group.cost += self.cost(body - group.body)
            group.body |= body
            group.folds += folds
            group.reduced = group.reduced if reduced is None else reduced
            group_of.update(dict.fromkeys(members, number))
        return groups

    def stored(self, group: Group, needed: Container[int]) -> list[int]:
        """Its results, given the roots that other steps need."""
        return [
            n for n in group.members if n in needed or self.code[n].op in (*RESULTS, *IN_STATE, Op.REQUIRE)
        ]

    def fused_loop(self, group: Group, stored: list[int]) -> FusedLoop:
        operands = sorted(self.needs(group.body))
        body = [Instruction(Op.TILE, (), self.code[n].dtype, k) for k, n in enumerate(operands)]
        local = {n: k for k, n in enumerate(operands)}
        indices: list[tuple[int, Instruction]] = []
        scalars: list[Instruction] = []
        for n in sorted(group.body):
            op, args, dtype, attr = instruction = self.code[n]
            if op is Op.INDEX:
                op, attr = Op.COUNTER, len(indices)
                indices.append((n, instruction))
            elif op is Op.SCALAR and dtype.kind == "c":  # a parameter is one word
                for part in instruction.value.real, instruction.value.imag:
                    body.append(Instruction(Op.PARAMETER, (), part.dtype, len(scalars)))
                    scalars.append(Instruction(op, (), part.dtype, part.tobytes()))
                local[n] = len(body)
                body.append(Instruction(Op.COMPLEX, (len(body) - 2, len(body) - 1), dtype))
                continue
            elif op in (Op.SCALAR, Op.SIZE):
                op, attr = Op.PARAMETER, len(scalars)
                scalars.append(instruction)
            elif op is Op.FOLD:
                attr = attr._replace(axes=frozenset())  # so that one kernel serves any axes
            elif op in RESULTS:
                local[n] = local[args[0]]
                continue
            local[n] = len(body)
            body.append(Instruction(op, tuple([local[a] for a in args]), dtype, attr))
        stores = tuple((local[n], k) for k, n in enumerate(stored, len(operands)))
        tiles = tuple((n, self.axes[n]) for n in operands + stored)
        reduced = group.reduced or frozenset()
        if ends_in_call := (first := group.members[0]) in self.calls:
            reduced = folded_axes(self.code[first])
            indices.append((first, block_start(reduced)))
        fields = {self.code[n].attr.number: k for k, (n, _) in enumerate(tiles) if self.code[n].op is Op.KEEP}
        by_slice = self.ragged and group.axes == ENTRIES and any(axes == SLICES for _, axes in tiles)
        return FusedLoop(
            tuple(body),
            stores,
            tiles,
            tuple(indices),
            tuple(scalars),
            group.axes,
            reduced,
            by_slice,
            group.samples,
            ends_in_call,
            group.merge,
            tuple(k for _, k in sorted(fields.items())) if group.merge else (),
        )
