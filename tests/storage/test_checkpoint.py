import json
import os
import random

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import ndfold as nf

MUTATIONS = 4 * int(os.environ.get("NDFOLD_SEEDS", 100))
TENSORS = {"wte": np.arange(12, dtype="f4").reshape(3, 4), "h.0.bias": np.arange(3), "head": np.ones(2, "f2")}
HOMES = {"wte": "model-1.safetensors", "h.0.bias": "model-2.safetensors", "head": "model-1.safetensors"}


@pytest.fixture
def index(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for shard in set(HOMES.values()):
        save_file({name: TENSORS[name] for name in HOMES if HOMES[name] == shard}, folder / shard)
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 76}, "weight_map": HOMES}, indent=1))
    return path


def assert_whole(index, **options):
    [got] = nf.compute(nf.open_all(index, **options))
    assert list(got) == list(TENSORS)
    for name, values in TENSORS.items():
        assert_array_equal(got[name], values, strict=True)


def test_a_bom_and_crlf(index):
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert_whole(index)


def test_by_a_bare_name_on_a_cluster(index, client, monkeypatch):
    monkeypatch.chdir(index.parent)
    assert_whole(index.name)


def test_a_cache_of_links_to_blobs(index, tmp_path):
    for number, path in enumerate(list(index.parent.iterdir())):
        path.rename(tmp_path / f"blob{number}")
        path.symlink_to(f"../blob{number}")
    assert_whole(index)


def test_remote(index, s3):
    url, options = s3
    filesystem = fsspec.filesystem("s3", **options)
    for path in index.parent.iterdir():
        filesystem.put_file(str(path), f"{url}/m/{path.name}")
    assert_whole(f"{url}/m/{index.name}", storage_options=options)
    filesystem.rm_file(f"{url}/m/model-2.safetensors")
    with pytest.raises(nf.FormatError, match=r"model-2.*missing"):
        nf.open_all(f"{url}/m/{index.name}", storage_options=options)


def test_a_name_needs_only_its_own_shard(index):
    index.with_name("model-2.safetensors").unlink()
    assert_array_equal(nf.open(index, "wte").compute(), TENSORS["wte"])
    with pytest.raises(ValueError, match=r"no array named 'w'.*'wte', 'h\.0\.bias', 'head'"):
        nf.open(index, "w")
    with pytest.raises(nf.FormatError, match=r"'model-2\.safetensors' is missing"):
        nf.open_all(index)


def test_a_shard_that_is_damaged_or_changes(index):
    x, shard = nf.open(index, "wte"), index.with_name("model-1.safetensors")
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(nf.SourceChangedError, match="model-1"):
        x.compute()
    with pytest.raises(nf.FormatError, match=r"model-1.*truncated"):
        nf.open(index, "wte")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(nf.FormatError, match=r"model-1.*git lfs pull"):
        nf.open(index, "wte")


@pytest.mark.parametrize("shard", ["../{}", "a/../../{}", "FOLDER/{}", "file://FOLDER/{}", "~/{}", "\0{}"])
def test_shards_stay_in_the_folder(index, tmp_path, shard):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    name = shard.format("outside.safetensors").replace("FOLDER", str(tmp_path))
    index.write_text(json.dumps({"weight_map": {"wte": name}}))
    with pytest.raises(nf.FormatError, match="within the index's folder"):
        nf.open(index)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"lost": "model-1.safetensors"}}', "'lost' is in model-1.safetensors, which has no"),
        ('{"weight_map": {"wte": "pytorch_model-1.bin"}}', "PyTorch pickle"),
        ('{"weight_map": {"wte": 1}}', "weight_map"),
        ('{"hidden_size": 768}', "not the index of a checkpoint"),
        ("[]", "not the index of a checkpoint"),
        ('{"weight_map": {"wte": "a", "wte": "b"}}', "twice"),
        pytest.param("[" * 100_000, "damaged", id="nested"),
    ],
)
def test_refusals(index, text, cause):
    index.write_text(text)
    with pytest.raises(nf.FormatError, match=rf"index\.json.*{cause}"):
        nf.open(index)


def test_a_vast_index_is_not_read(index):
    os.truncate(index, 2**27)
    with pytest.raises(nf.FormatError, match="limit of 100,000,000"):
        nf.open(index)


def test_mutations_give_the_right_data_or_an_error(index):
    good, rng, opened = index.read_bytes(), random.Random(0), 0
    for _ in range(MUTATIONS):
        content = bytearray(good)
        content[rng.randrange(len(good))] = rng.choice(
            [rng.randrange(256), *rng.choices(b'12 ,:."[]{}', k=2)]
        )
        index.write_bytes(content)
        try:
            assert_whole(index)
            opened += 1
        except nf.FormatError as error:
            assert index.name in str(error)
    assert 0 < opened < MUTATIONS
