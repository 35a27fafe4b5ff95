import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.execution import saving
from ndfold.storage.drafts import work_folder

# Forks for each request, which saves importing ndfold again. The child dies before its nth call
# that changes the disk.
KILLER = """
import os, sys, tempfile
import ndfold as nf
from ndfold.storage import staging
from killing import die_before

staging.TILE_BYTES = 64
with tempfile.TemporaryDirectory() as folder, nf.options(backend="numpy"):  # loads what is imported late
    nf.save([1], f"{folder}/x.npy", scheduler="sync")

for line in sys.stdin:
    last, statement = line.split(" ", 1)
    if not (child := os.fork()):
        with nf.options(backend="numpy"):
            die_before(int(last))
            exec(statement)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
OLD = np.arange(24.0).reshape(6, 4)
NEW = OLD[::-1] + 100
STORE = "nf.store(nf.open('x.npy')[::-1] + 100, 'x.npy', scheduler='sync')"
SAVE = "nf.save(nf.open('x.npy', chunks=3)[::-1] + 100, 'x.npy', True, scheduler='sync')"


@pytest.fixture(autouse=True)
def old_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", OLD)


@pytest.fixture(scope="module")
def killed():
    """Runs a statement in another process up to a step, and says whether that was before its end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLER], cwd=Path(__file__).parent, **pipes) as process:

        def run(step, statement):
            print(f"{step} os.chdir({os.getcwd()!r}); {statement}", file=process.stdin, flush=True)
            status = int(process.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return status != 0

        yield run


def state(values):
    return "old" if np.array_equal(values, OLD) else "new" if np.array_equal(values, NEW) else "blend"


def seen_by_numpy():
    try:
        return state(np.load("x.npy"))
    except ValueError:
        return "refused"


def interrupt_store(killed):
    """Leaves x.npy with some rows old and some new."""
    for step in itertools.count():
        np.save("x.npy", OLD)
        assert killed(step, STORE)
        if state(np.fromfile("x.npy", offset=128).reshape(OLD.shape)) == "blend":
            return


@pytest.mark.parametrize("statement", [STORE, SAVE], ids=["store", "save"])
def test_a_kill_at_every_step(killed, statement):
    outcomes = []
    while killed(len(outcomes), statement):
        outcomes.append((seen_by_numpy(), state(nf.open("x.npy").compute())))
        assert seen_by_numpy() == outcomes[-1][1]
        exec(statement)
        assert os.listdir() == ["x.npy"], "the next write clears what was abandoned"
        np.save("x.npy", OLD)
    changing = [("refused", "new")] * (statement == STORE)
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [
        ("old", "old"),
        *changing,
        ("new", "new"),
    ]
    assert seen_by_numpy() == "new"


def test_a_kill_during_recovery(killed):
    interrupt_store(killed)
    step = 0
    while killed(step, "nf.open('x.npy')"):
        assert seen_by_numpy() in ("refused", "new")
        step += 1
    assert step > 3 and seen_by_numpy() == "new"


def test_long_names_that_begin_alike_have_their_own_journals(monkeypatch):
    first, second = ("x" * 240 + f"{n}.npy" for n in range(2))
    for name in (first, second):
        np.save(name, OLD)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(saving, "copy_staged", Mock(side_effect=KeyboardInterrupt))
        nf.store(NEW, first)
    assert [state(nf.open(name).compute()) for name in (second, first)] == ["old", "new"]


@pytest.mark.parametrize("name", ["values", "plan.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)], ids=["lost", "cut"])
def test_a_damaged_journal_is_reported(killed, name, damage):
    interrupt_store(killed)
    damage(f".x.npy.journal/{name}")
    for attempt in (lambda: nf.open("x.npy"), lambda: nf.store(1, "x.npy")):
        with pytest.raises(nf.FormatError, match=r"x\.npy is partly written"):
            attempt()
    nf.save(OLD, "x.npy", overwrite=True)
    assert state(nf.open("x.npy").compute()) == "old"


def test_a_journal_is_not_applied_to_a_later_file(killed):
    interrupt_store(killed)
    np.save("x.npy", OLD)
    assert state(nf.open("x.npy").compute()) == "old" and not os.path.exists(".x.npy.journal")


@contextmanager
def room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("statement", [STORE, SAVE], ids=["store", "save"])
def test_no_room_for_the_new_values(statement):
    with pytest.raises(OSError, match=r"x\.npy") as caught, room_for(100):
        exec(statement)
    assert caught.value.errno == errno.EFBIG and seen_by_numpy() == "old" and os.listdir() == ["x.npy"]


def test_no_room_while_a_store_is_applied():
    expected = np.zeros(1000)
    np.save("x.npy", expected)
    with room_for(4000):
        with pytest.raises(OSError, match=r"finished when.*x\.npy"):
            nf.store(7, "x.npy", np.s_[400:600])
        with pytest.raises(nf.FormatError, match="cannot be finished now"):
            nf.open("x.npy")
    assert seen_by_numpy() == "refused"
    expected[400:600] = 7
    assert_array_equal(nf.open("x.npy").compute(), expected)


def replace_source():
    np.save("other.npy", NEW)
    os.replace("other.npy", "source.npy")


@pytest.mark.parametrize(
    "change", [replace_source, lambda: os.truncate("source.npy", 200)], ids=["swap", "cut"]
)
@pytest.mark.parametrize("write", [nf.store, lambda *args, **kwargs: nf.save(*args, True, **kwargs)])
def test_a_source_that_changes_midway_is_not_written(monkeypatch, change, write):
    np.save("source.npy", -OLD)
    x, pwrite = nf.open("source.npy", chunks=(1, 4)), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: change() or pwrite(*args))
    with pytest.raises(nf.SourceChangedError, match=r"source\.npy"), nf.options(element_threshold=8):
        write(x, "x.npy", scheduler="sync")
    assert seen_by_numpy() == "old" and sorted(os.listdir()) == ["source.npy", "x.npy"]


def test_a_live_draft_is_never_cleared(killed):
    with work_folder(os.path.realpath("x.npy"), "x.npy") as folder:
        Path(folder, "draft").write_text("mine")
        assert not killed(-1, SAVE)
        nf.save(OLD, "x.npy", overwrite=True)
        assert Path(folder, "draft").read_text() == "mine"
    assert os.listdir() == ["x.npy"]


ADDER = """
import sys
import numpy as np, ndfold as nf

print(flush=True)
sys.stdin.read()
for n in range(int(sys.argv[1]), 40, 2):
    nf.store(n, "x.npy", np.s_[:, n])
"""


def test_stores_from_two_processes_are_all_kept():
    np.save("x.npy", np.full((50, 40), -1))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", ADDER, "0"], **pipes) as even,
        subprocess.Popen([sys.executable, "-c", ADDER, "1"], **pipes) as odd,
    ):
        even.stdout.readline(), odd.stdout.readline()
        even.stdin.close(), odd.stdin.close()
    assert (even.returncode, odd.returncode, os.listdir()) == (0, 0, ["x.npy"])
    assert_array_equal(np.load("x.npy"), np.tile(np.arange(40), (50, 1)))
