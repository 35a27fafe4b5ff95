"""A Hugging Face model's folder. The safetensors library writes the sources and reads the copies."""

import hashlib
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from storage.conftest import s3, s3_endpoint  # noqa: F401

import ndfold as nf

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"
SHARDS = {
    FIRST: {"embed.weight": np.arange(12, dtype="float32").reshape(3, 4), "ids": np.arange(3)},
    SECOND: {"head.weight": np.full((2, 2), 70000, "float32")},
}
TENSORS = SHARDS[FIRST] | SHARDS[SECOND]
CONFIG = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "name": "tiny é"}
BESIDE = [".gitattributes", "1_Pooling/config.json", "README.md", "tokenizer.model", "training_args.bin"]
STALE = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", ".cache/huggingface/x.lock"]


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def model(x):
    for name in BESIDE + STALE:
        Path("model", name).parent.mkdir(parents=True, exist_ok=True)
        Path("model", name).write_text(f"{name}\r\n")
    for name, tensors in SHARDS.items():
        save_file(tensors, f"model/{name}", {"format": "pt", "shard": name})
    shard_of = {tensor: name for name, tensors in SHARDS.items() for tensor in tensors}
    index = {"metadata": {"total_size": 88, "total_parameters": 19}, "weight_map": shard_of}
    Path("model", INDEX).write_text(json.dumps(index))
    Path("model/config.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def snapshot():
    """The model as a cache keeps it: each name is a link to a file that is named by its hash."""
    os.mkdir("blobs")
    for name, content in files_in("model").items():
        (blob := Path("blobs", hashlib.sha256(content).hexdigest())).write_bytes(content)
        (link := Path("snapshots/abc", name)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return "snapshots/abc"


def test_it_opens_as_its_tensors(ndfold, snapshot):
    for folder in ("model", snapshot):
        [found] = nf.compute(nf.open_all(folder))
        np.testing.assert_equal(found, TENSORS)
        assert_array_equal(nf.open(folder, "ids").compute(), TENSORS["ids"])
        status, out, err = ndfold(f"describe {folder} --json")
        assert (status, json.loads(out).keys(), err) == (0, TENSORS.keys(), "")
    assert ndfold(f"diff model {snapshot}")[::2] == (0, "")
    assert ndfold("convert model one.safetensors") == (0, "", "")
    np.testing.assert_equal(load_file("one.safetensors"), TENSORS)


def test_a_copy_has_shards_index_metadata_and_small_files(ndfold, snapshot):
    assert ndfold(f"convert {snapshot} tiny-1.5B --dtype bfloat16") == (0, "", "")
    old, new = files_in("model"), files_in("tiny-1.5B")
    assert new.keys() == old.keys() - set(STALE)
    assert all(new[name] == old[name] for name in BESIDE)
    assert not any(path.is_symlink() for path in Path("tiny-1.5B").rglob("*"))
    assert json.loads(new["config.json"]) == json.loads(json.dumps(CONFIG).replace("float32", "bfloat16"))
    index = json.loads(old[INDEX]) | {"metadata": {"total_size": 56, "total_parameters": 19}}
    assert json.loads(new[INDEX]) == index
    for shard, tensors in SHARDS.items():
        with safe_open(f"tiny-1.5B/{shard}", "np") as file:
            assert (set(file.keys()), file.metadata()) == (set(tensors), {"format": "pt", "shard": shard})
            for name, values in tensors.items():
                expected = values if name == "ids" else values.astype(ml_dtypes.bfloat16)
                assert_array_equal(file.get_tensor(name), expected, strict=True)


def test_tensors_and_files_can_be_left_out(ndfold):
    assert ndfold("convert model less --exclude head.* --exclude README.md").status == 0
    new = files_in("less")
    assert {SECOND, "README.md"}.isdisjoint(new)
    assert new["config.json"] == files_in("model")["config.json"]
    about = {"total_size": 72, "total_parameters": 15}
    assert json.loads(new[INDEX]) == {"metadata": about, "weight_map": dict.fromkeys(SHARDS[FIRST], FIRST)}


def test_one_file_of_weights_on_a_cluster(ndfold, client):
    os.mkdir("single")
    save_file(TENSORS, "single/model.safetensors")
    for _ in range(2):
        assert ndfold("convert single single/wide --dtype float64 --overwrite") == (0, "", "")
    assert os.listdir("single/wide") == ["model.safetensors"]
    np.testing.assert_equal(load_file("single/wide/model.safetensors"), TENSORS)


def test_a_failure_leaves_the_old_folder_or_none(ndfold, monkeypatch):
    before = sorted(os.listdir())
    assert "do not fit in float16" in ndfold("convert model half --dtype float16").err
    assert sorted(os.listdir()) == before
    ndfold("convert model half")
    old, rename = files_in("half"), os.rename

    def refuse_the_draft(source, target):
        if source.endswith("draft"):
            raise OSError(5, "Input/output error")
        rename(source, target)

    monkeypatch.setattr(os, "rename", refuse_the_draft)
    assert ndfold("convert model half --dtype bfloat16 --overwrite").status == 1
    assert (files_in("half"), sorted(os.listdir())) == (old, sorted([*before, "half"]))


def test_replacing_loses_nothing_else(ndfold):
    os.mkdir("copy")
    assert ndfold("convert model copy").status == 0
    assert "pass --overwrite" in ndfold("convert model copy").err
    assert ndfold("convert copy copy --dtype float64 --overwrite").status == 0
    assert nf.open("copy", "head.weight").dtype == "float64"
    assert not [name for name in os.listdir() if name.startswith(".")]
    Path("copy/notes.txt").touch()
    assert "copy/notes.txt would be lost" in ndfold("convert model copy --replace").err
    assert "would be lost" in ndfold("convert model model --overwrite").err
    assert "is not a model's folder" in ndfold("convert model model/onnx --replace").err


def test_what_is_missing_is_named(ndfold):
    os.remove(f"model/{SECOND}")
    assert f"{SECOND}' is missing" in ndfold("describe model").err
    os.remove(f"model/{INDEX}")
    assert "only as a PyTorch pickle" in ndfold("describe model").err


def test_from_an_object_store(ndfold, s3):  # noqa: F811
    bucket, options = s3
    pytest.importorskip("s3fs").S3FileSystem(**options).put("model", f"{bucket}/model", recursive=True)
    flags = " ".join(f"--storage-option {key}={options[key]}" for key in ("endpoint_url", "key", "secret"))
    assert ndfold(f"convert {bucket}/model fetched {flags}") == (0, "", "")
    assert files_in("fetched").keys() == files_in("model").keys() - set(STALE)
    assert "cannot appear whole" in ndfold(f"convert model {bucket}/copy {flags}").err


def test_weights_that_are_not_the_models_are_copied(ndfold):
    own = ["adapter_model.safetensors", "model-mtp.safetensors"]
    repeated = ["model.fp16-00001-of-00002.safetensors", "pytorch_model-00001-of-00002.bin"]
    for name in own + repeated:
        save_file({name: np.ones(2)}, f"model/{name}")
    assert ndfold("convert model copy --dtype bfloat16") == (0, "", "")
    old, new = files_in("model"), files_in("copy")
    assert new.keys() == old.keys() - {*STALE, *repeated}
    assert all(new[name] == old[name] for name in own)


def test_an_adapter_is_converted_without_its_pickle(ndfold):
    os.mkdir("lora")
    save_file(TENSORS, "lora/adapter_model.safetensors")
    Path("lora/adapter_model.bin").touch()
    assert ndfold("convert lora copy --dtype float64") == (0, "", "")
    assert os.listdir("copy") == ["adapter_model.safetensors"]


@pytest.mark.parametrize("name", ["tiny.gguf", "tiny.npz", "tiny.PT"])
def test_the_name_of_a_file_makes_no_folder(ndfold, name):
    assert "to say which format to save" in ndfold(f"convert model {name}").err
    assert not os.path.exists(name)


def test_a_folder_above_the_model_says_where_to_look(ndfold):
    os.makedirs("models--org--tiny/snapshots/abc")
    os.makedirs("pipeline/unet")
    Path("pipeline/model_index.json").write_text("{}")
    for folder, advice in ("models--org--tiny", "folder of one revision"), ("pipeline", "each of its models"):
        assert advice in ndfold(f"convert {folder} copy").err
        with pytest.raises(nf.FormatError, match=advice):
            nf.open_all(folder)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace the current folder")
def test_replacing_the_current_folder_is_noted(ndfold, monkeypatch):
    os.mkdir(here := os.path.abspath("here"))
    monkeypatch.chdir(here)
    status, _, err = ndfold("convert ../model .")
    os.chdir(here)
    assert (status, err.endswith("cd .\n")) == (0, True)
    np.testing.assert_equal(load_file(FIRST), SHARDS[FIRST])
