"""What the code of release 0.2.0 wrote opens whole, even if that code was killed as it wrote."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal
from release import earlier_writer
from release.earlier_writer import NEW, OLD, SPARSE, SUFFIXES, WRITES

import ndfold as nf

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="release 0.2.0 did not run there")


@pytest.fixture(scope="module")
def written(earlier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    paths = f"{earlier}{os.pathsep}{Path(__file__).parents[1]}"
    settings = {"PYTHONPATH": paths, "NDFOLD_FALLBACK": "true", "DASK_SCHEDULER": "sync"}
    subprocess.run(
        [sys.executable, earlier_writer.__file__], cwd=folder, env=os.environ | settings, check=True
    )
    return folder


def check_whole_files(written):
    for suffix in SUFFIXES:
        assert_array_equal(nf.open(written / f"x.{suffix}").compute(), OLD, strict=True)
    for suffix in SUFFIXES[1:]:
        arrays = nf.open_all(written / f"group.{suffix}")
        assert_array_equal(nf.compute(arrays.pop("a"), arrays.pop("b")), [OLD, NEW])
        assert not arrays
    values, coordinates, shape = SPARSE
    dense = scipy.sparse.coo_array((values, np.transpose(coordinates)), shape).toarray()
    sparse = nf.open(written / "sparse.zarr")
    assert (sparse.is_sparse, sparse.nnz) == (True, len(values))
    assert_array_equal(sparse.compute(), dense, strict=True)
    assert_array_equal(sparse[2:].sum(axis=0).compute(), dense[2:].sum(axis=0))

    (written / "x.zarr/c/1/0").unlink()
    with pytest.raises(nf.FormatError, match="missing"):  # which its mark of completeness shows
        nf.open(written / "x.zarr").compute()


def state_of(path, name):
    values = nf.open(path, name).compute()
    assert_array_equal(np.load(path) if path.is_file() else zarr.open_array(path, path=name)[...], values)
    return "old" if np.array_equal(values, OLD) else "new" if np.array_equal(values, NEW) else "blend"


def test_they_open_whole(written):
    """This is one test, so that only one of pytest's processes writes the files."""
    for folder, (file, name, _) in WRITES.items():
        steps = sorted((written / folder).iterdir(), key=lambda step: int(step.name))
        assert any((written / folder).rglob("*journal" if "store" in folder else "*.commit"))
        states = [state_of(step / file, name) for step in steps]
        assert [state for state, _ in itertools.groupby(states)] == ["old", "new"], folder
    check_whole_files(written)
