import io
import os
import random
import shutil
import zipfile
from unittest.mock import Mock

import dask
import fsspec
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold import system
from ndfold.storage.formats import zipped

MUTATIONS = 4 * int(os.environ.get("NDFOLD_SEEDS", 100))
DATA = np.arange(512 * 512, dtype="i4").reshape(512, 512) % 1009
SMALL = {"a": np.arange(12, dtype="f4").reshape(3, 4), "b": np.arange(5) - 2}
either = pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npz"


@pytest.fixture
def inflated(monkeypatch):
    """The length of each piece that is inflated."""
    lengths, inflate = [], zipped._inflated

    def counting(member):
        for data in inflate(member):
            lengths.append(len(data))
            yield data

    monkeypatch.setattr(zipped, "_inflated", counting)
    monkeypatch.setattr(zipped, "_copies", zipped._CopyCache())
    return lengths


def archive(path, files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in files.items():
            file.writestr(name, content)


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


@either
def test_what_numpy_writes(path, savez):
    arrays = {
        "c": DATA,
        "fortran": DATA.T,
        "big/é": DATA[:9].astype(">f8"),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), "f2"),
        "zeros": np.zeros(3 * 2**20, bool),
    }
    savez(path, **arrays)
    [got] = nf.compute(nf.open_all(path))
    assert list(got) == list(arrays)
    for name, values in arrays.items():
        assert_array_equal(got[name], values.astype(values.dtype.newbyteorder("=")), strict=True)
    for name in "c", "fortran":
        assert_array_equal(nf.open(path, name)[::-7, 5::3].compute(), arrays[name][::-7, 5::3])


@either
def test_zip64(path, savez, monkeypatch):
    with monkeypatch.context() as lowered:
        lowered.setattr(zipfile, "ZIP64_LIMIT", 10)
        savez(path, **SMALL)
    assert b"PK\6\6" in path.read_bytes()
    assert_array_equal(nf.open(path, "b").compute(), SMALL["b"])


def test_opening_inflates_only_the_header(path, inflated, no_compute):
    np.savez_compressed(path, DATA)
    assert nf.open(path).shape == DATA.shape
    assert sum(inflated) < 2**15


def test_tasks_and_passes_share_what_is_inflated(path, inflated):
    np.savez_compressed(path, DATA)
    x = nf.open(path, chunks=(16, -1))
    with nf.options(element_threshold=2**13), dask.config.set(num_workers=4):
        assert (x - x.max())[::-1].sum().compute() == (DATA - DATA.max()).sum()
    assert sum(inflated) < 5 * DATA.nbytes


def test_reading_across_the_stored_order_stays_linear(path, inflated):
    values = DATA.reshape(16, -1)
    np.savez_compressed(path, values)
    assert_array_equal(nf.open(path, chunks=(-1, 128)).sum(axis=0).compute(), values.sum(axis=0))
    assert sum(inflated) < 7 * DATA.nbytes


def test_the_temporary_directory_is_made(path, inflated):
    np.savez_compressed(path, values := DATA.reshape(16, -1))
    with dask.config.set({"temporary-directory": str(folder := path.with_name("new") / "scratch")}):
        assert_array_equal(nf.open(path, chunks=(-1, 128)).sum(axis=0).compute(), values.sum(axis=0))
    assert os.listdir(folder) == []


def test_no_room_to_unpack(path, inflated, monkeypatch):
    np.savez_compressed(path, DATA.reshape(16, -1))
    usage = shutil.disk_usage(path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"x\.npz.*temporary-directory"):
        nf.open(path, chunks=(-1, 128)).sum(axis=0).compute()


def test_headers_and_small_members_need_no_file(path, inflated):
    np.savez_compressed(path, large=DATA, **SMALL)
    arrays = nf.open_all(path)
    assert nf.compute(arrays["a"].sum(), arrays["large"][0].sum()) == (66, DATA[0].sum())
    assert not zipped._copies._copies


def test_a_slice_inflates_only_as_far_as_it_reaches(path, inflated):
    np.savez_compressed(path, np.tile(DATA, (8, 1)))
    assert_array_equal(nf.open(path)[512:515].compute(), DATA[:3])
    assert sum(inflated) < 1.5 * DATA.nbytes


@pytest.mark.parametrize(("rows", "kept"), [(slice(None), 1), (slice(300, 301), 2)], ids=["whole", "part"])
def test_temporary_files_are_bounded(path, inflated, monkeypatch, rows, kept):
    monkeypatch.setattr(zipped, "MAX_COPIES", 2)
    np.savez_compressed(path, DATA, DATA, DATA)
    for x in nf.open_all(path).values():
        assert x[rows].sum().compute() == DATA[rows].sum()
    assert len(zipped._copies._copies) == kept


def test_a_failed_write_spoils_no_later_read(path, inflated, monkeypatch):
    np.savez_compressed(path, DATA)
    x = nf.open(path)
    with monkeypatch.context() as full, pytest.raises(OSError, match="full"):
        full.setattr(system, "write_at", Mock(side_effect=OSError("full")))
        x[300].compute()
    assert_array_equal(x[300].compute(), DATA[300])


@either
def test_on_a_cluster(path, savez, client):
    savez(path, DATA)
    with nf.options(element_threshold=2**15):
        assert_array_equal(nf.open(path, chunks=(64, -1)).sum(axis=0).compute(), DATA.sum(axis=0))


@either
def test_remote(path, savez, s3):
    url, options = s3
    savez(path, a=DATA, b=SMALL["b"])
    fsspec.filesystem("s3", **options).put_file(str(path), f"{url}/x.npz")
    assert_array_equal(nf.open(f"{url}/x.npz", "a", storage_options=options)[9::2].compute(), DATA[9::2])


def test_other_members_do_not_spoil_the_arrays(path, tmp_path):
    class Tripwire:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    files = {"a.npy": npy(SMALL["a"]), "objects.npy": npy(np.array([Tripwire()])), "words.npy": npy(["a"])}
    archive(path, {**files, "notes.txt": "hello", "folder/": ""})
    assert list(nf.open_all(path)) == ["a"]
    assert_array_equal(nf.open(path).compute(), SMALL["a"])
    for name, cause in ("objects", "never loads"), ("words", "dtype <U1"), ("notes.txt", "not a .npy"):
        with pytest.raises(nf.FormatError, match=f"{name}.*{cause}"):
            nf.open(path, name)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("content", [npy(DATA)[:-1], npy(DATA) + b"\0", b"junk"], ids=len)
def test_a_damaged_member_is_not_passed_over(path, content):
    archive(path, {"a.npy": npy(SMALL["a"]), "b.npy": content})
    with pytest.raises(nf.FormatError, match=r"x\.npz\['b'\]"):
        nf.open_all(path)
    assert_array_equal(nf.open(path, "a").compute(), SMALL["a"])


@pytest.mark.parametrize(
    ("name", "what"),
    [("archive/data.pkl", "PyTorch"), ("a.csv", "no .npy")],
)
def test_other_archives_are_named(path, name, what):
    archive(path, {name: "{}"})
    with pytest.raises(nf.FormatError, match=what):
        nf.open(path)


@pytest.mark.parametrize("layout", ["csr", "coo", "dia", "bsr"])
def test_a_sparse_matrix_still_gives_its_members(path, layout):
    scipy.sparse.save_npz(path, scipy.sparse.eye_array(3, format=layout))
    assert nf.open(path).is_sparse
    assert nf.open(path, "data").sum().compute() == 3


@pytest.mark.parametrize(("place", "byte"), [(32, 200), (46, ord("b"))], ids=["comment length", "name"])
def test_a_damaged_directory_hides_no_member(path, place, byte):
    np.savez(path, **SMALL)
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + place] = byte
    path.write_bytes(content)
    with pytest.raises(nf.FormatError, match="damaged"):
        nf.open(path)


def test_another_compression(path):
    archive(path, {"a.npy": npy(DATA[0])}, zipfile.ZIP_BZIP2)
    with pytest.raises(nf.FormatError, match="Unzip it"):
        nf.open(path)


@either
def test_damage_deep_in_a_member(path, savez):
    savez(path, np.random.default_rng(0).integers(0, 99, 2**16))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    x = nf.open(path)
    with pytest.raises(nf.FormatError, match=r"arr_0.*damaged"):
        x.sum().compute()


@either
@pytest.mark.parametrize("change", ["replaced", "truncated"])
def test_a_changed_source(path, savez, change):
    savez(path, DATA)
    x = nf.open(path)
    assert x.sum().compute() == DATA.sum()
    if change == "truncated":
        os.truncate(path, 1000)
    else:
        savez(path.with_name("new.npz"), DATA + 1)
        path.with_name("new.npz").replace(path)
        assert nf.open(path).sum().compute() == (DATA + 1).sum()
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()


@either
def test_mutations_give_the_right_data_or_an_error(path, savez):
    savez(path, **SMALL)
    good, rng, opened = path.read_bytes(), random.Random(0), 0
    for _ in range(MUTATIONS):
        content = bytearray(good[: rng.choice([None] * 9 + [rng.randrange(len(good))])])
        for _ in range(rng.choice([1, 1, 3]) * bool(content)):
            content[rng.randrange(len(content))] = rng.choice([0, 255, rng.randrange(256)])
        path.write_bytes(content)
        try:
            [got] = nf.compute(nf.open_all(path))
        except nf.FormatError as error:
            assert path.name in str(error)
            continue
        assert list(got) == list(SMALL)
        for name, values in SMALL.items():
            assert_array_equal(got[name], values, strict=True)
        opened += 1
    assert 0 < opened < MUTATIONS


def test_a_member_is_not_taken_for_damaged_by_the_words_in_its_dtype(path):
    np.savez(path, a=SMALL["a"], table=np.zeros(2, [("is damaged", "?")]))
    assert list(nf.open_all(path)) == ["a"]


@pytest.mark.parametrize("dtype", ["V1", "V2", np.longdouble])  # NumPy saves narrow floats as V
def test_numbers_of_another_dtype_are_not_left_out_unasked(tmp_path, dtype):
    if np.dtype(dtype) == np.float64:
        pytest.skip("long double is float64 here")
    np.savez(path := tmp_path / "x.npz", a=[1], w=np.zeros(2, dtype), text=["a"])
    with pytest.raises(nf.FormatError, match=r"exclude=\['w'\]"):
        nf.open_all(path)
    assert list(nf.open_all(path, exclude="w")) == ["a"]
