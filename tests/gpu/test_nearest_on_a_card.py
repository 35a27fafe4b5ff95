import numpy as np
from scipy.spatial.distance import cdist

import ndfold as nf


def test_every_pair_is_scored_there(backend):
    rng = np.random.default_rng(0)
    data, queries = rng.random((60, 8), "f4"), rng.random((5, 8), "f4")
    scores, found = nf.compute(*nf.nearest(data, queries, 3, "euclidean"))
    np.testing.assert_array_equal(found, cdist(queries, data).argsort()[:, :3])
    np.testing.assert_allclose(scores, np.sort(cdist(queries, data))[:, :3], rtol=1e-6)
