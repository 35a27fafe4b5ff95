"""Results that are only copies of raw files, which a task reads many blocks at a time."""

import numpy as np
import pytest

import ndfold as nf

DATA = np.arange(40 * 30 * 1100, dtype="f4").reshape(40, 30, 1100)


def assigned(x):
    y = x.copy()
    y[:, 0], y[..., -1], y[3, :, 2:9] = x[:, 7], x[..., 0] + 1, -x[5, :, :7]
    return y


JOBS = {
    "a slice": lambda x: x[3:, ::2, 5:-5],
    "reversed rows": lambda x: x[..., ::-1],
    "all reversed": lambda x: x[::-1, ::-3, ::-2],
    "short reversed rows": lambda x: x[1:, :, 9:2:-1],
    "joined along rows": lambda x: np.concatenate([x[..., ::-1], x[..., :3], x], axis=2),
    "one part of a join": lambda x: np.concatenate([x, -x, x[:3]])[79:41:-2],
    "rolled": lambda x: np.roll(x, (3, 100), (0, 2)),
    "padded": lambda x: np.pad(x, 2, constant_values=7),
    "transposed parts": lambda x: np.concatenate([x.T, x[::-1].T], axis=1),
    "assigned rows and columns": assigned,
}


@pytest.mark.parametrize("chunks", [None, (3, 30, 500)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", JOBS)
def test_as_numpy(tmp_path, name, order, chunks):
    np.save(tmp_path / "x.npy", DATA.copy(order))
    lazy = JOBS[name](nf.open(tmp_path / "x.npy", chunks=chunks))
    np.testing.assert_array_equal(lazy.compute(), JOBS[name](DATA), strict=True)
