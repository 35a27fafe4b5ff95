"""Every op of the intermediate form. `verify.py` says at which levels each is found, and what it carries."""

from __future__ import annotations

from enum import StrEnum, auto
from functools import cache

import numpy as np

from ndfold.ir.dtypes import DType, supported


class Op(StrEnum):
    # Elementwise ops that mean what NumPy's ufunc of the same name means. `UFUNCS` lists them.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    FMOD = auto()
    POWER = auto()
    NEGATIVE = auto()
    POSITIVE = auto()
    RECIPROCAL = auto()
    ABSOLUTE = auto()
    SIGN = auto()
    SQUARE = auto()
    SQRT = auto()
    CBRT = auto()
    CONJUGATE = auto()
    HYPOT = auto()
    COPYSIGN = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    FMAX = auto()
    FMIN = auto()
    NEXTAFTER = auto()
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    LOGADDEXP = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    DEG2RAD = auto()
    RAD2DEG = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ARCSIN = auto()
    ARCCOS = auto()
    ARCTAN = auto()
    ARCTAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ARCSINH = auto()
    ARCCOSH = auto()
    ARCTANH = auto()
    ISNAN = auto()
    ISINF = auto()
    ISFINITE = auto()
    SIGNBIT = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    LOGICAL_XOR = auto()
    LOGICAL_NOT = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    INVERT = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()

    # Other elementwise ops
    CAST = auto()
    BITCAST = auto()
    WHERE = auto()
    REAL = auto()
    IMAG = auto()
    COMPLEX = auto()  # from its two parts
    REQUIRE = auto()  # its second argument, or an error where its first is false
    EXP_NONPOSITIVE = auto()
    LOG_FINITE = auto()
    ERF = auto()  # of a float32 or a float64
    ERFC = auto()  # likewise
    GCD = auto()  # of unsigned integers

    # Elementwise ops that only code generators use
    MULTIPLY_ADD = auto()
    SHIFT_UP = auto()  # for both shifts, the count must be less than the width
    SHIFT_DOWN = auto()
    UNORDERED = auto()  # either argument is NaN
    GETEXP = auto()  # these two are instructions of AVX-512
    GETMANT = auto()

    # Values that need no argument
    CONST = auto()  # a literal that kernels contain
    SCALAR = auto()  # a user's number, which kernels take as a parameter
    INDEX = auto()  # an affine function of the position

    # Arrays, as users build them
    SOURCE = auto()  # stored data
    VIEW = auto()  # a slice, transpose or broadcast
    UPDATE = auto()  # its first argument, with its second assigned to a region
    REDUCE = auto()  # a declared reduction, with its axes kept
    CONCAT = auto()  # its arguments end to end
    REGROUP = auto()  # a reshape, or a take by a list of positions
    WINDOWS = auto()  # runs of neighbouring elements along one axis, which may overlap
    COMPRESS = auto()  # the rows that a mask selects. It takes the mask too, and its count before each run
    INSERT = auto()  # its first argument's rows, with its second's at the places that its third lists
    STITCH = auto()  # the array that its argument is the `WINDOWS` of
    LOOKUP = auto()  # the rows of its first argument that its second names
    WHOLE = auto()  # its argument, computed in blocks that hold the whole of one axis
    GRID = auto()  # its argument, in blocks of the shape that the user chose
    DENSE = auto()  # its argument, which is not to be kept sparse
    MATERIALIZE = auto()  # its argument, computed by an earlier stage
    MERGE = auto()  # one of its arguments, once their runs along the last two axes are merged by the first

    # Walks, which merge the states of the elements along an axis, in order. Their last arguments are those.
    SCAN = auto()  # a state that its first arguments give, merged with every element so far
    WINDOW = auto()  # the elements from some way before to some way after, as far as there are any
    SEGMENT = auto()  # the elements of each label. It takes the labels, and the number of each group

    # Formulas: the value at one position of a domain
    LOAD = auto()  # an element of an array
    SIZE = auto()  # how many positions the block has along some axes
    FOLD = auto()  # one part of a primitive fold, within the block
    LIBRARY = auto()  # one part of a library's operation on whole tiles

    # Programs, which run on one block
    READ = auto()  # a tile of an input
    STATE = auto()  # a field of an incoming state
    OUTPUT = auto()  # its argument, as a tile of a result
    KEEP = auto()  # its argument, as a field of the outgoing state

    # Kernels: the body of one compiled loop, whose inputs are numbered
    TILE = auto()
    COUNTER = auto()  # an `INDEX`
    PARAMETER = auto()  # a `SCALAR` or a `SIZE`

    # Traced functions, before they are applied
    ARGUMENT = auto()
    POSITION = auto()  # an element's flat index within the slice that is reduced


class FoldName(StrEnum):
    """The primitive folds that a `FOLD` can be. `folds.py` defines them."""

    SUM = auto()
    WEIGHTS = auto()  # a sum of widened float32 terms from 0 to 1. A backend may add four before it widens
    SAMPLE = auto()  # a sum over the part of the block that `folds.sampled` gives
    PRODUCT = auto()
    MAX = auto()
    MIN = auto()
    COMPENSATED_SUM = auto()
    SCALED_PRODUCT = auto()
    COMPLEX_PRODUCT = auto()


class LibraryName(StrEnum):
    """The operations that a `LIBRARY` can be. `backends/library.py` defines them."""

    MATMUL = auto()
    CORRELATE = auto()
    TAKE = auto()
    SELECT = auto()
    SELECT_IN_WINDOWS = auto()
    SORT = auto()
    SORT_PAIRS = auto()
    TALLY = auto()
    LOCATE = auto()
    HISTOGRAM = auto()
    TOP = auto()
    MERGE_TOP = auto()
    DISTINCT = auto()
    MERGE_DISTINCT = auto()
    COUNT_BEFORE = auto()
    IS_MEMBER = auto()
    INTERPOLATE = auto()
    NEAREST = auto()  # defined in `backends/nearest.py`


def _between(first: Op, last: Op) -> tuple[Op, ...]:
    every = tuple(Op)
    return every[every.index(first) : every.index(last) + 1]


COMPARISONS = _between(Op.EQUAL, Op.GREATER_EQUAL)
UFUNCS: dict[Op, np.ufunc] = {op: getattr(np, op) for op in _between(Op.ADD, Op.GREATER_EQUAL)}
ELEMENTWISE = frozenset(_between(Op.ADD, Op.GETMANT))
WALKS = _between(Op.SCAN, Op.SEGMENT)
NUMBERS = (Op.CONST, Op.SCALAR)


@cache
def signature(op: Op, operands: tuple[DType | str, ...]) -> tuple[tuple[DType, ...], DType]:
    """The dtypes that `op` takes and gives. An operand given by name is a Python scalar."""
    weak = {"int": int, "float": float, "complex": complex}
    types = [weak[o] if isinstance(o, str) else o for o in operands]
    try:
        *takes, gives = UFUNCS[op].resolve_dtypes((*types, None))
    except TypeError:
        raise TypeError(f"{op} is not defined for {' and '.join(map(str, operands))}.") from None
    return tuple(supported(dtype, op) for dtype in takes), supported(gives, op)
