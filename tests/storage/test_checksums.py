"""A stored member of an .npz file is checked against its CRC, however many tasks share it."""

import zipfile

import dask
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf


def damaged(path, name):
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(f"{name}.npy")
    with open(path, "r+b") as file:
        file.seek(entry.header_offset + entry.file_size // 2)
        file.write(b"\x07")
    return path


@pytest.mark.parametrize("where", ["threads", "cluster"])
@pytest.mark.parametrize("rows", [2**11, 2**15 + 1])
def test_a_damaged_member_is_an_error_when_it_is_read_whole(tmp_path, where, rows, request):
    if where == "cluster":
        request.getfixturevalue("client")
    for name in "sound.npz", "bad.npz":
        np.savez(tmp_path / name, x=np.ones((rows, 1024), "u1"))
    sound, bad = tmp_path / "sound.npz", damaged(tmp_path / "bad.npz", "x")
    x = nf.open(bad)
    for work in (
        x.compute,
        x.T.max(axis=1).compute,
        x[1:].ravel().sum().persist,
        nf.open([sound, bad], stack=True).sum().compute,
        x.to_dask().sum().compute,
        lambda: dask.compute(x.sum()),
        lambda: nf.save(x, tmp_path / "copy.npy"),
    ):
        with pytest.raises(nf.FormatError, match=r"bad\.npz.*CRC"):
            work()
    assert not (tmp_path / "copy.npy").exists()
    assert x[0].sum().compute() == 1024
    assert nf.open([sound, bad])[:rows].sum().compute() == rows * 1024


def test_a_damaged_sparse_matrix(tmp_path):
    scipy.sparse.save_npz(tmp_path / "s.npz", scipy.sparse.eye_array(2**18, format="csr"), compressed=False)
    with pytest.raises(nf.FormatError, match="CRC"):
        nf.open(damaged(tmp_path / "s.npz", "data")).sum().compute()
