"""The one node type, and the constructors of elementwise expressions.

Nodes are interned: equal expressions are one object, so shared work needs no search. They
describe two things. What users build has a shape, and these ops beside the elementwise ones:

    source  stored data               view    picks into its argument
    update  an assignment             reduce  a declared reduction, with its axes kept
    index   an affine function of position    grid    the block shape that the user chose
    dense   its argument, not to be kept sparse   held    its argument, from an earlier pass
    concat  its arguments end to end          regroup a reshape, or a list of positions

What the planner lowers that to has no shape: it is the value at one position of a pass's
domain, and `program.py` lists its ops. In both, a `const` is a literal that kernels contain,
and a `scalar` is a user's number that kernels take as an argument.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from ndfold.expr import dtypes, ops
from ndfold.expr.dtypes import BF16, BOOL, F16, F32, F64, NARROW, U32, DType
from ndfold.expr.indexing import Picks, Shape, along, broadcast_shapes, identity

T = TypeVar("T", bound=Hashable)


def _binary(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return (lambda a, b: apply(op, b, a)) if reflected else (lambda a, b: apply(op, a, b))


class Expr:
    """An immutable node. ``==`` is identity: `equal` builds a comparison."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape", "sparse")
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    attr: Any
    shape: Shape
    sparse: bool  # there is sparse data somewhere beneath it

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__ = _binary("floor_divide")
    __and__, __or__, __xor__ = _binary("bitwise_and"), _binary("bitwise_or"), _binary("bitwise_xor")
    __lshift__, __rshift__ = _binary("left_shift"), _binary("right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __abs__(self) -> Expr:
        return apply("absolute", self)

    def __invert__(self) -> Expr:
        return apply("invert", self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value. Choose with where().")


Operand = Expr | bool | int | float | complex

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def node(op: str, args: tuple[Expr, ...], dtype: DType, attr: Any = None, shape: Shape = ()) -> Expr:
    # A live node keeps its arguments alive, so their ids name them. Holding the arguments in the
    # key instead would free a long chain through nested callbacks, past the recursion limit.
    key = (op, tuple(map(id, args)), dtype, attr, shape)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.args, found.dtype = op, args, dtype
            found.attr, found.shape = attr, shape
            found.sparse = attr.sparse if op == "source" else any(arg.sparse for arg in args)
    return found


def walk(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable, once each, children first. Iterative, so depth has no limit."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def nodes(*roots: Expr) -> list[Expr]:
    return walk(roots, lambda expr: expr.args)


def const(value: Any, dtype: DType, op: str = "const") -> Expr:
    # Held as bytes, so that -0.0 differs from 0.0 and NaN equals itself.
    with np.errstate(over="ignore"):
        return node(op, (), dtype, np.asarray(value, dtype).tobytes())


def scalar(value: Any, dtype: DType) -> Expr:
    return const(value, dtype, "scalar")


def view(x: Expr, picks: Picks, shape: Shape) -> Expr:
    if shape == x.shape and picks == identity(shape):
        return x
    return node("view", (x,), x.dtype, picks, shape)


def broadcast(x: Expr, shape: Shape) -> Expr:
    if x.shape == shape:
        return x
    added = len(shape) - len(x.shape)
    if added < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[added:], strict=True)):
        raise ValueError(f"Shape {x.shape} does not broadcast to {shape}.")
    return view(x, tuple(along(added + axis, range(n)) for axis, n in enumerate(x.shape)), shape)


def elementwise(op: str, args: Iterable[Expr], dtype: DType, attr: Any = None) -> Expr:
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
    return elementwise("cast", [x], dtype)


def _rounded_to_odd(x: Expr) -> Expr:
    """A float64 as a float32 that rounds to a narrower float as the original would."""
    near = cast(x, F32)
    exact = apply("equal", cast(near, F64), x) | apply("isnan", x)
    toward_zero = bitcast(near, U32) - cast(abs(cast(near, F64)) > abs(x), U32)
    return where(exact, near, bitcast(toward_zero | 1, F32))


def bitcast(x: Expr, dtype: DType) -> Expr:
    return elementwise("bitcast", [x], dtype)


def coerce(x: Operand, dtype: DType, literal: str = "const") -> Expr:
    return cast(x, dtype) if isinstance(x, Expr) else const(x, dtype, literal)


def apply(op: str, *operands: Operand, literal: str = "const") -> Expr:
    """An op of the table, with NumPy's promotion. Python numbers become `literal` nodes."""
    takes, gives = ops.signature(op, tuple(map(_type_of, operands)))
    args = [coerce(x, dtype, literal) for x, dtype in zip(operands, takes, strict=True)]
    if takes[0] not in NARROW or op == "nextafter":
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
        found = ops.signature("add", tuple(map(_type_of, operands)))[1]
    return dtypes.supported(found)


def where(condition: Expr, a: Operand, b: Operand, literal: str = "const") -> Expr:
    dtype = common_dtype(a, b)
    args = [cast(condition, BOOL), coerce(a, dtype, literal), coerce(b, dtype, literal)]
    return elementwise("where", args, dtype)


def real(x: Expr) -> Expr:
    return elementwise("real", [x], dtypes.real(x.dtype)) if x.dtype.kind == "c" else x


def imag(x: Expr) -> Expr:
    if x.dtype.kind == "c":
        return elementwise("imag", [x], dtypes.real(x.dtype))
    return broadcast(const(0, x.dtype), x.shape)


def from_parts(*parts: Expr) -> Expr:
    """A complex128 from its two float64 parts. A lone part is a real number already."""
    return parts[0] if len(parts) == 1 else elementwise("complex", parts, dtypes.C128)


def require(holds: Expr, value: Expr, error: type[Exception], message: str) -> Expr:
    """`value`, or the error if `holds` is false anywhere."""
    return elementwise("require", [holds, value], value.dtype, (error, message))
