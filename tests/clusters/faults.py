"""Faults that strike a worker in the middle of a task."""

import itertools
import os
import signal
import subprocess
import threading
from collections import defaultdict

from distributed import get_worker

from ndfold.runtime.limiter import TaskLimiter
from ndfold.stages.map_reduce.batches import BlockBatches

_check, _run = TaskLimiter.check, BlockBatches.run
AFTER_ONE_BLOCK = 2  # a task asks its gate on entering, and then before each block


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def unplug():
    subprocess.run(["ip", "link", "set", "uplink", "down"], check=True)


def cancel_job():
    subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], check=True)
    threading.Event().wait()  # so that the task never ends here


def arm(fault, marker, committing=False):
    """Strike the first task of one phase to finish a block or a strip. `marker` records it."""
    asked = defaultdict(itertools.count)

    def strike():
        key = get_worker().get_current_task()
        if key[0].startswith("store-tiles") == committing:
            try:
                os.symlink(str(key), marker)
            except FileExistsError:
                return
            fault()

    def check(limiter):
        if next(asked[get_worker().get_current_task()]) == AFTER_ONE_BLOCK:
            strike()
        _check(limiter)

    def run(*args):
        if (root := _run(*args)) is not None:
            strike()
        return root

    TaskLimiter.check, BlockBatches.run = check, run
