"""Finding the member of a file that a name means."""

from __future__ import annotations

from collections.abc import Mapping

from ndfold.errors import FormatError, Message, Parameter
from ndfold.storage.formats import Members
from ndfold.storage.protocol import Stored

_LISTED_NAMES = 20


def find_array(found: Members, name: str | None, label: str) -> Stored:
    """The member that is meant. If it is no array, this raises the error that says why."""
    stored = found[find_name(found, name, label)]
    if isinstance(stored, FormatError):
        raise stored
    return stored


def find_name(found: Mapping[str, object], name: str | None, label: str) -> str:
    """The name of the member that is meant: `name`, or else that of the only array."""
    for spelling in () if name is None else (name, name.strip("/")):
        if spelling in found:
            return spelling
    usable = [each for each, member in found.items() if not isinstance(member, FormatError)] or list(found)
    if name is None and len(usable) == 1:
        return usable[0]
    names = [repr(each) for each in usable[:_LISTED_NAMES]]
    if len(usable) > len(names):
        names.append(f"and {len(usable) - len(names):,} more")
    listing = f" It has: {', '.join(names)}." if names else ""
    if name is not None:
        raise ValueError(f"{label} has no array named {name!r}.{listing}")
    if not usable:
        raise ValueError(f"{label} holds no arrays.")
    needed = Parameter("name", wording="a name")
    raise ValueError(Message(f"{label} holds {len(usable):,} arrays, so ", needed, f" is needed.{listing}"))
