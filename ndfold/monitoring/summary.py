"""A computation as people who watch it see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dask.utils import key_split

MOST_NAMES = 8  # that a view lists


class StageProgress(NamedTuple):
    """One stage. The keys of the tasks that do its reading start with `name`."""

    title: str
    name: str
    tasks: int
    bytes_read: int
    bytes_exchanged: int = 0  # that its tasks are handed in parts
    bytes_spilled: int = 0  # of its results, which the plan has no room for in memory


class Summary(NamedTuple):
    """`sources` and `targets` are users' own text."""

    title: str
    backend: str
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    stages: tuple[StageProgress, ...]

    @classmethod
    def of(cls, keys: Iterable[Any]) -> Summary:
        """For tasks that have no plan."""
        counts = Counter(key[0] for key in keys)
        stages = tuple(StageProgress(key_split(name), name, tasks, 0) for name, tasks in counts.items())
        return cls(", ".join(stage.title for stage in stages), "", (), (), stages)

    @property
    def tasks(self) -> int:
        return max(sum(stage.tasks for stage in self.stages), 1)


def short_list(names: Sequence[str]) -> list[str]:
    """Users' names as a short list of valid Unicode, which a file's name need not be."""
    shown = [name.encode(errors="backslashreplace").decode() for name in names[:MOST_NAMES]]
    return shown if len(names) <= MOST_NAMES else [*shown, f"and {len(names) - MOST_NAMES:,} more"]
