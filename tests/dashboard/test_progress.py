import os
import re
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr

import pytest

from ndfold.monitoring import progress
from ndfold.stages.map_reduce import tasks

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
PATIENCE = 120  # seconds
UNDER_WAY = re.compile(rb"norm2: +[1-9]\d?%\|")


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0.05)


@contextmanager
def terminal():
    """Makes stderr a terminal. Gives a function that reads the screen until a pattern appears."""
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))

    def read_until(pattern):
        shown = b""
        while not pattern.search(shown):
            assert select.select([screen], [], [], PATIENCE)[0] and len(shown) < 2**16, shown[-500:]
            shown += os.read(screen, 4096)
        return shown

    with open(screen, "rb"), open(device, "w") as stream, redirect_stderr(stream):
        yield read_until


def test_a_cluster_shows_progress(table, held):
    with terminal() as read_until:
        with held(table().norm2().compute) as computing:
            shown = read_until(UNDER_WAY)
        read_until(re.compile(rb"\r +\r"))  # the bar is wiped
    assert b"100%" not in shown and computing.result() > 0


def test_threads_show_progress(table, monkeypatch):
    started, go, run = [], threading.Event(), tasks._Folding.run

    def waiting(self):
        started.append(self)
        if started[0] is not self:
            go.wait(PATIENCE)
        return run(self)

    monkeypatch.setattr(tasks._Folding, "run", waiting)
    with terminal() as read_until, ThreadPoolExecutor(1) as pool:
        computing = pool.submit(table().norm2().compute)
        try:
            shown = read_until(UNDER_WAY)
        finally:
            go.set()
        read_until(re.compile(rb"\r +\r"))
    assert b"100%" not in shown and computing.result() > 0
