"""Opening one or several files, and finding which of their arrays belong together."""

from __future__ import annotations

from collections.abc import Sequence

from ndfold.errors import FormatError
from ndfold.storage.formats import Asked, Detail, Members, dispatch
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored
from ndfold.storage.variables import Variable, same_values

# A member that cannot be read or joined is the error that says why.
Variables = dict[str, Variable | ValueError]


def variable(
    locations: Sequence[Location],
    name: str | None,
    axis: int = 0,
    stack: bool = False,
    detail: Detail = Detail.DECODING,
) -> Variable:
    """The array of that name in each file, or else the only one."""
    several = len(locations) > 1
    parts = [dispatch.member(Asked(location, name, _detail(detail, locations))) for location in locations]
    named = {part.description.name: part for part in parts if part.description.name is not None}
    if len(named) > 1:
        first, second, *_ = named.values()
        raise ValueError(
            f"{first.label} and {second.label} have different names, so they are not joined. "
            "nf.open_all gives each under its own, and nf.concat joins any arrays."
        )
    if several and not stack and parts[0].description.dimensions is not None:
        along = _joined_dimension(dispatch.members(Asked(locations[0], None, Detail.JOINING)), axis)
        if along not in parts[0].description.dimensions and along is not None and _are_alike(parts):
            return Variable(parts[:1])
    return Variable(parts, axis, stack)


def variables(
    locations: Sequence[Location], axis: int = 0, stack: bool = False, detail: Detail = Detail.DECODING
) -> Variables:
    """Every member of the files, by name. Those of one name are joined."""
    files = [dispatch.members(Asked(location, None, _detail(detail, locations))) for location in locations]
    along = None if stack or len(files) == 1 else _joined_dimension(files[0], axis)
    by_name = _by_name(files, locations)
    # A dimension that the main arrays are not joined along must be the same in every file.
    arrays = (parts[0] for parts in by_name.values() if isinstance(parts[0], Stored))
    dimensions = [each.description.dimensions or () for each in arrays]
    fixed = {name for names in dimensions if along in names for name in names}
    found: Variables = {}
    for name, members in by_name.items():
        parts = [member for member in members if isinstance(member, Stored)]
        if len(parts) < len(members):
            errors = [member for member in members if isinstance(member, FormatError)]
            # Of several, no one error's tensor is the whole member.
            found[name] = errors[0] if len(members) == 1 else type(errors[0])(str(errors[0]))
            continue
        try:
            found[name] = _joined(parts, along, fixed, axis, stack and len(parts) == len(files))
        except ValueError as error:
            found[name] = error
    return found


def _detail(wanted: Detail, locations: Sequence[Location]) -> Detail:
    return max(wanted, Detail.JOINING) if len(locations) > 1 else wanted


def _by_name(files: list[Members], locations: Sequence[Location]) -> dict[str, list[Stored | FormatError]]:
    """Every name must be in every file, unless none is in two, as in the shards of a checkpoint."""
    arrays = [{n: each for n, each in found.items() if isinstance(each, Stored)} for found in files]
    names = {each.description.name for found in arrays for each in found.values()} - {None}
    if all(len(found) == 1 for found in arrays) and len(names) <= 1:  # an array with no name goes with any
        [common] = names or arrays[0]
        files = [
            {common if n in own else n: each for n, each in found.items()}  # type: ignore[misc]
            for found, own in zip(files, arrays, strict=True)
        ]
    by_name: dict[str, list[Stored | FormatError]] = {}
    for found in files:
        for name, member in found.items():
            by_name.setdefault(name, []).append(member)
    counts = {
        n: len(members) for n, members in by_name.items() if any(isinstance(m, Stored) for m in members)
    }
    uneven = [name for name, count in counts.items() if count < len(files)]
    if uneven and max(counts.values()) > 1:
        name = min(uneven, key=lambda each: each in files[0])
        having, lacking = (
            next(location for location, found in zip(locations, files, strict=True) if (name in found) == has)
            for has in (True, False)
        )
        raise ValueError(
            f"{having.label} has {name!r} and {lacking.label} does not, so they cannot be joined."
        )
    return by_name


def _joined_dimension(members: Members, axis: int) -> str | None:
    """The name of that axis of the file's main array, which is the largest of those with the most axes."""
    arrays = [each for each in members.values() if isinstance(each, Stored) and each.description.dimensions]
    main = max(arrays, key=lambda each: (len(each.shape), each.nbytes), default=None)
    names = () if main is None else main.description.dimensions or ()
    return names[axis] if isinstance(axis, int) and -len(names) <= axis < len(names) else None


def _joined(
    parts: list[Stored], along: str | None, fixed: set[str | None], axis: int, stack: bool
) -> Variable:
    first, dimensions = parts[0], parts[0].description.dimensions
    if len(parts) == 1 and not stack:
        return Variable(parts)
    if stack:
        is_shared = len(parts) > 1 and first.description.is_coordinate and _are_alike(parts)
        return Variable(parts[:1]) if is_shared else Variable(parts, axis, stack)
    if along is None or dimensions is None:
        return Variable(parts, axis)
    if along in dimensions:
        return Variable(parts, dimensions.index(along))
    other = next((part for part in parts[1:] if not same_values(first, part)), None)
    if other is None:
        return Variable(parts[:1])
    if dimensions and fixed.isdisjoint(dimensions):
        return Variable(parts, axis)
    raise ValueError(
        f"{other.label} differs from {first.label}, and does not lie along {along!r}, where the files are "
        "joined. Open them one by one."
    )


def _are_alike(parts: Sequence[Stored]) -> bool:
    return all(same_values(parts[0], part) for part in parts[1:])
