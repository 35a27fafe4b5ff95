"""Faults that strike a worker in the middle of a task."""

import itertools
import os
import signal
import subprocess
from collections import defaultdict

from distributed import get_worker

from ndfold.runtime.gate import Gate

_check = Gate.check
AFTER_ONE_BLOCK = 2  # a task asks its gate on entering, and then before each block


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def unplug():
    subprocess.run(["ip", "link", "set", "uplink", "down"], check=True)


def arm(fault, marker, committing=False):
    """Strike the first task of one phase to finish a block, on any armed worker. `marker` records it."""
    asked = defaultdict(itertools.count)

    def check(gate):
        key = get_worker().get_current_task()
        if next(asked[key]) == AFTER_ONE_BLOCK and key[0].startswith("store-tiles") == committing:
            try:
                os.symlink(str(key), marker)
            except FileExistsError:
                pass
            else:
                fault()
        _check(gate)

    Gate.check = check
