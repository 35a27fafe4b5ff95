"""The record of a scheduler's computations: all that run, and the last few that ended."""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import Any

from ndfold.monitoring.summary import StageProgress, Summary

HISTORY = 50  # computations
ENDINGS = ("done", "failed", "cancelled")


class StageRecord:
    def __init__(self, stage: StageProgress) -> None:
        self.stage, self.done = stage, 0
        self.counted: set[Any] = set()  # Dask may finish a task more than once

    @property
    def bytes_read(self) -> int:
        """An estimate until the pass is complete, as its tasks are of nearly one size."""
        return self.stage.bytes_read * self.done // max(self.stage.tasks, 1)

    def figures(self) -> dict[str, Any]:
        return {
            "title": self.stage.title,
            "tasks": self.stage.tasks,
            "tasks_done": self.done,
            "bytes": self.stage.bytes_read,
            "bytes_read": self.bytes_read,
        }


class Record:
    def __init__(self, span: str, client: str, summary: Summary) -> None:
        self.span, self.client, self.summary = span, client, summary
        self.passes = [StageRecord(stage) for stage in summary.stages]
        self.state, self.error = "running", ""
        self.began = monotonic()
        self.ended: float | None = None

    @property
    def fraction(self) -> float:
        return sum(p.done for p in self.passes) / self.summary.tasks

    def figures(self) -> dict[str, Any]:
        now = monotonic()
        seconds, read = (self.ended or now) - self.began, sum(p.bytes_read for p in self.passes)
        return {
            "span": self.span,
            "title": self.summary.title,
            "backend": self.summary.backend,
            "sources": self.summary.sources,
            "targets": self.summary.targets,
            "state": self.state,
            "error": self.error,
            "fraction": self.fraction,
            "seconds": seconds,
            "seconds_ago": now - (self.ended or now),
            "bytes_read": read,
            "bytes_per_second": read / seconds if seconds else 0.0,
            "passes": [p.figures() for p in self.passes],
        }


class Ledger:
    """A computation is known by the id of its span. Only the scheduler's event loop comes here."""

    def __init__(self) -> None:
        self.running: dict[str, Record] = {}
        self.recent: deque[Record] = deque(maxlen=HISTORY)
        self.endings = dict.fromkeys(ENDINGS, 0)
        self.bytes_read = 0
        self._passes: dict[str, StageRecord] = {}

    def begin(self, span: str, client: str, summary: Summary) -> None:
        record = self.running[span] = Record(span, client, summary)
        self._passes.update((p.stage.name, p) for p in record.passes)

    def count(self, key: Any) -> None:
        """Note that a task has finished, which may be anyone's."""
        found = self._passes.get(key[0]) if isinstance(key, tuple) and key else None
        if found is not None and key not in found.counted:
            before = found.bytes_read
            found.counted.add(key)
            found.done += 1
            self.bytes_read += found.bytes_read - before

    def fraction(self, span: str) -> float | None:
        return self.running[span].fraction if span in self.running else None

    def end(self, span: str, state: str, error: str = "") -> None:
        record = self.running.pop(span, None)
        if record is None:
            return
        record.state, record.error, record.ended = state, error, monotonic()
        for ended in record.passes:
            ended.counted.clear()
            self._passes.pop(ended.stage.name, None)
        self.recent.appendleft(record)
        self.endings[state] += 1

    def abandon(self, client: str) -> None:
        for record in list(self.running.values()):
            if record.client == client:
                self.end(record.span, "cancelled", "its client left")

    def figures(self) -> dict[str, Any]:
        return {
            "running": [record.figures() for record in self.running.values()],
            "recent": [record.figures() for record in self.recent],
            "endings": dict(self.endings),
            "bytes_read": self.bytes_read,
        }
