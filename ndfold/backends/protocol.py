"""What a backend provides."""

from __future__ import annotations

import array
import math
import operator
import platform
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple, Protocol

from ndfold.backends.entry_loops import EntryLoops, VectorLoops
from ndfold.backends.fused_loop import FusedLoop
from ndfold.backends.library_call import LibraryCall
from ndfold.backends.memory_space import HOST, MemorySpace
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape
from ndfold.ir.program import Instruction


class Address(NamedTuple):
    """Where a tile is: `offset` bytes past the address that `base` has for the current block."""

    base: int
    offset: int


@dataclass(frozen=True)
class Traffic:
    """What some work asks of a device. All but the launches are in bytes."""

    launches: int = 0
    read: int = 0  # from its memory
    to_device: int = 0
    to_host: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, times: float) -> Traffic:
        return Traffic(*(math.ceil(each * times) for each in astuple(self)))


OFFSETS = -(2**40)  # among addresses, the key of a ragged block's offsets
WALK_SCRATCH = OFFSETS - 1  # the key of the memory that walks use as they like

Launch = Callable[["array.array[int]"], None]  # takes the address of each base
Call = tuple[Launch, Sequence[Address]]  # a launch, with each of its bases relative to another launch's


class Recorder(Protocol):
    """Joins a backend's launches and reads into a tape: one launch, which holds no GIL."""

    def __hash__(self) -> int: ...

    def tape(self, calls: Sequence[Call]) -> Launch: ...

    def reader(self, nbytes: int, runs: int, step: int, spacing: int) -> Launch:
        """A launch that reads `runs` of `nbytes` that start `step` apart, and puts them `spacing` apart.

        Its bases are the tile, the offset, the file, and two int64 that count failures and nanoseconds.
        """

    def checker(self, count: int) -> Launch:
        """A launch that adds 1 to the int64 at its second base if any of the flags at its first is false."""

    def row_reader(self, nbytes: int) -> Launch:
        """A launch that reads rows of `nbytes` from ascending offsets, and puts each in its place.

        Its bases are the file; int64 lists of the offsets, the places, and the edges between the rows of one
        call and the next; the result; a buffer for any call of several rows; and an int64 that holds the
        number of calls, and is left with the number that were not made in full.
        """

    def copier(self, lengths: Shape, strides: Shape, placed: Shape, itemsize: int) -> Launch:
        """A launch that copies from its second base to its first, whose strides `placed` end in 1."""


class Backend:
    """The base class compiles nothing, which leaves every op to the array library of its memory space.

    A package adds a backend by publishing a subclass under the entry point group
    ``ndfold.backends``. Making an instance must be quick: slow checks belong in `obstacle`.
    """

    name: str
    priority: int
    block_elements: int  # the size of block that suits it
    resident_block_elements = 0  # if larger, the most for data that is on its device already
    generates_code = False
    joins_loops = False  # its fused loops may use the results of their own folds
    memory_space: MemorySpace = HOST
    entry_loops = EntryLoops()  # for host memory, whichever its own is
    vector_loops: VectorLoops | None = None

    def obstacle(self) -> str | None:
        """Why this backend cannot run here, or None if it can."""
        return None

    def device_memory(self) -> int:
        """The bytes that plans may use on its device, if it has one."""
        return 0

    def holds(self, dtype: DType) -> bool:
        """Whether its memory space has arrays of this dtype."""
        return True

    def device(self) -> str:
        """The name of the processor that this backend computes on."""
        return f"CPU ({platform.machine()})"

    def compiles(self, instruction: Instruction, takes: tuple[DType, ...]) -> bool:
        return False

    def compiles_call(self, call: LibraryCall) -> bool:
        """Whether it has kernels of its own for this call, which then ends a fused loop."""
        return False

    def is_worth_joining(self, fused_loop: FusedLoop, block: Shape) -> bool:
        """Whether this loop is quicker than the several that it was joined from."""
        return False

    def spare_bytes(self, fused_loop: FusedLoop, block: Shape) -> int:
        """The bytes that a fused loop takes from the workspace while it runs."""
        return 0

    def walk_bytes(self, fused_loop: FusedLoop, block: Shape) -> int:
        """The bytes that a fused loop with walks in it needs at the address `WALK_SCRATCH`."""
        return 0

    def sources(self, fused_loop: FusedLoop, shape: Shape) -> list[str]:
        """The code generated for a fused loop. This works even where the backend cannot run."""
        return []

    def traffic(self, fused_loop: FusedLoop, shape: Shape) -> Traffic:
        """What a fused loop asks of its device. This too works where the backend cannot run."""
        return Traffic()

    def sparse_multiplier(self, by_columns: bool, index_dtype: DType, width: int) -> Launch | None:
        """A launch that adds a compressed matrix times a dense one to a total, all of float64, if it has one.

        Its bases are the offsets, places, values, dense matrix and total; how many rows or columns the
        offsets are for; and the last place, to which others are clipped. The dense two are in C order, and
        have this `width`.
        """
        return None

    def recorder(self) -> Recorder | None:
        return None

    def bind(self, fused_loops: Sequence[FusedLoop], shape: Shape, addresses: dict[int, Address]) -> Launch:
        """A function that runs `fused_loops`, in order, on blocks of this shape."""
        raise NotImplementedError
