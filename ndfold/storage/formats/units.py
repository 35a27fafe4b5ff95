"""The units that an array's attributes give, in a form that can be compared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

UNITS = ("units", "calendar")  # the attributes that give them
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


def is_time(attrs: Mapping[str, Any]) -> bool:
    return " since " in text(attrs.get("units")) or text(attrs.get("dtype")).startswith("timedelta")


def units_of(attrs: Mapping[str, Any]) -> str | None:
    """The units with their calendar, in one spelling, so that they can be compared. None if not given."""
    if "units" not in attrs or not (words := " ".join(text(attrs["units"]).split())):
        return None
    unit, since, epoch = words.partition(" since ")
    if not since:  # m/s, m s^-1 and m s**-1 are all m s-1
        return re.sub(
            r" ?/ ?([A-Za-z]+)(\d*)", lambda m: f" {m[1]}-{m[2] or 1}", re.sub(r"\*\*|\^", "", words)
        )
    epoch = re.sub(r"([ T]0+(:0+)*(\.0*)?)? ?(Z|UTC|\+00:?00)?$", "", epoch).replace("T", " ")
    epoch = re.sub(r"-(\d)\b", r"-0\1", epoch)
    calendar = text(attrs.get("calendar", "standard")).lower()
    calendar = _CALENDARS.get(calendar, calendar)
    if calendar == "proleptic_gregorian" and re.match(r"(1[6-9]|[2-9]\d)\d\d-", epoch):
        calendar = "standard"  # the two differ only before 1582
    spelled = f"{unit.lower().removesuffix('s')}s since {epoch}"
    return spelled if calendar == "standard" else f"{spelled} in the {calendar} calendar"


def text(value: Any) -> str:
    """An attribute as text. Some writers of HDF5 store a string as an array of one."""
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
