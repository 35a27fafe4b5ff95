"""`view`, which takes an array's bytes as another dtype."""

import numpy as np
import pytest

import ndfold as nf

DTYPES = ["u1", "i2", "f2", "bfloat16", "f4", "i8", "f8", "c8", "c16"]
BYTES = np.random.default_rng(0).integers(0, 256, (40, 160), np.uint8)  # among them, NaNs of both kinds


@pytest.mark.parametrize("old", DTYPES)
def test_every_bit_is_kept(tmp_path, backend, old):
    nf.save(BYTES.view(old), tmp_path / "x.zarr" if old[0] == "c" else tmp_path / "x.safetensors", name="x")
    x = nf.open(next(tmp_path.glob("x.*")), "x")
    for new, found in zip(DTYPES, nf.compute(*map(x.view, DTYPES)), strict=True):
        assert (found.dtype, found.shape) == (np.dtype(new), BYTES.view(new).shape)
        assert found.tobytes() == BYTES.tobytes(), new


@pytest.mark.parametrize(
    "job",
    [
        lambda x: (x > 99).view("u2"),
        lambda x: (x & 1).view(bool),
        lambda x: (x[::-2, 8:] + 1).view("i4")[3:, ::5],
        lambda x: x.astype("f8")[0, 0, ...].view("c8"),
        lambda x: x[:0].view("f4"),
        lambda x: x.view(),
        lambda x: x.view(">i2"),
    ],
)
def test_as_numpy(job):
    np.testing.assert_array_equal(job(nf.asarray(BYTES)).compute(), job(BYTES))


@pytest.mark.parametrize("shape", [(), (4, 3)])
def test_a_last_axis_that_does_not_divide(shape):
    with pytest.raises(ValueError, match="no whole number of float32"):
        nf.zeros(shape, dtype="i2").view("f4")
