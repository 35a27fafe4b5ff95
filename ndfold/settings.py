"""Options. They live in ``dask.config`` under ``ndfold`` and are frozen into each plan."""

from __future__ import annotations

from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import dask.config
from dask.utils import parse_bytes


@dataclass(frozen=True)
class Settings:
    """The options in force. None leaves the choice to the planner."""

    backend: str | None = None
    memory_limit: int | None = None
    element_threshold: int | None = None
    tad_threshold: int = 8  # ND4J's TAD_THRESHOLD

    @classmethod
    def current(cls) -> Settings:
        chosen = {f.name: dask.config.get(f"ndfold.{f.name}", None) for f in fields(cls)}
        return cls(**_parsed(chosen))


def _parsed(chosen: dict[str, Any]) -> dict[str, Any]:
    return {name: _parse(name, value) for name, value in chosen.items() if value is not None}


def _parse(name: str, value: Any) -> Any:
    if name == "backend":
        if not isinstance(value, str):
            raise ValueError(f"backend must be a name such as 'llvm' or 'numpy', not {value!r}.")
        return value
    number = value
    if name == "memory_limit" and isinstance(value, str):
        try:
            number = parse_bytes(value) if any(map(str.isdigit, value)) else None
        except ValueError:
            number = None
    if isinstance(number, bool) or not isinstance(number, Real) or not 1 <= float(number) < 2**80:
        wanted = "a size such as '256MiB'" if name == "memory_limit" else "a number of at least 1"
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return int(float(number))


def options(
    *,
    backend: str | None = None,
    memory_limit: int | str | None = None,
    element_threshold: int | None = None,
    tad_threshold: int | None = None,
) -> dask.config.set:
    """Set options, for a ``with`` block or, without one, from now on.

    Parameters
    ----------
    backend : {"llvm", "numpy"}, optional
        By default, the backend of highest priority that can run.
    memory_limit : int or str, optional
        What a plan may use on one worker, in bytes or as text such as ``"256MiB"``.
    element_threshold : int, optional
        Work is halved until a task covers no more elements than this, or a single block.
    tad_threshold : int, optional
        A piece with more output slices than this is halved across them, and any other along
        the reduced axes.

    Examples
    --------
    >>> with nf.options(backend="numpy", memory_limit="256MiB"):
    ...     nf.arange(5).sum().compute()
    np.int64(10)
    """
    chosen = {
        "backend": backend,
        "memory_limit": memory_limit,
        "element_threshold": element_threshold,
        "tad_threshold": tad_threshold,
    }
    return dask.config.set({f"ndfold.{name}": value for name, value in _parsed(chosen).items()})
