"""The one builder of Dask graphs. Each stage of a plan adds its tasks to it."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from ndfold.devices import to_host
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, slowest_first, take
from ndfold.runtime.context import TaskContext
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.partitions import Partitioned, PieceFormat, join
from ndfold.runtime.scheduler import Resources
from ndfold.runtime.spilling import GivenPieces, boxes_of
from ndfold.settings import Settings
from ndfold.storage.mapped import as_file
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Cuts, Persisted, overlap
from ndfold.storage.protocol import Checksummed, Stored, Values
from ndfold.storage.sliced import Sliced

Key = Any


class Graph:
    """A graph while it is being built.

    Keys are new for each graph, because arrays in memory and files may have changed since an equal
    expression was last computed.
    """

    def __init__(
        self,
        settings: Settings,
        resources: Resources,
        threads: int,
        is_frugal: bool,
        targets: Mapping[int, Stored],
        is_sent: bool | None = None,
    ) -> None:
        """`targets` holds, by number, the results that tasks write themselves.

        `is_sent` says whether the graph goes to other processes, where that differs from `resources.remote`.
        """
        self.tasks: dict[Key, Any] = {}
        self.results: dict[int, Partitioned] = {}  # those that tasks return, by number
        self.writers: dict[int, list[Key]] = defaultdict(list)  # the tasks that fill each target
        self.limiter, self.targets, self.remote = TaskLimiter(threads), targets, resources.remote
        self._settings, self._frugal = settings, is_frugal
        self._is_sent = resources.remote if is_sent is None else is_sent
        self._tokens: dict[Hashable, str] = defaultdict(lambda: uuid.uuid4().hex)
        self._partitioned: dict[Stored, Partitioned] = {}
        self._in_parts: set[Stored] = set()
        self._parts: dict[Key, list[Key]] = defaultdict(list)  # the tasks that cut each piece
        self._all_threads = threads * (1 if resources.is_exported else resources.workers)
        self._is_exported = resources.is_exported
        self._own: list[Task | DataNode] = []  # the others belong to dask arrays
        self._verified: dict[Checksummed, Key] = {}

    def name(self, owner: Hashable, prefix: str) -> str:
        """A name for some of the keys of a stage or an array. Dask's dashboard shows the `prefix`."""
        return f"{prefix}-{self._tokens[owner]}"

    def context(self, label: str, backend: str | None = None) -> TaskContext:
        return TaskContext(label, backend, self._settings, self.limiter, self._frugal)

    def add(self, key: Key, function: Any, *args: Any, inputs: Iterable[Key] = ()) -> Key:
        """A task that calls `function` with `args`, and then the results of the tasks `inputs`."""
        self.tasks[key] = Task(key, function, *args, *map(TaskRef, inputs))
        self._own.append(self.tasks[key])
        return key

    def add_value(self, key: Key, value: Any) -> Key:
        self.tasks[key] = DataNode(key, value)
        self._own.append(self.tasks[key])
        return key

    def release(self) -> None:
        """Empty the tasks, once they have run in this process.

        Dask's ordering leaves them in a reference cycle, which would keep users' arrays until a collection.
        """
        for task in self._own:
            if isinstance(task, Task):
                task.args = ()
            else:
                task.value = None

    def add_barrier(self, key: Key, awaited: Iterable[Key]) -> Key:
        """A task that ends after the `awaited` ones, and gives None."""
        return self.add(key, _nothing, inputs=awaited)

    def delay(self, key: Key, awaited: Iterable[Key]) -> None:
        """Have a task start only after others have ended."""
        self.add(key, last, *map(TaskRef, awaited), self.tasks[key])

    def run_in_turn(self, trees: Mapping[Key, Sequence[Key]]) -> None:
        """Have the leaves of each root wait for an earlier root, so that few trees are under way at once."""
        roots = [] if self._is_exported else list(trees)  # other code may run only a few of the tasks
        ahead = -(-self._all_threads // min(map(len, trees.values())))
        for earlier, later in zip(roots, roots[ahead:], strict=False):
            self._delay_all(trees[later], [earlier], self.name(self, "tree-turn"))

    def _delay_all(self, keys: Iterable[Key], awaited: Iterable[Key], name: str) -> None:
        """As `delay` for each of `keys`, through one barrier whose key starts with `name`."""
        done = self.add_barrier((name, len(self.tasks)), awaited)
        for key in keys:
            self.delay(key, [done])

    def provide(self, array: Stored, name: str, cuts: Cuts, *prefix: int, in_parts: bool = False) -> None:
        """From now on, tasks get `array` through the keys ``(name, *prefix, i, j, ...)``.

        With `in_parts`, a task gets only what it needs of each piece.
        """
        if in_parts:
            self._in_parts.add(array)
        order = tuple(slowest_first(array.strides))
        self._partitioned[array] = Partitioned(name, cuts, PieceFormat(array.dtype, order), prefix)

    def provide_whole(self, array: Stored, name: str) -> Key:
        """Like `provide`, for an array in one piece. It gives the key that the caller must add."""
        self.provide(array, name, tuple((0, n) for n in array.shape))
        return name, *[0] * len(array.shape)

    def provide_joined(self, array: Stored, made: Partitioned) -> None:
        """Like `provide`, but tasks get one piece, into which those that were `made` are joined."""
        key = self.provide_whole(array, self.name(array, "join"))
        self.add(key, join, made.output, array.shape, made.boxes(), inputs=made.piece_keys())

    def input(self, array: Stored, boxes: Iterable[Box], in_parts: bool = True) -> Any:
        """An argument for a task, which reaches it as a `Stored` that can read these boxes of `array`.

        Without `in_parts`, pieces that need not be sent are not cut beforehand.
        """
        if (opened := self.opened_by_tasks(array)) is not None:
            return opened
        if array in self._in_parts and (in_parts or self._is_sent):
            return self._input_in_parts(array, boxes)
        places = {key: place for box in boxes for key, place in self.pieces(array, box)}
        return Task(None, GivenPieces, array.dtype, list(places.values()), *map(TaskRef, places))

    def _input_in_parts(self, array: Stored, boxes: Iterable[Box]) -> Task:
        places, parts = [], []
        for box in dict.fromkeys(boxes):
            for key, place in self.pieces(array, box):
                shared = overlap(box, place)
                assert shared is not None
                places.append(tuple(map(take, place, shared.within_piece)))
                parts.append(self.part(key, boxes_of, [shared.within_piece]))
        return Task(None, _given_parts, array.dtype, places, *parts)

    def part(self, piece: Key, cut: Callable[..., list[Values]], *args: Any) -> Task | TaskRef:
        """An argument for a task, which reaches it as ``cut(piece, *args)``.

        Where tasks run in several processes, the one that has the piece cuts it, and only the part is sent.
        """
        if not self._is_sent:
            return Task(None, cut, TaskRef(piece), *args)
        key = self.name(piece[0], "exchange-part"), len(self.tasks)
        self._parts[piece].append(self.add(key, _copied, Task(None, cut, TaskRef(piece), *args)))
        return TaskRef(key)

    def cut_pieces_in_turn(self) -> None:
        """Order the parts of the stage that was just added.

        Dask would serve one reader after another, and unspill every piece for each.
        """
        by_array = defaultdict(list)
        for piece in self._parts:
            by_array[piece[0]].append(piece)
        for array, pieces in by_array.items():
            for earlier, later in zip(pieces, pieces[self._all_threads :], strict=False):
                self._delay_all(self._parts[later], self._parts[earlier], self.name(array, "exchange-turn"))
        self._parts.clear()

    def opened_by_tasks(self, array: Stored) -> Stored | None:
        """What tasks open in order to read `array`, or None if it reaches them through `pieces`."""
        if array in self._partitioned:
            return None
        array.settle()
        if isinstance(array, Persisted):
            self.provide(array, array.token, array.cuts)
            self.tasks.update(array.graph)
            return None
        if isinstance(array, InMemory) and self.remote:
            if not array.on_device and (file := as_file(array.values)) is not None:
                return file
        elif not (isinstance(array, Sliced) and self._is_sent and array.must_be_sent):
            return array
        self.provide(array, self.name(array, "array"), array.cuts)
        return None

    def pieces(self, array: Stored, box: Box | None = None) -> Iterator[tuple[Key, Box]]:
        """The key and the box of each piece of `array` that `box` touches."""
        for key, place in self._partitioned[array].pieces(box):
            if isinstance(array, InMemory) and key not in self.tasks:
                self.add_value(key, to_host(array.view(place)))
            elif isinstance(array, Sliced) and key not in self.tasks:
                self.add_value(key, array.load(place))
            yield key, place

    def verify_before(self, key: Key, read: Iterable[tuple[Stored, Box]]) -> None:
        """Have a task wait until the files of the boxes `read` are verified, if one checksum covers each."""
        checksums = dict.fromkeys(each for array, box in read for each in array.checksums(box))
        for each in checksums:
            if each not in self._verified:
                name = self.name(self, "checksum-verify"), len(self._verified)
                self._verified[each] = self.add(name, _verify, each, self.limiter)
        if checksums:
            self.delay(key, [self._verified[each] for each in checksums])


def last(*values: Any) -> Any:
    """The last argument. A task that calls this waits for the others."""
    return values[-1]


def _copied(parts: list[Values]) -> list[Values]:
    """A view would keep all of its piece in memory."""
    return [each.copy("K") for each in parts]


def _given_parts(dtype: DType, boxes: list[Box], *parts: list[Values]) -> GivenPieces:
    return GivenPieces(dtype, boxes, *(values for [values] in parts))


def _nothing(*_: Any) -> None:
    pass


def _verify(checksummed: Checksummed, limiter: TaskLimiter) -> None:
    checksummed.verify(limiter.check)
