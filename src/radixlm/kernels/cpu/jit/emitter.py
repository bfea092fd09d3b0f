"""LLVM's vector instructions, in a form short enough to write arithmetic in. Every pointer is a pointer to bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from radixlm.kernels.cpu.arguments import BITS, LANES, Element
from radixlm.kernels.cpu.target import TARGET

QUAD = 4  # floats in 128 bits
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, VOID, POINTER = ir.FloatType(), ir.VoidType(), I8.as_pointer()
FLOATS, INTS, SHORTS, HALVES = (ir.VectorType(lane, LANES) for lane in (F32, I32, I16, ir.HalfType()))
BYTES = ir.VectorType(I8, LANES)
FP8_FORMS = {"e4m3": (3, 7, 448.0), "e5m2": (2, 15, 57344.0)}  # bits of the fraction, exponent's bias, largest value

# exp(r) on |r| <= ln(2) / 2, highest power first: Cephes' polynomial, good to one unit in the last place.
EXP_COEFFICIENTS = (1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 1.6666665459e-1, 0.5, 1.0, 1.0)
LN2_HIGH, LN2_LOW, LOG2_E = 0.693359375, -2.12194440e-4, 1.44269504089
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits


def constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return vector([value] * vector.count)


class IREmitter:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.b = builder

    def call(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), operands)

    @contextmanager
    def loop(self, count: ir.Value | int) -> Iterator[ir.Value]:
        with cgutils.for_range(self.b, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def variable(self, initial: ir.Value) -> ir.Value:
        """A stack slot, which LLVM will keep in registers."""
        slot = cgutils.alloca_once(self.b, initial.type)
        self.b.store(initial, slot)
        return slot

    # Memory

    def at(self, pointer: ir.Value, index: ir.Value | int, size: ir.Value | int = 1) -> ir.Value:
        """`pointer` moved by `index * size` bytes."""
        factors = (I64(x) if isinstance(x, int) else x for x in (index, size))
        return self.b.gep(pointer, [self.b.mul(*factors)])

    def load(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        return self.b.load(self.b.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)

    def store(self, pointer: ir.Value, value: ir.Value) -> None:
        self.b.store(value, self.b.bitcast(pointer, value.type.as_pointer()), align=1)

    def prefetch(self, pointer: ir.Value, level: int = 2) -> None:
        """Start a line on its way to the cache of that level. Any address will do."""
        self.call("llvm.prefetch.p0", VOID, pointer, I32(0), I32(4 - level), I32(1))

    def load_floats(self, pointer: ir.Value, element: Element, count: ir.Value | None = None) -> ir.Value:
        """A vector of stored floats, widened. Lanes from `count` on are not read, and are zero."""
        kind = {32: FLOATS, 16: SHORTS, 8: BYTES}[BITS[element]]
        if count is None:
            stored = self.load(pointer, kind)
        else:
            slot = self.variable(constant(kind, 0))
            with self.b.if_else(self.b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
                with whole:
                    self.b.store(self.load(pointer, kind), slot)
                with part:
                    name, mask = f"llvm.masked.load.{_mangle(kind)}.p0", self.lanes_below(count)
                    self.b.store(self.call(name, kind, pointer, I32(1), mask, constant(kind, 0)), slot)
            stored = self.b.load(slot)
        if element in FP8_FORMS:
            return self.b.fmul(self.widen_fp8(stored, element), constant(FLOATS, 2.0 ** (15 - FP8_FORMS[element][1])))
        if element == "byte":
            return self.b.sitofp(stored, FLOATS)
        if shift := {"bfloat16": 16, "e8m0": 23}.get(element):
            return self.b.bitcast(self.b.shl(self.b.zext(stored, INTS), constant(INTS, shift)), FLOATS)
        return self.b.fpext(self.b.bitcast(stored, HALVES), FLOATS) if element == "float16" else stored

    def widen_fp8(self, codes: ir.Value, element: Element) -> ir.Value:
        """By way of float16, which makes e4m3 256 times too small."""
        b, shift = self.b, 10 - FP8_FORMS[element][0]
        bits = b.shl(b.sext(codes, SHORTS), constant(SHORTS, shift))
        return b.fpext(b.bitcast(b.and_(bits, constant(SHORTS, ~0x4000)) if shift < 8 else bits, HALVES), FLOATS)

    def round_to_fp8(self, x: ir.Value, element: Element) -> ir.Value:
        """The nearest finite value. Subnormals are counted by `round`; the others lose their lowest bits."""
        b, (kept, bias, largest) = self.b, FP8_FORMS[element]
        size = b.fneg(self.maximum(b.fneg(self.maximum(x, b.fneg(x))), constant(FLOATS, -largest)))
        bits, lost = b.sub(b.bitcast(size, INTS), constant(INTS, 127 - bias << 23)), constant(INTS, 23 - kept)
        half = b.add(b.and_(b.lshr(bits, lost), constant(INTS, 1)), constant(INTS, (1 << 22 - kept) - 1))
        small = self.round(b.fmul(size, constant(FLOATS, 2.0 ** (bias - 1 + kept))))
        is_small = b.fcmp_ordered("<", size, constant(FLOATS, 2.0 ** (1 - bias)))
        sign = b.and_(b.lshr(b.bitcast(x, INTS), constant(INTS, 24)), constant(INTS, 128))
        return b.trunc(b.or_(b.select(is_small, small, b.lshr(b.add(bits, half), lost)), sign), BYTES)

    def store_floats(self, pointer: ir.Value, element: Element, value: ir.Value, count: ir.Value) -> None:
        """The first `count` lanes, rounded to the nearest `element`."""
        b = self.b
        if element in FP8_FORMS:
            value = self.round_to_fp8(value, element)
        elif element == "float16":
            value = b.bitcast(b.fptrunc(value, HALVES), SHORTS)
        elif element == "bfloat16":
            bits = b.bitcast(value, INTS)
            is_odd = b.and_(b.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
            value = b.trunc(b.lshr(b.add(bits, b.add(is_odd, constant(INTS, 0x7FFF))), constant(INTS, 16)), SHORTS)
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                self.store(pointer, value)
            with part:
                name = f"llvm.masked.store.{_mangle(value.type)}.p0"
                self.call(name, VOID, value, pointer, I32(1), self.lanes_below(count))

    def pin(self, x: ir.Value) -> ir.Value:
        """`x`, computed before any later load. Left to itself, LLVM reorders integer sums until they spill."""
        if TARGET.name == "neon":
            return x
        parts = self.split_registers(x)
        signature = ir.FunctionType(parts[0].type, [parts[0].type])
        return self.join([self.b.asm(signature, "", "=v,0,~{memory}", [part], True) for part in parts])

    # Lanes

    def shuffle(self, x: ir.Value, y: ir.Value, indices: Iterable[int]) -> ir.Value:
        lanes = list(indices)
        return self.b.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(lanes))

    def split(self, x: ir.Value) -> list[ir.Value]:
        """A wide vector as vectors of 16 lanes."""
        return [self.shuffle(x, x, range(first, first + LANES)) for first in range(0, x.type.count, LANES)]

    def split_registers(self, x: ir.Value) -> list[ir.Value]:
        """A vector of 512 bits as x86's registers."""
        count = x.type.count // (1 if TARGET.name == "avx512" else 2)
        return [self.shuffle(x, x, range(first, first + count)) for first in range(0, x.type.count, count)]

    def splat(self, scalar: ir.Value) -> ir.Value:
        vector = self.b.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
        return self.shuffle(vector, vector, [0] * LANES)

    def lanes_below(self, count: ir.Value) -> ir.Value:
        return self.b.icmp_signed("<", INTS(list(range(LANES))), self.splat(self.b.trunc(count, I32)))

    def reduce(self, x: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Fold the upper half of the lanes onto the lower, until one is left."""
        while (half := x.type.count // 2) > 0:
            x = combine(self.shuffle(x, x, range(half)), self.shuffle(x, x, range(half, 2 * half)))
        return self.b.extract_element(x, I32(0))

    def join(self, parts: list[ir.Value]) -> ir.Value:
        """Two or four vectors, end to end."""
        while len(parts) > 1:
            parts = [self.shuffle(x, y, range(2 * x.type.count)) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def transpose_quads(self, rows: list[ir.Value]) -> list[ir.Value]:
        """Transpose each 4 x 4 block of four vectors. No lane leaves its 128 bits, so this is cheap everywhere."""

        def mix(x: ir.Value, y: ir.Value, lanes: tuple[int, ...]) -> ir.Value:
            return self.shuffle(x, y, (first + lane for first in range(0, LANES, QUAD) for lane in lanes))

        n = LANES
        pairs = [[mix(x, y, (i, n + i, i + 1, n + i + 1)) for x, y in (rows[:2], rows[2:])] for i in (0, 2)]
        return [mix(x, y, (i, i + 1, n + i, n + i + 1)) for x, y in pairs for i in (0, 2)]

    # Arithmetic

    def fma(self, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        return self.call(f"llvm.fma.{_mangle(FLOATS)}", FLOATS, x, y, z)

    def maximum(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp_ordered(">", x, y), x, y)

    def round(self, x: ir.Value) -> ir.Value:
        """The nearest integers, for |x| < 2^22."""
        shifted = self.b.bitcast(self.b.fadd(x, constant(FLOATS, ROUNDER)), INTS)
        return self.b.sub(shifted, self.b.bitcast(constant(FLOATS, ROUNDER), INTS))

    def exp(self, x: ir.Value) -> ir.Value:
        """2^n * exp(x - n ln 2). It is exactly 1 at 0 and exactly 0 below -80, and stops growing at 88."""
        b = self.b
        x = b.select(b.fcmp_ordered("<", constant(FLOATS, 88), x), constant(FLOATS, 88), x)
        bounded = self.maximum(constant(FLOATS, -80), x)
        exponent = self.round(b.fmul(bounded, constant(FLOATS, LOG2_E)))
        n = b.sitofp(exponent, FLOATS)
        r = self.fma(n, constant(FLOATS, -LN2_LOW), self.fma(n, constant(FLOATS, -LN2_HIGH), bounded))
        y = constant(FLOATS, EXP_COEFFICIENTS[0])
        for coefficient in EXP_COEFFICIENTS[1:]:
            y = self.fma(y, r, constant(FLOATS, coefficient))
        power = b.bitcast(b.shl(b.add(exponent, constant(INTS, 127)), constant(INTS, 23)), FLOATS)
        return b.select(b.fcmp_ordered("<", x, constant(FLOATS, -80)), constant(FLOATS, 0), b.fmul(y, power))


def _mangle(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"
