"""Small tensors of one form, taken as one array. Each alone takes far longer to plan than to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.cli import casting
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import MAX_RANK
from ndfold.runtime.scheduler import current
from ndfold.settings import Settings
from ndfold.storage.formats import Opaque
from ndfold.storage.formats.safetensors import CODES
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Description
from ndfold.storage.strided import Strided
from ndfold.storage.variables import Variable

_SMALL = 2**16  # bytes
_SHARE = 32  # tensors that wait in memory to be written take one part in so many of the limit


def grouped(forms: Mapping[str, Hashable | None]) -> list[list[str]]:
    """The names that have each form. One that has None is alone."""
    groups = defaultdict[Hashable, list[str]](list)
    for name, form in forms.items():
        groups[name if form is None else form].append(name)
    return list(groups.values())


def by_name(groups: Sequence[Sequence[str]], figures: Sequence[Any]) -> dict[str, Any]:
    """Each tensor's figures, given those of each group. A group of several was computed as a stack."""
    return {
        name: values if len(group) == 1 else _taken(values, place)
        for group, values in zip(groups, figures, strict=True)
        for place, name in enumerate(group)
    }


def _taken(figures: Any, place: int) -> Any:
    if isinstance(figures, dict):
        return {key: _taken(each, place) for key, each in figures.items()}
    return [_taken(each, place) for each in figures] if isinstance(figures, list | tuple) else figures[place]


def alike(arrays: Mapping[str, Sequence[Variable]]) -> list[list[str]]:
    """The names in groups whose first arrays can be stacked, and their second ones, and so on."""
    forms = {name: tuple(map(_form, own)) for name, own in arrays.items()}
    return grouped({name: None if None in own else own for name, own in forms.items()})


def _form(array: Variable) -> Hashable | None:
    x = array.stored
    # Attributes and dimensions could make tensors differ in meaning, so that they cannot be joined.
    is_plain = isinstance(x, Strided) and not x.is_remote and x.description == Description(x.description.name)
    fits = 0 < x.nbytes <= _SMALL and len(x.shape) < MAX_RANK
    return (x.shape, x.dtype, x.strides) if is_plain and fits else None


def stacked(arrays: Sequence[Variable]) -> Variable:
    return Variable([each.stored for each in arrays], stack=True)


def as_bytes(arrays: Mapping[str, Variable], dtypes: Mapping[str, DType | None]) -> dict[str, Opaque]:
    """The arrays that stack, each cast to its dtype, as bytes that safetensors writes with no plan."""
    room, lazy = current(Settings.current()).resources.memory_limit // _SHARE, {}
    for dtype in dict.fromkeys(dtypes.values()):
        for names in alike({name: [each] for name, each in arrays.items() if dtypes[name] is dtype}):
            if len(names) > 1:
                x = nf.Array(stacked([arrays[name] for name in names]).values())
                x = x if dtype is None else casting.checked(x, dtype, None)
                if x.dtype in CODES and x.nbytes <= room:
                    lazy[tuple(names)], room = x, room - x.nbytes
    try:
        computed = nf.compute(*lazy.values())
    except casting.CastError:  # taken alone, the tensor will be named
        return {}
    return {
        name: Opaque(CODES[stack.dtype], stack.shape[1:], InMemory(content))
        for names, stack in zip(lazy, computed, strict=True)
        for name, content in zip(names, np.ravel(stack).view(np.uint8).reshape(len(names), -1), strict=True)
    }
