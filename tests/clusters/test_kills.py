import os

import numpy as np
import pytest
import zarr
from clusters import faults
from clusters.processes import PATIENCE, until

import ndfold as nf

VALUES = np.random.default_rng(0).standard_normal((8192, 2048), np.float32)


@pytest.fixture(scope="module")
def workers():
    with nf.cluster(threads_per_worker=1) as client:
        yield client


@pytest.fixture
def with_a_kill(workers, tmp_path_factory):
    def run(job, committing=False):
        marker = tmp_path_factory.mktemp("kill") / "struck"
        workers.wait_for_workers(2, PATIENCE)
        before = set(workers.run(os.getpid).values())
        workers.run(faults.arm, faults.die, marker, committing)
        with nf.options(memory_limit="32MiB", element_threshold=2**23):
            result = job()
        assert marker.is_symlink()
        until(lambda: len(workers.nthreads()) == 2)
        assert len(before - set(workers.run(os.getpid).values())) == 1
        return result

    return run


def read(path):
    return np.load(path) if path.suffix == ".npy" else zarr.open_array(path, mode="r")[...]


def written(path):
    nf.save(nf.asarray(VALUES), path, scheduler="sync", chunks=(32, 2048) if path.suffix == ".zarr" else None)
    return nf.open(path)


def test_during_a_reduction(with_a_kill, tmp_path):
    x = written(tmp_path / "x.npy")
    spread = (x.astype("float64") - x.mean(axis=0)).norm2(axis=0)
    assert with_a_kill(spread.compute).tobytes() == spread.compute(scheduler="sync").tobytes()


@pytest.mark.parametrize("name", ["y.npy", "y.zarr"])
def test_during_a_save(name, with_a_kill, tmp_path):
    x = written(tmp_path / "x.npy")
    with_a_kill(lambda: nf.save(x * 3, tmp_path / name))
    assert read(tmp_path / name).tobytes() == (VALUES * 3).tobytes()
    assert {path.name for path in tmp_path.iterdir()} == {"x.npy", name}


@pytest.mark.parametrize("phase", ["staging", "committing"])
@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_during_a_store_in_place(name, phase, with_a_kill, tmp_path):
    x, expected = written(tmp_path / name), VALUES.copy()
    expected[1:] += VALUES[:-1]
    with_a_kill(lambda: nf.store(x[1:] + x[:-1], tmp_path / name, np.s_[1:]), phase == "committing")
    assert read(tmp_path / name).tobytes() == expected.tobytes()
    assert [path.name for path in tmp_path.iterdir()] == [name]
