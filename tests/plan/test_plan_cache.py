import numpy as np

import ndfold as nf
from ndfold.plan import plan_cache


def test_arrays_of_one_form_share_a_lowering_and_keep_their_own_values():
    data = np.random.default_rng(0).random((4, 30, 20))
    arrays = [nf.asarray(each, chunks=7) for each in data]
    plan_cache._cached.cache_clear()
    got = nf.compute(*((x - x.mean(0)).norm2() for x in arrays), arrays[0].max())
    centred = data - data.mean(1, keepdims=True)
    np.testing.assert_allclose(got, [*np.linalg.norm(centred, axis=(1, 2)), data[0].max()])
    assert plan_cache._cached.cache_info().misses == 2


def test_one_source_twice_is_another_form_than_two_sources():
    x, y = nf.asarray([1.0, 2.0]), nf.asarray([5.0, 7.0])
    assert [(a * b).sum().compute() for a, b in [(x, x), (x, y), (y, y)]] == [5, 19, 74]


def test_lists_of_one_length_share_a_lowering():
    data = np.arange(60.0).reshape(20, 3)
    x = nf.asarray(data)
    plan_cache._cached.cache_clear()
    for first, second in ([3, 1, 19], [0, 0, 7]), ([5, 4, 2], [9, 8, 1]):
        np.testing.assert_array_equal((x[first] - x[second]).compute(), data[first] - data[second])
    assert plan_cache._cached.cache_info().misses == 1
