"""Each program in docs/recipes.md runs as it is printed, and gives what NumPy, SciPy or xarray does."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from scipy import sparse
from scipy.spatial.distance import cdist

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## ([^\n]*).*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture
def rng(tmp_path, monkeypatch):
    """A seeded generator, for making a recipe's files in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def run(title):
    variables = {}
    exec(compile(RECIPES[title], title, "exec"), variables)
    return variables


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text(encoding="utf-8")
    assert not [title for title in RECIPES if f'run("{title}")' not in source]


def test_averaging(rng):
    weights = rng.normal(size=(3, 40, 30)).astype(bfloat16)
    for step, each in zip((1000, 2000, 3000), weights, strict=True):
        save_file({"weight": each, "steps": np.array(step)}, f"step-{step}.safetensors")
    run("Average checkpoints")

    average = load_file("average.safetensors")
    assert (average["weight"].dtype, average["steps"]) == (bfloat16, 3000)
    assert_array_equal(average["weight"], weights.astype(float).mean(axis=0).astype(bfloat16))


def test_quantising(rng, capsys):
    weights, bias = rng.normal(size=(40, 30)).astype("float16"), rng.normal(size=40)
    weights[3] = 0
    save_file({"weight": weights, "bias": bias}, "model.safetensors")
    run("Quantise weights")

    saved, exact = load_file("model-int8.safetensors"), weights.astype(float)
    errors = saved["weight"] * saved["weight_scale"] - exact
    assert saved["weight"].dtype == np.int8
    assert_array_equal(abs(saved["weight"]).max(axis=1), 127 * weights.any(axis=1))
    assert np.all(abs(errors) <= 0.5001 * saved["weight_scale"])
    assert_array_equal(saved["bias"], bias)
    relative = np.linalg.norm(errors) / np.linalg.norm(exact)
    assert capsys.readouterr().out == f"weight: relative error {relative:.2%}\n"


def test_nearest_neighbours(rng):
    corpus, queries = rng.normal(size=(440, 24)).astype("f4"), rng.normal(size=(9, 24)).astype("f4")
    for number, part in enumerate(np.split(corpus, 11)):
        np.save(f"corpus-{number}.npy", part)
    np.save("queries.npy", queries)
    run("Find nearest neighbours")

    saved, distances = zarr.open_group("neighbours.zarr"), cdist(queries, corpus, "cosine")
    assert_array_equal(saved["row"], np.argsort(distances)[:, :10])
    assert_allclose(saved["similarity"], 1 - np.sort(distances)[:, :10], atol=1e-6)


def test_kmeans(rng):
    truth = rng.integers(16, size=5000)
    x = (1000 * np.eye(16)[truth] + rng.normal(size=(5000, 16))).astype("f4")
    np.save("embeddings.npy", x)
    run("Cluster with k-means")

    saved = zarr.open_group("clusters.zarr")
    centres, label = saved["centres"][:], saved["label"][:]
    assert_array_equal(centres.argmax(axis=1)[label], truth)
    assert_allclose(saved["distance"], cdist(x, centres).min(axis=1), rtol=1e-5)


def test_batches(rng):
    features = rng.normal(5, 3, size=(250, 6)).astype("f4")
    features[:, 2] = 7
    np.save("features.npy", features)
    np.save("labels.npy", np.arange(250))
    batches = run("Make batches for training")["batches"]

    inputs, labels = zip(*batches(100, epoch=0), strict=True)
    order = np.concatenate(labels)
    assert [len(each) for each in labels] == [100, 100, 50]
    assert sorted(order) == list(range(250)) != list(order)
    assert list(next(batches(100, epoch=1))[1]) != list(labels[0])
    standard = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-9)
    assert_allclose(np.concatenate(inputs), standard[order], atol=1e-5)


def test_climatology(rng):
    time = xr.date_range("2019", "2021-12-31")
    values = rng.normal(280, 10, size=(len(time), 3, 4))
    values[40, 1, 2] = np.nan
    tas = xr.DataArray(values, {"time": time, "lat": [0, 1, 2]}, ("time", "lat", "lon"), name="tas")
    for year, part in tas.groupby("time.year"):
        part.to_netcdf(f"tas_{year}.nc")
    run("Compute a climatology")

    month, in_baseline = time.month.values, time.year <= 2020
    normal = np.array([np.nanmean(values[in_baseline & (month == n)], axis=0) for n in range(1, 13)])
    assert_allclose(xr.load_dataarray("normal.nc"), normal)
    anomaly = xr.open_zarr("anomaly.zarr").tas
    assert_allclose(anomaly, values - normal[month - 1], atol=1e-10)
    assert_array_equal(anomaly.time, time)


def test_single_cell(rng):
    counts = rng.poisson(rng.random((120, 1)) * rng.random(1100))
    counts[5] = 0
    matrix = sparse.csr_array(counts)
    with h5py.File("cells.h5ad", "w") as file:
        group = file.create_group("X")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        group.attrs.update(
            {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": matrix.shape}
        )
    run("Reduce single-cell counts to principal components")

    logged = np.log1p(1e4 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    genes = np.sort(np.argsort(logged.var(axis=0))[-1000:])
    u, s, _ = np.linalg.svd(logged[:, genes] - logged[:, genes].mean(axis=0), full_matrices=False)
    saved = zarr.open_group("pca.zarr")
    assert_array_equal(saved["genes"], genes)
    assert_allclose(abs(saved["X_pca"][:]), abs(u * s)[:, :50], atol=0.02)  # a component's sign is arbitrary
