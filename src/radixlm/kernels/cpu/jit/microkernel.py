"""The microkernel of matmuls and attention: a few rows times one panel, with the accumulators in registers.

Rows are staged as [group][row][word]. For float weights a row's group is its 32 floats, and every output is one
chain of fused multiply-adds in the order of the inputs. For quantized weights it is 32 16-bit integers, their
scale, and minus the sum of those that share a weights' scale. These are summed exactly, in integers, and then scaled
into that chain. For weights with minimums, that sum is a float, which the minimums multiply. FP8 weights are scaled as
they are widened, and then count as floats. `formats` has the layouts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise, zip_longest
from operator import add
from typing import NamedTuple

from llvmlite import ir

from radixlm.kernels.cpu.arguments import BITS, GROUP, LANES, LINE, PANEL, Element, Panels
from radixlm.kernels.cpu.formats import BIT_FIELDS, FORMATS, PanelFormat
from radixlm.kernels.cpu.jit.emitter import (
    BYTES,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    SHORTS,
    VOID,
    IREmitter,
    constant,
)
from radixlm.kernels.cpu.jit.language import (
    INT,
    NOTHING,
    VECTOR,
    Pointer,
    PointerType,
    TypedPointer,
    fill,
    jit,
    primitive,
)
from radixlm.kernels.cpu.target import TARGET

RUN = 4  # inputs in one turn of the innermost loop, for float weights; a whole number for each plane
PAIRS, BYTE_PAIRS = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 2 * LANES)  # two inputs for each of 16 outputs
SCALE_WORD, OFFSET_WORD = GROUP // 2, GROUP // 2 + 1
LARGEST_SHORT = 32767


class GroupAddress(NamedTuple):
    """Where a group of a panel begins, and where its block does."""

    group: ir.Value
    block: ir.Value


@primitive(INT, PointerType)
def group_lines(e: IREmitter, panels: TypedPointer) -> ir.Value:
    """The lines of weights in a group, in each plane and without the scales."""
    form = FORMATS[panels.element]
    return I64((form.group_bytes - form.group_header_bytes) // LINE)


@primitive(INT, PointerType)
def streaming_lead(e: IREmitter, panels: TypedPointer) -> ir.Value:
    return I64(_plan_streaming(FORMATS[panels.element])[0])


@primitive(INT, PointerType)
def staged_words(e: IREmitter, panels: TypedPointer) -> ir.Value:
    return I64(FORMATS[panels.element].staged_words)


@primitive(lambda panels: panels, PointerType, INT)
def skip_bytes(e: IREmitter, panels: TypedPointer, count: ir.Value) -> ir.Value:
    return e.at(panels.address, count)


@jit
def multiply_tile(
    sums: Pointer, x: Pointer, num_rows: int, group_rows: int, panels: Panels, index: int, num_groups: int,
    tile: int, num_tiles: int, is_alone: bool,
) -> None:  # fmt: skip
    """sums = x . panel `index`, for one of the `num_tiles` tiles of rows that meet this panel in turn.

    The thread's next panel follows in memory. Each tile fetches a share of it, which keeps the bus evenly busy. With
    `is_alone` the weights are read so fast that they are fetched only a little ahead.
    """
    panel, share = skip_bytes(panels.start, index * panels.panel_bytes), panels.panel_bytes // num_tiles
    lead = (streaming_lead(panel) if is_alone else num_tiles * share) + tile * share
    pace = -(-panels.panel_bytes // (num_tiles * num_groups * group_lines(panel)))
    fill(sums, 0.0, num_rows * PANEL)
    accumulate(sums, x, num_rows, group_rows, panel, panels.plane_bytes, panels.block_groups, num_groups, lead, pace)


@primitive(NOTHING, PointerType, INT, VECTOR, VECTOR)
def stage_group(e: IREmitter, staged: TypedPointer, word: ir.Value, low: ir.Value, high: ir.Value) -> None:
    """Write one group of a row at `word`, in the form that weights of the pointer's element need."""
    b, out, form = e.b, e.at(staged.address, word, 4), FORMATS[staged.element]
    if not form.is_integer:
        e.store(out, low)
        e.store(e.at(out, LANES, 4), high)
        return
    sizes = e.maximum(e.maximum(low, b.fneg(low)), e.maximum(high, b.fneg(high)))
    largest = e.maximum(F32(1e-30), e.reduce(sizes, e.maximum))
    integers = [e.round(b.fmul(x, e.splat(b.fdiv(F32(LARGEST_SHORT), largest)))) for x in (low, high)]
    for index, x in enumerate(integers):
        e.store(e.at(out, index * LANES, 2), b.trunc(x, SHORTS))
    e.store(e.at(out, SCALE_WORD, 4), b.fmul(largest, F32(form.unit / LARGEST_SHORT)))
    if form.has_mins:
        total = b.sitofp(e.reduce(b.add(*integers), b.add), F32)
        e.store(e.at(out, OFFSET_WORD, 4), b.fmul(total, b.fmul(largest, F32(-1 / LARGEST_SHORT))))
    elif form.zero != 0:  # times the weights' zero, where all have the same
        for index, x in enumerate(integers if form.num_scales == 2 else [b.add(*integers)]):
            e.store(e.at(out, OFFSET_WORD + index, 4), b.mul(e.reduce(x, b.add), I32(-(form.zero or 1))))


@primitive(VECTOR, PointerType, INT, INT, INT, INT)
def load_weights(
    e: IREmitter, panel: TypedPointer, plane_bytes: ir.Value, block_groups: ir.Value, column: ir.Value, half: ir.Value
) -> ir.Value:
    """The weights of one input, for one half of the panel's outputs."""
    b, form = e.b, FORMATS[panel.element]
    number, index = b.udiv(column, I64(GROUP)), b.urem(column, I64(GROUP))
    block = _find_block(e, panel.address, form, block_groups, b.udiv(number, block_groups))
    at = _find_group(e, block, form, b.urem(number, block_groups))
    if form.is_integer:
        pair, per_turn = b.lshr(index, I64(1)), I64(_count_turn_pairs(form))
        pairs = _load_pairs(e, at.group, form, b.udiv(pair, per_turn), b.urem(pair, per_turn), half)
        even, odd = (e.shuffle(pairs, pairs, range(first, 2 * LANES, 2)) for first in (0, 1))
        levels = b.sext(b.select(b.trunc(index, ir.IntType(1)), odd, even), INTS)
        zeros = _load_zeros(e, at, form, half) if form.zero is None else constant(INTS, form.zero)
        values = b.sitofp(b.sub(levels, zeros), FLOATS)
    elif form.block_scale:
        values = e.widen_fp8(e.load(_find_floats(e, at.group, plane_bytes, form, index, half), BYTES), "e4m3")
    else:
        return e.load_floats(_find_floats(e, at.group, plane_bytes, form, index, half), panel.element)
    scales = _load_scales(e, at, form, b.udiv(index, I64(GROUP // form.num_scales)), half)
    weights = b.fmul(b.fmul(values, constant(FLOATS, form.unit)), scales)
    return b.fsub(weights, _load_mins(e, at, form, half)) if form.has_mins else weights


@primitive(NOTHING, PointerType, PointerType, INT, INT, PointerType, INT, INT, INT, INT, INT)
def accumulate(
    e: IREmitter,
    sums: TypedPointer,
    x: TypedPointer,
    num_rows: ir.Value,
    group_rows: ir.Value,
    panel: TypedPointer,
    plane_bytes: ir.Value,
    block_groups: ir.Value,
    num_groups: ir.Value,
    lead: ir.Value,
    pace: ir.Value,
) -> None:
    """sums[row, output] += x[row] . panel[output], for at most `TARGET.tile_rows` rows.

    Each group of `x` has room for `group_rows` rows. Meanwhile each plane is prefetched, starting `lead` bytes past
    the panel's start and moving on by `pace` bytes for each of its lines of weights that is read.
    """
    operands = (sums.address, x.address, group_rows, panel.address, plane_bytes, block_groups, num_groups, lead, pace)
    done = e.b.append_basic_block()
    switch = e.b.switch(num_rows, done)
    for count in range(1, TARGET.tile_rows + 1):
        switch.add_case(count, case := e.b.append_basic_block())
        e.b.position_at_end(case)
        e.b.call(_define_tile(e.b.module, panel.element, count, operands), operands)
        e.b.branch(done)
    e.b.position_at_end(done)


def _plan_streaming(form: PanelFormat) -> tuple[int, int]:
    """How many bytes to prefetch ahead of a single row, and into which level of the cache.

    Floats need so little work that they are best read just in time. The choices for AVX-512 are the fastest on Zen 4,
    and the rest on Zen 3.
    """
    if TARGET.name == "avx512" and form.is_integer:
        return (4096, 1) if form.bits == 4 else (2048, 2)
    if TARGET.name == "avx512" and form.bits == 16:
        return 1024, 2
    return (12288, 2) if form.is_integer else (512, 1)


def _define_tile(module: ir.Module, element: Element, num_rows: int, operands: Sequence[ir.Value]) -> ir.Function:
    """A function of its own for each height, so that it has all the registers to itself."""
    name = f"tile_{element}_{num_rows}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(VOID, [operand.type for operand in operands]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        e = IREmitter(ir.IRBuilder(function.append_basic_block()))
        kind = IntegerMicrokernel if FORMATS[element].is_integer else FloatMicrokernel
        kind(e, element, num_rows, *function.args).emit()
        e.b.ret_void()
    return module.globals[name]


class Microkernel(ABC):
    """Emits passes over a panel: one if the registers hold the sums of all its outputs, or else one for each half."""

    def __init__(self, e: IREmitter, element: Element, num_rows: int, *operands: ir.Value) -> None:
        self.e, self.element, self.form, self.rows = e, element, FORMATS[element], range(num_rows)
        self.sums, self.x, self.group_rows, self.panel, self.plane_bytes = operands[:5]
        self.block_groups, self.num_groups, lead, self.pace = operands[5:]
        self.row_bytes = 4 * self.form.staged_words
        self.ahead = e.variable(e.at(self.panel, lead))
        self.num_vectors = 2 if 2 * num_rows <= TARGET.num_accumulators else 1  # of each row, in a pass

    def emit(self) -> None:
        with self.e.loop(2 // self.num_vectors) as first_half:
            self.emit_pass(first_half)

    @abstractmethod
    def emit_pass(self, first_half: ir.Value) -> None:
        """For `num_vectors` halves of the outputs, from this one on."""

    def find_sums(self, row: int, half: ir.Value) -> ir.Value:
        return self.e.at(self.e.at(self.sums, row * PANEL, 4), half, 4 * LANES)

    @contextmanager
    def each_group(self) -> Iterator[tuple[ir.Value, GroupAddress]]:
        """Loop over the groups of the rows and of the panel."""
        e, b, form = self.e, self.e.b, self.form
        count = self.block_groups if form.block_scale else self.num_groups  # without headers, all are one block
        with e.loop(b.udiv(self.num_groups, count) if form.block_scale else 1) as number, e.loop(count) as index:
            x = e.at(self.x, b.mul(b.add(b.mul(number, count), index), self.group_rows), self.row_bytes)
            yield x, _find_group(e, _find_block(e, self.panel, form, count, number), form, index)

    def broadcast(self, x: ir.Value, row: int, word: ir.Value, kind: ir.Type) -> ir.Value:
        return self.e.splat(self.e.load(self.e.at(self.e.at(x, word, 4), row, self.row_bytes), kind))

    def prefetch(self, num_inputs: int) -> None:
        """Keep pace with a pass that reads so many inputs' weights."""
        e, b, num_planes = self.e, self.e.b, self.form.num_planes
        num_bytes = num_inputs * self.num_vectors * LANES * self.form.bits // (8 * num_planes)  # of each plane
        stride = self.pace if num_bytes >= LINE else b.lshr(b.add(self.pace, I64(1)), I64(1))  # for half a line
        level = _plan_streaming(self.form)[1] if len(self.rows) == 1 else 2
        for _ in range(0, num_bytes, LINE):
            for plane in range(num_planes):
                e.prefetch(e.at(b.load(self.ahead), self.plane_bytes, plane), level)
            b.store(e.at(b.load(self.ahead), stride), self.ahead)


class FloatMicrokernel(Microkernel):
    """The sums stay in registers for a whole pass.

    A 32-bit word of bfloat16 weights is two outputs, which a shift and a mask widen. That is cheaper than widening
    them in order, so such a pass holds its even outputs first and its odd ones last.
    """

    def emit_pass(self, first_half: ir.Value) -> None:
        e, b, width = self.e, self.e.b, self.num_vectors * LANES
        order = [*range(0, width, 2), *range(1, width, 2)] if self.element == "bfloat16" else list(range(width))
        places = [self.find_sums(row, first_half) for row in self.rows]
        stored = [e.load(place, ir.VectorType(F32, width)) for place in places]
        sums = [[e.variable(part) for part in e.split(e.shuffle(x, x, order))] for x in stored]

        with self.each_group() as (x, at):
            halves = [b.add(first_half, I64(i)) for i in range(self.num_vectors)] if self.form.block_scale else []
            unit = constant(FLOATS, self.form.unit)
            scales = [b.fmul(_load_scales(e, at, self.form, I64(0), half), unit) for half in halves]
            with e.loop(GROUP // RUN) as run:
                self.prefetch(RUN)
                for i in (b.add(b.mul(run, I64(RUN)), I64(i)) for i in range(RUN)):
                    weights = self._load_weights(at.group, i, first_half, scales)
                    for row in self.rows:
                        value = self.broadcast(x, row, i, F32)
                        for total, weight in zip(sums[row], weights, strict=True):
                            b.store(e.fma(value, weight, b.load(total)), total)

        for place, parts in zip(places, sums, strict=True):
            e.store(place, e.shuffle(b.load(parts[0]), b.load(parts[-1]), map(order.index, range(width))))

    def _load_weights(
        self, group: ir.Value, index: ir.Value, first_half: ir.Value, scales: list[ir.Value]
    ) -> list[ir.Value]:
        e, b = self.e, self.e.b
        start = _find_floats(e, group, self.plane_bytes, self.form, index, first_half)
        if scales:
            codes = (e.load(e.at(start, half, LANES), BYTES) for half in range(self.num_vectors))
            return [b.fmul(e.widen_fp8(each, "e4m3"), scale) for each, scale in zip(codes, scales, strict=True)]
        if self.element != "bfloat16":
            size = LANES * self.form.bits // 8
            return [e.load_floats(e.at(start, half, size), self.element) for half in range(self.num_vectors)]
        words = e.load(start, kind := ir.VectorType(I32, self.num_vectors * LANES // 2))
        even, odd = b.shl(words, constant(kind, 16)), b.and_(words, constant(kind, -1 << 16))
        return [b.bitcast(part, FLOATS) for part in e.split(e.join([even, odd]))]


class IntegerMicrokernel(Microkernel):
    """A group's integer sums fill the registers, so each group's result is added to memory."""

    def emit_pass(self, first_half: ir.Value) -> None:
        e, b = self.e, self.e.b
        halves = [b.add(first_half, I64(i)) for i in range(self.num_vectors)]
        with self.each_group() as (x, at), e.loop(self.form.num_scales) as part:
            exact = self._sum_part(x, at, part, halves)
            for half, column in zip(halves, zip(*exact, strict=True), strict=True):
                scales = _load_scales(e, at, self.form, part, half)
                mins = _load_mins(e, at, self.form, half) if self.form.has_mins else None
                for row, total in enumerate(column):
                    place = self.find_sums(row, half)
                    scale = b.fmul(self.broadcast(x, row, I64(SCALE_WORD), F32), scales)
                    y = e.fma(b.sitofp(b.load(total), FLOATS), scale, e.load(place, FLOATS))
                    e.store(place, e.fma(self.broadcast(x, row, I64(OFFSET_WORD), F32), mins, y) if mins else y)

    def _sum_part(self, x: ir.Value, at: GroupAddress, part: ir.Value, halves: list[ir.Value]) -> list[list[ir.Value]]:
        """The sums of the inputs that share the group's scale number `part`: [row][half]."""
        e, b, form, word = self.e, self.e.b, self.form, self.e.b.add(part, I64(OFFSET_WORD))
        starts = [constant(INTS, 0) if form.zero == 0 else self.broadcast(x, row, word, I32) for row in self.rows]
        if form.zero is None:
            zeros = [_load_zeros(e, at, form, half) for half in halves]
            exact = [[e.variable(b.mul(start, zero)) for zero in zeros] for start in starts]
        else:
            exact = [[e.variable(start) for _ in halves] for start in starts]
        num_pairs = _count_turn_pairs(form)
        num_turns = GROUP // 2 // num_pairs // form.num_scales
        with e.loop(num_turns) as turn:
            self.prefetch(2 * num_pairs)
            number = b.add(b.mul(part, I64(num_turns)), turn)
            for index in map(I64, range(num_pairs)):
                pair = b.add(b.mul(number, I64(num_pairs)), index)
                weights = [_load_pairs(e, at.group, form, number, index, half) for half in halves]
                for row in self.rows:
                    values = b.bitcast(self.broadcast(x, row, pair, I32), PAIRS)
                    for total, weight in zip(exact[row], weights, strict=True):
                        b.store(b.add(b.load(total), _dot_pairs(e, values, weight)), total)
        return exact


# How a group of a panel is read; `packing` writes it.


def _find_block(e: IREmitter, panel: ir.Value, form: PanelFormat, block_groups: ir.Value, number: ir.Value) -> ir.Value:
    return e.at(e.at(panel, number, form.block_header_bytes), e.b.mul(number, block_groups), form.group_bytes)


def _find_group(e: IREmitter, block: ir.Value, form: PanelFormat, index: ir.Value) -> GroupAddress:
    return GroupAddress(e.at(e.at(block, form.block_header_bytes), index, form.group_bytes), block)


def _find_floats(
    e: IREmitter, group: ir.Value, plane_bytes: ir.Value, form: PanelFormat, index: ir.Value, half: ir.Value
) -> ir.Value:
    size, num_planes = form.bits // 8, I64(form.num_planes)
    plane = e.at(group, e.b.urem(index, num_planes), plane_bytes)
    return e.at(e.at(plane, e.b.udiv(index, num_planes), PANEL * size), half, LANES * size)


def _load_scales(e: IREmitter, at: GroupAddress, form: PanelFormat, part: ir.Value, half: ir.Value) -> ir.Value:
    """The group's scale number `part`, times its block's. A format has at least one of the two."""
    group = e.at(at.group, part, form.group_header_bytes // (form.num_scales + form.has_mins))
    headers = (group, form.group_scale), (at.block, form.block_scale)
    factors = [e.load_floats(e.at(start, half, LANES * BITS[kind] // 8), kind) for start, kind in headers if kind]
    return reduce(e.b.fmul, factors)


def _load_mins(e: IREmitter, at: GroupAddress, form: PanelFormat, half: ir.Value) -> ir.Value:
    """In both headers they follow the scales, and are stored like them."""
    return _load_scales(e, at._replace(block=e.at(at.block, form.block_header_bytes // 2)), form, I64(1), half)


def _load_zeros(e: IREmitter, at: GroupAddress, form: PanelFormat, half: ir.Value) -> ir.Value:
    return e.b.sext(e.load(e.at(e.at(at.block, form.block_header_bytes - PANEL), half, LANES), BYTES), INTS)


def _count_turn_pairs(form: PanelFormat) -> int:
    """The pairs of inputs in one turn of the innermost loop, which are those that share words."""
    return 2 if form.bits == 8 else len(BIT_FIELDS[form.bits])


def _load_pairs(
    e: IREmitter, group: ir.Value, form: PanelFormat, turn: ir.Value, index: ir.Value, half: ir.Value
) -> ir.Value:
    """The levels of a turn's pair `index`. If that is a constant, LLVM keeps only its own shifts and masks."""
    b, turn_bytes = e.b, _count_turn_pairs(form) * 2 * PANEL * form.bits // 8
    start = e.at(e.at(group, form.group_header_bytes), turn, turn_bytes)
    if form.bits == 8:
        return b.sext(e.load(e.at(e.at(start, index, 2 * PANEL), half, 2 * LANES), BYTE_PAIRS), PAIRS)

    def choose(values: Sequence[int]) -> ir.Value:
        return b.extract_element(ir.VectorType(I16, len(values))(list(values)), index)

    def spread(values: Sequence[int]) -> ir.Value:
        vector = e.splat(choose(values))
        return e.shuffle(vector, vector, range(2 * LANES))

    codes, filled = constant(PAIRS, 0), [0] * _count_turn_pairs(form)
    for pieces in zip_longest(*BIT_FIELDS[form.bits], fillvalue=(0, 0, 0)):
        words, firsts, sizes = zip(*pieces, strict=True)
        if isinstance(index, ir.Constant) and not sizes[index.constant]:  # which would only cost time to compile
            break
        stored = e.load(e.at(e.at(start, b.zext(choose(words), I64), 4 * PANEL), half, 4 * LANES), PAIRS)
        piece = b.and_(b.lshr(stored, spread(firsts)), spread([(1 << size) - 1 for size in sizes]))
        codes, filled = b.or_(codes, b.shl(piece, spread(filled))), list(map(add, filled, sizes))
    return _look_up_levels(e, codes, form.levels) if form.levels else codes


def _look_up_levels(e: IREmitter, codes: ir.Value, table: tuple[int, ...]) -> ir.Value:
    """On x86 byte by byte, which leaves each code's upper byte zero because the first level is."""
    if TARGET.name == "neon":  # as a line with bends
        levels, slopes = constant(PAIRS, 0), [0, *(high - low for low, high in pairwise(table) if high > low)]
        for bend, change in enumerate(after - before for before, after in pairwise(slopes)):
            past = e.call(f"llvm.usub.sat.v{PAIRS.count}i16", PAIRS, codes, constant(PAIRS, bend))
            levels = e.b.add(levels, e.b.mul(past, constant(PAIRS, change)))
        return levels
    name, width = ("llvm.x86.avx512.pshuf.b.512", 64) if TARGET.name == "avx512" else ("llvm.x86.avx2.pshuf.b", 32)
    kind, octets = ir.VectorType(I8, width), e.b.bitcast(codes, ir.VectorType(I8, 4 * LANES))
    parts = (e.shuffle(octets, octets, range(first, first + width)) for first in range(0, 4 * LANES, width))
    repeated = kind(list(table) * (width // len(table)))
    return e.b.bitcast(e.join([e.call(name, kind, repeated, part) for part in parts]), PAIRS)


def _dot_pairs(e: IREmitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """x[2i] * y[2i] + x[2i + 1] * y[2i + 1]. Where there is VNNI, LLVM fuses this with the addition that follows."""
    if TARGET.name == "avx512":
        return e.call("llvm.x86.avx512.pmaddw.d.512", INTS, x, y)
    if TARGET.name == "avx2":
        halves = [[e.shuffle(z, z, range(first, first + LANES)) for z in (x, y)] for first in (0, LANES)]
        low, high = (e.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, LANES // 2), *half) for half in halves)
        return e.shuffle(low, high, range(LANES))
    even, odd = ([e.b.sext(e.shuffle(z, z, range(first, 2 * LANES, 2)), INTS) for z in (x, y)] for first in (0, 1))
    return e.b.add(e.b.mul(*even), e.b.mul(*odd))
