"""The methods that `api/` adds to `Array`, declared for editors and type checkers.

Each name is bound to the function that it is, so no signature is written twice.
"""

from ndfold.api import (
    chunking,
    computing,
    cumulative,
    dask_collection,
    dask_functions,
    elementwise,
    files,
    histograms,
    indexing,
    interop,
    namespace,
    numpy_functions,
    numpy_ufuncs,
    order,
    products,
    rearranging,
    reductions,
    sorting,
    sparse,
    views,
)
from ndfold.api.describe import describe
from ndfold.api.softmax import log_softmax, softmax

class Methods:
    __slots__ = ()

    compute = computing._compute_method
    persist = computing._persist_method
    explain = computing.explain
    describe = describe
    save = files.save
    store = files.store

    bias = reductions.bias
    sum = reductions.sum
    prod = reductions.prod
    mean = reductions.mean
    absmean = reductions.absmean
    abssum = reductions.abssum
    norm1 = reductions.norm1
    norm2 = reductions.norm2
    min = reductions.min
    max = reductions.max
    absmin = reductions.absmin
    absmax = reductions.absmax
    normmax = reductions.normmax
    argmin = reductions.argmin
    argmax = reductions.argmax
    argabsmin = reductions.argabsmin
    argabsmax = reductions.argabsmax
    var = reductions.var
    std = reductions.std
    logsumexp = reductions.logsumexp
    softmax_entropy = reductions.softmax_entropy
    entropy = reductions.entropy
    shannon_entropy = reductions.shannon_entropy
    log_entropy = reductions.log_entropy
    any = reductions.any
    all = reductions.all
    count_nonzero = reductions.count_nonzero
    match_condition = reductions.match_condition
    first_index = reductions.first_index
    last_index = reductions.last_index
    vecdot = reductions.vecdot
    euclidean_distance = reductions.euclidean_distance
    manhattan_distance = reductions.manhattan_distance
    cosine_similarity = reductions.cosine_similarity
    cosine_distance = reductions.cosine_distance
    jaccard_distance = reductions.jaccard_distance
    hamming_distance = reductions.hamming_distance
    softmax = softmax
    log_softmax = log_softmax
    quantile = order.quantile
    median = order.median
    top_k = order.top_k
    histogram = histograms.histogram
    cumsum = cumulative.cumsum
    cumprod = cumulative.cumprod
    argsort = sorting.argsort
    searchsorted = sorting.searchsorted
    dot = products.dot

    astype = elementwise.astype
    clip = elementwise.clip
    round = elementwise.round
    conj = elementwise.conj
    conjugate = elementwise.conj
    squeeze = views.squeeze
    reshape = rearranging.reshape_method
    ravel = rearranging.ravel
    flatten = rearranging.flatten
    repeat = rearranging.repeat
    diagonal = rearranging.diagonal
    trace = rearranging.trace
    take = indexing.take
    nonzero = indexing.nonzero
    _gather = indexing.gather
    _scatter = indexing.scatter
    to_scipy = sparse.to_scipy
    to_sparse = sparse.to_sparse
    todense = sparse.todense
    to_dask = interop.to_dask
    map_blocks = interop._map_blocks_method
    visualize = interop._visualize_method

    to_device = namespace.to_device
    __array_namespace__ = namespace.__array_namespace__
    __dlpack__ = namespace.__dlpack__
    __dlpack_device__ = namespace.__dlpack_device__
    __array_ufunc__ = numpy_ufuncs.__array_ufunc__
    __array_function__ = numpy_functions.__array_function__
    rechunk = chunking.rechunk
    copy = dask_functions.copy
    to_dask_array = interop.to_dask
    __dask_graph__ = dask_collection.__dask_graph__
    __dask_layers__ = dask_collection.__dask_layers__
    __dask_keys__ = dask_collection.__dask_keys__
    __dask_postcompute__ = dask_collection.__dask_postcompute__
    __dask_postpersist__ = dask_collection.__dask_postpersist__
    __dask_tokenize__ = dask_collection.__dask_tokenize__

    @property
    def device(self) -> str: ...
    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]: ...
    @property
    def chunksize(self) -> tuple[int, ...]: ...
    @property
    def numblocks(self) -> tuple[int, ...]: ...
    @property
    def npartitions(self) -> int: ...
    @property
    def nnz(self) -> int: ...
    @property
    def is_sparse(self) -> bool: ...
    @property
    def vindex(self) -> indexing.VectorIndexer: ...
    @property
    def name(self) -> str: ...
