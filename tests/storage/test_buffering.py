"""Short reads of a remote file share requests."""

import h5py
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import feather

import ndfold as nf
from ndfold.storage import blobs
from ndfold.storage.location import Location
from ndfold.storage.remote import ahead

VALUES = np.random.default_rng(0).random((2048, 512), "f4")


def test_any_reads_give_the_right_bytes_in_bounded_memory(site, monkeypatch):
    monkeypatch.setattr(ahead, "LONGEST_RUN", 2**16)
    monkeypatch.setattr(blobs, "_KEPT_BYTES", 2**17)
    (site.folder / "file").write_bytes(content := VALUES.tobytes())
    chance, start = np.random.default_rng(1), 0
    with blobs.blob_at(Location.of(f"{site.url}/file")).buffered() as opened:
        for _ in range(200):
            start = (start + int(chance.choice([0, 0, 0, -9000, 700, 10**6]))) % len(content)
            data = bytearray(min(int(2 ** chance.uniform(0, 17)), len(content) - start))
            opened.read(memoryview(data), [start], len(data))
            assert data == content[start : start + len(data)]
            start += len(data)
            assert sum(map(len, opened._runs)) <= 2**17


@pytest.mark.parametrize("name", ["lzf.h5", "rows.h5", "lz4.arrow"])
def test_a_pass_takes_few_requests_and_notices_a_change(site, name):
    def write(values):
        if name.endswith("arrow"):
            rows = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            return feather.write_feather(pa.table({"x": rows}), site.folder / name)
        with h5py.File(site.folder / name, "w") as file:
            layout = {"chunks": (1, values.shape[1]), "compression": "lzf" if name == "lzf.h5" else None}
            file.create_dataset("x", data=values, **layout)

    write(VALUES)
    x = nf.open(f"{site.url}/{name}")
    site.requests.clear()
    assert_array_equal(x.compute(scheduler="sync"), VALUES)
    assert len(site.requests) < VALUES.nbytes // 2**18
    write(VALUES[::-1].copy())
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()
