"""ND4J's environment actions: one table from variables to settings, which packages can extend."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import psutil

ENTRY_POINTS = "ndfold.environment"
_THREADS = "OMP_NUM_THREADS"


class Action(NamedTuple):
    """What a variable sets. Publish one under the entry point group ``ndfold.environment``.

    `parse` turns the variable's text into the setting's value, or None to leave it alone, and
    raises ValueError saying what it accepts. `around_task`, given that value, is entered around
    each task wherever it runs, so it must be importable there.
    """

    variable: str
    setting: str
    parse: Callable[[str], Any]
    around_task: Callable[[Any], AbstractContextManager[Any]] | None = None


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1", "yes", "on")


def _mode_if_true(mode: str) -> Callable[[str], str | None]:
    return lambda text: mode if boolean(text) else None


def _workspace_mode(text: str) -> str | None:
    name = text.lower().removesuffix("_everything")  # as ND4J spells them
    if name in ("bypass", "spill", "poison"):
        return name
    try:
        return "poison" if name != "disabled" and boolean(name) else None
    except ValueError:
        raise ValueError("poison (or true), bypass, spill or false") from None


def _thread_count(text: str) -> int:
    outermost = text.partition(",")[0].strip()  # OpenMP takes a count for each level of nesting
    if not outermost.isdecimal() or not int(outermost):
        raise ValueError("a whole number of at least 1")
    return int(outermost)


_BUILT_IN = (
    Action("NDFOLD_DEBUG", "debug", boolean),
    Action("NDFOLD_VERBOSE", "verbose", boolean),
    Action("NDFOLD_FALLBACK", "fallback", boolean),
    Action("NDFOLD_WORKSPACES_BYPASS", "workspace_mode", _mode_if_true("bypass")),
    Action("NDFOLD_WORKSPACES_DEBUG", "workspace_mode", _workspace_mode),
    Action("NDFOLD_WORKSPACES_SPILL", "workspace_mode", _mode_if_true("spill")),
    Action(_THREADS, "threads", _thread_count),
    Action("NDFOLD_PREVENT_UNPACK", "prevent_unpack", boolean),
)


@cache
def actions() -> tuple[Action, ...]:
    """The first action for each variable, built-in ones first."""
    table: dict[str, Action] = {}
    for action in (*_BUILT_IN, *(point.load() for point in entry_points(group=ENTRY_POINTS))):
        table.setdefault(action.variable, action)
    return tuple(table.values())


def from_environment() -> dict[str, tuple[Any, Action]]:
    """The value of each setting that a variable sets, and the action that did."""
    found: dict[str, tuple[Any, Action]] = {}
    for action in actions():
        given = _user_threads.text() if action.variable == _THREADS else os.environ.get(action.variable, "")
        text = given.strip()
        try:
            value = action.parse(text) if text else None
        except ValueError as error:
            raise ValueError(f"{action.variable} must be {error}, not {text!r}.") from None
        if value is not None and (first := found.setdefault(action.setting, (value, action)))[0] != value:
            raise ValueError(f"{first[1].variable} and {action.variable} disagree. Set only one of them.")
    return found


def _nanny_wrote(environment: Mapping[str, str]) -> bool:
    """Starting a Dask nanny writes these, and OMP_NUM_THREADS=1 if it is unset, into its parent."""
    return environment.get("PYTHONHASHSEED") == "6640" or environment.get("MALLOC_TRIM_THRESHOLD_") == "65536"


class _UserThreadCount:
    """Remembers OMP_NUM_THREADS as the user set it, so that a nanny's 1 is not taken for the user's."""

    def __init__(self) -> None:
        self._before_nanny: str | None = None
        self.text()

    def text(self) -> str:
        text = os.environ.get(_THREADS, "")
        if text != "1" or not _nanny_wrote(os.environ):
            self._before_nanny = text
        elif self._before_nanny is None:  # ndfold was imported late: ask what the process began with
            start = psutil.Process().environ()
            self._before_nanny = "" if _nanny_wrote(start) else start.get(_THREADS, "")
        return text if text != "1" or self._before_nanny == "1" else ""


_user_threads = _UserThreadCount()
