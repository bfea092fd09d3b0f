"""The innermost loop of matrices and of attention: a few rows times one panel, with the sums held in registers.

Rows are staged as [group][row][word]. For float weights a row's group is its 32 floats, and every output is one
chain of fused multiply-adds in the order of the inputs. For quantized weights it is 32 16-bit integers, their
scale, and their sum times int4's offset; a group is summed exactly, in integers, and then scaled into that chain.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from radixlm.kernels.cpu.arguments import (
    BITS,
    GROUP,
    INT4_OFFSET,
    LANES,
    PANEL,
    QUANTIZED,
    Element,
    count_group_bytes,
    count_staged_words,
)
from radixlm.kernels.cpu.jit.emitter import F32, FLOATS, I8, I16, I32, I64, INTS, SHORTS, VOID, Emitter, constant
from radixlm.kernels.cpu.jit.language import INT, NOTHING, VECTOR, Operand, PointerType, primitive
from radixlm.kernels.cpu.target import TARGET

LINE = 64  # bytes in a cache line
# How far ahead to prefetch. A tile that does little but read is best left to the processor's own prefetcher.
NEAR_BYTES, FAR_BYTES = 512, 12288
PAIRS, BYTE_PAIRS = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 2 * LANES)  # two inputs for each of 16 outputs
SCALE_WORD, OFFSET_WORD = GROUP // 2, GROUP // 2 + 1
LARGEST_SHORT = 32767


@primitive(INT, PointerType)
def group_bytes(e: Emitter, panels: Operand) -> ir.Value:
    return I64(count_group_bytes(panels.element))


@primitive(INT, PointerType)
def staged_words(e: Emitter, panels: Operand) -> ir.Value:
    return I64(count_staged_words(panels.element))


@primitive(lambda panels: panels, PointerType, INT)
def skip_groups(e: Emitter, panels: Operand, count: ir.Value) -> ir.Value:
    return e.at(panels.address, count, count_group_bytes(panels.element))


@primitive(NOTHING, PointerType, INT, VECTOR, VECTOR)
def stage_group(e: Emitter, staged: Operand, word: ir.Value, low: ir.Value, high: ir.Value) -> None:
    """Write one group of a row at `word`, in the form that weights of the pointer's element need."""
    b, out = e.b, e.at(staged.address, word, 4)
    if staged.element not in QUANTIZED:
        e.store(out, low)
        e.store(e.at(out, LANES, 4), high)
        return
    sizes = e.maximum(e.maximum(low, b.fneg(low)), e.maximum(high, b.fneg(high)))
    largest = e.maximum(F32(1e-30), e.reduce(sizes, e.maximum))
    integers = [e.round(b.fmul(x, e.splat(b.fdiv(F32(LARGEST_SHORT), largest)))) for x in (low, high)]
    for index, x in enumerate(integers):
        e.store(e.at(out, index * LANES, 2), b.trunc(x, SHORTS))
    e.store(e.at(out, SCALE_WORD, 4), b.fmul(largest, F32(1 / LARGEST_SHORT)))
    if staged.element == "int4":
        e.store(e.at(out, OFFSET_WORD, 4), b.mul(e.reduce(b.add(*integers), b.add), I32(-INT4_OFFSET)))


@primitive(VECTOR, PointerType, INT, INT)
def load_weights(e: Emitter, group: Operand, index: ir.Value, half: ir.Value) -> ir.Value:
    """The weights of one of a group's inputs, for one half of the panel's outputs."""
    b, element = e.b, group.element
    if element not in QUANTIZED:
        return _load_floats(e, group.address, element, index, half)
    pairs = _load_pairs(e, group.address, element, b.lshr(index, I64(1)), half)
    even, odd = (e.shuffle(pairs, pairs, range(first, 2 * LANES, 2)) for first in (0, 1))
    integers = b.sext(b.select(b.trunc(index, ir.IntType(1)), odd, even), INTS)
    integers = b.sub(integers, constant(INTS, INT4_OFFSET if element == "int4" else 0))
    return b.fmul(b.sitofp(integers, FLOATS), _load_scales(e, group.address, half))


@primitive(NOTHING, PointerType, PointerType, INT, INT, PointerType, INT)
def accumulate(
    e: Emitter,
    sums: Operand,
    x: Operand,
    num_rows: ir.Value,
    group_rows: ir.Value,
    panel: Operand,
    num_groups: ir.Value,
) -> None:
    """sums[row, output] += x[row] . panel[output], for at most `TARGET.tile_rows` rows.

    Each group of `x` has room for `group_rows` rows.
    """
    operands = (sums.address, x.address, group_rows, panel.address, num_groups)
    done = e.b.append_basic_block()
    switch = e.b.switch(num_rows, done)
    for count in range(1, TARGET.tile_rows + 1):
        switch.add_case(count, case := e.b.append_basic_block())
        e.b.position_at_end(case)
        e.b.call(_define_tile(e.b.module, panel.element, count, operands), operands)
        e.b.branch(done)
    e.b.position_at_end(done)


def _define_tile(module: ir.Module, element: Element, num_rows: int, operands: Sequence[ir.Value]) -> ir.Function:
    """A function of its own for each height, so that it has all the registers to itself."""
    name = f"tile_{element}_{num_rows}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(VOID, [operand.type for operand in operands]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        e = Emitter(ir.IRBuilder(function.append_basic_block()))
        for halves in [(0, 1)] if 2 * num_rows <= TARGET.num_accumulators else [(0,), (1,)]:
            Tile(e, element, num_rows, halves, *function.args).emit()
        e.b.ret_void()
    return module.globals[name]


class Tile:
    """Emits one pass over a panel, for one or both halves of its outputs."""

    def __init__(self, e: Emitter, element: Element, num_rows: int, halves: Sequence[int], *operands: ir.Value) -> None:
        self.e, self.element, self.rows, self.halves = e, element, range(num_rows), halves
        sums, self.x, self.group_rows, self.panel, self.num_groups = operands
        self.row_bytes = 4 * count_staged_words(element)
        self.places = {(row, half): e.at(sums, row * PANEL + half * LANES, 4) for row in self.rows for half in halves}

    def emit(self) -> None:
        e, is_quantized = self.e, self.element in QUANTIZED
        # Integer sums fill the registers, so a quantized tile adds each group's result to memory.
        sums = self.places if is_quantized else {key: e.variable(e.load(at, FLOATS)) for key, at in self.places.items()}
        with e.loop(self.num_groups) as index:
            x = e.at(self.x, e.b.mul(index, self.group_rows), self.row_bytes)
            group = e.at(self.panel, index, count_group_bytes(self.element))
            (self._integer_group if is_quantized else self._float_group)(sums, x, group)
        if not is_quantized:
            for key, place in self.places.items():
                e.store(place, e.load(sums[key], FLOATS))

    def _float_group(self, sums: dict[tuple[int, int], ir.Value], x: ir.Value, group: ir.Value) -> None:
        e = self.e
        with e.loop(GROUP) as index:
            self._prefetch(group, index, PANEL * BITS[self.element] // 8)
            weights = {half: _load_floats(e, group, self.element, index, I64(half)) for half in self.halves}
            for row in self.rows:
                value = e.splat(e.load(e.at(e.at(x, index, 4), row, self.row_bytes), F32))
                for half, weight in weights.items():
                    e.b.store(e.fma(value, weight, e.b.load(sums[row, half])), sums[row, half])

    def _integer_group(self, sums: dict[tuple[int, int], ir.Value], x: ir.Value, group: ir.Value) -> None:
        e, b, is_int4 = self.e, self.e.b, self.element == "int4"

        def word(row: int, index: ir.Value, kind: ir.Type) -> ir.Value:
            return e.splat(e.load(e.at(e.at(x, index, 4), row, self.row_bytes), kind))

        self._prefetch(group, I64(0), LINE)  # the scales
        exact = {key: e.variable(word(key[0], I64(OFFSET_WORD), I32) if is_int4 else constant(INTS, 0)) for key in sums}
        run = 4 if is_int4 else 1  # pairs that share their bytes
        with e.loop(GROUP // 2 // run) as index:
            self._prefetch(e.at(group, LINE), index, 2 * run * PANEL * BITS[self.element] // 8)
            for pair in (b.add(b.mul(index, I64(run)), I64(i)) for i in range(run)):
                weights = {half: _load_pairs(e, group, self.element, pair, I64(half)) for half in self.halves}
                for row in self.rows:
                    values = b.bitcast(word(row, pair, I32), PAIRS)
                    for half, weight in weights.items():
                        b.store(b.add(b.load(exact[row, half]), _dot_pairs(e, values, weight)), exact[row, half])

        scales = {half: _load_scales(e, group, I64(half)) for half in self.halves}
        for (row, half), place in sums.items():
            scale = b.fmul(word(row, I64(SCALE_WORD), F32), scales[half])
            e.store(place, e.fma(b.sitofp(b.load(exact[row, half]), FLOATS), scale, e.load(place, FLOATS)))

    def _prefetch(self, start: ir.Value, index: ir.Value, num_bytes: int) -> None:
        """Ask for what lies well past the `index`th run of `num_bytes`; a thread's next panel follows in memory."""
        is_streaming = len(self.rows) == 1 and self.element != "int4"
        distance = NEAR_BYTES if is_streaming else FAR_BYTES
        for line in range(0, num_bytes if 0 in self.halves else 0, LINE):
            self.e.prefetch(self.e.at(self.e.at(start, index, num_bytes), distance + line))


# How a group of a panel is read; `packing` writes it.


def _load_floats(e: Emitter, group: ir.Value, element: Element, index: ir.Value, half: ir.Value) -> ir.Value:
    size = BITS[element] // 8
    return e.load_floats(e.at(e.at(group, index, PANEL * size), half, LANES * size), element)


def _load_scales(e: Emitter, group: ir.Value, half: ir.Value) -> ir.Value:
    return e.load_floats(e.at(group, half, 2 * LANES), "bfloat16")


def _load_pairs(e: Emitter, group: ir.Value, element: Element, pair: ir.Value, half: ir.Value) -> ir.Value:
    b, integers = e.b, e.at(group, PANEL, 2)
    if element == "int8":
        return b.sext(e.load(e.at(e.at(integers, pair, 2 * PANEL), half, 2 * LANES), BYTE_PAIRS), PAIRS)
    nibbles = e.load(e.at(e.at(integers, b.lshr(pair, I64(2)), 4 * PANEL), half, 4 * LANES), PAIRS)
    shift = e.splat(b.trunc(b.shl(b.and_(pair, I64(3)), I64(2)), I16))
    return b.and_(b.lshr(nibbles, e.shuffle(shift, shift, range(2 * LANES))), constant(PAIRS, 15))


def _dot_pairs(e: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """x[2i] * y[2i] + x[2i + 1] * y[2i + 1]. Where there is VNNI, LLVM fuses this with the addition that follows."""
    if TARGET.name == "avx512":
        return e.call("llvm.x86.avx512.pmaddw.d.512", INTS, x, y)
    if TARGET.name == "avx2":
        halves = [[e.shuffle(z, z, range(first, first + LANES)) for z in (x, y)] for first in (0, LANES)]
        low, high = (e.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, LANES // 2), *half) for half in halves)
        return e.shuffle(low, high, range(LANES))
    even, odd = ([e.b.sext(e.shuffle(z, z, range(first, 2 * LANES, 2)), INTS) for z in (x, y)] for first in (0, 1))
    return e.b.add(e.b.mul(*even), e.b.mul(*odd))
