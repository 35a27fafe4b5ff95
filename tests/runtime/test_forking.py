"""Forks happen in a process of their own, since pytest's has threads that belong to other tests."""

import subprocess
import sys

import pytest

PROGRAM = """
import faulthandler, os, sys, threading, time
import h5py, numpy as np, ndfold as nf

values = np.arange(2**23, dtype="f4").reshape(-1, 512) % 7
with h5py.File(sys.argv[1], "w") as file:
    file.create_dataset("x", data=values, chunks=(512, 512), compression="gzip", compression_opts=1)
x, stopped = nf.open(sys.argv[1]), threading.Event()
assert x.sum().compute() == values.sum(dtype="f8")


def busy():  # it plans and compiles something new each time
    y = x
    while not stopped.is_set():
        y = nf.sqrt(y + 1)
        y.max(axis=0).compute()


thread = threading.Thread(target=busy if sys.argv[2] == "busy" else None)
thread.start()
for n in range(6):
    time.sleep(0.013 * n)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(30, exit=True)
        os._exit(0 if (x * x).max(axis=1).sum().compute() == 36 * len(values) else 1)
    if status := os.waitpid(child, 0)[1]:
        break
stopped.set()
thread.join()
sys.exit(bool(status))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
@pytest.mark.parametrize("parent", ["idle", "busy"])
def test_a_forked_child_can_compute(parent, tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "x.h5"), parent]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr


BESIDE_A_CLUSTER = """
import faulthandler, os, sys
import ndfold as nf

with nf.cluster("laptop", n_workers=1):
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(30, exit=True)
        os._exit(0 if nf.arange(10).sum().compute() == 45 else 1)
    status = os.waitpid(child, 0)[1]
    assert nf.arange(10).sum().compute() == 45
sys.exit(bool(status))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_child_leaves_the_cluster_to_its_parent():
    done = subprocess.run(
        [sys.executable, "-c", BESIDE_A_CLUSTER], capture_output=True, text=True, timeout=120
    )
    assert not done.returncode, done.stderr
