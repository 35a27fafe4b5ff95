"""Run by release 0.2.0. It fills the current folder with whole files, and with writes that were killed."""

import itertools
import os
import shutil

import numpy as np
from storage.killing import die_before

import ndfold as nf

OLD = np.arange(24.0).reshape(6, 4)
NEW = OLD[::-1] + 100
SUFFIXES = ("npy", "zarr", "h5", "safetensors")
SPARSE = [1.5, -2.0, 3.0, 4.0, 5.0], [[0, 1], [0, 3], [2, 0], [5, 2], [5, 3]], (6, 4)

# The file that each write changes from OLD to NEW, the array's name, and the write.
WRITES = {
    "npy-store": ("x.npy", None, lambda path: nf.store(NEW, path)),
    "zarr-store": ("x.zarr", None, lambda path: nf.store(NEW, path)),
    "zarr-save": ("x.zarr", None, lambda path: nf.save(NEW, path, overwrite=True)),
    "member-save": ("group.zarr", "a", lambda path: nf.save(NEW, path, overwrite=True, name="a")),
}


def write_whole():
    for suffix in SUFFIXES:
        nf.save(OLD, f"x.{suffix}", chunks=(3, 4) if suffix == "zarr" else None)
    for suffix in SUFFIXES[1:]:
        nf.save({"a": OLD, "b": NEW}, f"group.{suffix}")
    nf.save(nf.coo(*SPARSE, chunks=2), "sparse.zarr")


def write_until_killed(folder, file, write):
    """Leave a folder for each step at which `write` can be killed."""
    for step in itertools.count():
        path = f"{folder}/{step}/{file}"
        os.makedirs(os.path.dirname(path))
        (shutil.copytree if os.path.isdir(file) else shutil.copy)(file, path)
        if not (child := os.fork()):
            die_before(step)
            write(path)
            os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            return


if __name__ == "__main__":
    assert nf.__version__ == "0.2.0"
    write_whole()
    for folder, (file, _, write) in WRITES.items():
        write_until_killed(folder, file, write)
