import json
import pickle
import tracemalloc
from collections import Counter

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

import ndfold as nf
from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.formats.zarr.files import LocalFiles
from ndfold.storage.location import Location

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:.*stored chunk shape", "ignore:Numcodecs codecs"
)

VALUES = np.arange(7 * 9 * 5, dtype="f4").reshape(7, 9, 5)
KINDS = {
    "v3": {},
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "checksummed": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(1, 2, 0))},
    "shards": {"shards": (4, 8, 3)},
    "index first": {"shards": {"shape": (4, 8, 3), "index_location": "start"}},
    "v2": {"zarr_format": 2},
    "v2 Fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()},
    "v2 filtered": {"zarr_format": 2, "filters": numcodecs.Delta("f4")},
    "v2 deflated": {
        "zarr_format": 2,
        "filters": [numcodecs.Shuffle(4), numcodecs.Zlib(), numcodecs.Fletcher32()],
        "compressors": None,
    },
    "v2 packed": {
        "zarr_format": 2,
        "order": "F",
        "filters": [numcodecs.FixedScaleOffset(0, 2, "f4", "i2"), numcodecs.Delta("i2", "i8")],
        "compressors": numcodecs.Zlib(),
    },
    "v2 rounded": {"zarr_format": 2, "filters": numcodecs.BitRound(12), "compressors": numcodecs.GZip()},
    "checksummed blosc": {"compressors": [BloscCodec(cname="lz4", shuffle="bitshuffle"), Crc32cCodec()]},
    "deflated": {
        "compressors": [{"name": f"numcodecs.{n}", "configuration": {}} for n in ("shuffle", "zlib")]
    },
    "filtered": {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "f4"}}]},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "é x.ZARR"


@pytest.fixture
def reads(monkeypatch):
    """How often each range of each chunk's file is read."""
    counts, read = Counter(), LocalFiles.read

    def counted(files, key, start=0, length=None):
        if key.startswith("c/") and start >= 0:
            counts[files.location.name, key, start] += 1
        return read(files, key, start, length)

    monkeypatch.setattr(LocalFiles, "read", counted)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_each_encoding_is_read_and_stored_into(path, kind):
    array = zarr.create_array(
        path, shape=VALUES.shape, dtype="f4", chunks=(2, 4, 3), fill_value=7, **KINDS[kind]
    )
    array[:5] = VALUES[:5]
    expected, x = array[...], nf.open(path)
    assert_array_equal(x.compute(), expected, strict=True)
    assert_array_equal(x[6:0:-2, 3, 1:].T.compute(), expected[6:0:-2, 3, 1:].T)

    region = np.s_[1::2, ::-3, 2:]
    nf.store(-x[region], path, region)
    expected[region] *= -1
    assert_array_equal(zarr.open_array(path)[...], expected)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "gzip" not in kind and "rounded" not in kind])
def test_a_chunk_is_encoded_as_zarr_encodes_it(tmp_path, kind):
    """gzip is left out, since it records the time."""
    values, files = np.random.default_rng(0).integers(99, size=(4, 8, 3)).astype("f4"), []
    for name in "ours.zarr", "theirs.zarr":
        layout = {"shape": values.shape, "chunks": values.shape, "dtype": "f4"}
        array = zarr.create_array(tmp_path / name, **layout, **KINDS[kind])
        files.append(tmp_path / name / array.metadata.encode_chunk_key((0, 0, 0)))
    array[...] = values
    nf.store(values, tmp_path / "ours.zarr")
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "values", [np.array(2.5), np.zeros((0, 3), "i2"), np.arange(3, dtype=">i4"), np.eye(2) > 0]
)
def test_odd_shapes_and_dtypes(path, version, values):
    zarr.create_array(path, data=values, zarr_format=version)
    assert_array_equal(nf.open(path).compute(), values.astype(values.dtype.newbyteorder("=")), strict=True)


def test_a_source_describes_its_layout_and_pickles(path):
    zarr.create_array(path, data=VALUES, chunks=(2, 4, 3), zarr_format=2, order="F")
    source = pickle.loads(pickle.dumps(dispatch.member(OpenRequest(Location.of(path)))))
    assert (source.storage_chunks, source.strides) == ((2, 4, 3), np.asfortranarray(VALUES).strides)
    assert source.files == (path.as_posix(),)


@pytest.mark.parametrize("version", [2, 3])
def test_groups(path, version):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("a/b", data=VALUES)
    group.create_array("words", shape=(2,), dtype=str)
    assert_array_equal(nf.open(path).compute(), VALUES)
    group.create_array("c", data=np.arange(3))
    assert list(nf.open_all(path)) == ["a/b", "c"]
    assert_array_equal(nf.open(path, "/a/b").compute(), nf.open(path / "a" / "b").compute())
    with pytest.raises(ValueError, match="'a/b', 'c'"):
        nf.open(path)
    with pytest.raises(ValueError, match=r"no array named '\.\./c'"):
        nf.open(path / "a", "../c")
    with pytest.raises(nf.FormatError, match="words is not a numeric"):
        nf.open(path, "words")


def test_what_is_not_zarr(path):
    with pytest.raises(FileNotFoundError):
        nf.open(path)
    path.mkdir()
    with pytest.raises(nf.FormatError, match="no Zarr array"):
        nf.open(path)
    (path / "zarr.json").write_text("{")
    with pytest.raises(nf.FormatError, match=r"zarr\.json is damaged"):
        nf.open(path)


@pytest.mark.parametrize(
    "change",
    [{"filters": [{"id": "pickle"}]}, {"chunks": [0]}, {"shape": [-1]}, {"compressor": {"id": "new"}}],
)
def test_bad_metadata_is_refused(path, change):
    zarr.create_array(path, data=np.arange(3), zarr_format=2)
    (path / ".zarray").write_text(json.dumps(json.loads((path / ".zarray").read_text()) | change))
    with pytest.raises(nf.FormatError, match="ZARR is not a numeric"):
        nf.open(path)


@pytest.mark.parametrize("kind", ["v3", "raw", "blosc", "checksummed", "deflated", "shards", "index first"])
def test_a_truncated_chunk_is_named(path, kind):
    zarr.create_array(path, data=VALUES, chunks=(2, 4, 3), **KINDS[kind])
    chunk = path / "c/1/0/0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(nf.FormatError, match="c/1/0/0 is damaged"):
        nf.open(path).sum().compute()


@pytest.mark.parametrize("order", "CF")
def test_large_chunks_are_decoded_in_place_only_if_they_fill_it(path, order):
    values = np.arange(3 * 2**20, dtype="f4").reshape(3072, 1024)
    zarr.create_array(path, data=values, chunks=(1024, 1024), zarr_format=2, order=order)
    assert_array_equal((nf.open(path) + 0).compute(), values)
    (path / "1.0").write_bytes(numcodecs.Zstd().encode(values[:512]))
    with pytest.raises(nf.FormatError, match=r"1\.0 is damaged"):
        nf.open(path).sum().compute()


@pytest.mark.parametrize("shards", [None, (600, 1400)])
def test_no_chunk_is_decoded_twice(path, reads, shards):
    values = np.arange(2000 * 2100, dtype="i4").reshape(2000, 2100)
    zarr.create_array(path, data=values, chunks=(300, 700), shards=shards, compressors=None)
    x = nf.open(path)
    for region in np.s_[...], np.s_[17:, 333:], np.s_[5::7, 1::3], np.s_[::-1, ::-1], np.s_[1900:9:-4, 40:]:
        for axis in None, 0, 1:
            reads.clear()
            with nf.options(element_threshold=1, backend="numpy"):
                assert_array_equal(x[region].sum(axis=axis).compute(), values[region].sum(axis=axis))
            assert set(reads.values()) == {1}, (region, axis)


def test_a_broadcast_array_is_decoded_once_for_a_task(path, reads):
    zarr.create_array(path, data=np.arange(1, 41), chunks=(10,))
    with nf.options(element_threshold=2**30):
        total = (nf.asarray(np.ones((64, 40)), chunks=(2, 20)) * nf.open(path)).sum().compute()
    assert total == 64 * 820
    assert list(reads.values()) == [1] * 4


@pytest.mark.parametrize("kind", ["v3", "gzip", "checksummed", "v2 filtered", "shards"])
def test_handles_stay_within_their_figure(path, kind):
    values = np.random.default_rng(0).integers(2**20, size=(8, 256, 256)).astype("f4")
    settings = KINDS[kind] | ({"shards": values.shape} if kind == "shards" else {})
    zarr.create_array(path, data=values, chunks=(4, 256, 256), **settings)
    box, out = (range(1, 8), range(256), range(256)), np.empty((7, 256, 256), "f4")
    source = dispatch.member(OpenRequest(Location.of(path)))
    destination = dispatch.destination(Location.of(path), None)
    (path / ".ndfold/journal").mkdir()
    for stored, move in (source, "read"), (destination.target(), "write"):
        tracemalloc.start()
        with stored.open() as handle:
            getattr(handle, move)(box, out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= stored.handle_bytes(out.nbytes), move


@pytest.mark.parametrize("version", [2, 3])
def test_values_are_decoded_as_xarray_decodes_them(path, version):
    values = ("x", np.array([1.5, np.nan, 280.25, 0]))
    packing = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 100.0, "_FillValue": -32768}
    encoding = {"packed": packing, "scalar": packing, "masked": {"_FillValue": -9999.0}}
    variables = {
        "packed": values,
        "masked": values,
        "plain": values,
        "scalar": 2.5,
        "counts": ("x", range(4)),
    }
    xr.Dataset(variables).to_zarr(path, zarr_format=version, encoding=encoding)
    for decode in True, False:
        expected = xr.open_zarr(path, chunks=None, mask_and_scale=decode)
        for name in variables:
            assert_array_equal(
                nf.open(path, name, decode=decode).compute(), expected[name].values, strict=True
            )
    with pytest.raises(ValueError, match="packed with scale_factor and add_offset"):
        nf.store(np.int16(1), path, name="packed")


@pytest.mark.parametrize("version", [2, 3])
def test_a_plain_fill_value_is_not_masked(path, version):
    zarr.create_array(path, data=np.arange(4), fill_value=2, zarr_format=version)
    assert_array_equal(nf.open(path).compute(), np.arange(4), strict=True)
