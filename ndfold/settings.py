"""Options. They live in ``dask.config`` under ``ndfold`` and are frozen into each plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import dask.config
from dask.utils import parse_bytes

from ndfold.environment import from_environment
from ndfold.errors import Message, Parameter


@dataclass(frozen=True)
class Settings:
    """The options in force. None leaves the choice to the planner."""

    backend: str | None = None
    memory_limit: int | None = None
    element_threshold: int | None = None
    tad_threshold: int = 8  # ND4J's TAD_THRESHOLD
    threads: int | None = None
    device_memory_limit: int | None = None
    backend_priority: tuple[tuple[str, int], ...] = ()
    workspace_spill: str = "grow"
    workspace_mode: str | None = None
    fallback: bool = False
    prevent_unpack: bool = False
    progress: bool = True
    verbose: bool = False
    debug: bool = False
    # What the actions of other packages enter around each task, and with which value.
    around_task: tuple[tuple[Callable[[Any], Any], Any], ...] = ()

    @classmethod
    def current(cls) -> Settings:
        from_variables = from_environment()
        values = {name: value for name, (value, _) in from_variables.items() if name in OPTIONS}
        hooks = tuple((a.around_task, value) for value, a in from_variables.values() if a.around_task)
        return cls(**values | _configured(), around_task=hooks)


OPTIONS = tuple(field.name for field in fields(Settings) if field.name != "around_task")

_CHOICES = {"workspace_spill": ("grow", "outside", "fail"), "workspace_mode": ("bypass", "spill", "poison")}


def origins() -> dict[str, tuple[Any, str]]:
    """Each setting's value, and where it came from."""
    found: dict[str, tuple[Any, str]] = {name: (getattr(Settings, name), "default") for name in OPTIONS}
    found |= {name: (value, action.variable) for name, (value, action) in from_environment().items()}
    return found | {name: (value, f"Dask config ndfold.{name}") for name, value in _configured().items()}


def _configured() -> dict[str, Any]:
    section = {key.replace("-", "_"): value for key, value in dask.config.get("ndfold", {}).items()}
    return _parsed({name: section.get(name) for name in OPTIONS})


def _parsed(chosen: dict[str, Any]) -> dict[str, Any]:
    return {name: _parse(name, value) for name, value in chosen.items() if value is not None}


def _parse(name: str, value: Any) -> Any:
    parsed: Any
    if name == "backend":
        parsed, wanted = value if isinstance(value, str) else None, "a name such as 'llvm' or 'numpy'"
    elif name in _CHOICES:
        parsed, wanted = value if value in _CHOICES[name] else None, f"one of {', '.join(_CHOICES[name])}"
    elif isinstance(getattr(Settings, name), bool):
        parsed, wanted = bool(value) if value in (True, False) else None, "True or False"
    elif name == "backend_priority":
        pairs = dict(value).items() if isinstance(value, Mapping | tuple) else [(None, None)]
        valid = all(isinstance(key, str) and type(priority) is int for key, priority in pairs)
        parsed = tuple(pairs) if valid else None
        wanted = "a dict of names and integers, such as {'llvm': 200}"
    elif name.endswith("memory_limit"):
        parsed, wanted = _size(value), "a size such as '256MiB'"
    else:
        parsed, wanted = _count(value), "a number of at least 1"
    if parsed is None:
        subject = Parameter(name) if name == "memory_limit" else name  # the others have no flag
        raise ValueError(Message(subject, f" must be {wanted}, not {value!r}."))
    return parsed


def _count(value: Any) -> int | None:
    valid = isinstance(value, Real) and not isinstance(value, bool) and 1 <= float(value) < 2**80
    return int(value) if valid else None


def _size(value: Any) -> int | None:
    try:
        return _count(
            parse_bytes(value) if isinstance(value, str) and any(map(str.isdigit, value)) else value
        )
    except ValueError:
        return None


def options(
    *,
    backend: str | None = None,
    memory_limit: int | str | None = None,
    element_threshold: int | None = None,
    tad_threshold: int | None = None,
    threads: int | None = None,
    device_memory_limit: int | str | None = None,
    backend_priority: Mapping[str, int] | None = None,
    workspace_spill: str | None = None,
    workspace_mode: str | None = None,
    fallback: bool | None = None,
    prevent_unpack: bool | None = None,
    progress: bool | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> dask.config.set:
    """Set options, for a ``with`` block or, without one, from now on.

    An option overrides the environment variable that sets it.

    Parameters
    ----------
    backend : {"cuda", "llvm", "cupy", "numpy"}, optional
        By default, the backend of highest priority that can run.
    memory_limit : int or str, optional
        What a plan may use on one worker, in bytes or as text such as ``"256MiB"``.
    element_threshold : int, optional
        Work is halved until a task covers no more elements than this, or a single block.
    tad_threshold : int, optional
        Work that gives more results than this is split between its results. Other work is split along
        the reduced axes.
    threads : int, optional
        The most tasks that run at once in one process.
    device_memory_limit : int or str, optional
        What a plan may use of a worker's GPU. By default, most of what is free.
    backend_priority : dict, optional
        New priorities for some backends, such as ``{"llvm": 200}``.
    workspace_spill : {"grow", "outside", "fail"}
        What happens when a thread's scratch memory, its workspace, is too small for a request.
    workspace_mode : {"bypass", "spill", "poison"}, optional
        A debug mode for workspaces.
    fallback : bool
        Run no generated code.
    prevent_unpack : bool
        Make each implicit compute, such as ``np.asarray(x)`` or ``bool(x)``, an error.
    progress : bool
        Show a bar for long computations, if stderr is a terminal. On by default.
    verbose : bool
        Print each plan, and each task's timings, to stderr.
    debug : bool
        Print each task's steps to stderr, and poison workspaces.

    Examples
    --------
    >>> with nf.options(backend="numpy", memory_limit="256MiB"):
    ...     nf.arange(5).sum().compute()
    np.int64(10)
    """
    return dask.config.set({f"ndfold.{name}": value for name, value in _parsed(locals()).items()})
