"""A fork while another thread compiles the loops that run outside any task."""

import subprocess
import sys

import pytest

PROGRAM = """
import faulthandler, os, sys, threading, time
import numpy as np, ndfold as nf
from ndfold.backends.llvm.machine_code import Loader

load, inside, indices = Loader.load, threading.Event(), np.indices((100, 100)).reshape(2, -1).T[::-1]


def slow_load(*args):
    if args[-1] == "kernel" and not inside.is_set():
        inside.set()
        time.sleep(0.3)
    return load(*args)


Loader.load = slow_load
threading.Thread(target=nf.coo, args=(np.ones(10**4), indices, (100, 100))).start()
assert inside.wait(60)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(30, exit=True)
    os._exit(int(nf.coo(np.ones(10**4), indices, (100, 100)).sum().compute() != 10**4))
sys.exit(bool(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_child_can_sort_entries():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
