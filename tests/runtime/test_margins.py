"""A pad's margins, which are copied from its middle wherever a box holds both."""

import numpy as np
import pytest

import ndfold as nf

MODES = ["edge", "wrap", "reflect", "symmetric"]


@pytest.mark.parametrize("mode", MODES)
def test_any_slice_of_a_pad(backend, mode):
    rng = np.random.default_rng(0)
    values = rng.random((5, 6, 7))
    for _ in range(12):
        widths = rng.integers(0, 9, (3, 2))
        key = tuple(slice(rng.integers(3), -rng.integers(3) or None, rng.choice([1, 1, 2])) for _ in range(3))
        padded = nf.pad(values, widths, mode)[key]
        np.testing.assert_array_equal(padded.compute(), np.pad(values, widths, mode)[key])


@pytest.mark.parametrize("mode", MODES)
def test_a_padded_file_is_read_once(tmp_path, mode):
    values = np.random.default_rng(0).random((600, 4096), np.float32)
    np.save(tmp_path / "x.npy", values)
    padded = nf.pad(nf.open(tmp_path / "x.npy"), 3, mode)
    np.testing.assert_array_equal(padded.compute(), np.pad(values, 3, mode))
    assert padded.explain().bytes_read < 1.02 * values.nbytes


def test_a_pad_on_a_cluster(client):
    values = np.random.default_rng(0).random((600, 4096), np.float32)
    padded = nf.pad(nf.asarray(values).persist(), 3, "reflect")
    np.testing.assert_array_equal(padded.compute(), np.pad(values, 3, "reflect"))
