"""The axes that flags give, by number or by the name of a dimension."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence

from ndfold.storage.formats import Detail

Dimensions = tuple[str | None, ...] | None


# argparse quotes its name in an error.
def axes(text: str) -> list[int | str]:
    if not all(parts := text.split(",")):
        raise ArgumentTypeError(f"takes numbers or names of dimensions, such as 0,-1 or time, not {text!r}")
    return [int(part) if re.fullmatch(r"\s*[-+]?\d+\s*", part) else part for part in parts]


def detail_for(args: Namespace) -> Detail:
    """How much must be read of each array's description. In HDF5, the names of dimensions take longer."""
    has_names = any(isinstance(axis, str) for axis in getattr(args, "axis", None) or ())
    has_names |= any(isinstance(getattr(args, flag, None), dict) for flag in ("chunks", "shards"))
    return Detail.JOINING if has_names else Detail.DECODING


def numbered(
    chosen: Sequence[int | str], rank: int, dimensions: Dimensions, flag: str = "--axis"
) -> list[int]:
    """The numbers of axes, once they are known to exist. As in broadcasting, names are of the last axes."""
    names, numbers = dimensions or (), []
    for axis in chosen:
        if isinstance(axis, str) and names.count(axis) != 1:
            known = f"it has {', '.join(map(repr, filter(None, names)))}" if any(names) else "none has a name"
            raise ValueError(f"{flag} {axis} does not name one of the array's dimensions: {known}.")
        numbers.append(names.index(axis) + rank - len(names) if isinstance(axis, str) else axis)
        if not -rank <= numbers[-1] < rank:
            raise ValueError(f"{flag} {axis} is out of range for an array of rank {rank}.")
    if len({axis % rank for axis in numbers}) < len(numbers):
        raise ValueError(f"{flag} names the same axis twice.")
    return numbers
