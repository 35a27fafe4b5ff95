"""Keeping a forked process usable, such as a PyTorch DataLoader's worker.

A fork copies only the thread that calls it. The child would wait for ever on another thread's locks, and on
pools whose threads it does not have. So a fork waits for a moment at which no task runs, and the child
starts with free locks, no pools and no cluster.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import dask.config
import dask.threaded

from ndfold import system

PATIENCE = 10  # in seconds. A task takes about one, unless it waits for the thread that forks

_LOCKS = type(threading.Lock()), type(threading.RLock())
_changed = threading.Condition()
_running: list[int] = []  # the thread of each task
_forks = 0  # that are waiting or under way


@contextmanager
def between_forks() -> Iterator[None]:
    """Run a task, which does not start while a fork waits."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _forks or thread in _running)
        _running.append(thread)
    try:
        yield
    finally:
        with _changed:
            _running.remove(thread)
            _changed.notify_all()


def _before() -> None:
    global _forks
    with _changed:
        _forks += 1
        _changed.wait_for(lambda: set(_running) <= {threading.get_ident()}, PATIENCE)


def _in_parent() -> None:
    global _forks
    with _changed:
        _forks -= 1
        _changed.notify_all()


def _in_child() -> None:
    global _changed, _forks
    _changed, _forks = threading.Condition(), 0
    _running[:] = [thread for thread in _running if thread == threading.get_ident()]
    dask.threaded.pools.clear()
    dask.threaded.default_pool = None
    if dask.config.get("scheduler", None) == "dask.distributed":  # a client's event loop is a thread too
        dask.config.config["scheduler"] = "threads"
    for lock in _shared_locks():
        lock._at_fork_reinit()


def _shared_locks() -> Iterator[Any]:
    """Those that planning and opening take: the locks of modules, of their classes and of their singletons.

    Before Python 3.12, each cached property has one too.
    """
    modules = [each for name, each in sys.modules.items() if name.startswith(("ndfold.", "dask.threaded"))]
    for value in (value for module in modules for value in vars(module).values()):
        owner = getattr(value, "__self__", value) if callable(value) else value
        is_ours = str(getattr(owner, "__module__", "")).startswith("ndfold.")
        members = getattr(owner, "__dict__", {}).values() if is_ours else [value]
        held = (getattr(each, "lock", None) if type(each) is cached_property else each for each in members)
        yield from (each for each in held if type(each) in _LOCKS)


system.at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
