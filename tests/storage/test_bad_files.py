import io
import json
import os
import pickle
import random

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import ndfold as nf

MUTATIONS = 10 * int(os.environ.get("NDFOLD_SEEDS", 100))
SYNTAX = b"0123456789 ,:-.'\"()[]{}<>\\\nLiufOa"
DATA = np.arange(12, dtype="f4").reshape(3, 4)


def written(write, *args):
    buffer = io.BytesIO()
    write(buffer, *args)
    return buffer.getvalue()


def npy(descr="'<f4'", fortran="False", shape="(3, 4)", version=b"\1\0", data=DATA):
    header = f"{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY" + version + len(header).to_bytes(2, "little") + header + bytes(data)


def tensors(header, data=DATA):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def entry(dtype="F32", shape=(3, 4), offsets=(0, 48)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


GOOD = {"npy": written(np.save, DATA), "safetensors": safetensors.numpy.save({"a": DATA, "b": DATA[0] > 1})}
BAD = {
    "empty": (b"", "empty"),
    "text": (b"1,2,3\n4,5,6\n", "unknown format"),
    "npz": (written(np.savez, DATA)[:-1], "zip archive is damaged"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "npy claims more": (npy(shape="(3000000000, 4)"), "truncated"),
    "npy claims less": (npy(shape="(2, 4)"), "past its end"),
    "npy negative": (npy(shape="(-3, -4)"), "negative"),
    "npy overflowing": (npy(shape=f"({2**62}, 4)"), "limit"),
    "npy empty but vast": (npy(shape=f"(0, {2**62})", data=b""), "limit"),
    "npy bool length": (npy(shape="(True, 12)"), "damaged"),
    "npy rank 33": (npy(shape=str((12,) + (1,) * 32)), "limit of 32"),
    "npy order": (npy(fortran="1"), "damaged"),
    "npy version": (npy(version=b"\4\0"), "version"),
    "npy minor version": (npy(version=b"\1\7"), "version"),
    "npy call": (npy(shape="tuple([3, 4])"), "damaged"),
    "npy nested": (npy(shape="(" * 4000 + ")" * 4000), "damaged"),
    "npy signs": (npy(shape="-" * 9000 + "1"), "damaged"),
    "npy vast item": (npy(descr=f"('<f4', {2**70})"), "damaged"),
    "npy subarray": (npy(descr="('<f4', 4)", shape="(3,)"), "cannot compute"),
    "npy strings": (written(np.save, ["a"]), "cannot compute on dtype <U1"),
    "npy dates": (written(np.save, np.zeros(1, "M8[s]")), "datetime"),
    "npy records": (written(np.save, np.zeros(1, "f4, i4")), "cannot compute"),
    "npy bfloat16": (written(np.save, DATA.astype("bfloat16")), "bfloat16"),
    "vast header": ((2**31).to_bytes(8, "little") + b"{}", "claims a header"),
    "not JSON": (tensors("{oops"), "damaged"),
    "nested JSON": (tensors('{"a":' + "[" * 100_000), "damaged"),
    "repeated name": (tensors('{"a": 1, "a": 1}'), "twice"),
    "no entry": (tensors({"a": 1}), "lacks"),
    "unknown dtype": (tensors({"a": entry("F99")}), "F99"),
    "wrong shape": (tensors({"a": entry(shape=(3, 5))}), "wrong for shape"),
    "bool length": (tensors({"a": entry(shape=(True, 12))}), "'a'"),
    "empty but vast": (tensors({"a": entry(shape=(0, 2**62), offsets=(0, 0))}, b""), "limit"),
    "overlap": (tensors({"a": entry(), "b": entry()}), "starts at"),
    "hole": (tensors({"a": entry(shape=(11,), offsets=(4, 48))}), "starts at"),
    "before the data": (tensors({"a": entry(offsets=(-8, 40))}), "'a'"),
    "vast offsets": (tensors({"a": entry(offsets=(1 - 10**4300, 10**4300 - 1))}), "'a'"),
    "trailing bytes": (GOOD["safetensors"] + b"\0", "past its end"),
}


@pytest.mark.parametrize("case", BAD)
def test_the_error_names_the_file_and_the_cause(tmp_path_factory, monkeypatch, case):
    content, cause = BAD[case]
    monkeypatch.chdir(tmp_path_factory.mktemp("bad"))
    with open("suspect", "wb") as file:
        file.write(content)
    with pytest.raises(nf.FormatError, match=f"^suspect.*{cause}"):
        nf.open_all("suspect")


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.npy")
    for path, what in (tmp_path, "folder"), (tmp_path / "pipe.npy", "pipe or a device"):
        with pytest.raises(nf.FormatError, match=what):
            nf.open(path)
    with pytest.raises(FileNotFoundError, match=r"missing\.npy"):
        nf.open(tmp_path / "missing.npy")


@pytest.mark.parametrize("container", ["pickle", "objects", "records"])
def test_nothing_is_unpickled(tmp_path, container):
    marker, path = tmp_path / "marker", tmp_path / "x.npy"

    class Tripwire:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    if container == "pickle":
        path.write_bytes(pickle.dumps(Tripwire()))
    else:
        np.save(path, np.array([(Tripwire(),)], object if container == "objects" else [("field", object)]))
    with pytest.raises(nf.FormatError, match="never loads"):
        nf.open(path)
    assert not marker.exists()
    np.load(path, allow_pickle=True)
    assert marker.exists()


@pytest.mark.parametrize("suffix", GOOD)
def test_every_truncation(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    path.write_bytes(GOOD[suffix])
    for length in reversed(range(len(GOOD[suffix]))):
        os.truncate(path, length)
        with pytest.raises(nf.FormatError, match=path.name):
            nf.open_all(path)


@pytest.mark.filterwarnings("ignore")  # NumPy's parser warns of old spellings and odd escapes
@pytest.mark.parametrize("suffix", GOOD)
def test_a_mutated_header_is_refused_or_read_as_its_own_library_reads_it(tmp_path, suffix):
    rng, path, opened = random.Random(suffix), tmp_path / f"x.{suffix}", 0
    header = GOOD[suffix].rindex(b"}") + 2
    for _ in range(MUTATIONS):
        content = bytearray(GOOD[suffix])
        for _ in range(rng.choice([1, 1, 2, 3])):
            content[rng.randrange(header)] = rng.choice([rng.randrange(256), *rng.choices(SYNTAX, k=2)])
        path.write_bytes(content)
        try:
            [got] = nf.compute(nf.open_all(path))
        except nf.FormatError as error:
            assert path.name in str(error)
            continue
        if suffix == "safetensors" and len(got) < 2:  # one has a dtype that is unknown
            with pytest.raises(safetensors.SafetensorError, match="unknown variant"):
                safetensors.numpy.load(bytes(content))
            continue
        want = {"x": np.load(path)} if suffix == "npy" else safetensors.numpy.load(bytes(content))
        assert got.keys() == want.keys()
        for name, values in want.items():
            assert_array_equal(got[name], values.astype(values.dtype.newbyteorder("=")), strict=True)
        opened += 1
    assert 0 < opened < MUTATIONS


def test_only_ordinary_files_are_read_raw_or_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.npy")
    with pytest.raises(IsADirectoryError):
        nf.open(tmp_path, dtype="u1")
    with pytest.raises(nf.FormatError, match="pipe or a device"):
        nf.open(pipe, dtype="u1")
    with pytest.raises(nf.FormatError, match="pipe or a device"):
        nf.save([1], pipe, overwrite=True)
    assert pipe.is_fifo()
