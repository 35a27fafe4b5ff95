"""Tables of several files, as pandas, Polars and Spark leave them."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.cli.main import main

VECTORS = np.arange(6, dtype="float32").reshape(2, 3)
FRAME = pd.DataFrame({"id": [2**60 + 1, 2], "e": list(VECTORS), "x": VECTORS[:, 0], "text": ["a", "b"]})
EMPTY = {
    "filtered": FRAME[:0],
    "named columns": pd.DataFrame(columns=FRAME.columns),
    "empty lists": pd.DataFrame({name: [] for name in FRAME}),
    "no columns": pd.DataFrame(),
}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("table").mkdir()


def write(frames, kind="parquet"):
    for n, frame in enumerate(frames):
        getattr(frame, f"to_{kind}")(f"table/part.{n}.{kind}")


@pytest.mark.parametrize("kind", ["parquet", "feather"])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("empty", EMPTY)
def test_a_file_with_no_rows_changes_nothing(empty, place, kind):
    write([*[FRAME] * place, EMPTY[empty], *[FRAME] * (2 - place)], kind)
    found = nf.open_all("table/*")
    assert list(found) == ["id", "e", "x"]
    for name, x in found.items():
        for each in x, nf.open("table/*", name):
            assert_array_equal(each.compute(), np.array(FRAME[name].tolist() * 2, x.dtype), strict=True)
    assert [x.dtype for x in found.values()] == ["int64", "float32", "float32"]


def test_an_empty_file_beside_one_other_needs_no_name():
    write([FRAME[["e"]][:0], FRAME[["e"]]])
    assert main(["convert", "table", "e.npy"]) == 0
    for values in nf.open("table").compute(), np.load("e.npy"):
        assert_array_equal(values, VECTORS, strict=True)


def test_a_table_of_empty_files_keeps_the_types_that_it_has():
    write([EMPTY["named columns"], FRAME[:0]])
    assert_array_equal(nf.open("table", "id").compute(), np.empty(0, "int64"), strict=True)
    with pytest.raises(nf.FormatError, match=r"\['e'\] has no values but nulls"):
        nf.open("table", "e")


@pytest.mark.parametrize("kind", ["parquet", "feather"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_column_that_is_null_in_one_file_is_nan_there(place, kind):
    write([FRAME.assign(e=None, x=None, text=None), FRAME][:: -1 if place else 1], kind)
    expected = np.roll(np.vstack([VECTORS * np.nan, VECTORS]), 2 * place, 0)
    found = nf.open_all("table/*")
    assert list(found) == ["id", "e", "x"]
    assert_array_equal(found["x"].compute(), expected[:, 0], strict=True)
    assert_array_equal(nf.open("table/*", "e").compute(), expected, strict=True)
    assert_array_equal(found["e"][[3, 0], 1:].compute(), expected[[3, 0], 1:])


def test_null_lists_take_their_length_from_other_files(client):
    pl.DataFrame({"e": [None] * 3}, {"e": pl.List(pl.Float32)}).write_parquet("table/0.parquet")
    FRAME[["e"]].to_parquet("table/1.parquet")
    assert_array_equal(nf.open("table").compute(), [*[[np.nan] * 3] * 3, *VECTORS])


def test_a_null_record_has_the_fields_of_other_files(capsys):
    write([pd.DataFrame({"audio": rows}) for rows in ([None], [{"path": "a", "samples": [1.0, 2.0]}])])
    [(name, x)] = nf.open_all("table").items()
    assert name == "audio.samples"
    for each in x, nf.open("table", name), nf.open("table"):
        assert_array_equal(each.compute(), [[np.nan, np.nan], [1, 2]])
    assert main(["describe", "table"]) == 0
    assert "['audio']" not in capsys.readouterr().err


def test_a_null_file_among_integers_is_named(capsys):
    write([FRAME, FRAME.assign(id=None)])
    x = nf.open("table", "id")
    assert x[:2].compute().tolist() == FRAME.id.tolist()
    with pytest.raises(nf.FormatError, match=r"part.1.parquet\['id'\]: row 1 has a null, which int64"):
        x[3].compute()
    assert main(["describe", "table", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["e", "x"]


def test_a_file_of_empty_lists_is_named():
    write([FRAME, FRAME.assign(e=[[], []])])
    with pytest.raises(nf.FormatError, match=r"part.1.parquet\['e'\] has no values but empty lists"):
        nf.open_all("table")


@pytest.mark.parametrize("glob", ["table", "table/*", "table/**", "table/**/*.parquet", "local://{}/table/*"])
def test_a_glob_passes_over_what_writers_leave_beside_the_files(glob, tmp_path):
    dd.from_pandas(pd.DataFrame({"x": np.arange(12.0)}), 12).to_parquet("table", write_metadata_file=True)
    assert Path("table/_metadata").exists() and Path("table/_common_metadata").exists()
    for name in "_SUCCESS", "._SUCCESS.crc", ".part.0.parquet.crc", "_started_71", "_committed_71":
        Path("table", name).touch()
    Path("table/_temporary/0").mkdir(parents=True)
    FRAME[["x"]].to_parquet("table/_temporary/0/part.0.parquet")
    assert nf.open(glob.format(tmp_path.as_posix())).compute().tolist() == list(range(12))


def test_a_glob_keeps_other_names_with_an_underscore_and_those_that_it_spells():
    Path("_temporary").mkdir()
    for n, name in enumerate(["_a", "b"]):
        np.save(f"_temporary/{name}.npy", [n])
    Path("_temporary/_SUCCESS").touch()
    assert nf.open("_temporary/*").compute().tolist() == [0, 1]


def test_a_glob_does_not_pass_over_the_log_of_deleted_rows():
    write([FRAME])
    Path("table/_delta_log").mkdir()
    Path("table/_delta_log/0.json").touch()
    with pytest.raises(nf.FormatError, match="_delta_log is the log of a Delta Lake table"):
        nf.open("table/*", "x")
