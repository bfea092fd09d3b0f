"""What kernels are written with: Numba, extended by typed pointers and by vectors of 16 floats.

Numba's own vectoriser may not reorder a sum, and picks widths and remainders that a kernel cannot count on. These
types lower straight to LLVM's vectors, so the source states the order of every sum and the compiler keeps it.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.extending import lower_builtin, models, register_model, type_callable

from radixlm.kernels.cpu.arguments import BITS, LANES, Element
from radixlm.kernels.cpu.jit.emitter import F32, FLOATS, I32, I64, POINTER, QUAD, IREmitter, constant

Pointer: TypeAlias = Any  # this and the next are for annotations; Numba infers the types below
Vector: TypeAlias = Any
Emit = Callable[..., Any]

# Division by zero is not checked, so a kernel cannot raise and needs nothing of the interpreter.
jit = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


class PointerType(types.Type):
    """Adding to it counts elements. Those in `SCALARS` can be indexed, and any float can be loaded and stored."""

    def __init__(self, element: Element) -> None:
        super().__init__(f"pointer[{element}]")
        self.element = element


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, POINTER))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
VECTOR, INT, FLOAT, NOTHING = VectorType(), types.int64, types.float32, types.none
SCALARS = {"float32": (FLOAT, F32), "int32": (types.int32, I32), "int64": (INT, I64)}


class TypedPointer(NamedTuple):
    """A pointer, as a primitive receives it."""

    address: ir.Value
    element: Element


def primitive(result: Any, *parameters: Any, overloads: Emit | None = None) -> Callable[[Emit], Emit]:
    """Make `emit(emitter, *values)` callable from kernels, without its first argument.

    A parameter is `PointerType` for any pointer, or the type that its argument is converted to; a number becomes a
    `VECTOR` by filling every lane. `result` is a type, or a function from the first argument's type to one.
    """

    def accepts(wanted: Any, given: Any) -> bool:
        if wanted is PointerType:
            return isinstance(given, PointerType)
        return given == wanted or isinstance(given, types.Number | types.Boolean)

    def typer(*given: Any) -> Any:
        is_ours = not overloads or any(isinstance(kind, PointerType | VectorType) for kind in given)
        if is_ours and all(accepts(*pair) for pair in zip(parameters, given, strict=True)):
            return result if isinstance(result, types.Type) else result(given[0])
        return None

    def define(emit: Emit) -> Emit:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            e = IREmitter(builder)

            def convert(value: ir.Value, given: Any, wanted: Any) -> ir.Value:
                if wanted is PointerType:
                    return TypedPointer(value, given.element)
                if wanted == VECTOR and given != VECTOR:
                    return e.splat(context.cast(builder, value, given, FLOAT))
                return context.cast(builder, value, given, wanted)

            return emit(e, *map(convert, values, signature.args, parameters)) or context.get_dummy_value()

        key = overloads or emit
        names = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(parameters))]
        typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
        type_callable(key)(lambda context: typer)
        if not overloads:
            lower_builtin(key, types.VarArg(types.Any))(lower)
        elif parameters[0] is PointerType:
            lower_builtin(key, PointerType, *[types.Number] * (len(parameters) - 1))(lower)
        else:
            for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
                lower_builtin(key, *pair)(lower)
        return emit

    return define


# Pointers


@primitive(lambda pointer: pointer, PointerType, INT, overloads=operator.add)
def _advance(e: IREmitter, pointer: TypedPointer, count: ir.Value) -> ir.Value:
    return e.at(pointer.address, count, BITS[pointer.element] // 8)


@primitive(lambda pointer: SCALARS[pointer.element][0], PointerType, INT, overloads=operator.getitem)
def _read(e: IREmitter, pointer: TypedPointer, index: ir.Value) -> ir.Value:
    return e.load(_advance(e, pointer, index), SCALARS[pointer.element][1])


@primitive(NOTHING, PointerType, INT, types.float64, overloads=operator.setitem)
def _write(e: IREmitter, pointer: TypedPointer, index: ir.Value, value: ir.Value) -> None:
    """Integers pass through float64, which is exact for all that kernels store."""
    convert = e.b.fptrunc if pointer.element == "float32" else e.b.fptosi
    e.store(_advance(e, pointer, index), convert(value, SCALARS[pointer.element][1]))


@primitive(types.boolean, PointerType)
def is_given(e: IREmitter, pointer: TypedPointer) -> ir.Value:
    return e.b.icmp_unsigned("!=", pointer.address, POINTER(None))


@primitive(PointerType("int64"), PointerType)
def as_words(e: IREmitter, pointer: TypedPointer) -> ir.Value:
    return pointer.address


@primitive(NOTHING, PointerType)
def prefetch(e: IREmitter, pointer: TypedPointer) -> None:
    e.prefetch(pointer.address)


@primitive(VECTOR, PointerType, INT)
def load(e: IREmitter, pointer: TypedPointer, count: ir.Value) -> ir.Value:
    """Up to `count` floats of any width; further lanes are zero."""
    return e.load_floats(pointer.address, pointer.element, count)


@primitive(NOTHING, PointerType, VECTOR, INT)
def store(e: IREmitter, pointer: TypedPointer, value: ir.Value, count: ir.Value) -> None:
    e.store_floats(pointer.address, pointer.element, value, count)


@primitive(NOTHING, PointerType, INT, PointerType, INT)
def transpose(e: IREmitter, out: TypedPointer, out_stride: ir.Value, x: TypedPointer, stride: ir.Value) -> None:
    """out[i * out_stride + j] = x[j * stride + i] for 4 i and 16 j, in float32."""
    quads = [e.load(e.at(x.address, stride, 4 * j), ir.VectorType(F32, QUAD)) for j in range(LANES)]
    rows = [e.join(quads[j::QUAD]) for j in range(QUAD)]
    for i, column in enumerate(e.transpose_quads(rows)):
        e.store(e.at(out.address, out_stride, 4 * i), column)


# Vectors


def _define_operator(function: Emit, instruction: str) -> None:
    primitive(VECTOR, VECTOR, VECTOR, overloads=function)(lambda e, x, y: getattr(e.b, instruction)(x, y))


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(VECTOR, VECTOR)
def splat(e: IREmitter, x: ir.Value) -> ir.Value:
    return x


@primitive(VECTOR, VECTOR)
def count_from(e: IREmitter, x: ir.Value) -> ir.Value:
    """x, x + 1, x + 2 and so on."""
    return e.b.fadd(x, ir.Constant(FLOATS, [float(lane) for lane in range(LANES)]))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(e: IREmitter, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return e.fma(x, y, z)


@primitive(VECTOR, VECTOR, VECTOR)
def maximum(e: IREmitter, x: ir.Value, y: ir.Value) -> ir.Value:
    return e.maximum(x, y)


@primitive(VECTOR, VECTOR)
def exp(e: IREmitter, x: ir.Value) -> ir.Value:
    return e.exp(x)


@primitive(VECTOR, VECTOR, INT, INT, VECTOR)
def keep(e: IREmitter, x: ir.Value, first: ir.Value, end: ir.Value, other: ir.Value) -> ir.Value:
    """`x` in the lanes from `first` up to `end`, and `other` in the rest."""
    return e.b.select(e.b.and_(e.lanes_below(end), e.b.not_(e.lanes_below(first))), x, other)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def where_above(e: IREmitter, x: ir.Value, bound: ir.Value, y: ir.Value) -> ir.Value:
    """`y` where x > bound, and 0 elsewhere."""
    return e.b.select(e.b.fcmp_ordered(">", x, bound), y, constant(FLOATS, 0))


@primitive(FLOAT, VECTOR)
def total(e: IREmitter, x: ir.Value) -> ir.Value:
    return e.reduce(x, e.b.fadd)


@primitive(FLOAT, VECTOR)
def peak(e: IREmitter, x: ir.Value) -> ir.Value:
    return e.reduce(x, e.maximum)


@jit
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@jit
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)


@jit
def fill(out: Pointer, value: float, count: int) -> None:
    """`count` is a whole number of vectors."""
    for i in range(0, count, LANES):
        store(out + i, value, LANES)


@jit
def inverse_rms(x: Pointer, width: int, eps: float) -> float:
    squares = splat(0)
    for i in range(0, width, LANES):
        part = load(x + i, width - i)
        squares = fma(part, part, squares)
    return 1 / math.sqrt(total(squares) / width + eps)
