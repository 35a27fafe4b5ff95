import os
import shutil
import subprocess
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.cli.main import main
from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")

VALUES = np.vstack([np.arange(1.0, 25).reshape(4, 6), np.zeros((2, 6))])
KINDS = {
    "v3": {},
    "v2": {"zarr_format": 2},
    "shards": {"shards": (4, 6)},
    "index first": {"shards": {"shape": (4, 6), "index_location": "start"}},
}
methods = pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


def zipped(folder, path, method=zipfile.ZIP_STORED, top=""):
    with zipfile.ZipFile(path, "w", method) as archive:
        for each in sorted(folder.rglob("*")):
            archive.write(each, top + str(each.relative_to(folder)))
    return path


@pytest.fixture
def path(site):
    return site.folder / "x.zarr.zip"


@methods
@pytest.mark.parametrize("kind", KINDS)
def test_an_array_in_a_zip_store(site, path, kind, method):
    with zarr.storage.ZipStore(path, mode="w", compression=method) as store:
        array = zarr.create_array(store, shape=(6, 6), dtype="f8", chunks=(2, 3), **KINDS[kind])
        array[:4] = 9
        array[:4] = VALUES[:4]  # which leaves two entries of each name
    for place in path, f"{site.url}/{path.name}":
        [(name, x)] = nf.open_all(place).items()
        assert name == "x"
        assert_array_equal(x.compute(), VALUES, strict=True)
        assert_array_equal(x[::-2, 1:].compute(), VALUES[::-2, 1:])


@pytest.mark.parametrize(("version", "top"), [(3, ""), (2, "g.zarr/"), (3, "deep/er/")])
def test_a_zipped_group(site, path, tmp_path, anywhere, version, top):
    group = zarr.open_group(tmp_path / "g.zarr", mode="w", zarr_format=version, attributes={"n": 1})
    group.create_array("a/é", data=VALUES, chunks=(2, 3))
    group.create_group("empty")
    nf.save(nf.asarray(scipy.sparse.eye_array(3, format="coo")), tmp_path / "g.zarr", name="s")
    zipped(tmp_path / "g.zarr", path, zipfile.ZIP_DEFLATED, top)
    for place in path, f"{site.url}/{path.name}":
        arrays = nf.open_all(place)
        assert list(arrays) == ["a/é", "s"] and arrays["s"].is_sparse and arrays["s"].sum().compute() == 3
        assert_array_equal(nf.open(place, "a/é").compute(), VALUES)
        assert dispatch.groups(Location.of(place)) == {"": {"n": 1}, "a": {}, "empty": {}}


@pytest.mark.skipif(not shutil.which("zip"), reason="needs the zip program")
def test_the_zip_program_and_the_command_line(path, tmp_path, capsys):
    nf.save({"é": VALUES, "b": VALUES + 1}, tmp_path / "g.zarr", chunks=2)
    subprocess.run(["zip", "-qr", path, "g.zarr"], cwd=tmp_path, check=True)
    assert main(["diff", str(path), str(tmp_path / "g.zarr")]) == 0
    assert main(["describe", str(path)]) == 0 and "é" in capsys.readouterr().out
    assert main(["convert", str(path), str(tmp_path / "x.npy"), "--name", "é"]) == 0
    assert_array_equal(np.load(tmp_path / "x.npy"), VALUES)


def test_a_zip_on_s3(s3, path, tmp_path):
    nf.save(VALUES, tmp_path / "x.zarr", chunks=2)
    filesystem, key = Location.of(url := f"{s3[0]}/in.zarr/x.zip", s3[1]).filesystem()
    filesystem.put_file(str(zipped(tmp_path / "x.zarr", path)), key)
    assert_array_equal(nf.open(url, storage_options=s3[1]).compute(), VALUES)


@methods
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_chunk_is_noticed(site, path, tmp_path, kind, method):
    zarr.create_array(tmp_path / "x", data=VALUES, chunks=(2, 3), compressors=None, **KINDS[kind])
    with zipfile.ZipFile(zipped(tmp_path / "x", path, method)) as archive:
        entry = archive.getinfo("0.0" if kind == "v2" else "c/0/0")
    content = bytearray(path.read_bytes())
    content[entry.header_offset + 30 + len(entry.filename) + entry.compress_size // 2] ^= 0xFF
    path.write_bytes(content)
    for place in path, f"{site.url}/{path.name}":
        with pytest.raises(nf.FormatError, match="damaged"):
            nf.open(place).compute()


@pytest.mark.parametrize("compressors", [None, zarr.codecs.Crc32cCodec()])
def test_a_remote_shard_is_read_whole_unless_its_chunks_have_checksums(site, path, tmp_path, compressors):
    values = np.ones((2, 2**20), "u1")
    zarr.create_array(
        tmp_path / "x", data=values, chunks=(1, 2**20), shards=values.shape, compressors=compressors
    )
    with open(zipped(tmp_path / "x", path), "r+b") as file:
        file.seek(2**19)
        file.write(b"\7")
    x = nf.open(f"{site.url}/{path.name}")
    with pytest.raises(nf.FormatError, match="damaged"):
        x[0].compute()
    if compressors:
        assert_array_equal(x[1].compute(), values[1])


def test_a_damaged_name_does_not_pass_for_an_absent_chunk(path, tmp_path):
    zarr.create_array(tmp_path / "x", data=VALUES, chunks=(2, 3))
    before, _, after = zipped(tmp_path / "x", path).read_bytes().rpartition(b"c/1/1")
    path.write_bytes(before + b"c/1/9" + after)
    with pytest.raises(nf.FormatError, match="damaged"):
        nf.open(path).compute()


def test_a_replaced_archive(site, path, tmp_path):
    array = zarr.create_array(tmp_path / "x", data=VALUES, chunks=(2, 3))
    opened = nf.open(zipped(tmp_path / "x", path)), nf.open(f"{site.url}/{path.name}")
    array[...] = 1
    zipped(tmp_path / "x", path)
    for x in opened:
        for rows in x[:2], x[4:]:
            with pytest.raises(nf.SourceChangedError):
                rows.compute()


def test_archives_that_are_refused(path, tmp_path):
    for name in "a", "b":
        zarr.create_array(tmp_path / "two" / name, data=VALUES)
    with pytest.raises(nf.FormatError, match="several Zarr stores, a and b"):
        nf.open(zipped(tmp_path / "two", path))
    with pytest.raises(nf.FormatError, match="Unzip it"):
        nf.open(zipped(tmp_path / "two/a", path, zipfile.ZIP_BZIP2))
    (tmp_path / "two/a/.ndfold/journal").mkdir(parents=True)
    (tmp_path / "two/a/.ndfold/journal/plan.json").write_text("{}")
    with pytest.raises(nf.FormatError, match="did not finish"):
        nf.open(zipped(tmp_path / "two/a", path))


def test_a_zip_is_never_written(path, tmp_path):
    nf.save({"a": VALUES}, tmp_path / "g.zarr")
    content = zipped(tmp_path / "g.zarr", path).read_bytes()
    inside = shutil.copy(path, tmp_path / "g.zarr/inner.zip")
    for target in path, inside:
        with pytest.raises((ValueError, FileExistsError), match=r"end the name in|will not replace"):
            nf.save(VALUES, target, overwrite=True)
        with pytest.raises(ValueError, match="can be appended to or stored into"):
            nf.store(1.0, target, name="a")
        assert target.read_bytes() == content
    assert os.listdir(path.parent) == [path.name]


@methods
@pytest.mark.parametrize("shards", [None, (8, 256, 256)])
def test_a_handle_stays_within_its_figure(path, tmp_path, shards, method):
    values = np.random.default_rng(0).random((8, 256, 256))
    zarr.create_array(tmp_path / "x", data=values, chunks=(2, 256, 256), shards=shards)
    source, out = dispatch.member(OpenRequest(Location.of(zipped(tmp_path / "x", path, method)))), values * 0
    tracemalloc.start()
    with source.open() as handle:
        handle.read(tuple(map(range, values.shape)), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= source.handle_bytes(out.nbytes) and (out == values).all()
