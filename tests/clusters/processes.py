"""Looking at processes, and at what they listen on."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

PATIENCE = 180  # seconds: only something that hangs takes so long, even on a loaded machine


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family():
    return {psutil.Process(), *psutil.Process().children(recursive=True)}


def listening(processes=None):
    found = set()
    for process in family() if processes is None else processes:
        with suppress(psutil.NoSuchProcess):
            found |= {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return found


@contextmanager
def python(*args, prefix=(), **keywords):
    """A process with a group of its own, which does not outlive the block."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*prefix, sys.executable, *args]
    with psutil.Popen(command, text=True, start_new_session=True, **pipes | keywords) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
