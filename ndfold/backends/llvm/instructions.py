"""Elementwise ops as LLVM instructions on vectors. No fast-math flag is ever set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.expansions import EXPANSIONS, PORTABLE_CASTS, by_kind, has_rule
from ndfold.backends.llvm.loops import LANES
from ndfold.expr.dtypes import BOOL, F16, F32, FLOAT8, I32, I64, NARROW, U64, DType, kind
from ndfold.expr.program import Instruction, trace


def _infix(**names: str) -> dict[str, str]:
    return by_kind(**{kinds: f"{name} {{t}} {{0}}, {{1}}" for kinds, name in names.items()})


def _ordering(name: str) -> dict[str, str]:
    return _infix(f=f"fcmp o{name}", i=f"icmp s{name}", ub=f"icmp u{name}")


# By op, then by the kind of its arguments. A template that starts with @ names an intrinsic.
_TEMPLATES = {
    "add": _infix(f="fadd", iu="add", b="or"),
    "subtract": _infix(f="fsub", iu="sub"),
    "multiply": _infix(f="fmul", iu="mul", b="and"),
    "divide": _infix(f="fdiv"),
    "negative": by_kind(f="fneg {t} {0}", iu="sub {t} zeroinitializer, {0}"),
    "equal": _infix(f="fcmp oeq", iub="icmp eq"),
    "not_equal": _infix(f="fcmp une", iub="icmp ne"),
    "less": _ordering("lt"),
    "less_equal": _ordering("le"),
    "greater": _ordering("gt"),
    "greater_equal": _ordering("ge"),
    "bitwise_and": _infix(iub="and"),
    "bitwise_or": _infix(iub="or"),
    "bitwise_xor": _infix(iub="xor"),
    "isnan": by_kind(f="fcmp uno {t} {0}, zeroinitializer"),
    "maximum": by_kind(i="@smax", ub="@umax"),
    "minimum": by_kind(i="@smin", ub="@umin"),
    "absolute": by_kind(f="@fabs"),
    **{op: by_kind(f=f"@{op}") for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    # Only expansions use these. A shift's count must be less than the width.
    "multiply_add": by_kind(f="@fmuladd"),
    "shift_up": _infix(iu="shl"),
    "shift_down": _infix(i="ashr", u="lshr"),
}
_STRUCTURAL = ("const", "scalar", "size", "index", "where", "bitcast", "fold", "output", "keep")


def supports(op: str, takes: tuple[DType, ...], gives: DType) -> bool:
    if op == "fold" or any(dtype.kind == "c" for dtype in (*takes, gives)):
        return op == "fold"
    if op == "cast":
        # What a negative number becomes as a uint64 is NumPy's choice, as is what overflows an 8-bit float.
        return gives not in FLOAT8 and not (gives == U64 and takes[0].kind == "f")
    if op in _STRUCTURAL:
        return True
    return has_rule(_TEMPLATES, op, takes)


def element_type(dtype: DType) -> str:
    """In a register. A narrow float is held as its bits."""
    if dtype.kind == "f" and dtype not in NARROW:
        return "float" if dtype == F32 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def vector_type(dtype: DType) -> str:
    return f"<{LANES} x {element_type(dtype)}>"


def suffix(dtype: DType) -> str:
    """How an intrinsic's name spells the vector type."""
    element = element_type(dtype)
    return f"v{LANES}{element if element[0] == 'i' else f'f{8 * dtype.itemsize}'}"


class Vector(NamedTuple):
    text: str
    dtype: DType

    def __str__(self) -> str:
        return f"{vector_type(self.dtype)} {self.text}"


def literal(value: Any, dtype: DType) -> Vector:
    return _literal(np.asarray(value, dtype).tobytes(), dtype)


@cache
def _literal(bits: bytes, dtype: DType) -> Vector:
    element = element_type(dtype)
    if element[0] == "i":
        text = str(int.from_bytes(bits, "little", signed=dtype != BOOL))
    else:
        text = f"0x{np.frombuffer(bits, dtype).astype(np.float64).view(np.uint64)[0]:016X}"
    return Vector(f"splat ({element} {text})", dtype)


class Emitter:
    """Collects the lines of one function, and the declarations that they need."""

    def __init__(self, has_half: bool) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._has_half = has_half  # the processor converts float16 by itself
        self._names = 0

    def name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def emit(self, text: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {text}")
        return name

    def intrinsic(self, name: str, gives: str, args: Sequence[tuple[str, str]]) -> str:
        self.declarations.add(f"declare {gives} @llvm.{name}({', '.join(t for t, _ in args)})")
        call = f"call {gives} @llvm.{name}({', '.join(f'{t} {v}' for t, v in args)})"
        if gives != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    def splat(self, value: str, dtype: DType) -> Vector:
        vector = vector_type(dtype)
        first = self.emit(f"insertelement {vector} poison, {element_type(dtype)} {value}, i32 0")
        mask = f"<{LANES} x i32> zeroinitializer"
        return Vector(self.emit(f"shufflevector {vector} {first}, {vector} poison, {mask}"), dtype)

    def inline(self, function: Callable[..., Any], args: Sequence[Vector]) -> list[Vector]:
        """Emit a function that is written in the expression language."""
        return trace(function, *(arg.dtype for arg in args)).call(args, self.elementwise)

    def select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return Vector(self.emit(f"select {condition}, {a}, {b}"), a.dtype)

    def elementwise(self, instruction: Instruction, args: Sequence[Vector]) -> Vector:
        op, _, dtype, attr = instruction
        if op == "const":
            return _literal(attr, dtype)
        if op == "where":
            return self.select(*args)
        if op == "cast":
            return self._cast(args[0], dtype)
        if op == "bitcast":
            return self._convert("bitcast", args[0], dtype)
        given = args[0].dtype
        template = _TEMPLATES.get(op, {}).get(given.kind)
        if template is None:
            return self.inline(EXPANSIONS[op][given.kind], args)[0]
        vector = vector_type(given)
        if template[0] == "@":
            typed = [(vector, arg.text) for arg in args]
            return Vector(self.intrinsic(f"{template[1:]}.{suffix(given)}", vector, typed), dtype)
        return Vector(self.emit(template.format(*(arg.text for arg in args), t=vector)), dtype)

    def _convert(self, how: str, x: Vector, dtype: DType) -> Vector:
        return Vector(self.emit(f"{how} {x} to {vector_type(dtype)}"), dtype)

    def _cast(self, x: Vector, dtype: DType) -> Vector:
        half = f"<{LANES} x half>"
        if self._has_half and x.dtype == F16:
            return Vector(
                self.emit(f"fpext {half} {self.emit(f'bitcast {x} to {half}')} to {vector_type(F32)}"), F32
            )
        if self._has_half and dtype == F16:
            return Vector(
                self.emit(f"bitcast {half} {self.emit(f'fptrunc {x} to {half}')} to {vector_type(F16)}"), F16
            )
        if (x.dtype, dtype) in PORTABLE_CASTS:
            return self.inline(PORTABLE_CASTS[x.dtype, dtype], [x])[0]
        if dtype == BOOL:
            return self.elementwise(Instruction("not_equal", (), BOOL), [x, literal(0, x.dtype)])
        sign, grows = (
            "s" if x.dtype.kind == "i" else "u",
            x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize,
        )
        if kind(dtype) == "f":
            how = f"{sign}itofp" if x.dtype.kind != "f" else "fpext" if grows else "fptrunc"
            return self._convert(how, x, dtype)
        if x.dtype.kind == "f":
            # As C compilers do for NumPy: convert to int32 or int64, then drop the upper bits.
            whole = self._convert("fptosi", x, I32 if np.can_cast(dtype, I32) else I64)
            return self._cast(Vector(self.emit(f"freeze {whole}"), whole.dtype), dtype)
        if element_type(x.dtype) == element_type(dtype):
            return Vector(x.text, dtype)
        return self._convert(("sext" if sign == "s" else "zext") if grows else "trunc", x, dtype)
