"""Elementwise ops as LLVM instructions on vectors. No fast-math flag is ever set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.complex_arithmetic import ARITHMETIC
from ndfold.backends.exp_log import log_finite_avx512
from ndfold.backends.expansions import EXPANSIONS, PORTABLE_CASTS, by_kind, has_rule
from ndfold.backends.trigonometry import WITHIN_LIMIT
from ndfold.ir.dtypes import BOOL, F16, F32, F64, FLOAT8, I32, I64, NARROW, U64, DType, kind, real
from ndfold.ir.ops import WALKS, Op
from ndfold.ir.program import Instruction, trace


def _infix(**names: str) -> dict[str, str]:
    return by_kind(**{kinds: f"{name} {{t}} {{0}}, {{1}}" for kinds, name in names.items()})


def _ordering(name: str) -> dict[str, str]:
    return _infix(f=f"fcmp o{name}", i=f"icmp s{name}", ub=f"icmp u{name}")


# By op, then by the kind of its arguments. A template that starts with @ names an intrinsic.
_TEMPLATES = {
    Op.ADD: _infix(f="fadd", iu="add", b="or"),
    Op.SUBTRACT: _infix(f="fsub", iu="sub"),
    Op.MULTIPLY: _infix(f="fmul", iu="mul", b="and"),
    Op.DIVIDE: _infix(f="fdiv"),
    Op.NEGATIVE: by_kind(f="fneg {t} {0}", iu="sub {t} zeroinitializer, {0}"),
    Op.EQUAL: _infix(f="fcmp oeq", iub="icmp eq"),
    Op.NOT_EQUAL: _infix(f="fcmp une", iub="icmp ne"),
    Op.LESS: _ordering("lt"),
    Op.LESS_EQUAL: _ordering("le"),
    Op.GREATER: _ordering("gt"),
    Op.GREATER_EQUAL: _ordering("ge"),
    Op.BITWISE_AND: _infix(iub="and"),
    Op.BITWISE_OR: _infix(iub="or"),
    Op.BITWISE_XOR: _infix(iub="xor"),
    Op.ISNAN: by_kind(f="fcmp uno {t} {0}, zeroinitializer"),
    Op.MAXIMUM: by_kind(i="@smax", ub="@umax"),
    Op.MINIMUM: by_kind(i="@smin", ub="@umin"),
    Op.ABSOLUTE: by_kind(f="@fabs"),
    **{op: by_kind(f=f"@{op}") for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.COPYSIGN)},
    # Only expansions and folds use these. A shift's count must be less than the width.
    Op.UNORDERED: _infix(f="fcmp uno"),
    Op.MULTIPLY_ADD: by_kind(f="@fmuladd"),
    Op.SHIFT_UP: _infix(iu="shl"),
    Op.SHIFT_DOWN: _infix(i="ashr", u="lshr"),
}
# Each one's immediate arguments. For getmant, 15 asks for 3/4 to 3/2, and NaN below -0.
_AVX512 = {Op.GETEXP: [], Op.GETMANT: [("i32", "15")]}
_STRUCTURAL = (Op.CONST, Op.SCALAR, Op.SIZE, Op.INDEX, Op.WHERE, Op.BITCAST, Op.FOLD, Op.OUTPUT, Op.KEEP)


def supports(op: Op, takes: tuple[DType, ...], gives: DType) -> bool:
    if op in (*WALKS, Op.FOLD, Op.REAL, Op.IMAG, Op.COMPLEX):
        return True
    if any(dtype.kind == "c" for dtype in (*takes, gives)):
        return op in ARITHMETIC or op in (Op.CAST, Op.CONST, Op.SCALAR, Op.OUTPUT, Op.KEEP)
    if op is Op.CAST:
        # What a negative number becomes as a uint64 is NumPy's choice, as is what overflows an 8-bit float.
        return gives not in FLOAT8 and not (gives == U64 and takes[0].kind == "f")
    if op in _STRUCTURAL or op in WITHIN_LIMIT or (op is Op.FMOD and gives in (F32, F64)):
        return True
    return has_rule(_TEMPLATES, op, takes)


def element_type(dtype: DType) -> str:
    """The LLVM type of one lane in a register. A narrow float is represented by its bits."""
    if dtype.kind == "c":
        return _pair(element_type(real(dtype)))
    if dtype.kind == "f" and dtype not in NARROW:
        return "float" if dtype == F32 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _pair(part: str) -> str:
    return f"{{{part}, {part}}}"


def suffix(dtype: DType, lanes: int) -> str:
    """How an intrinsic's name spells a vector type."""
    element = element_type(dtype)
    return f"v{lanes}{element if element[0] == 'i' else f'f{8 * dtype.itemsize}'}"


class Processor(NamedTuple):
    has_half: bool  # it converts float16 by itself
    avx512: bool


class Vector(NamedTuple):
    text: str
    dtype: DType
    lanes: int

    @property
    def type(self) -> str:
        """Complex values are a vector of their real parts, and one of their imaginary parts."""
        if self.dtype.kind == "c":
            return _pair(self._replace(dtype=real(self.dtype)).type)
        return f"<{self.lanes} x {element_type(self.dtype)}>"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


@cache
def _literal(bits: bytes, dtype: DType) -> str:
    element = element_type(dtype)
    if element[0] == "i":
        text = str(int.from_bytes(bits, "little", signed=dtype != BOOL))
    else:
        text = f"0x{np.frombuffer(bits, dtype).astype(np.float64).view(np.uint64)[0]:016X}"
    return f"splat ({element} {text})"


class LLVMEmitter:
    """Collects the lines of one function, and the declarations that they need."""

    def __init__(self, lanes: int, processor: Processor) -> None:
        self.lanes = lanes  # of the vectors that it is making
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.processor = processor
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

    def vector_type(self, dtype: DType) -> str:
        return f"<{self.lanes} x {element_type(dtype)}>"

    def vector(self, instruction: str, dtype: DType) -> Vector:
        return Vector(self.emit(instruction), dtype, self.lanes)

    def literal(self, value: Any, dtype: DType) -> Vector:
        return Vector(_literal(np.asarray(value, dtype).tobytes(), dtype), dtype, self.lanes)

    def splat(self, value: str, dtype: DType) -> Vector:
        element = element_type(dtype)
        first = self.emit(f"insertelement <1 x {element}> poison, {element} {value}, i32 0")
        return self.shuffled(Vector(first, dtype, 1), [0] * self.lanes)

    def pieces(self, x: Vector, lanes: int) -> list[Vector]:
        return [self.shuffled(x, range(start, start + lanes)) for start in range(0, x.lanes, lanes)]

    def shuffled(self, x: Vector, lanes: Sequence[int], following: str = "poison") -> Vector:
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return Vector(self.emit(f"shufflevector {x}, {x.type} {following}, {order}"), x.dtype, len(lanes))

    def inline(self, function: Callable[..., Any], args: Sequence[Vector]) -> list[Vector]:
        """Emit a function that is written in the expression language."""
        return trace(function, *(arg.dtype for arg in args)).call(args, self.elementwise)

    def select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return self.vector(f"select {condition}, {a}, {b}", a.dtype)

    def apply(self, op: Op, dtype: DType, *args: Vector) -> Vector:
        return self.elementwise(Instruction(op, (), dtype), args)

    def elementwise(self, instruction: Instruction, args: Sequence[Vector]) -> Vector:
        op, _, dtype, attr = instruction
        if dtype.kind == "c" or any(arg.dtype.kind == "c" for arg in args):
            return self._complex(instruction, args)
        if op is Op.CONST:
            return Vector(_literal(attr, dtype), dtype, self.lanes)
        if op is Op.WHERE:
            return self.select(*args)
        if op is Op.CAST:
            return self._cast(args[0], dtype)
        if op is Op.BITCAST:
            return self._convert("bitcast", args[0], dtype)
        given = args[0].dtype
        if op in _AVX512:
            return self._avx512(op, args[0])
        if op is Op.LOG_FINITE and self.processor.avx512 and given == F32 and self.lanes >= 16:
            return self.inline(log_finite_avx512, args)[0]
        template = _TEMPLATES.get(op, {}).get(given.kind)
        if template is None:
            return self.inline(EXPANSIONS[op][given.kind], args)[0]
        vector = self.vector_type(given)
        if template[0] == "@":
            name, typed = f"{template[1:]}.{suffix(given, self.lanes)}", [(vector, arg.text) for arg in args]
            return Vector(self.intrinsic(name, vector, typed), dtype, self.lanes)
        return self.vector(template.format(*(arg.text for arg in args), t=vector), dtype)

    def parts(self, z: Vector) -> list[Vector]:
        return [self.vector(f"extractvalue {z}, {n}", real(z.dtype)) for n in range(2)]

    def from_parts(self, parts: Sequence[Vector], dtype: DType) -> Vector:
        z = Vector("poison", dtype, self.lanes)
        for n, part in enumerate(parts):
            z = self.vector(f"insertvalue {z}, {part}, {n}", dtype)
        return z

    def _complex(self, instruction: Instruction, args: Sequence[Vector]) -> Vector:
        op, dtype, part = instruction.op, instruction.dtype, real(instruction.dtype)
        if op in ARITHMETIC:
            return self.inline(ARITHMETIC[op], args)[0]
        if op in (Op.REAL, Op.IMAG):
            return self.parts(args[0])[op is Op.IMAG]
        if op is Op.CONST:
            args = [self.literal(each, part) for each in (instruction.value.real, instruction.value.imag)]
        elif op is Op.CAST and dtype == BOOL:
            return self.apply(Op.BITWISE_OR, BOOL, *(self._cast(x, BOOL) for x in self.parts(args[0])))
        elif op is Op.CAST:
            given = self.parts(args[0]) if args[0].dtype.kind == "c" else [args[0], self.literal(0, part)]
            args = [x if x.dtype == part else self._cast(x, part) for x in given]
        return self.from_parts(args, dtype)

    def _avx512(self, op: Op, x: Vector) -> Vector:
        """Emit an AVX-512 instruction. Each takes one register, and LLVM cannot split a wider vector."""
        if x.lanes > 16:
            low, high = (self._avx512(op, part) for part in self.pieces(x, x.lanes // 2))
            return self.shuffled(low, range(x.lanes), high.text)
        args = [(x.type, x.text), *_AVX512[op], (x.type, "poison"), ("i16", "-1"), ("i32", "4")]
        return x._replace(text=self.intrinsic(f"x86.avx512.mask.{op}.ps.512", x.type, args))

    def _convert(self, how: str, x: Vector, dtype: DType) -> Vector:
        return self.vector(f"{how} {x} to {self.vector_type(dtype)}", dtype)

    def _cast(self, x: Vector, dtype: DType) -> Vector:
        half, wanted = f"<{self.lanes} x half>", self.vector_type(dtype)
        if self.processor.has_half and x.dtype == F16:
            return self.vector(f"fpext {half} {self.emit(f'bitcast {x} to {half}')} to {wanted}", dtype)
        if self.processor.has_half and dtype == F16:
            return self.vector(f"bitcast {half} {self.emit(f'fptrunc {x} to {half}')} to {wanted}", dtype)
        if (x.dtype, dtype) in PORTABLE_CASTS:
            return self.inline(PORTABLE_CASTS[x.dtype, dtype], [x])[0]
        if dtype == BOOL:
            return self.apply(Op.NOT_EQUAL, BOOL, x, self.literal(0, x.dtype))
        sign = "s" if x.dtype.kind == "i" else "u"
        grows = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
        if kind(dtype) == "f":
            how = f"{sign}itofp" if x.dtype.kind != "f" else "fpext" if grows else "fptrunc"
            return self._convert(how, x, dtype)
        if x.dtype.kind == "f":
            # As C compilers do for NumPy: convert to int32 or int64, then drop the upper bits.
            whole = self._convert("fptosi", x, I32 if np.can_cast(dtype, I32) else I64)
            return self._cast(self.vector(f"freeze {whole}", whole.dtype), dtype)
        if element_type(x.dtype) == element_type(dtype):
            return x._replace(dtype=dtype)
        return self._convert(("sext" if sign == "s" else "zext") if grows else "trunc", x, dtype)
