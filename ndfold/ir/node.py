"""The one node type, and the constructors of elementwise expressions.

Nodes are interned: equal expressions are one object, so shared work needs no search. What users build
has a shape. What the planner lowers that to has none: it is a formula for the value at one position.
`ops.py` lists the ops of both.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from ndfold.ir import dtypes, ops
from ndfold.ir.attributes import Failure
from ndfold.ir.dtypes import BF16, BOOL, F16, F32, F64, NARROW, U32, DType
from ndfold.ir.indexing import IndexMap, Shape, along, broadcast_shapes, compose, identity
from ndfold.ir.ops import Op


def _binary(op: Op, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return (lambda a, b: apply(op, b, a)) if reflected else (lambda a, b: apply(op, a, b))


class Expr:
    """An immutable node. ``==`` is identity: `equal` builds a comparison."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape", "sparse")
    op: Op
    args: tuple[Expr, ...]
    dtype: DType
    attr: Any
    shape: Shape
    sparse: bool  # there is sparse data somewhere beneath it

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, True)
    __sub__, __rsub__ = _binary(Op.SUBTRACT), _binary(Op.SUBTRACT, True)
    __mul__, __rmul__ = _binary(Op.MULTIPLY), _binary(Op.MULTIPLY, True)
    __truediv__, __rtruediv__ = _binary(Op.DIVIDE), _binary(Op.DIVIDE, True)
    __floordiv__ = _binary(Op.FLOOR_DIVIDE)
    __and__, __or__, __xor__ = _binary(Op.BITWISE_AND), _binary(Op.BITWISE_OR), _binary(Op.BITWISE_XOR)
    __lshift__, __rshift__ = _binary(Op.LEFT_SHIFT), _binary(Op.RIGHT_SHIFT)
    __lt__, __le__ = _binary(Op.LESS), _binary(Op.LESS_EQUAL)
    __gt__, __ge__ = _binary(Op.GREATER), _binary(Op.GREATER_EQUAL)

    def with_args(self, args: Iterable[Expr], shape: Shape | None = None) -> Expr:
        """A node with this one's op, dtype and attribute, on other arguments."""
        return node(self.op, tuple(args), self.dtype, self.attr, self.shape if shape is None else shape)

    def with_attr(self, attr: Any, args: Iterable[Expr]) -> Expr:
        return node(self.op, tuple(args), self.dtype, attr, self.shape)

    def __neg__(self) -> Expr:
        return apply(Op.NEGATIVE, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABSOLUTE, self)

    def __invert__(self) -> Expr:
        return apply(Op.INVERT, self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value. Choose with where().")


Operand = Expr | bool | int | float | complex


class _Interner:
    """The table of live nodes, through which every node is made. It is safe across threads."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def node(self, op: Op, args: tuple[Expr, ...], dtype: DType, attr: Any = None, shape: Shape = ()) -> Expr:
        # A live node keeps its arguments alive, so their ids name them. Putting the arguments in the
        # key instead would free a long chain through nested callbacks, past the recursion limit.
        key = (op, tuple(map(id, args)), dtype, attr, shape)
        with self._lock:
            found = self._live.get(key)
            if found is None:
                found = self._live[key] = Expr()
                found.op, found.args, found.dtype = op, args, dtype
                found.attr, found.shape = attr, shape
                found.sparse = attr.sparse if op is Op.SOURCE else any(arg.sparse for arg in args)
        return found


node = _Interner().node


def const(value: Any, dtype: DType, op: Op = Op.CONST) -> Expr:
    # Stored as bytes, so that -0.0 differs from 0.0 and NaN equals itself.
    with np.errstate(over="ignore"):
        return node(op, (), dtype, np.asarray(value, dtype).tobytes())


def scalar(value: Any, dtype: DType) -> Expr:
    return const(value, dtype, Op.SCALAR)


def view(x: Expr, index_map: IndexMap, shape: Shape) -> Expr:
    if shape == x.shape and index_map == identity(shape):
        return x
    return node(Op.VIEW, (x,), x.dtype, index_map, shape)


def as_one_view(x: Expr) -> Expr:
    """The same values, with a view of views made into one view, or none if they undo one another."""
    while x.op is Op.VIEW and (inner := x.args[0]).op is Op.VIEW:
        x = view(inner.args[0], compose(inner.attr, x.attr), x.shape)
    return x


def broadcast(x: Expr, shape: Shape) -> Expr:
    if x.shape == shape:
        return x
    added = len(shape) - len(x.shape)
    if added < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[added:], strict=True)):
        raise ValueError(f"Shape {x.shape} does not broadcast to {shape}.")
    return view(x, tuple(along(added + axis, range(n)) for axis, n in enumerate(x.shape)), shape)


def elementwise(op: Op, args: Iterable[Expr], dtype: DType, attr: Any = None) -> Expr:
    """A node whose arguments already have the right dtypes. They are broadcast to one shape."""
    args = tuple(args)
    shape = args[0].shape
    if any(arg.shape != shape for arg in args):
        shape = broadcast_shapes(arg.shape for arg in args)
        args = tuple(broadcast(arg, shape) for arg in args)
    return node(op, args, dtype, attr, shape)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype == dtype:
        return x
    if x.dtype in NARROW and dtype != F32:
        x = cast(x, F32)
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        return cast(real(x), dtype)
    if dtype in (F16, BF16) and x.dtype != F32:
        x = _rounded_to_odd(cast(x, F64)) if x.dtype.itemsize >= 4 else cast(x, F32)
    return elementwise(Op.CAST, [x], dtype)


def _rounded_to_odd(x: Expr) -> Expr:
    """A float64 as a float32 that rounds to a narrower float as the original would."""
    near = cast(x, F32)
    exact = apply(Op.EQUAL, cast(near, F64), x) | apply(Op.ISNAN, x)
    toward_zero = bitcast(near, U32) - cast(abs(cast(near, F64)) > abs(x), U32)
    return where(exact, near, bitcast(toward_zero | 1, F32))


def bitcast(x: Expr, dtype: DType) -> Expr:
    return elementwise(Op.BITCAST, [x], dtype)


def coerce(x: Operand, dtype: DType, literal: Op = Op.CONST) -> Expr:
    return cast(x, dtype) if isinstance(x, Expr) else const(x, dtype, literal)


def apply(op: Op, *operands: Operand, literal: Op = Op.CONST) -> Expr:
    """One of `ops.UFUNCS`, with NumPy's promotion. Python numbers become `literal` nodes."""
    takes, gives = ops.signature(op, tuple(map(_type_of, operands)))
    args = [coerce(x, dtype, literal) for x, dtype in zip(operands, takes, strict=True)]
    if takes[0] not in NARROW or op is Op.NEXTAFTER:
        return elementwise(op, args, gives)
    # NumPy too computes on narrow floats in float32, and rounds after every op.
    widened = [cast(x, F32) if x.dtype in NARROW else x for x in args]
    return cast(elementwise(op, widened, F32 if gives in NARROW else gives), gives)


def _type_of(x: Operand) -> DType | str:
    if isinstance(x, Expr):
        return x.dtype
    if isinstance(x, bool):
        return BOOL
    return next(t.__name__ for t in (int, float, complex) if isinstance(x, t))


def common_dtype(*operands: Operand) -> DType:
    try:
        found = np.result_type(*(x.dtype if isinstance(x, Expr) else x for x in operands))
    except TypeError:  # bfloat16 has no common dtype with float16 or most integers, but adds
        found = ops.signature(Op.ADD, tuple(map(_type_of, operands)))[1]
    return dtypes.supported(found)


def where(condition: Expr, a: Operand, b: Operand, literal: Op = Op.CONST) -> Expr:
    dtype = common_dtype(a, b)
    args = [cast(condition, BOOL), coerce(a, dtype, literal), coerce(b, dtype, literal)]
    return elementwise(Op.WHERE, args, dtype)


def real(x: Expr) -> Expr:
    return elementwise(Op.REAL, [x], dtypes.real(x.dtype)) if x.dtype.kind == "c" else x


def imag(x: Expr) -> Expr:
    if x.dtype.kind == "c":
        return elementwise(Op.IMAG, [x], dtypes.real(x.dtype))
    return broadcast(const(0, x.dtype), x.shape)


def from_parts(*parts: Expr) -> Expr:
    """A complex128 from its two float64 parts. A lone part is a real number already."""
    return parts[0] if len(parts) == 1 else elementwise(Op.COMPLEX, parts, dtypes.C128)


def require(holds: Expr, value: Expr, error: type[Exception], message: str) -> Expr:
    """`value`, or the error if `holds` is false anywhere."""
    return elementwise(Op.REQUIRE, [holds, value], value.dtype, Failure(error, message))
