"""What every stage declares, and where its output may live."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ndfold.backends.protocol import Traffic
from ndfold.errors import Remedy
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, slowest_first
from ndfold.ir.node import Expr
from ndfold.runtime.graph import Graph
from ndfold.runtime.partitions import Partitioned
from ndfold.storage.blobs import Blob
from ndfold.storage.pieces import Cuts
from ndfold.storage.protocol import Stored, byte_strides
from ndfold.storage.staging import Staged

# Python's own objects, and NumPy's casting buffers and index vectors, for one thread.
THREAD_OVERHEAD = 2**20

MemoryUse = tuple[str, str | Remedy]  # what a refusal calls some memory, and how a user can do with less


class Residence(Enum):
    """Where an intermediate array waits for the stages that read it."""

    WHOLE = auto()  # in one piece, in the memory of each worker that reads it
    PARTITIONED = auto()  # in pieces, which the workers share out
    SPILLED = auto()  # in pieces, on disk


@dataclass(eq=False)
class Intermediate(Stored):
    """An array that one stage makes and later ones read. The memory fitter chooses its `residence`."""

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    residence: Residence = Residence.WHOLE
    cuts: Cuts = ()  # where the tasks that make it cut it
    is_step: bool = False  # it is one of a chain of arrays, each of which is dropped once the next is made
    is_pinned: bool = False  # the stage that makes or reads it needs this very residence
    label: str = "intermediate result"
    order: tuple[int, ...] | None = None  # of its axes, if it is exchanged

    @classmethod
    def exchanged(cls, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Intermediate:
        order = tuple(range(len(shape)) if order is None else order)
        return cls(shape, dtype, byte_strides(shape, dtype, order), Residence.PARTITIONED, order=order)

    @property
    def is_exchanged(self) -> bool:
        """Whether its readers cut across its pieces, so that each is handed only its part of each."""
        return self.order is not None

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        return self.residence is not Residence.SPILLED

    @property
    def max_gap(self) -> int:  # type: ignore[override]
        return 0 if self.in_memory else Blob.max_gap

    def provide(self, graph: Graph, made: Partitioned) -> None:
        """Tell `graph` which tasks return its pieces. If it is spilled, those come from `spilled`."""
        if self.residence is Residence.WHOLE:
            graph.provide_joined(self, made)
        else:
            graph.provide(self, made.name, made.cuts, in_parts=self.is_exchanged)

    def piece(self, box: Box) -> Intermediate:
        """The layout of one piece."""
        shape = tuple(map(len, box))
        return replace(
            self, shape=shape, strides=byte_strides(shape, self.dtype, slowest_first(self.strides))
        )


class Request(NamedTuple):
    """An array to compute, and where it goes."""

    expr: Expr
    target: Stored | None = None  # None is a new array in memory
    returned: bool = True  # tasks return it in pieces, rather than writing it themselves
    stays_on_device: bool = False  # it is to stay on the backend's device, if that has room
    staging: Staged | None = None  # what tasks write instead, if their blocks do not suit the target

    @property
    def nbytes(self) -> int:
        return math.prod(self.expr.shape) * self.expr.dtype.itemsize


class Stage:
    """One step of a plan: tasks that read some arrays and make others.

    A stage declares what it needs, its memory, its tasks and its outputs. The memory fitter and the graph
    builder know nothing else about it. docs/design.md has a worked example.
    """

    inputs: Sequence[Stored] = ()
    outputs: Sequence[Intermediate] = ()
    names: Sequence[str] = ()  # of its reductions
    task_count = 0  # of the tasks that do its reading
    memory_use: MemoryUse = ("the blocks in progress", Remedy.SHRINK_BLOCKS)

    def needs(self, task: Box | None = None) -> Iterator[tuple[Stored, Box]]:
        """The boxes of its inputs that one task needs or, by default, that all of them do."""
        return ((array, tuple(map(range, array.shape))) for array in self.inputs)

    def reads(self) -> Iterator[tuple[Stored, Box]]:
        """As `needs`, but leaving out what lies between the boxes that are read, however many those are."""
        return self.needs()

    def memory(self, threads: int) -> int:
        """The most bytes that its tasks hold in one worker, if `threads` of them run there at once."""
        return 0

    def workspace(self) -> int:
        """How much of one task's memory is in its thread's workspace, which outlasts the task."""
        return 0

    def device_memory(self) -> int:
        """What one task holds on the backend's device."""
        return 0

    def output_memory(self, output: Intermediate, workers: int) -> int:
        """What one of its outputs takes in a worker while it waits to be read."""
        if output.residence is Residence.WHOLE:
            return 2 * output.nbytes  # its pieces too, while they are joined
        return -(-output.nbytes // workers) if output.residence is Residence.PARTITIONED else 0

    @property
    def part_count(self) -> int:
        """How many parts of pieces its tasks are handed, at most."""
        exchanged = (x for x in self.inputs if isinstance(x, Intermediate) and x.is_exchanged)
        return self.task_count * sum(math.prod(len(edges) - 1 for edges in x.cuts) for x in exchanged)

    @property
    def runs_alone(self) -> bool:
        """Whether every stage that comes after it in the plan waits for it to end."""
        return False

    def finer(self) -> Stage | None:
        """The same work in smaller tasks, if there can be any. No bit of a result may change."""
        return None

    def leaner(self) -> Stage | None:
        """The same work in less memory, though it may read more. The fitter asks for it as a last resort."""
        return None

    def cut_outputs(self) -> None:
        """Set the `cuts` of its outputs. The fitter calls this when it has chosen the stage's tasks."""

    def add_tasks(self, graph: Graph) -> None:
        """Add its tasks, and tell `graph` of its outputs. The stages that it reads have added theirs."""
        raise NotImplementedError

    def task_name(self, graph: Graph) -> str:
        """How the keys of the tasks that do its reading start. Progress is counted by those."""
        return graph.name(self, self.label)

    @property
    def label(self) -> str:
        """One word for it, in keys and in verbose output."""
        return "reductions" if len(self.names) > 1 else "".join(self.names) or "elementwise"

    def source_labels(self) -> list[str]:
        """The names of the users' data that it reads."""
        return [array.label for array in self.inputs if not isinstance(array, Intermediate)]

    @property
    def bytes_read(self) -> int:
        return 0

    def summary(self) -> object | None:
        """What `explain` prints for it among the passes, if anything."""
        return None

    def share_of(self, tasks: Sequence[Shape]) -> float:
        """The part of its reading that the tasks with these indices do."""
        return len(tasks) / self.task_count

    def traffic(self) -> Traffic:
        """What it asks of a device."""
        return Traffic()

    def kernels(self) -> list[str]:
        """The source of the code that is generated for it."""
        return []
