"""Appends for other processes to run. They start quickly, since this imports little."""

import numpy as np
from storage.killing import die_before
from storage.zarr.zarr_faults import CONTEXT

import ndfold as nf


def appended(path, rows, name=None):
    nf.append(rows, path, name=name, scheduler="sync")


def dying(step, *args):
    """Appends, but is killed before its change number `step` to the disk."""
    die_before(step)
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
