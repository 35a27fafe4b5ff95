"""Parquet, Arrow's files and streams, and columns in memory. pyarrow and Polars write what is read."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold import system
from ndfold.cli.main import main
from ndfold.storage.formats.arrow import columns, prefixes
from ndfold.storage.formats.arrow.values import RowFormat, from_column

ROWS, WIDTH = 600, 7


def parquet(**options):
    options = {"data_page_size": 256, "write_batch_size": 16, "dictionary_pagesize_limit": 512} | options
    return lambda table, path: pq.write_table(table, path, **options)


def ipc(new, rows=None, **options):
    def write(table, path):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, rows)

    return write


WRITERS = {
    "parquet": parquet(),
    "groups": parquet(row_group_size=250, compression="zstd", use_dictionary=False),
    "gzip": parquet(compression="gzip", use_dictionary=False),
    "second-version": parquet(data_page_version="2.0", compression="lz4", write_page_checksum=True),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path, data_page_size=256),
    "arrow": ipc(pa.ipc.new_file),
    "lz4": ipc(pa.ipc.new_file, 250, compression="lz4"),
    "stream": ipc(pa.ipc.new_stream, 77, compression="zstd"),
    "polars-arrow": lambda table, path: pl.from_arrow(table).write_ipc(path),
}


@pytest.fixture(autouse=True)
def small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(columns, "PIECE_BYTES", 300)


@pytest.fixture(params=WRITERS)
def written(request):
    def write(**named):
        WRITERS[request.param](pa.table(named), "table")
        return "table"

    return write


def vectors(seed=0):
    return np.random.default_rng(seed).standard_normal((ROWS, WIDTH), "float32")


def lists(values, dtype=None):
    return pa.array(values.tolist(), pa.list_(dtype or pa.from_numpy_dtype(values.dtype)))


def check(x, expected):
    assert_array_equal(x.compute(), expected, strict=True)
    for rows in (np.s_[333:420], np.s_[5::97], np.s_[-1:]):
        assert_array_equal(x[rows].compute(), expected[rows])


def test_columns_of_numbers_and_lists(written):
    v, ids = vectors(), np.arange(ROWS) + 2**60
    cubes = np.arange(ROWS * 6, dtype="uint16").reshape(ROWS, 2, 3)
    path = written(
        text=[f"a text that is long enough to need a buffer, {n}" for n in range(ROWS)],
        nothing=pa.nulls(ROWS),
        tags=pa.array([[("a", 1)]] * ROWS, pa.map_(pa.string(), pa.int8())),
        id=ids,
        flag=ids % 3 == 0,
        fixed=pa.FixedSizeListArray.from_arrays(v.ravel(), WIDTH),
        listed=lists(v),
        cube=pa.array(cubes.tolist(), pa.large_list(pa.list_(pa.uint16()))),
        audio=pa.StructArray.from_arrays([["a.wav"] * ROWS, lists(v > 0)], ["path", "loud"]),
    )
    expected = {"id": ids, "flag": ids % 3 == 0, "fixed": v, "listed": v, "cube": cubes, "audio.loud": v > 0}
    found = nf.open_all(path)
    assert list(found) == list(expected)
    for name, x in found.items():
        check(x, expected[name])
    assert_array_equal(nf.open(path, "listed", chunks=(50, 3))[::-1, 1::2].compute(), v[::-1, 1::2])
    with pytest.raises(nf.FormatError, match=r"table\['text'\] has the type .*string"):
        nf.open(path, "text")


@pytest.mark.parametrize("length", [-1, WIDTH], ids=["list", "fixed"])
def test_nulls_in_floats_are_nan(written, length):
    v, rng = vectors(), np.random.default_rng(1)
    rows = v.tolist()
    for row in [*range(40), *rng.choice(ROWS, 50)]:
        rows[row], v[row] = None, np.nan
    rows[400], v[400] = [None, *[1.0] * 6], [np.nan, *[1.0] * 6]
    path = written(e=pa.array(rows, pa.list_(pa.float32(), length)), f=pa.array(v[:, 0], from_pandas=True))
    check(nf.open(path, "e"), v)
    check(nf.open(path, "f"), v[:, 0])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({451: [1] * 6}, "row 451 has a list of length 6, and the first has 7"),
        ({451: []}, "row 451 has a list of length 0"),
        ({451: [1] * 8, 590: [1] * 6}, "row 451 has a list of length 8"),
        ({451: None}, "row 451 has a null, which int32 cannot hold"),
        ({451: [1] * 6 + [None]}, "row 451 has a null"),
    ],
)
def test_a_row_that_does_not_fit_is_named(written, changes, problem):
    values = np.arange(ROWS * WIDTH, dtype="int32").reshape(ROWS, WIDTH)
    rows = [changes.get(number, row) for number, row in enumerate(values.tolist())]
    x = nf.open(written(e=pa.array(rows, pa.list_(pa.int32()))))
    with pytest.raises(nf.FormatError, match=rf"table\['e'\]: {problem}"):
        x[400:].sum().compute()
    assert_array_equal(x[500:520].compute(), values[500:520])


@pytest.mark.parametrize("change", [1, WIDTH])
def test_ragged_rows_that_cancel_do_not_shift_the_others(written, change):
    values = np.arange(ROWS * WIDTH, dtype="int32").reshape(ROWS, WIDTH)
    rows = values.tolist()
    for row in range(change):
        rows[260 + row].append(0)
        rows[480 + row].pop()
    x = nf.open(written(e=pa.array(rows, pa.list_(pa.int32()))))
    for some in (np.s_[400:420], np.s_[270:480:50], np.s_[490:], np.s_[:260]):
        assert_array_equal(x[some].compute(), values[some])
    with pytest.raises(nf.FormatError, match="row 260 has a list of length 8"):
        x[260].compute()


def test_an_empty_first_list_does_not_hide_the_others(written):
    empty = pa.array([[]] * ROWS, pa.list_(pa.float32()))
    assert nf.open(written(e=empty)).shape == (ROWS, 0)
    with pytest.raises(nf.FormatError, match="row 600 has a list of length 1, and the first has 0"):
        nf.open(written(e=pa.array([*empty.to_pylist(), [1.0]])))


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_files_are_refused(plaintext_footer):
    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    keys = encryption.EncryptionConfiguration(
        "f", column_keys={"k": ["e"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda config: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), keys)
    pq.write_table(pa.table({"e": [1.0]}), "table", encryption_properties=properties)
    with pytest.raises(nf.FormatError, match=r"encrypted.*decrypt it first"):
        nf.open("table")


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli"])
def test_the_start_of_a_page_decompresses_alone(codec):
    rng = np.random.default_rng(0)
    parts = [rng.bytes(n) * repeats for n, repeats in rng.integers(1, 400, (60, 2)) // [1, 40] + 1]
    whole = b"".join([b"ab" * 40, *parts, *parts[::-1]])
    packed = memoryview(pa.compress(whole, codec, asbytes=True))
    assert b"".join(prefixes.decompressed(packed, codec)) == whole
    for size in range(0, 4000, 37):
        assert whole.startswith(b"".join(prefixes.decompressed(packed[:size], codec)))


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_tensors_and_empty_tables(writer):
    cubes = np.arange(ROWS * 6, dtype="float16").reshape(ROWS, 2, 3)
    table = pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)})
    WRITERS[writer](table, "table")
    check(nf.open("table"), cubes)
    WRITERS[writer](table[:0], "empty")
    assert nf.open("empty").compute().shape == (0, 2, 3)


@pytest.mark.parametrize("writer", ["parquet", "arrow"])
def test_the_last_rows_are_read_without_the_others(writer, monkeypatch):
    v = np.random.default_rng(0).random((2**14, 64))
    table = pa.table({"e": pa.FixedSizeListArray.from_arrays(v.ravel(), 64).cast(pa.list_(pa.float64()))})
    (parquet(data_page_size=2**17) if writer == "parquet" else WRITERS[writer])(table, "table")
    x, counts, read_at = nf.open("table"), [], system.read_at
    monkeypatch.setattr(system, "read_at", lambda *args: counts.append(read_at(*args)) or counts[-1])
    assert_array_equal(x[-3:].compute(), v[-3:])
    assert 0 < sum(counts) < v.nbytes / 16


def test_many_files_are_one_array():
    for number, writer in enumerate(["parquet", "lz4", "polars"]):
        WRITERS[writer](pa.table({"id": np.arange(ROWS), "e": lists(vectors(number))}), f"part{number}")
    pq.write_table(pq.read_table("part0")[:0], "part00-empty")
    check(nf.open("part*", "e"), np.vstack([vectors(number) for number in range(3)]))
    assert nf.open_all("part*")["id"].shape == (3 * ROWS,)


@pytest.mark.parametrize("writer", ["parquet", "lz4"])
def test_on_a_cluster_and_from_the_command_line(writer, client):
    WRITERS[writer](pa.table({"text": ["a"] * ROWS, "e": lists(vectors())}), "table")
    assert_allclose(nf.open("table", chunks=(100, -1)).max(axis=0).compute(), vectors().max(axis=0))
    assert main(["convert", "table", "e.npy", "--name", "e"]) == 0
    assert_array_equal(np.load("e.npy"), vectors())


def test_describe_leaves_out_the_columns_that_do_not_fit(capsys):
    pq.write_table(pa.table({"age": [1, None], "tokens": [[1], [2, 3]], "height": [1.5, None]}), "table")
    assert main(["describe", "table", "--json"]) == 0
    printed, notes = capsys.readouterr()
    assert {name: each["mean"] for name, each in json.loads(printed).items()} == {"height": 1.5}
    assert "['age']: row 1 has a null" in notes
    assert "['tokens']: row 1 has a list" in notes
    assert main(["describe", "table", "--name", "age"]) != 0


@pytest.mark.parametrize("writer", ["parquet", "lz4"])
def test_over_http(writer, site):
    WRITERS[writer](pa.table({"e": lists(vectors())}), "site/table")
    x = nf.open(f"{site.url}/table")
    check(x, vectors())
    site.fail(503, method="GET")
    with pytest.raises(ConnectionError):
        x.compute()


def test_a_changed_file_is_noticed(written):
    x = nf.open(written(e=lists(vectors(0))))
    x.sum().compute()
    written(e=lists(vectors(1)[1:]))
    with pytest.raises(nf.SourceChangedError):
        x.sum().compute()


@pytest.mark.parametrize("writer", ["second-version", "stream", "arrow"])
def test_damage_is_a_format_error(writer):
    WRITERS[writer](pa.table({"e": lists(vectors())}), "table")
    with open("table", "rb") as file:
        whole = file.read()
    with open("cut", "wb") as file:
        file.write(whole[: len(whole) // 2])
    with open("blotted", "wb") as file:
        file.write(whole[:100] + b"\x7f" * (len(whole) // 2) + whole[100 + len(whole) // 2 :])
    for path in ("cut", "blotted"):
        with pytest.raises(nf.FormatError, match=f"{path}.* is damaged"):
            nf.open(path)[200:].sum().compute()


@pytest.mark.parametrize("kind", ["array", "chunked", "polars"])
def test_asarray_takes_columns(kind):
    def given(array):
        chunks = pa.chunked_array([array[:1], array[1:1], array[1:]])
        return {"array": array, "chunked": chunks, "polars": pl.from_arrow(chunks, rechunk=False)}[kind]

    v = vectors()
    for array in (lists(v), pa.FixedSizeListArray.from_arrays(v.ravel(), WIDTH)):
        assert_array_equal(nf.asarray(given(array[3:])).compute(), v[3:], strict=True)
    assert_array_equal(nf.asarray(given(pa.array([1.0, None]))).compute(), [1, np.nan])
    assert_array_equal(nf.sum(given(pa.array([[1, 2], [3, 4]])), axis=0).compute(), [4, 6])
    with pytest.raises(ValueError, match="row 2 has a null"):
        nf.asarray(given(pa.array([1, 2, None])))
    with pytest.raises(ValueError, match="row 2 has a list of length 1"):
        nf.asarray(given(pa.array([[1, 2], [3, 4], [5]])))
    with pytest.raises(TypeError):
        nf.asarray(given(pa.array(["a", "b"])))


def test_asarray_shares_chunks_unless_asked_to_copy():
    values = np.arange(4)
    column = pa.chunked_array([values[:2], values[2:]])
    shared, copied, doubled = nf.asarray(column), nf.asarray(column, copy=True), nf.multiply(column, 2)
    values[:] = 0
    assert nf.compute(shared.sum(), copied.sum(), doubled.sum()) == (0, 6, 12)


def test_a_folder_of_partitions_is_one_array(capsys):
    table = pa.table({"day": np.arange(ROWS) // 50, "e": lists(vectors())})
    pq.write_to_dataset(table, "table", partition_cols=["day"], use_threads=False)
    open("table/_SUCCESS", "w").close()
    assert_array_equal(nf.open("table").compute(), pq.read_table("table")["e"].to_pylist())
    assert main(["describe", "table", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["e"]["shape"] == [ROWS, WIDTH]
    open("table/day=3/more.csv", "w").close()
    with pytest.raises(nf.FormatError, match=r"is a folder.* table/\*\*/\*\.parquet"):
        nf.open("table")


def test_partitions_come_in_the_order_of_other_readers():
    keys = {"month": np.arange(48) % 12 + 1, "kind": ["a"] * 24 + ["a-b"] * 24}
    pd.DataFrame({"x": np.arange(48.0), **keys}).to_parquet("table", partition_cols=list(keys))
    assert nf.open("table").compute().tolist() == pd.read_parquet("table").x.tolist()
    assert nf.open("table").compute().tolist() == pl.read_parquet("table")["x"].to_list()
    assert nf.open("table/month=[23]").compute().tolist() == [25, 37, 1, 13, 26, 38, 2, 14]


@pytest.mark.parametrize("glob", ["*", "month=*/", "**", "*/*/*.parquet", "**/*.parquet"])
def test_a_glob_of_partitions_gives_each_row_once_and_in_that_order(glob):
    keys = {"month": np.arange(48) % 12 + 1, "level": np.tile([-10, -1, 2], 16)}
    pd.DataFrame({"x": np.arange(48.0), **keys}).to_parquet("table", partition_cols=list(keys))
    assert nf.open(f"table/{glob}").compute().tolist() == pd.read_parquet("table").x.tolist()


def test_a_glob_of_tables_takes_them_in_natural_order():
    for n in 1, 2, 10:
        pd.DataFrame({"x": [n, -n], "key": [10, 2]}).to_parquet(f"run{n}", partition_cols=["key"])
    assert nf.open("run*").compute().tolist() == [1, -1, 2, -2, 10, -10]


def test_numbered_parts_come_in_the_order_of_their_writer(tmp_path):
    (tmp_path / "table").mkdir()
    for n in range(12):
        pq.write_table(pa.table({"x": [n]}), f"table/part.{n}.parquet")
    assert nf.open("table").compute().tolist() == list(range(12))


@pytest.mark.parametrize("log", ["_delta_log", ".hoodie"])
def test_a_folder_that_keeps_deleted_rows_is_refused(log, tmp_path):
    (tmp_path / "table" / log).mkdir(parents=True)
    for name in "old", "new":
        pq.write_table(pa.table({"x": [1.0]}), f"table/{name}.parquet")
    (tmp_path / "table" / log / "0.json").touch()
    for place in "table", f"local://{tmp_path.as_posix()}/table":
        with pytest.raises(nf.FormatError, match="deleted and replaced rows"):
            nf.open(place)
    assert nf.open(["table/new.parquet"]).shape == (1,)


def test_the_row_labels_of_pandas_are_given_only_by_name():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0]})
    frame.to_parquet("part0.parquet")
    frame[frame.x != 2].to_parquet("part1.parquet")
    assert nf.open("part*.parquet").compute().tolist() == [1, 2, 3, 4, 1, 3, 4]
    assert list(nf.open_all("part*.parquet")) == ["x"]
    assert nf.open("part1.parquet", "__index_level_0__").compute().tolist() == [0, 2, 3]
    with pytest.raises(TypeError, match="as text, not 0"):
        nf.open("part1.parquet", 0)


def pandas_types():
    columns = {
        "age": pd.interval_range(0, ROWS),
        "month": pd.period_range("2020", periods=ROWS, freq="M"),
        "kind": pd.Categorical(["a"] * ROWS),
        "x": np.arange(ROWS) / 2,
    }
    return pd.DataFrame(columns, index=pd.interval_range(0.0, ROWS))


@pytest.mark.parametrize("writer", ["parquet", "groups", "arrow", "stream"])
def test_the_types_of_pandas(writer):
    WRITERS[writer](pa.Table.from_pandas(frame := pandas_types()), "table")
    expected = {"age.left": frame.age.array.left, "age.right": frame.age.array.right, "x": frame.x}
    found = nf.open_all("table")
    assert list(found) == list(expected)
    for name, x in found.items():
        check(x, expected[name].to_numpy())
    problems = {"age": "It has: 'age.left', 'age.right'", "month": "periods of time", "kind": "dictionary"}
    for name, problem in problems.items():
        with pytest.raises(ValueError, match=problem):
            nf.open("table", name)


def test_the_types_of_pandas_are_the_same_to_a_process_without_it(tmp_path):
    pandas_types().to_parquet("table")
    command = [sys.executable, "-m", "ndfold", "describe", tmp_path / "table", "--json"]
    done = subprocess.run(
        command, cwd=Path(nf.__file__).parents[1], capture_output=True, text=True, check=True
    )
    assert list(json.loads(done.stdout)) == ["age.left", "age.right", "x"]
    assert "['month'] holds periods of time" in done.stderr


@pytest.mark.parametrize("writer", ["lz4", "stream"])
def test_categories_of_intervals_are_not_called_damage(writer):
    frame = pd.DataFrame({"bin": pd.cut([1.5, 2.5], 2), "x": [1.5, 2.5]})
    WRITERS[writer](pa.Table.from_pandas(frame), "table")
    assert nf.open("table").compute().tolist() == [1.5, 2.5]
    with pytest.raises(nf.FormatError, match=r"\['bin'\] has the type dictionary<values=struct<left"):
        nf.open("table", "bin")


def test_a_column_with_numbers_in_only_some_files_is_not_dropped():
    pq.write_table(pa.table({"x": [1.0], "n": [1]}), "part0.parquet")
    pq.write_table(pa.table({"x": ["a"], "n": [2]}), "part1.parquet")
    with pytest.raises(nf.FormatError, match=r"part1.parquet\['x'\] has the type string.*exclude=\['x'\]"):
        nf.open_all("part*.parquet")


def test_the_row_labels_of_dask_are_given_only_by_name():
    dd.from_pandas(pd.DataFrame({"x": [1.0, 2.0, 3.0]}), 2).to_parquet("table")
    assert nf.open("table").compute().tolist() == [1, 2, 3]
    assert nf.open("table", "__null_dask_index__").compute().tolist() == [0, 1, 2]


@pytest.fixture
def decoded(monkeypatch):
    """The bytes behind each batch of rows that is turned into an array, with pieces of the usual size."""
    sizes, values = [], RowFormat.values
    monkeypatch.setattr(columns, "PIECE_BYTES", 2**20)
    monkeypatch.setattr(
        RowFormat,
        "values",
        lambda self, rows, first: sizes.append(rows.get_total_buffer_size()) or values(self, rows, first),
    )
    return sizes


@pytest.mark.parametrize("write", [pq.write_table, WRITERS["arrow"]])
def test_a_short_first_list_does_not_have_a_ragged_column_decoded_whole(write, decoded):
    offsets = np.cumsum([0, 2, *[2000] * 3000])
    write(pa.table({"t": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], "int32"))}), "table")
    with pytest.raises(nf.FormatError, match="a list of length 2,000, and the first has 2"):
        nf.open("table").sum().compute()
    assert 0 < max(decoded) < 2**23


def test_a_long_row_is_read_without_its_neighbours(decoded):
    v = np.random.default_rng(0).random((8, 2**17))
    WRITERS["arrow"](pa.table({"e": pa.FixedSizeListArray.from_arrays(v.ravel(), v.shape[1])}), "table")
    assert_array_equal(nf.open("table")[7].compute(), v[7])
    assert decoded == [v[7].nbytes]


def test_the_length_of_lists_is_found_past_many_nulls(written):
    expected = np.vstack([np.full((2500, WIDTH), np.nan, "float32"), vectors()])
    column = pa.concat_arrays([pa.nulls(2500, pa.list_(pa.float32())), lists(vectors())])
    check(nf.open(written(e=column)), expected)


def test_asarray_joins_many_small_chunks():
    large = np.zeros(2**13)
    column = pa.chunked_array([*np.arange(600.0)[:, None], large, [None], [7.0]])
    assert len(from_column(column, "data")) == 5
    x, large[:] = nf.asarray(column), 1
    assert_array_equal(x.compute(), [*range(600), *large, np.nan, 7])
    with pytest.raises(ValueError, match="row 600 has a null"):
        nf.asarray(pa.chunked_array([*np.arange(600)[:, None], [None]]))


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_a_type_that_pyarrow_lacks_is_not_called_damage(write):
    write(pl.DataFrame({"wide": pl.Series([1], dtype=pl.Int128), "x": [1.5]}), "table")
    with pytest.raises(nf.FormatError, match=r"pyarrow cannot read \(Integers with more than 64 bits"):
        nf.open("table", "x")
