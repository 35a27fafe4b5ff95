"""Opening one or several files, and finding which of their arrays belong together."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from ndfold.errors import FormatError, Message, Parameter, Remedy
from ndfold.storage.comparing import same_values
from ndfold.storage.formats import Detail, Members, NotNumericError, OpenRequest, dispatch, table_parts
from ndfold.storage.formats.lookup import find_array
from ndfold.storage.formats.units import is_time, text
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored
from ndfold.storage.remote.waiting import for_each
from ndfold.storage.variables import Variable

# A member that cannot be read or joined is the error that says why.
Variables = dict[str, Variable | ValueError]

_STACK = Parameter("stack", True)


def variable(
    locations: Sequence[Location],
    name: str | None,
    axis: int = 0,
    stack: bool = False,
    detail: Detail = Detail.DECODING,
) -> Variable:
    """The array of that name in each file, or else the only one."""
    if not isinstance(name, str | None):
        raise TypeError(f"name must be the name of one array or column, as text, not {name!r:.200}.")
    if len(locations) == 1:
        return Variable([dispatch.member(OpenRequest(locations[0], name, detail))], axis, stack)
    files = for_each(
        lambda location: dispatch.members(OpenRequest(location, name, max(detail, Detail.JOINING))),
        locations,
        locations,
    )
    files, locations = _end_to_end(files, locations, axis, stack)
    if name is not None and 0 < sum(name.strip("/") in found for found in files) < len(files):
        return _among_all(locations, name.strip("/"), axis, stack, detail)  # the files may be shards
    parts = [find_array(found, name, each.label) for found, each in zip(files, locations, strict=True)]
    if len(named := {part.description.name: part for part in parts if part.description.name}) > 1:
        first, second, *_ = named.values()
        raise ValueError(
            Message(
                f"{first.label} and {second.label} have different names, so they are not joined. ",
                Remedy.JOIN_OTHER_NAMES,
            )
        )
    own_name, dimensions, *_ = parts[0].description
    if own_name is None or dimensions is None:
        return Variable(parts, axis, stack)
    listing = listed(locations[0], Detail.JOINING)
    along = None if stack else _joined_dimension(listing, axis)
    if along is not None and along not in dimensions and _are_alike(parts):
        return Variable(parts[:1])
    # These need a look at the other arrays: bounds for their units, and a coordinate that is not joined.
    is_bounds = bool(arrays_in(listing)[own_name].description.inherited)
    if not stack and (is_bounds or (parts[0].description.is_coordinate and along not in dimensions)):
        return _among_all(locations, own_name, axis, stack, detail)
    joined = Variable(parts, axis, stack)
    own = None if stack else dimensions[axis]
    for path, coordinate in arrays_in(listing).items():
        may_differ = posixpath.basename(path) == own or (stack and _is_record(coordinate))
        if _labels(coordinate, parts[0]) and not may_differ:
            pairs = zip(files[1:], locations[1:], strict=True)
            each = (
                found.get(path) or dispatch.members(OpenRequest(at, path)).get(path) for found, at in pairs
            )
            _check_alike([coordinate, *(one for one in each if isinstance(one, Stored))], own)
    return joined


def _end_to_end(
    files: list[Members], locations: Sequence[Location], axis: int, stack: bool
) -> tuple[list[Members], Sequence[Location]]:
    """Where rows are joined, tables that have none are left out, and null columns follow the others."""
    if axis or stack:
        return files, locations
    if kept := [n for n, file in enumerate(files) if not table_parts.is_empty(file)]:
        files, locations = [files[n] for n in kept], [locations[n] for n in kept]
    table_parts.fill_null_columns(files)
    return files, locations


def _among_all(locations: Sequence[Location], name: str, axis: int, stack: bool, detail: Detail) -> Variable:
    if isinstance(found := variables(locations, axis, stack, detail)[name], ValueError):
        raise found
    return found


def variables(
    locations: Sequence[Location], axis: int = 0, stack: bool = False, detail: Detail = Detail.DECODING
) -> Variables:
    """Every member of the files, by name. Those of one name are joined."""
    detail = max(detail, Detail.JOINING) if len(locations) > 1 else detail
    files = for_each(lambda location: listed(location, detail), locations, locations)
    files, locations = _end_to_end(files, locations, axis, stack)
    along = None if stack or len(files) == 1 else _joined_dimension(files[0], axis)
    # The other dimensions of the arrays that are joined must be the same in every file.
    dimensions = [each.description.dimensions or () for each in arrays_in(files[0]).values()]
    fixed = {name for names in dimensions if along in names for name in names}
    found: Variables = {}
    for name, members in _by_name(files, locations).items():
        parts = [member for member in members if isinstance(member, Stored)]
        if errors := [member for member in members if isinstance(member, FormatError)]:
            # With several files, no one error's opaque tensor is the whole member.
            # Nor may one that has numbers in other files be passed over, as text is.
            kind = FormatError if parts and isinstance(errors[0], NotNumericError) else type(errors[0])
            found[name] = errors[0] if len(members) == 1 else kind(str(errors[0]))
            continue
        try:
            found[name] = _joined(parts, along, fixed, axis, stack and len(parts) == len(files))
        except ValueError as error:
            found[name] = error
    # Where the files lie on different grids, every array on those grids is refused with its coordinate.
    arrays = arrays_in(files[0]) if len(files) > 1 else {}
    for path, coordinate in arrays.items():
        if isinstance(refusal := found.get(path), ValueError) and not _is_record(coordinate):
            found |= {name: refusal for name, each in arrays.items() if _labels(coordinate, each)}
    return found


def _labels(coordinate: Stored, array: Stored) -> bool:
    """Whether `coordinate` is the coordinate of one of the dimensions of `array`."""
    group, dimension = posixpath.split(coordinate.description.name or "")
    name, dimensions, *_ = array.description
    return (
        coordinate.description.is_coordinate
        and dimension in (dimensions or ())
        and (name or "").startswith(group)
    )


def listed(location: Location, detail: Detail) -> Members:
    """All of a file's members. The bounds of a coordinate inherit its attributes, as CF says."""
    found = dispatch.members(OpenRequest(location, None, detail))
    for name, array in arrays_in(found).items():
        for key in array.description.attrs.keys() & {"bounds", "climatology"}:
            bounds = found.get(posixpath.join(posixpath.dirname(name), text(array.description.attrs[key])))
            if isinstance(bounds, Stored):
                bounds.described(bounds.description._replace(inherited=array.description.attrs))
    return found


def arrays_in(members: Members) -> dict[str, Stored]:
    return {name: each for name, each in members.items() if isinstance(each, Stored)}


def _by_name(files: list[Members], locations: Sequence[Location]) -> dict[str, list[Stored | FormatError]]:
    """The members of the files, by name. Each name must be in every file, unless nothing is to be joined.

    Nothing is joined among a checkpoint's shards, or files of one variable each with the same coordinates.
    """
    arrays = list(map(arrays_in, files))
    names = {each.description.name for found in arrays for each in found.values()} - {None}
    if all(len(found) == 1 for found in arrays) and len(names) <= 1:  # an array with no name goes with any
        [common] = names or arrays[0]
        files = [
            {str(common) if n in own else n: each for n, each in found.items()}
            for found, own in zip(files, arrays, strict=True)
        ]
    by_name: dict[str, list[Stored | FormatError]] = {}
    for found in files:
        for name, member in found.items():
            by_name.setdefault(name, []).append(member)
    parts = {
        name: [each for each in members if isinstance(each, Stored)] for name, members in by_name.items()
    }
    uneven = [name for name, members in by_name.items() if parts[name] and len(members) < len(files)]
    if not uneven:
        return by_name
    if all(
        len(each) < 2 or (each[0].description.dimensions is not None and _are_alike(each))
        for each in parts.values()
    ):
        return {
            name: members[:1] if len(parts[name]) == len(members) else members
            for name, members in by_name.items()
        }
    name = min(uneven, key=lambda each: each in files[0])
    having, lacking = (
        next(location for location, found in zip(locations, files, strict=True) if (name in found) == has)
        for has in (True, False)
    )
    raise ValueError(f"{having.label} has {name!r} and {lacking.label} does not, so they cannot be joined.")


def _joined_dimension(members: Members, axis: int) -> str | None:
    """The name of the dimension along which files like this one are joined.

    By default it is the one that records are added along: the unlimited one, or else that of time.
    Otherwise it is that axis of the largest array.
    """
    arrays = [each for each in arrays_in(members).values() if each.description.dimensions]
    records = [name for each in arrays for name in each.description.unlimited]
    times = (each for each in arrays if each.description.is_coordinate and _is_record(each))
    records += [name for each in times for name in each.description.dimensions or () if name]
    if records and axis == 0:
        return records[0]
    main = max(arrays, key=lambda each: (len(each.shape), each.nbytes), default=None)
    names = () if main is None else main.description.dimensions or ()
    return names[axis] if isinstance(axis, int) and -len(names) <= axis < len(names) else None


def _is_record(array: Stored) -> bool:
    return bool(array.description.unlimited) or is_time(array.description.attrs)


def _joined(
    parts: list[Stored], along: str | None, fixed: set[str | None], axis: int, stack: bool
) -> Variable:
    first = parts[0]
    dimensions, is_coordinate = first.description.dimensions, first.description.is_coordinate
    if len(parts) == 1:
        return Variable(parts, axis if stack else 0, stack)
    if stack:
        if is_coordinate and not _is_record(first):
            _check_alike(parts, None)
        return Variable(parts[:1]) if is_coordinate and _are_alike(parts) else Variable(parts, axis, stack)
    if along is None or dimensions is None:
        return Variable(parts, axis)
    if along in dimensions:
        if is_coordinate and not _is_record(first) and _are_alike(parts):
            problem = f"{first.label} is the same in every file, so joining along it would repeat it."
            raise ValueError(Message(problem, " Pass ", _STACK, " to join the files along a new axis."))
        return Variable(parts, dimensions.index(along))
    if dimensions and fixed.isdisjoint(dimensions) and not _are_alike(parts):
        return Variable(parts, axis)
    _check_alike(parts, along)
    return Variable(parts[:1])


def _are_alike(parts: Sequence[Stored]) -> bool:
    return all(same_values(parts[0], part) for part in parts[1:])


def _check_alike(parts: Sequence[Stored], along: str | None) -> None:
    """Refuse parts that differ. They do not lie along the joined dimension, so all must be the same."""
    if (other := next((part for part in parts[1:] if not same_values(parts[0], part)), None)) is not None:
        how = "stacked" if along is None else f"joined along {along!r}"
        problem = f"{other.label} differs from {parts[0].label}, so the files cannot be {how}."
        if other.shape:
            raise ValueError(f"{problem} Choose another axis, or open them one by one.")
        raise ValueError(Message(problem, " Pass ", _STACK, "."))
