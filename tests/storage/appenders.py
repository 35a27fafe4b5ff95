"""Appends for other processes to run. They start quickly, since this imports little."""

import itertools
import os
import signal
import sys

import numpy as np
from storage.zarr.zarr_faults import CONTEXT

import ndfold as nf


def appended(path, rows, name=None):
    nf.append(rows, path, name=name, scheduler="sync")


def dying(step, *args):
    """Appends, but is killed before its change number `step` to the disk."""
    steps = itertools.count()

    def fatal(call):
        def counted(*given, **options):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*given, **options)

        return counted

    sys.dont_write_bytecode = True
    for name in ("pwrite", "fsync", "replace", "truncate", "unlink"):
        setattr(os, name, fatal(getattr(os, name)))
    with nf.options(backend="numpy"):
        appended(*args)


def started(function, *args):
    process = CONTEXT.Process(target=function, args=args)
    process.start()
    return process


def many(path, writer, name=None):
    with nf.options(backend="numpy"):
        for step in range(6):
            appended(path, np.full((3, 2), 10 * writer + step), name)
