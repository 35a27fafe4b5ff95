"""Products, covariances, nearest rows and k-means, each with the bound that BLAS or memory sets."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import scipy.sparse
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import ndfold as nf
from benchmarks.breadth import PAUSE, RUNS, check
from benchmarks.breadth_sides import BLOCK_BYTES, GIBIBYTES, by_ndfold, by_numpy, mapped, sides
from benchmarks.measuring import Target, best

COLUMNS, QUERIES, KEPT, CENTRES = 512, 500, 10, 128
FEATURES, CLUSTERS, STEPS = 64, 64, 10  # of k-means


def blocks(x):
    return np.array_split(x, max(x.nbytes // BLOCK_BYTES, 1))


def on_every_core(function, items):
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return list(pool.map(function, items))


def blas_bound(path, product, dtype=np.float32, repeats=1):
    """The same products with nothing else: one block, which stays in the cache, stands for each."""
    parts = blocks(mapped(path))
    block = parts[0].astype(dtype)
    return "BLAS", lambda: on_every_core(lambda _: product(block) is None, range(len(parts) * repeats))


def memory_bound(path):
    parts = blocks(mapped(path))
    return "memory", lambda: on_every_core(np.max, parts)


def unit_rows(x):
    return x / np.sqrt(np.vecdot(x, x))[:, None]


def with_faiss(data, queries, k, metric):
    import faiss  # only now, as its threads and its BLAS are no part of other jobs

    index = (faiss.IndexFlatL2 if metric == "euclidean" else faiss.IndexFlatIP)(data.shape[1])
    if metric == "cosine":
        data, queries = data.copy(), queries.copy()
        faiss.normalize_L2(data)
        faiss.normalize_L2(queries)
    index.add(data)
    scores, found = index.search(queries, k)
    return np.sqrt(scores) if metric == "euclidean" else scores, found


def with_scikit_learn(data, queries, k, metric):
    from sklearn import config_context
    from sklearn.neighbors import NearestNeighbors

    with config_context(assume_finite=True):
        search = NearestNeighbors(n_neighbors=k, algorithm="brute", metric=metric)
        distances, found = search.fit(data).kneighbors(queries)
    return 1 - distances if metric == "cosine" else distances, found


def with_numpy(data, queries, k, metric):
    squares, scores, found = np.vecdot(data, data), [], []
    for some in np.array_split(queries, max(len(queries) * len(data) // 2**24, 1)):
        costs = (-unit_rows(some) if metric == "cosine" else -some) @ data.T
        if metric == "cosine":
            costs /= np.sqrt(squares)
        elif metric == "euclidean":
            costs += squares / 2
        kept = costs.argmin(1, keepdims=True) if k == 1 else np.argpartition(costs, k)[:, :k]
        found.append(np.take_along_axis(kept, np.take_along_axis(costs, kept, 1).argsort(), 1))
        least = np.take_along_axis(costs, found[-1], 1)
        scores.append(
            np.sqrt(2 * least + np.vecdot(some, some)[:, None]) if metric == "euclidean" else -least
        )
    return np.concatenate(scores), np.concatenate(found)


def search(ours, path, given, k, metric, file_asks=False):
    """Both sides find scores and positions. The scores are compared, as the peers misorder near ties."""

    def theirs(peer):
        x = mapped(path)
        return peer(*((given, x) if file_asks else (x, given)), k, metric)[0]

    peers = {"faiss": with_faiss, "NumPy": with_numpy}
    if metric != "dot":
        peers["scikit-learn"] = with_scikit_learn
    bound = blas_bound(path, lambda x: x @ given.T) if len(given) > 1 else memory_bound(path)
    calls = {name: partial(theirs, peer) for name, peer in peers.items()}
    return lambda: nf.compute(*ours(nf.open(path), given))[0], calls, bound


def squared_distances(x, centres):
    return ((x[:, None] - centres) ** 2).sum(axis=-1)


def to_centres(x, centres):
    squares = squared_distances(x, centres)
    return np.sqrt(squares.min(axis=1)), squares.argmin(axis=1)


def k_means(x, label=lambda x, centres: nf.nearest(centres, x, k=1, metric="euclidean")[1][:, 0]):
    centres = x[:CLUSTERS].compute()
    for _ in range(STEPS):
        centres = x.groupby(label(x, centres), groups=CLUSTERS).mean().compute()
    return centres


def k_means_in_numpy(x):
    centres, rows = x[:CLUSTERS], np.arange(len(x) + 1)
    for _ in range(STEPS):
        halves = np.vecdot(centres, centres) / 2
        labels = np.concatenate([(block @ centres.T - halves).argmax(1) for block in blocks(x)])
        members = scipy.sparse.csc_array((np.ones(len(x), x.dtype), labels, rows), (CLUSTERS, len(x)))
        centres = members @ x / np.bincount(labels, minlength=CLUSTERS)[:, None].astype(x.dtype)
    return centres


def k_means_in_scikit_learn(x):
    from sklearn.cluster import KMeans

    return KMeans(CLUSTERS, init=x[:CLUSTERS], max_iter=STEPS, tol=0).fit(x).cluster_centers_


def clustered(data):
    """The path of points around some centres. They overlap enough that ten steps do not converge."""

    def points(x):
        noise = x[: len(x) // 4].reshape(-1, FEATURES)
        return 1.7 * noise + noise[-CLUSTERS:][np.arange(len(noise)) % CLUSTERS]

    return data.derived("clustered", data.matrix(GIBIBYTES), points)


def k_means_jobs(path):
    peers = {
        "NumPy": partial(by_numpy, k_means_in_numpy, [path]),
        "scikit-learn": partial(by_numpy, k_means_in_scikit_learn, [path]),
    }
    centres = np.array(mapped(path)[:CLUSTERS])
    bound = blas_bound(path, lambda x: x @ centres.T, repeats=STEPS)
    spellings = {
        "nearest": k_means,
        "argmin": partial(k_means, label=lambda *x: squared_distances(*x).argmin(1)),
    }
    return {
        f"ten steps of k-means, by {name}": (partial(by_ndfold, ours, [path]), peers, bound)
        for name, ours in spellings.items()
    }


def jobs(data):
    path = data.derived("tall", data.matrix(GIBIBYTES), lambda x: x.reshape(-1, COLUMNS))
    rng = np.random.default_rng(0)
    small, queries = rng.random((COLUMNS, 16), np.float32), rng.random((QUERIES, COLUMNS), np.float32)
    vector, centres = queries[0], queries[:CENTRES]

    def gram(x):
        return x.T @ x

    def product(job, bound):
        ours, peers = sides(job, path)
        return ours, {"NumPy": peers["NumPy"]}, bound

    def top(metric, given=queries, ours=None):
        return search(ours or partial(nf.nearest, k=KEPT, metric=metric), path, given, KEPT, metric)

    def labels(ours):
        return search(ours, path, centres, 1, "euclidean", file_asks=True)

    in_float64 = blas_bound(path, gram, np.float64)
    return {
        "x.T @ x": product(gram, blas_bound(path, gram)),
        "covariances of columns": product(partial(np.cov, rowvar=False), in_float64),
        "correlations of columns": product(partial(np.corrcoef, rowvar=False), in_float64),
        "x @ 16 columns": product(lambda x: x @ small, blas_bound(path, lambda x: x @ small)),
        "x @ one vector": product(lambda x: x @ vector, memory_bound(path)),
        "top 10 for 500 queries, by cosine": top("cosine"),
        "top 10 for 500 queries, by distance": top("euclidean"),
        "top 10 for one query": top("cosine", queries[:1]),
        "top_k(queries @ x.T)": top("dot", ours=lambda x, q: nf.top_k(q @ x.T, KEPT)),
        "top_k of broadcast cosines": top(
            "cosine", ours=lambda x, q: nf.cosine_similarity(x, q[:, None], axis=-1).top_k(KEPT)
        ),
        "nearest of 128 centres": labels(lambda x, c: nf.nearest(c, x, k=1, metric="euclidean")),
        "argmin of broadcast distances": labels(to_centres),
        **k_means_jobs(clustered(data)),
    }


def on_threads_and_a_cluster(data):
    """Ten steps of k-means beside NumPy's."""
    path = clustered(data)

    def slowness(where, bound):
        calls = partial(by_ndfold, k_means, [path]), partial(by_numpy, k_means_in_numpy, [path])
        (own, ours), (other, theirs) = best(*calls, runs=RUNS, pause=PAUSE)
        check(ours, theirs, where)
        print(f"{where:<24}{own:8.3f} s, and NumPy {other:.3f} s")
        return Target(f"ten steps of k-means {where}, over NumPy's time", own / other, "at most", bound, "x")

    on_threads = slowness("on threads", 1)
    with nf.cluster("laptop"):
        return [on_threads, slowness("on the laptop cluster", 2)]
