"""Converting a checkpoint of many small tensors."""

import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ndfold.execution import saving
from ndfold.plan import plan_cache


@pytest.fixture
def tensors():
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (3, 2), (0, 2)]
    made = {f"w{n}": np.asarray(rng.normal(size=shapes[n % 4]), "float32") for n in range(40)}
    made |= {f"half{n}": rng.normal(size=3).astype(ml_dtypes.bfloat16) for n in range(3)}
    made |= {f"id{n}": rng.integers(2**62, size=2) for n in range(3)}
    return made | {"mask0": np.array([True]), "mask1": np.array([False]), "large": np.ones(2**19, "float32")}


@pytest.fixture
def planned(monkeypatch):
    """The names of the arrays that a save computes."""
    names, create = [], saving.create
    monkeypatch.setattr(saving, "create", lambda *args: names.extend(args[2]) or create(*args))
    return names


@pytest.mark.parametrize(
    ("flags", "cast"),
    [("", ()), ("--dtype float16", ("w", "half", "large")), ("--dtype float16 --cast w1*", ("w1",))],
)
def test_small_tensors_are_converted_together(ndfold, tensors, planned, flags, cast):
    save_file(tensors, "a.safetensors")
    assert ndfold(f"convert a.safetensors b.safetensors {flags}") == (0, "", "")
    expected = {name: x.astype("float16") if name.startswith(cast) else x for name, x in tensors.items()}
    found = load_file("b.safetensors")
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(found[name], x, strict=True)
    assert {name for name in planned if tensors[name].size} == {"large"}


def test_small_tensors_wait_in_only_a_part_of_the_memory(ndfold, planned):
    save_file({f"w{n}": np.full(2**14, n, "float32") for n in range(40)}, "a.safetensors")
    assert ndfold("convert a.safetensors b.safetensors --memory-limit 64MiB").status == 0
    assert len(planned) == 40


def test_casts_of_one_form_share_a_plan(ndfold):
    save_file({f"w{n}": np.ones(3, "float32") for n in range(20)}, "a.safetensors")
    before = plan_cache._cached.cache_info().misses
    assert ndfold("convert a.safetensors b.h5 --dtype float16").status == 0
    assert plan_cache._cached.cache_info().misses - before <= 1


@pytest.mark.parametrize("out", ["b.safetensors", "b.zarr"])
@pytest.mark.parametrize("name", ["w22", "large"])
def test_the_tensor_that_does_not_fit_is_named(ndfold, tensors, name, out):
    tensors[name].flat[-1] = 1e6
    save_file(tensors, "a.safetensors")
    status, _, err = ndfold(f"convert a.safetensors {out} --dtype float16")
    assert err == f"ndfold: {name!r} has values that do not fit in float16. Choose a wider --dtype.\n"
    assert status == 1 and not os.path.exists(out)
