import os

import h5py
import ml_dtypes
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import ndfold as nf

QUIET = (0, "", "")


def in_hdf5(path):
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file}


def in_zarr(path):
    return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}


CONTAINERS = {"out.h5": in_hdf5, "out.zarr": in_zarr, "out.safetensors": load_file}


@pytest.mark.parametrize("middle", ["m.npy", "m.zarr", "m.h5", "m.safetensors", "M.HDF5"])
def test_there_and_back(ndfold, x, middle):
    assert ndfold(f"convert x.npy {middle}") == ndfold(f"convert {middle} back.npy") == QUIET
    assert_array_equal(np.load("back.npy"), x, strict=True)


@pytest.mark.parametrize("out", CONTAINERS)
def test_no_member_is_left_out_unasked(ndfold, x, out):
    np.savez("all.npz", x=x, ids=np.arange(3), words=np.array(["a"]))
    status, _, err = ndfold(f"convert all.npz {out}")
    assert status == 1 and "--exclude words" in err and not os.path.exists(out)
    assert "matches no member" in ndfold(f"convert all.npz {out} --exclude wards").err
    assert ndfold(f"convert all.npz {out} --exclude w*") == QUIET
    np.testing.assert_equal(CONTAINERS[out](out), {"x": x, "ids": np.arange(3)})


@pytest.mark.parametrize("out", CONTAINERS)
def test_names_add_to_a_container(ndfold, x, out):
    assert ndfold(f"convert model.safetensors {out} --name ids --out-name a") == QUIET
    assert ndfold(f"reduce max x.npy --axis 0 -o {out} --out-name b") == QUIET
    assert "--overwrite" in ndfold(f"convert y.npy {out} --out-name a").err
    assert ndfold(f"convert y.npy {out} --out-name a --overwrite") == QUIET
    np.testing.assert_equal(CONTAINERS[out](out), {"a": np.arange(5.0), "b": x.max(axis=0)})


def test_rechunking_in_place(ndfold, x):
    for chunks, expected in {"2": (2, 2, 2), "-1,-1,1": (3, 4, 1), "1,-1,-1": (1, 4, 5)}.items():
        source = "x.zarr" if os.path.exists("x.zarr") else "x.npy"
        assert ndfold(f"convert {source} x.zarr --chunks {chunks} --overwrite") == QUIET
        stored = zarr.open_array("x.zarr", mode="r")
        assert stored.chunks == expected
        assert_array_equal(stored[...], x)


def test_chunks_apply_to_members_of_their_rank(ndfold, x):
    np.savez("all.npz", x=x, ids=np.arange(3))
    assert ndfold("convert all.npz out.zarr --chunks 1,2,-1") == QUIET
    group = zarr.open_group("out.zarr", mode="r")
    assert (group["x"].chunks, group["ids"].chunks) == ((1, 2, 5), (3,))


def test_dtype(ndfold):
    assert ndfold("convert y.npy out.npy --dtype int8") == QUIET
    assert_array_equal(np.load("out.npy"), np.arange(5, dtype="i1"), strict=True)
    assert ndfold("convert model.safetensors out.safetensors --dtype bfloat16") == QUIET
    saved = load_file("out.safetensors")
    assert saved["weight"].dtype == ml_dtypes.bfloat16 and saved["ids"].tolist() == [2**53 + 1, 2**53]


def test_a_reduction_keeps_bfloat16_where_the_format_can(ndfold):
    assert ndfold("reduce max model.safetensors --name half -o out.safetensors --out-name top") == QUIET
    assert_array_equal(load_file("out.safetensors")["top"], np.array(8, ml_dtypes.bfloat16), strict=True)


def test_an_array_larger_than_the_memory_limit(ndfold):
    data = np.arange(2**23, dtype="i4").reshape(2048, -1)
    np.save("big.npy", data)
    assert ndfold("convert big.npy big.zarr --chunks -1,64 --memory-limit 24MiB") == QUIET
    assert_array_equal(zarr.open_array("big.zarr", mode="r")[...], data)


@pytest.mark.parametrize(
    ("dtype", "fitting", "unfit"),
    [
        ("uint8", [0, 255], [256, -1]),
        ("uint64", [0, 2**63 - 1], [-1]),
        ("int64", [-(2.0**63), 1.7], [2.0**63, np.nan]),
        ("uint8", [-0.5, 255.5], [-1.0, np.inf]),
        ("bool", [0, 1], [2]),
        ("float16", [0.1, 1e-20, np.nan, -np.inf], [1e10]),
        ("float16", [65504], [70000]),
        ("float8_e4m3fn", [448.0, np.nan], [1000.0, np.inf]),
        ("float32", [1 + 0j], [1j, 1e300]),
        ("complex64", [0.1j], [1e300j]),
    ],
)
def test_a_cast_may_only_round(ndfold, dtype, fitting, unfit):
    line = f"convert v.npy v.safetensors --dtype {dtype}"
    for value in unfit:
        np.save("v.npy", [*fitting, value])
        status, _, err = ndfold(line)
        assert status == 1 and f"do not fit in {dtype}" in err and not os.path.exists("v.safetensors")
    np.save("v.npy", values := np.array(fitting))
    assert ndfold(line) == QUIET
    expected = (values if dtype == "complex64" else values.real).astype(dtype)
    assert nf.open("v.safetensors").compute().tobytes() == expected.tobytes()


def test_a_checked_cast_stays_sparse(ndfold):
    with open("m.mtx", "w") as file:
        file.write("%%MatrixMarket matrix coordinate real general\n2 2 1\n2 1 300\n")
    assert "do not fit" in ndfold("convert m.mtx m.zarr --dtype uint8").err
    for dtype in "int16", "float32":
        assert ndfold(f"convert m.mtx m.zarr --dtype {dtype} --overwrite") == QUIET
        assert_array_equal(zarr.open_group("m.zarr")["values"][:], np.array([300], dtype), strict=True)


@pytest.mark.parametrize("flag", ["--name t", ""])
def test_a_member_is_converted_in_place(ndfold, flag):
    zarr.create_group("g.zarr").create_array("t", data=np.array([1, 300]), attributes={"units": "K"})
    assert "do not fit" in ndfold(f"convert g.zarr g.zarr {flag} --dtype int8 --overwrite").err
    assert ndfold(f"convert g.zarr g.zarr {flag} --chunks 1 --overwrite") == QUIET
    t = zarr.open_group("g.zarr")["t"]
    assert (t[:].tolist(), t.chunks, t.attrs["units"]) == ([1, 300], (1,), "K")
