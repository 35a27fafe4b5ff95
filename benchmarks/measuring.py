"""Taking a measurement, and holding it to a target."""

import multiprocessing
import operator
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

from ndfold.backends.discovery import named

RUNS = 7

_RELATIONS = {"under": operator.lt, "at most": operator.le, "at least": operator.ge}


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    relation: str
    bound: float
    unit: str = ""

    @property
    def met(self):
        return _RELATIONS[self.relation](self.measured, self.bound)

    def __str__(self):
        return (
            f"{'met' if self.met else 'MISSED':<7}{self.what}: {round(self.measured, 2):,}{self.unit} "
            f"(target: {self.relation} {self.bound:,}{self.unit})"
        )


def timed(function, *args):
    """Seconds, and the result."""
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def best(*calls, runs=RUNS, pause=0, are_warm=False):
    """For each call, the seconds and the result of its fastest run.

    Unless the calls `are_warm`, a first round warms the page cache and compiles. They take turns, so
    that a machine whose speed drifts treats them alike. `pause` comes before each.
    """
    rounds = [[time.sleep(pause) or timed(call) for call in calls] for _ in range(runs + (not are_warm))]
    return [min(each, key=operator.itemgetter(0)) for each in zip(*rounds[-runs:], strict=True)]


def fastest(peers):
    """The name of the quickest peer, by the second run of each."""
    seconds = {name: [timed(call)[0] for _ in range(2)][-1] for name, call in peers.items() if len(peers) > 1}
    return min(peers, key=lambda name: seconds.get(name, 0))


def without_result(call):
    """Results that piled up would have each run wait for memory that the system has never handed out."""
    return lambda: call() is None


def in_fresh_process(function, *args):
    """Call `function` in a new interpreter, which has imported its module and compiled nothing."""
    with (
        mock.patch.dict(os.environ, NDFOLD_KERNEL_CACHE="off"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *args).result()


def cpu_backend():
    """The name of the best one that can run here."""
    return "numpy" if named("llvm").obstacle() else "llvm"
