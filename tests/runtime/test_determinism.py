"""The same bits, however the work is shared out."""

import numpy as np
import pytest

import ndfold as nf


def results(x):
    # Plain float64 sums of these terms depend on their order, so a changed tree would show.
    centred = x - x.mean(axis=0)
    return [
        x.var(),
        x.prod(axis=0),
        centred.std(axis=1),
        x.logsumexp(),
        nf.sin(centred).sum(axis=0),
        x.softmax(0),
    ]


def bits(arrays, **scheduling):
    return [np.asarray(result).tobytes() for result in nf.compute(*arrays, **scheduling)]


@pytest.fixture(params=[(7, 16), (50, -1), None], ids=str)
def arrays(request, tmp_path):
    shape = (203, 61) if request.param else (2100, 900)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).lognormal(0, 1, shape))
    return results(nf.open(tmp_path / "x.npy", chunks=request.param))


def test_thresholds_threads_and_memory_change_no_bit(arrays, backend):
    expected = bits(arrays, scheduler="sync")
    for elements, tads, threads in [(1, 1, 2), (1, 10**6, 3), (1500, 20, 7), (2**40, 8, 2)]:
        with nf.options(element_threshold=elements, tad_threshold=tads):
            assert bits(arrays, num_workers=threads) == expected
    with nf.options(memory_limit="128MiB"):
        assert bits(arrays, num_workers=32) == expected


def test_worker_processes_give_the_same_bits(arrays, backend, client):
    with nf.options(element_threshold=3000):
        assert bits(arrays) == bits(arrays, scheduler="sync")


def test_shipped_and_persisted_arrays_give_the_same_bits(client):
    x = nf.asarray(np.random.default_rng(1).lognormal(0, 1, (1300, 1900))[:, ::2])
    expected = bits(results(x), scheduler="sync")
    assert bits(results(x)) == expected
    for elements in (1, 2**40):
        with nf.options(element_threshold=elements):
            assert bits(results(x.persist())) == expected


def test_every_task_can_be_run_twice():
    x = nf.random((90, 50), seed=3, chunks=(8, 16))
    total = (x - x.mean(axis=0)).var(axis=1)

    def twice(graph, keys, **_):
        done = {}

        def value(key):
            if key not in done:
                needed = {k: value(k) for k in graph[key].dependencies}
                graph[key](needed)
                done[key] = graph[key](needed)
            return done[key]

        return [[value(key) for key in group] for group in keys]

    with nf.options(element_threshold=200):
        assert bits([total], scheduler=twice) == bits([total])
