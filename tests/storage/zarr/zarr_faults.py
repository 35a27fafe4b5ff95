"""Writers that run in a process of their own, and are killed or run out of space there."""

import itertools
import multiprocessing
import os
import signal
import sys

import pytest

import ndfold as nf
from ndfold.storage.formats.zarr.files import RemoteFiles

# A fork of a fresh interpreter, which has done the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver" if hasattr(os, "fork") else "spawn")
FORMAT = ["ndfold.storage.formats.zarr.creating", "ndfold.storage.formats.zarr.opening"]
CONTEXT.set_forkserver_preload(["ndfold", *FORMAT, "distributed", "s3fs", "pytest"])


def doubled(path, name=None, options=None, chunks=2):
    x = nf.open(path, name, storage_options=options)
    nf.save(x * 2, path, overwrite=True, name=name, chunks=chunks, storage_options=options, scheduler="sync")


def swapped(path):
    arrays = nf.open_all(path)
    nf.save({"a": arrays["b"], "b": arrays["a"]}, path, overwrite=True, scheduler="sync")


def fresh(path, name):
    nf.save(nf.arange(4), path, name=name, chunks=2, scheduler="sync")


def reversed_in_place(path):
    nf.store(nf.open(path)[::-1], path, scheduler="sync")


def stored(path, values, region):
    nf.store(values, path, region, scheduler="sync")


def killed_at(step, action, *args):
    """Whether `action` was killed before its change number `step` to a store. If not, it finished."""
    code = _run(_dying, step, action, args)
    assert code in (0, -signal.SIGKILL)
    return code != 0


def errno_within(file_bytes, action, *args):
    """How `action` fails when no file can grow past a size."""
    return _run(_limited, file_bytes, action, args)


def _run(function, *args):
    if not hasattr(os, "fork"):
        pytest.skip("it needs SIGKILL and limits on the size of a file")
    process = CONTEXT.Process(target=function, args=args)
    process.start()
    process.join()
    return process.exitcode


def _dying(step, action, args):
    steps = itertools.count()

    def change():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(method):
        return lambda *given: (change(), method(*given))[1]

    for name in ("write", "copy", "remove"):
        setattr(RemoteFiles, name, counted(getattr(RemoteFiles, name)))
    sys.dont_write_bytecode = True
    sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and change())
    with nf.options(backend="numpy"):
        action(*args)


def _limited(file_bytes, action, args):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    try:
        action(*args)
    except OSError as error:
        sys.exit(error.errno)
