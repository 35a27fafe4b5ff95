"""The command as a real process: its entry points, signals, pipes and terminal."""

import os
import select
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pytest

import ndfold as nf

MODULE = [sys.executable, "-m", "ndfold"]
PATIENCE = 120  # seconds, after which the command has hung
# Only site-packages counts, since another environment may have left its metadata in the checkout.
IS_INSTALLED = any(distributions(name="ndfold", path=[sysconfig.get_path("purelib")]))


@contextmanager
def started(line, command=MODULE, stderr=subprocess.PIPE):
    with subprocess.Popen(
        [*command, *line.split()],
        stdout=subprocess.PIPE,
        stderr=stderr,
        # A shell ignores SIGINT for its background jobs, and children inherit that.
        preexec_fn=(lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) if os.name == "posix" else None,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process):
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, *(each and each.replace(os.linesep.encode(), b"\n") for each in (out, err))


@pytest.fixture
def long_work():
    """A command that reads 64 GiB of zeros, from a sparse file that takes no space."""
    if os.name != "posix":
        pytest.skip("the command is stopped by a signal")
    np.lib.format.open_memmap("zeros.npy", "w+", "float32", (2**18, 2**16))
    yield "reduce logsumexp zeros.npy --axis -1 -o y.npy --overwrite"
    os.unlink("zeros.npy")


@pytest.mark.skipif(not IS_INSTALLED, reason="ndfold is not installed")
def test_the_installed_script():
    with started("--version", [Path(sysconfig.get_path("scripts"), "ndfold")]) as process:
        assert finished(process) == (0, f"ndfold {nf.__version__}\n".encode(), b"")


def test_an_error_sets_the_status():
    with started("describe missing.npy") as process:
        assert finished(process) == (1, b"", b"ndfold: missing.npy: No such file or directory.\n")


def test_a_closed_pipe_is_quiet():
    with started("describe x.npy") as process:
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait(PATIENCE) == 141  # as after SIGPIPE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_leaves_the_old_file_and_no_other(long_work, number):
    before, deadline = set(os.listdir()), time.monotonic() + PATIENCE
    with started(long_work) as process:
        while not any(map(os.path.getsize, set(os.listdir()) - before)):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        process.send_signal(number)
        assert finished(process) == (128 + number, b"", b"")
    assert set(os.listdir()) == before
    np.testing.assert_array_equal(np.load("y.npy"), np.arange(5.0))


def test_long_work_shows_a_bar_on_a_terminal(long_work):
    screen, terminal = os.openpty()
    pytest.importorskip("termios").tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as reader, started(long_work, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"%|" not in shown:
            assert select.select([reader], [], [], PATIENCE)[0]
            shown += reader.read(1024)
        process.terminate()
        assert finished(process) == (128 + signal.SIGTERM, b"", None)
    assert shown.startswith(b"\rlogsumexp:")


def test_no_bar_where_stderr_is_not_a_terminal(ndfold, monkeypatch):
    monkeypatch.setattr("ndfold.monitoring.progress.DELAY", 0)
    assert ndfold("reduce sum y.npy") == (0, "10.0\n", "")


SIGNALLED = """
import signal, sys, time, weakref
from ndfold.cli import info, main

def in_a_finalizer(args):
    held = set()
    reference = weakref.ref(held, lambda _: signal.raise_signal(number))
    del held
    time.sleep(30)

def in_an_eval(args):  # as when an import makes a named tuple
    eval("signal.raise_signal(number)")

run, number = globals()[sys.argv[1]], int(sys.argv[2])
signal.signal(signal.SIGINT, signal.default_int_handler)
info.configure = lambda parser: parser.set_defaults(run=run)
sys.argv = ["ndfold", "info"]
sys.exit(main.main())
"""


@pytest.mark.parametrize(
    ("place", "number"),
    [("in_a_finalizer", signal.SIGTERM), ("in_a_finalizer", signal.SIGINT), ("in_an_eval", signal.SIGINT)],
)
def test_a_signal_gives_its_status_wherever_it_arrives(place, number):
    Path("signalled.py").write_text(SIGNALLED)
    with started(f"signalled {place} {number:d}", [sys.executable, "-m"]) as process:
        assert finished(process) == (128 + number, b"", b"")
