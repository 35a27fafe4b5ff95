"""Small tensors of one form, taken as one array. Each alone takes far longer to plan than to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ndfold.ir.indexing import MAX_RANK
from ndfold.storage.protocol import Description
from ndfold.storage.strided import Strided
from ndfold.storage.variables import Variable

_SMALL = 2**16  # bytes


def alike(arrays: Mapping[str, Sequence[Variable]]) -> list[list[str]]:
    """The names in groups whose first arrays can be stacked, and their second ones, and so on."""
    groups = defaultdict[Hashable, list[str]](list)
    for name, own in arrays.items():
        forms = tuple(map(_form, own))
        groups[name if None in forms else forms].append(name)
    return list(groups.values())


def _form(array: Variable) -> Hashable | None:
    x = array.stored
    # Attributes and dimensions could make tensors differ in meaning, so that they cannot be joined.
    is_plain = isinstance(x, Strided) and not x.is_remote and x.description == Description(x.description.name)
    fits = 0 < x.nbytes <= _SMALL and len(x.shape) < MAX_RANK
    return (x.shape, x.dtype, x.strides) if is_plain and fits else None


def stacked(arrays: Sequence[Variable]) -> Variable:
    return Variable([each.stored for each in arrays], stack=True)
