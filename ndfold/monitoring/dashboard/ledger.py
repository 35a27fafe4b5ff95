"""The record of a scheduler's computations: all that run, and the last few that ended."""

from __future__ import annotations

from collections import Counter, deque
from time import monotonic
from typing import Any

from ndfold.monitoring.summary import StageProgress, Summary

HISTORY = 50  # computations
MOST_EXPECTED = 4096  # stages of graphs that were handed to other code, which may never run them
ENDINGS = ("done", "failed", "cancelled")
AMOUNTS = ("bytes_read", "bytes_exchanged", "bytes_spilled")


class StageRecord:
    def __init__(self, span: str, stage: StageProgress) -> None:
        self.span, self.stage, self.done = span, stage, 0
        self.counted: set[Any] = set()  # Dask may finish a task more than once

    def so_far(self) -> Counter[str]:
        """Estimates until the stage is complete, as its tasks are of nearly one size."""
        tasks = max(self.stage.tasks, 1)
        return Counter({name: getattr(self.stage, name) * self.done // tasks for name in AMOUNTS})

    def figures(self) -> dict[str, Any]:
        return {
            "title": self.stage.title,
            "tasks": self.stage.tasks,
            "tasks_done": self.done,
            "bytes": self.stage.bytes_read,
            **self.so_far(),
        }


class Record:
    def __init__(self, span: str, client: str, summary: Summary) -> None:
        self.span, self.client, self.summary = span, client, summary
        self.passes = [StageRecord(span, stage) for stage in summary.stages]
        self.state, self.error = "running", ""
        self.awaited: set[Any] = set()  # its tasks that are yet to end, if other code started it
        self.began = monotonic()
        self.ended: float | None = None

    @property
    def fraction(self) -> float:
        return sum(p.done for p in self.passes) / self.summary.tasks

    def figures(self) -> dict[str, Any]:
        now = monotonic()
        seconds, passes = (self.ended or now) - self.began, [p.figures() for p in self.passes]
        amounts = {name: sum(p[name] for p in passes) for name in AMOUNTS}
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
            **amounts,
            "bytes_per_second": amounts["bytes_read"] / seconds if seconds else 0.0,
            "passes": passes,
        }


class Ledger:
    """Only the scheduler's event loop comes here.

    A computation is known by the id of its span. One that other code starts has no client to tell of its
    beginning and its end, so it is known by its first stage's name, and lasts while its tasks do.
    """

    def __init__(self) -> None:
        self.running: dict[str, Record] = {}
        self.recent: deque[Record] = deque(maxlen=HISTORY)
        self.endings = dict.fromkeys(ENDINGS, 0)
        self.amounts = Counter(dict.fromkeys(AMOUNTS, 0))
        self._expected: dict[str, Summary] = {}  # by the name of each stage, oldest first
        self._passes: dict[str, StageRecord] = {}

    def begin(self, span: str, client: str, summary: Summary) -> None:
        record = self.running[span] = Record(span, client, summary)
        self._passes.update((p.stage.name, p) for p in record.passes)

    def expect(self, summary: Summary) -> None:
        self._expected.update((stage.name, summary) for stage in summary.stages)
        while len(self._expected) > MOST_EXPECTED:
            del self._expected[next(iter(self._expected))]

    def arrive(self, key: Any) -> None:
        """Note that a task is to be run, which may be anyone's."""
        if (summary := self._expected.get(_name(key))) is not None:
            if (span := summary.stages[0].name) not in self.running:
                self.begin(span, "", summary)
            self.running[span].awaited.add(key)

    def leave(self, key: Any, state: str) -> None:
        """Note how a task ended. One that is not done ends its computation, and so does the last."""
        stage = self._passes.get(_name(key))
        if stage is not None and key in (record := self.running[stage.span]).awaited:
            record.awaited.remove(key)
            if state != "done" or not record.awaited:
                self.end(record.span, state)

    def count(self, key: Any) -> None:
        """Note that a task has finished, which may be anyone's."""
        found = self._passes.get(_name(key))
        if found is not None and key not in found.counted:
            before = found.so_far()
            found.counted.add(key)
            found.done += 1
            self.amounts.update(found.so_far() - before)

    def fraction(self, span: str) -> float | None:
        return self.running[span].fraction if span in self.running else None

    def end(self, span: str, state: str, error: str = "") -> None:
        record = self.running.pop(span, None)
        if record is None:
            return
        record.state, record.error, record.ended = state, error, monotonic()
        record.awaited.clear()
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
            **self.amounts,
        }


def _name(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) and key else None
