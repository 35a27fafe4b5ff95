import json
import os
import random
import struct
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf

MUTATIONS = 5 * int(os.environ.get("NDFOLD_SEEDS", 100))
MODES = ["JAVACPP", "HEAP", "DIRECT", "LONG_SHAPE", "MIXED_DATA_TYPES"]
TYPES = {
    **{"DOUBLE": "f8", "FLOAT": "f4", "HALF": "f2", "BFLOAT16": ml_dtypes.bfloat16, "BOOL": "?"},
    **{"LONG": "i8", "INT": "i4", "SHORT": "i2", "BYTE": "i1"},
    **{"UINT64": "u8", "UINT32": "u4", "UINT16": "u2", "UBYTE": "u1"},
}
FLAT = np.arange(24, dtype="f4")


def buffer(mode, name, values):
    count = struct.pack(">q" if mode in MODES[3:] else ">i", values.size)
    texts = [struct.pack(">H", len(text)) + text.encode() for text in (mode, name)]
    return texts[0] + count + texts[1] + values.view(f"u{values.itemsize}").byteswap().tobytes()


def nd4j(shape=(2, 3, 4), strides=(12, 4, 1), mode=MODES[-1], name="FLOAT", values=FLAT, extra=0):
    kind = "LONG" if mode in MODES[3:] else "INT"
    info = np.array([len(shape), *shape, *strides, extra, 1, 99], TYPES[kind])
    return buffer(mode, kind, info) + buffer(mode, name, values)


@pytest.fixture
def opened(tmp_path):
    def opened(content):
        (tmp_path / "x.bin").write_bytes(content)
        return nf.open(tmp_path / "x.bin")

    return opened


@pytest.mark.parametrize("mode", MODES)
def test_strides_rule_and_not_the_order_letter(opened, mode):
    x, wanted = opened(nd4j((2, 3, 4), (1, 8, 2), mode)), FLAT.reshape(3, 4, 2).transpose(2, 0, 1)
    assert_array_equal(x.compute(), wanted, strict=True)
    assert_array_equal(x[1, ::-1, 1::2].compute(), wanted[1, ::-1, 1::2])


@pytest.mark.parametrize("name", TYPES)
def test_every_type(opened, name):
    values = (np.arange(24) - 5).astype(TYPES[name])
    x = opened(nd4j((4, 6), (1, 4), name=name, values=values))
    assert_array_equal(x.compute(), values.reshape(6, 4).T, strict=True)


def test_extra_is_an_offset_only_in_the_older_modes(opened):
    assert_array_equal(opened(nd4j((5,), (2,), "JAVACPP", extra=3)).compute(), FLAT[3:13:2])
    assert_array_equal(opened(nd4j((24,), (1,), extra=8192)).compute(), FLAT)


def test_scalars_empty_arrays_and_axes_of_length_one(opened):
    for strides in (), (1, 1):
        assert_array_equal(opened(nd4j((), strides, values=FLAT[7:8])).compute(), FLAT[7], strict=True)
    assert opened(nd4j((), (), values=FLAT[:0])).compute().shape == (0,)
    assert opened(nd4j((0, 3), (0, 0), values=FLAT[:0])).compute().shape == (0, 3)
    assert_array_equal(opened(nd4j((1, 24, 1), (-1, 1, 0))).compute(), FLAT[None, :, None])
    assert opened(nd4j((1,) * 31 + (24,), (1,) * 32)).sum().compute() == FLAT.sum()


BAD = {
    "COMPRESSED": nd4j(name="COMPRESSED"),
    "type is 'UTF8'": nd4j(name="UTF8"),
    "limit of 32": nd4j((1,) * 33, (1,) * 33),
    "limit of 1,024": nd4j(name="F" * 2000),
    "truncated": nd4j()[:-1],
    "past its end": nd4j() + b"\0",
    "negative": nd4j((-2, 3, 4)),
    "overlaps": nd4j(strides=(4, 4, 1)),
    "does not fit": nd4j(strides=(13, 4, 1)),
    "offset -1": nd4j(mode="HEAP", extra=-1),
    "shape info is damaged": nd4j(strides=(1,)),
}


@pytest.mark.parametrize("cause", BAD)
def test_refusals(opened, cause):
    with pytest.raises(nf.FormatError, match=rf"x\.bin.*{cause}"):
        opened(BAD[cause])


def test_on_a_cluster(opened, client):
    values = FLAT.astype(ml_dtypes.bfloat16)
    x = opened(nd4j((4, 6), (1, 4), name="BFLOAT16", values=values))
    assert_array_equal(x.sum(axis=0).compute(), FLAT.reshape(6, 4).sum(axis=1))


def test_remote(s3):
    url, options = s3
    fsspec.filesystem("s3", **options).pipe_file(f"{url}/x.bin", nd4j())
    assert_array_equal(nf.open(f"{url}/x.bin", storage_options=options).compute(), FLAT.reshape(2, 3, 4))


@pytest.mark.parametrize("mode", ["JAVACPP", "MIXED_DATA_TYPES"])
def test_a_mutated_header_is_refused_or_read_as_it_says(opened, mode):
    good, rng, accepted = nd4j(mode=mode), random.Random(mode), 0
    layout, at = (">10i", good.index(b"INT") + 3) if mode == "JAVACPP" else (">10q", good.index(b"LONG") + 4)
    for _ in range(MUTATIONS):
        content = bytearray(good)
        for _ in range(rng.choice([1, 1, 2])):
            content[rng.randrange(len(good) - FLAT.nbytes)] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        try:
            x = opened(content[: rng.choice([None] * 9 + [rng.randrange(len(good))])])
        except nf.FormatError as error:
            assert "x.bin" in str(error)
            continue
        info = struct.unpack_from(layout, content, at)
        assert x.shape == info[1:4]
        if x.size:
            places = np.tensordot(info[4:7], np.indices(info[1:4]), 1) + info[7] * (mode == "JAVACPP")
            assert_array_equal(x.compute(), FLAT[places], strict=True)
        accepted += 1
    assert 0 < accepted < MUTATIONS


@pytest.mark.skipif("NDFOLD_SAMPLES" not in os.environ, reason="NDFOLD_SAMPLES is not set")
def test_every_sample_matches_its_manifest():
    folder = Path(os.environ["NDFOLD_SAMPLES"], "nd4j")
    entries = json.loads((folder / "manifest.json").read_text())["files"]
    assert {entry["file"] for entry in entries} >= {path.name for path in folder.glob("*.bin")} != set()
    for entry in entries:
        for name, facts in entry.get("arrays", {None: entry}).items():
            x = nf.open(folder / entry["file"], name)
            assert (list(x.shape), x.dtype) == (facts["shape"], facts["dtype"]), entry["file"]
            flat = x.compute().astype("f8").ravel()
            assert list(flat[:4]) == pytest.approx(facts["first_values_c_order"], rel=1e-9)
            assert x.astype("f8").sum().compute() == pytest.approx(facts["sum"], rel=1e-9)
            weighted = flat @ np.arange(1, flat.size + 1)
            assert weighted == pytest.approx(facts["position_weighted_sum"], rel=1e-9), entry["file"]
