"""What a backend provides."""

from __future__ import annotations

import array
import platform
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Shape
from ndfold.expr.program import Instruction

if TYPE_CHECKING:
    from ndfold.backends.schedule import Sweep


class Place(NamedTuple):
    """Where a tile is: `offset` bytes past the address that `base` has for the current block."""

    base: int
    offset: int


Launch = Callable[["array.array[int]"], None]  # takes the address of each base


class Backend:
    """The base class compiles nothing, which leaves every op to NumPy."""

    name: str
    priority: int
    block_elements: int  # the size of block that suits it

    def obstacle(self) -> str | None:
        """Why it cannot run here, if it cannot."""
        return None

    def device(self) -> str:
        """What it computes on."""
        return f"CPU ({platform.machine()})"

    def compiles(self, instruction: Instruction, takes: tuple[DType, ...]) -> bool:
        return False

    def bind(self, sweeps: Sequence[Sweep], shape: Shape, places: dict[int, Place]) -> Launch:
        """A function that runs `sweeps`, in order, on blocks of this shape."""
        raise NotImplementedError
