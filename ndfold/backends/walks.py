"""The kernels that walk along an axis with running states, written once for every code generator.

A walk visits one row after another. The positions along the other axes are its lanes, which are
independent: a vector's lanes on a CPU, and threads on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ndfold.backends.fused_loop import FusedLoop, Loop, merged_loops, tile_inputs
from ndfold.ir.attributes import Walk
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape, volume
from ndfold.ir.ops import WALKS, Op
from ndfold.ir.program import Instruction

V = TypeVar("V")  # a value in every lane
Integer = str  # the text of a 64-bit integer that all lanes share


class WalkBody(NamedTuple):
    """What a walking loop computes. Its walks have no axes or window, so one kernel serves any."""

    code: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, fused_loop: FusedLoop) -> WalkBody:
        def general(walk: Walk) -> Walk:
            return Walk(*walk[:3], after=min(walk.after, 1), skips_ends=walk.skips_ends)

        code = (i._replace(attr=general(i.attr)) if i.op in WALKS else i for i in fused_loop.body)
        return cls(tuple(code), fused_loop.stores)

    @property
    def op(self) -> Op:
        return next(i.op for i in self.code if i.op in WALKS)

    @property
    def factors(self) -> list[Instruction]:
        """The first part of each walk."""
        walks = (i._replace(attr=i.attr._replace(part=0), dtype=i.attr.identity[0].dtype) for i in self.walks)
        return list(dict.fromkeys(walks))

    @property
    def walks(self) -> list[Instruction]:
        return [i for i in self.code if i.op in WALKS]

    @property
    def tile_dtypes(self) -> dict[int, DType]:
        return dict(sorted([*tile_inputs(self.code), *((k, self.code[n].dtype) for n, k in self.stores)]))

    @property
    def identity(self) -> list[Instruction]:
        """A constant for each field of the running state."""
        return [each for factor in self.factors for each in factor.attr.identity]

    def field_of(self, walk: Instruction) -> int:
        """Which field of the running state a walk's part is."""
        first: int = 0
        for factor in self.factors:
            if (factor.args, factor.attr[:2]) == (walk.args, walk.attr[:2]):
                break
            first += len(factor.attr.identity)
        return first + int(walk.attr.part)


class WalkLoops(NamedTuple):
    """The loops of a walk over one block. Strides and `starts` count elements, for each tile and index."""

    rows: Loop
    others: list[Loop]  # slowest first. Only a `SEGMENT` can have walked ones among them
    starts: list[int]
    words: list[int]  # for the algorithm of a window or a segment

    @classmethod
    def of(cls, fused_loop: FusedLoop, shape: Shape) -> WalkLoops:
        op, _, _, walk = next(i for i in fused_loop.body if i.op in WALKS)
        others, operands = merged_loops(fused_loop, shape), len(fused_loop.operands) + len(fused_loop.indices)
        walked = [n for n, loop in enumerate(others) if loop.reduced]
        rows = others.pop(walked[-1]) if walked else Loop(1, True, (0,) * operands)
        starts = [0] * operands
        if walk.reverse:
            starts = [(rows.length - 1) * stride for stride in rows.strides]
            rows = rows._replace(strides=tuple(-stride for stride in rows.strides))
        window = walk.before + 1 + walk.after
        ends = (window - 1, rows.length) if walk.skips_ends else (0, rows.length + walk.after)
        words = [window, walk.after, *ends]
        if op is Op.SEGMENT:  # the axis of the groups is the slowest
            tiles = (volume(shape, axes - walk.across) for _, axes in fused_loop.operands)
            words = [volume(shape, walk.across), *tiles]
        return cls(rows, others, starts, words)


def state_rows(fused_loop: FusedLoop) -> int:
    """How many states each lane keeps while it walks."""
    op, _, _, walk = next(i for i in fused_loop.body if i.op in WALKS)
    return {Op.SCAN: 1, Op.WINDOW: int(walk.before + walk.after) + 2, Op.SEGMENT: 0}[op]


class WalkAlgorithms(Generic[V]):
    """Emits the walk of some lanes. A code generator supplies the methods that are left open."""

    body: WalkBody
    rows: Integer
    words: list[Integer]
    direction = 1  # in which the rows are being read, for a generator that fetches ahead

    def repeat(self, count: Integer, emit: Callable[[Integer], None]) -> None:
        """A loop from 0 up to `count`."""
        raise NotImplementedError

    def repeat_apart(self, count: Integer, emit: Callable[[Integer], None]) -> None:
        """A loop whose turns share no state and write different rows, so they may run at once."""
        self.repeat(count, emit)

    def when(self, flag: Integer, emit: Callable[[], None]) -> None:
        """`flag` is 0 or 1."""
        self.repeat(flag, lambda _: emit())

    def each_lane(self, emit: Callable[[], None]) -> None:
        """Run something in all the lanes. Only there can values be read and written."""
        raise NotImplementedError

    def integer(self, op: str, a: Integer | int, b: Integer | int) -> Integer:
        """`op` is add, sub, mul, sdiv, smin, smax, or within: 1 if ``0 <= a < b``, and otherwise 0."""
        raise NotImplementedError

    def choose(self, flag: Integer, a: V, b: V) -> V:
        raise NotImplementedError

    def read(self, leaf: Instruction, row: Integer) -> V:
        """A `TILE`, a `COUNTER` or a `PARAMETER`."""
        raise NotImplementedError

    def shared(self, make: Callable[[], V]) -> Integer:
        """An integer value that is the same in all lanes. This is called outside `each_lane`."""
        raise NotImplementedError

    def write(self, tile: int, row: Integer, value: V) -> None:
        raise NotImplementedError

    def load_state(self, tile: int | None, field: int, dtype: DType, offset: Integer) -> V:
        """A field from the lanes' own row `offset` or, with a `tile`, from so many elements into that."""
        raise NotImplementedError

    def store_state(self, tile: int | None, field: int, offset: Integer, value: V) -> None:
        raise NotImplementedError

    def elementwise(self, instruction: Instruction, args: Sequence[V]) -> V:
        raise NotImplementedError

    @property
    def running(self) -> Integer:
        """The row of the running state. No other name reaches that row, so it may live in registers."""
        return self.words[0] if self.body.op is Op.WINDOW else "0"

    def initial_state(self) -> list[V]:
        """The state that a scan starts from."""
        return self._values([a for f in self.body.factors for a in f.args[: len(f.attr.identity)]], "0")

    def walk(self) -> None:
        {Op.SCAN: self._scan, Op.WINDOW: self._window, Op.SEGMENT: self._segment}[self.body.op]()

    def _scan(self) -> None:
        def step(row: Integer) -> None:
            self._put(self.running, state := self._merged(self._get(self.running), self._element(row)))
            self._finish(row, state)

        self.each_lane(lambda: self._put(self.running, self.initial_state()))
        self._down(self.rows, step)

    def _window(self) -> None:
        """Cut the rows into runs of its length. A window is then the end of one and the start of the next.

        So it costs three merges, and nothing is subtracted (van Herk, 1992; Gil and Werman, 1993).
        """
        (window, after, first, stop), integer = self.words, self.integer  # the last two are where windows end
        last, prefix, how = integer("sub", window, 1), self.running, self.body.walks[0].attr
        looks_past_the_end = how.after and not how.skips_ends
        behind = self._element if how.skips_ends else self._clipped
        ahead = self._clipped if looks_past_the_end else self._element

        def run(start: Integer) -> None:
            def extend_suffix(n: Integer) -> None:
                row, place = integer("sub", integer("sub", start, 1), n), integer("sub", last, n)
                self._put(integer("sub", place, 1), self._merged(behind(row), self._get(place)))

            def extend_prefix(n: Integer) -> None:
                end = integer("add", start, n)
                self._put(prefix, state := self._merged(self._get(prefix), ahead(end)))
                # Windows that are centred before the first row go to that row, and its own comes last.
                row = integer("sub", end, after)
                row = integer("smax", row, 0) if looks_past_the_end else row
                self._finish(row, self._merged(self._get(n), state))

            for place in (last, prefix):
                self.each_lane(lambda place=place: self._put(place, self._identity()))  # type: ignore[misc]
            self.direction = -1
            self._down(last, extend_suffix)
            self.direction = 1
            self._down(integer("smin", window, integer("sub", stop, start)), extend_prefix)

        runs = integer("sdiv", integer("add", integer("sub", stop, first), last), window)
        self.repeat_apart(runs, lambda n: run(integer("add", first, integer("mul", n, window))))

    def _segment(self) -> None:
        """Merge each row into the state that its label chooses, where that is among the block's groups."""
        self.repeat(self.rows, self.merge_row)

    def merge_row(self, row: Integer) -> None:
        label, first = (
            self.shared(lambda n=n: self._values([n], row)[0])  # type: ignore[misc]
            for n in self.body.factors[0].args[:2]
        )
        group = self.integer("sub", label, first)

        def merge() -> None:
            self.merge_into(group, self._element(row))

        self.when(self.integer("within", group, self.words[0]), lambda: self.each_lane(merge))

    def merge_into(self, group: Integer, later: Sequence[V]) -> None:
        """Merge a state into that of one of a segment's groups."""
        (_, *strides), body = self.words, self.body
        tiles = {k: body.field_of(body.code[n]) for n, k in body.stores}
        homes = {field: k for k, field in tiles.items()}
        places = {k: self.integer("mul", group, strides[k]) for k in tiles}
        old = [self.load_state(homes[f], f, x.dtype, places[homes[f]]) for f, x in enumerate(body.identity)]
        new = self._merged(old, later)
        for k, field in tiles.items():
            self.store_state(k, field, places[k], new[field])

    def _down(self, count: Integer, step: Callable[[Integer], None]) -> None:
        self.repeat(count, lambda n: self.each_lane(lambda: step(n)))

    def _values(self, wanted: Sequence[int], row: Integer, state: Sequence[V] = ()) -> list[V]:
        """Some of the body's values in one row. A walk's value is a field of `state`."""
        code, needed, values = self.body.code, set(wanted), dict[int, V]()
        for n in reversed(range(len(code))):
            needed.update(code[n].args if n in needed and code[n].op not in WALKS else ())
        for n in sorted(needed):
            if code[n].op in WALKS:
                values[n] = state[self.body.field_of(code[n])]
            elif code[n].op in (Op.TILE, Op.COUNTER, Op.PARAMETER):
                values[n] = self.read(code[n], row)
            else:
                values[n] = self.elementwise(code[n], [values[arg] for arg in code[n].args])
        return [values[n] for n in wanted]

    def _element(self, row: Integer) -> list[V]:
        return self._values([a for f in self.body.factors for a in f.args[-len(f.attr.identity) :]], row)

    def _clipped(self, row: Integer) -> list[V]:
        """The state of a row's element, which is empty beyond either end."""
        is_inside = self.integer("within", row, self.rows)
        element = self._element(self.integer("mul", row, is_inside))
        return [self.choose(is_inside, *each) for each in zip(element, self._identity(), strict=True)]

    def _identity(self) -> list[V]:
        return [self.elementwise(each, []) for each in self.body.identity]

    def _merged(self, earlier: Sequence[V], later: Sequence[V]) -> list[V]:
        merged: list[V] = []
        for factor in self.body.factors:
            fields = slice(len(merged), len(merged) + len(factor.attr.identity))
            merged += factor.attr.combine.call([*earlier[fields], *later[fields]], self.elementwise)
        return merged

    def _get(self, row: Integer) -> list[V]:
        return [self.load_state(None, n, each.dtype, row) for n, each in enumerate(self.body.identity)]

    def _put(self, row: Integer, state: Sequence[V]) -> None:
        for n, value in enumerate(state):
            self.store_state(None, n, row, value)

    def _finish(self, row: Integer, state: Sequence[V]) -> None:
        values = self._values([n for n, _ in self.body.stores], row, state)
        for (_, tile), value in zip(self.body.stores, values, strict=True):
            self.write(tile, row, value)
