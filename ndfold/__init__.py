"""Fused, compiled reductions and buffer ops on arrays larger than memory, on Dask."""

from ndfold.collector import collector_paused as _collector_paused

with _collector_paused():  # this imports nearly everything, and fills NumPy's tables
    from ndfold.numpy_dispatch import functions as _numpy_functions  # noqa: F401

import typing as _typing

import numpy as _numpy
import wrapt as _wrapt

import ndfold as _this_package
from ndfold.api import fft as fft, linalg as linalg
from ndfold.api.clusters import cluster as cluster
from ndfold.api.computing import compute as compute, explain as explain
from ndfold.api.converting import (
    from_dlpack as from_dlpack,
    map_blocks as map_blocks,
    map_overlap as map_overlap,
    to_dask as to_dask,
)
from ndfold.api.creation import (
    arange as arange,
    asarray as asarray,
    empty as empty,
    empty_like as empty_like,
    full as full,
    full_like as full_like,
    linspace as linspace,
    ones as ones,
    ones_like as ones_like,
    random as random,
    zeros as zeros,
    zeros_like as zeros_like,
)
from ndfold.api.cumulative import (
    cumprod as cumprod,
    cumsum as cumsum,
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
)
from ndfold.api.datasets import open_dataset as open_dataset
from ndfold.api.declaring import Reduction as Reduction, State as State, reduction as reduction
from ndfold.api.elementwise import (
    abs as abs,
    absolute as absolute,
    acos as acos,
    acosh as acosh,
    add as add,
    arccos as arccos,
    arccosh as arccosh,
    arcsin as arcsin,
    arcsinh as arcsinh,
    arctan as arctan,
    arctan2 as arctan2,
    arctanh as arctanh,
    asin as asin,
    asinh as asinh,
    astype as astype,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    cbrt as cbrt,
    ceil as ceil,
    clip as clip,
    conj as conj,
    conjugate as conjugate,
    copy as copy,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    deg2rad as deg2rad,
    divide as divide,
    equal as equal,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    fmax as fmax,
    fmin as fmin,
    fmod as fmod,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    imag as imag,
    invert as invert,
    isclose as isclose,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    left_shift as left_shift,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    nextafter as nextafter,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    power as power,
    rad2deg as rad2deg,
    rdiv as rdiv,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    right_shift as right_shift,
    rint as rint,
    round as round,
    rsub as rsub,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from ndfold.api.files import (
    append as append,
    open as open,
    open_all as open_all,
    save as save,
    store as store,
)
from ndfold.api.gradient import gradient as gradient
from ndfold.api.grids import eye as eye, meshgrid as meshgrid, tril as tril, triu as triu
from ndfold.api.indexing import nonzero as nonzero, take as take, take_along_axis as take_along_axis
from ndfold.api.losses import cross_entropy as cross_entropy, kl_divergence as kl_divergence
from ndfold.api.namespace import (
    __array_api_version__ as __array_api_version__,
    __array_namespace_info__ as __array_namespace_info__,
    bfloat16 as bfloat16,
    bool as bool,
    can_cast as can_cast,
    complex64 as complex64,
    complex128 as complex128,
    e as e,
    finfo as finfo,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    iinfo as iinfo,
    inf as inf,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    isdtype as isdtype,
    nan as nan,
    newaxis as newaxis,
    pi as pi,
    result_type as result_type,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from ndfold.api.nearest import nearest as nearest
from ndfold.api.products import dot as dot, einsum as einsum, matmul as matmul, tensordot as tensordot
from ndfold.api.rearranging import (
    concat as concat,
    concatenate as concatenate,
    diagonal as diagonal,
    diff as diff,
    pad as pad,
    ravel as ravel,
    repeat as repeat,
    reshape as reshape,
    roll as roll,
    stack as stack,
    tile as tile,
)
from ndfold.api.reductions import (
    absmax as absmax,
    absmean as absmean,
    absmin as absmin,
    abssum as abssum,
    all as all,
    any as any,
    argabsmax as argabsmax,
    argabsmin as argabsmin,
    argmax as argmax,
    argmin as argmin,
    bias as bias,
    bincount as bincount,
    cosine_distance as cosine_distance,
    cosine_similarity as cosine_similarity,
    count_nonzero as count_nonzero,
    describe as describe,
    entropy as entropy,
    euclidean_distance as euclidean_distance,
    first_index as first_index,
    hamming_distance as hamming_distance,
    histogram as histogram,
    jaccard_distance as jaccard_distance,
    last_index as last_index,
    log_entropy as log_entropy,
    log_softmax as log_softmax,
    logsumexp as logsumexp,
    manhattan_distance as manhattan_distance,
    match_condition as match_condition,
    max as max,
    mean as mean,
    min as min,
    norm1 as norm1,
    norm2 as norm2,
    normmax as normmax,
    prod as prod,
    shannon_entropy as shannon_entropy,
    softmax as softmax,
    softmax_entropy as softmax_entropy,
    std as std,
    sum as sum,
    var as var,
    vecdot as vecdot,
)
from ndfold.api.sets import (
    isin as isin,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from ndfold.api.sorting import (
    argsort as argsort,
    median as median,
    quantile as quantile,
    searchsorted as searchsorted,
    sort as sort,
    top_k as top_k,
)
from ndfold.api.sparse import (
    coo as coo,
    to_scipy as to_scipy,
    to_sparse as to_sparse,
    todense as todense,
)
from ndfold.api.views import (
    broadcast_arrays as broadcast_arrays,
    broadcast_to as broadcast_to,
    expand_dims as expand_dims,
    flip as flip,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    squeeze as squeeze,
    swapaxes as swapaxes,
    transpose as transpose,
    unstack as unstack,
)
from ndfold.api.windows import bfill as bfill, ffill as ffill, sliding_window_view as sliding_window_view
from ndfold.array import Array as Array
from ndfold.errors import (
    BackendError as BackendError,
    ClusterError as ClusterError,
    FormatError as FormatError,
    ImplicitComputeError as ImplicitComputeError,
    MemoryLimitError as MemoryLimitError,
    SourceChangedError as SourceChangedError,
)
from ndfold.settings import options as options
from ndfold.version import __version__ as __version__

Array._register_namespace(_this_package)
_wrapt.register_post_import_hook("ndfold.xarray_dispatch.hooks:install", "xarray")
_wrapt.register_post_import_hook("ndfold.xarray_dispatch.hooks:install", "dask.array")

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name == "lib":  # xarray looks for NumPy's `sliding_window_view` in an array's namespace
            return _numpy.lib
        raise AttributeError(f"module 'ndfold' has no attribute {name!r}")
