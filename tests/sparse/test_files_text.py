"""Matrix Market and FROSTT files."""

import bz2
import gzip
import io
import lzma
import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from storage.conftest import s3, s3_endpoint  # noqa: F401

import ndfold as nf
from ndfold.cli.main import main
from ndfold.storage.formats import tables
from ndfold.storage.location import Location

BANNER = "%%MatrixMarket matrix coordinate"
MTX = f"{BANNER} real general\n% a note\n2 3 3\n2 3 4.5\n1 1 -1e2\n2 3 1\n"
TNS = "# a note\n2 3 4.5\n1 1 -1e2\n2 3 1\n"
DENSE = np.array([[-100, 0, 0], [0, 0, 5.5]])
TEXTS = pytest.mark.parametrize(("name", "text"), [("x.mtx", MTX), ("x.tns", TNS)], ids=["mtx", "tns"])
COMPRESS = {".gz": partial(gzip.compress, mtime=0), ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tables, "BATCH", 90)


def packed(suffix, text):
    return COMPRESS.get(suffix, bytes)(text.encode())


def opened(name, text):
    Path(name).write_bytes(packed(Path(name).suffix, text))
    return nf.open(name)


def assert_as_scipy(path):
    opener = {".gz": gzip.open, ".bz2": bz2.open}.get(Path(path).suffix, open)
    with opener(path, "rt") as file:  # SciPy takes no bare CR
        x, expected = nf.open(path), scipy.io.mmread(io.StringIO(file.read()))
    assert x.is_sparse == scipy.sparse.issparse(expected)
    assert_array_equal(x.compute(), expected.toarray() if x.is_sparse else expected, strict=True)


def test_the_samples_equal_scipy():
    if "NDFOLD_SAMPLES" not in os.environ:
        pytest.skip("NDFOLD_SAMPLES is not set")
    paths = list(Path(os.environ["NDFOLD_SAMPLES"], "matrix-market").glob("*.mtx*"))
    assert paths
    for path in paths:
        assert_as_scipy(path)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("unit", [1, 0.25, 1 + 2j])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_each_kind_equals_scipy(layout, unit, symmetry):
    a = np.random.default_rng(0).integers(-2, 3, (13, 13)) * unit
    a = {"general": a[:5], "symmetric": a + a.T, "skew-symmetric": a - a.T, "hermitian": a + a.T.conj()}
    scipy.io.mmwrite("x.mtx", layout(a[symmetry]), symmetry=symmetry)
    assert_as_scipy("x.mtx")
    assert_array_equal(nf.open("x.mtx").compute(), a[symmetry])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{BANNER} pattern symmetric\n2 2 2\n2 1\n2 2", [[0, 1], [1, 1]]),
        (f"{BANNER} real general\n1 2 0\n\n", [[0, 0]]),
        (f"{BANNER} unsigned-integer general\n1 2 1\n1 1 {2**64 - 1}\n", [[2**64 - 1, 0]]),
        ("%%MatrixMarket matrix array real general\n1 200\n" + "2\n" * 200, [[2] * 200]),
        ("%%MatrixMarket matrix array real skew-symmetric\n1 1\n", [[0]]),
    ],
    ids=["pattern", "no entries", "unsigned", "one row", "no triangle"],
)
def test_small_cases(text, expected):
    assert opened("x.mtx", text).compute().tolist() == expected


@TEXTS
@pytest.mark.parametrize("suffix", ["", *COMPRESS])
@pytest.mark.parametrize(
    ("old", "new"), [("\n", "\r\n"), ("\n", "\r"), (" ", " \t "), ("\n", " \n\n  "), ("5\n", "5\n{} é\n")]
)
def test_untidy_text_reads_as_clean(name, text, suffix, old, new):
    untidy = "\ufeff" + text.replace(old, new.format(text[0]))
    assert_array_equal(opened(name + suffix, untidy).compute(), DENSE, strict=True)
    assert list(nf.open_all(name + suffix)) == ["x"]


@pytest.mark.parametrize(
    ("name", "head"), [("x.mtx", f"{BANNER} integer general\n{2**62 + 1} {2**53 + 1} 1\n"), ("x.tns", "")]
)
def test_64_bits_are_exact(name, head):
    x = opened(name, f"{head}{2**62 + 1} {2**53 + 1} {2**63 - 1}\n")
    assert x.shape == (2**62 + 1, 2**53 + 1)
    assert x[-1, -2:].compute().tolist() == [0, 2**63 - 1]


def test_a_tensor_with_large_reals():
    x = opened("x.tns", "1 2 1 1e300\n2 1 3 0.5\n")
    assert (x.shape, x[1, 0, 2].compute()) == ((2, 2, 3), 0.5)


@pytest.mark.parametrize("bad", ["1 1", "1 1 1 1", "1 x 1", "1.5 1 1", "1 1 1,5", "0 1 1", f"{2**63} 1 1"])
@pytest.mark.parametrize(
    ("name", "head"), [("x.mtx", f"{BANNER} real general\n2 2 99\n"), ("x.tns", "#\n\n")]
)
def test_a_bad_line_is_named(name, head, bad):
    with pytest.raises(nf.FormatError, match=f"{name}, line 83: '{bad}'"):
        opened(name, head + "1 2 3\n\n" * 40 + f"{bad}\n1 1 1\n").sum().compute()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MTX.replace("1 1 -", "3 1 -"), r"line 5: .* out of bounds for shape \(2, 3\)"),
        (MTX.replace("2 3 3", "2 3 2"), "line 6: .* one more than the 2 entries of line 3"),
        (MTX.replace("2 3 3", "2 3 4"), "line 3: it declares 4 entries, but the file ends after 3"),
        (MTX.replace("2 3 3", "2 3"), "line 3: .* rows, columns and entries"),
        (MTX.replace("general", "symmetric"), "line 3: .* not square"),
        (MTX.replace("real", "integer"), "line 4: .* 64-bit integer"),
        (MTX.replace("matrix", "vector"), "line 1: .* banner"),
        (MTX + "1" * 200, "line 7: .* too long"),
        (f"{BANNER} integer skew-symmetric\n2 2 1\n2 1 {-(2**63)}", "line 3: .* negative does not fit"),
    ],
    ids=range(9),
)
def test_a_wrong_matrix_is_named(text, message):
    with pytest.raises(nf.FormatError, match=f"x.mtx, {message}"):
        opened("x.mtx", text).sum().compute()


@TEXTS
def test_a_changed_file_is_an_error(name, text):
    x = opened(name, text)
    Path(name).write_text(text + "\n")
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()


@TEXTS
@pytest.mark.parametrize("suffix", COMPRESS)
def test_on_s3(name, text, suffix, s3):  # noqa: F811
    filesystem, path = Location.of(url := f"{s3[0]}/{name}{suffix}", s3[1]).filesystem()
    filesystem.pipe_file(path, packed(suffix, text))
    x, later = (nf.open(url, storage_options=s3[1]) for _ in range(2))
    assert_array_equal(x.compute(), DENSE)
    filesystem.pipe_file(path, packed(suffix, text.replace("4.5", "7.5")))
    with pytest.raises(nf.SourceChangedError):
        later.compute()


@TEXTS
@pytest.mark.parametrize("suffix", ["", *COMPRESS])
def test_damage_gives_values_or_a_format_error(name, text, suffix):
    rng, refused = random.Random(0), 0
    whole = packed(suffix, text)
    for _ in range(150):
        at = rng.randrange(len(whole))
        Path(name + suffix).write_bytes(
            whole[:at] + bytes(rng.choices(b"019 -.e%#\n\r\0\xff", k=rng.randrange(3))) + whole[at + 1 :]
        )
        try:
            x = nf.open(name + suffix)
            assert x.nnz <= 4
            assert not suffix or (x.compute() == DENSE).all()
        except nf.FormatError as error:
            assert name in str(error)
            refused += 1
    assert refused > 30


@TEXTS
@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("compressed", [False, True], ids=["unpacked by a browser", "compressed"])
def test_a_compressed_name_in_any_case(name, text, suffix, compressed):
    path = Path(f"{name}{suffix}".upper())
    path.write_bytes(packed(suffix, text) if compressed else text.encode())
    assert_array_equal(nf.open(path).compute(), DENSE)
    assert list(nf.open_all(path)) == ["X"]


@TEXTS
@pytest.mark.parametrize("suffix", COMPRESS)
def test_commands_read_a_compressed_file(name, text, suffix, capsys):
    Path(name + suffix).write_bytes(packed(suffix, text))
    assert main(["reduce", "sum", name + suffix, "--name", "x"]) == 0
    assert capsys.readouterr().out == f"{DENSE.sum()}\n"
    assert main(["convert", name + suffix, "out.safetensors"]) == 0
    assert_array_equal(nf.open("out.safetensors", "x").compute(), DENSE)


@TEXTS
@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_file_that_is_cut_anywhere_is_refused(name, text, suffix):
    whole = packed(suffix, text)
    for length in range(1, len(whole)):
        Path(name + suffix).write_bytes(whole[:length])
        with pytest.raises(nf.FormatError, match=name):
            nf.open(name + suffix).compute()


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("padding", [0, 4, 2**14])
def test_every_stream_of_a_file_is_read(suffix, padding):
    values = np.random.default_rng(0).random(3000)
    text = "".join(f"{n} {value}\n" for n, value in enumerate(values, 1))
    streams = [packed(suffix, part) + bytes(padding) for part in (text[:30_001], "", text[30_001:])]
    Path(f"x.tns{suffix}").write_bytes(b"".join(streams))
    assert_array_equal(nf.open(f"x.tns{suffix}").compute(), values)


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("at", [0, 20])
def test_damage_to_a_later_stream_is_not_taken_for_the_end(suffix, at):
    second = bytearray(packed(suffix, TNS))
    second[at] ^= 0xFF
    Path(f"x.tns{suffix}").write_bytes(packed(suffix, TNS) + second)
    with pytest.raises(nf.FormatError, match="damaged or truncated"):
        nf.open(f"x.tns{suffix}").compute()
