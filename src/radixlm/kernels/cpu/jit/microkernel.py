"""The microkernel of matmuls and attention: a few rows times one panel, with the accumulators in registers.

Rows are staged as [group][row][word]. For float weights a row's group is its 32 floats, and every output is one chain
of fused multiply-adds in the order of the inputs. FP8 weights are scaled as they are widened, and then count as floats.

For integer weights, a group's products are summed exactly, in integers, and then scaled into that chain. A group of a
row is staged as:

    packs      its 32 inputs, rounded to integers of 16 or 8 bits
    scale      of those integers
    offsets    for each of the weights' scales, what its sums start from: minus the inputs' sum times the weights' zero.
               With `_has_short_sums` it is two, of the packs' first and second halves. Absent if the zero is 0
    total      minus the inputs' sum as a float, for weights with minimums
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from llvmlite import ir

from radixlm.kernels.cpu.arguments import GROUP, LANES, LINE, PANEL, Element, Panels
from radixlm.kernels.cpu.formats import FORMATS, PanelFormat
from radixlm.kernels.cpu.jit.emitter import BYTES, F32, FLOATS, I16, I32, I64, INTS, VOID, IREmitter, constant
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
from radixlm.kernels.cpu.jit.panels import (
    PAIRS,
    QUADS,
    GroupAddress,
    find_block,
    find_floats,
    find_group,
    load_mins,
    load_packs,
    load_scales,
    load_zeros,
)
from radixlm.kernels.cpu.target import TARGET

RUN = 4  # inputs in one turn of the innermost loop, for float weights; a whole number for each plane
STREAMED_ROWS = 3  # up to so many are bound by memory
HEADER_LEAD = 512  # bytes by which the blocks' headers are prefetched


@primitive(INT, PointerType)
def plane_group_bytes(e: IREmitter, panels: TypedPointer) -> ir.Value:
    """The bytes that a group adds to each plane, on average."""
    form = FORMATS[panels.element]
    return I64(form.group_bytes // form.num_planes)


@primitive(INT, PointerType)
def streaming_lead(e: IREmitter, panels: TypedPointer) -> ir.Value:
    return I64(_plan_streaming(FORMATS[panels.element])[0])


@primitive(INT, PointerType)
def staged_words(e: IREmitter, panels: TypedPointer) -> ir.Value:
    return I64(FORMATS[panels.element].staged_words)


@jit
def multiply_tile(
    sums: Pointer, x: Pointer, num_rows: int, group_rows: int, panels: Panels, index: int, num_groups: int,
    tile: int, num_tiles: int,
) -> None:  # fmt: skip
    """sums = x . panel `index`, for one of the `num_tiles` tiles of rows that meet this panel in turn.

    The thread's next panel follows in memory. Each tile fetches a share of it, which keeps the bus evenly busy. A few
    rows alone read the weights so fast that they are fetched only a little ahead.
    """
    start, panel_bytes = panels.start, num_groups * plane_group_bytes(panels.start)
    share, is_streamed = panel_bytes // num_tiles, num_tiles == 1 and num_rows <= STREAMED_ROWS
    ahead = index * panel_bytes + (streaming_lead(start) if is_streamed else panel_bytes) + tile * share
    fill(sums, 0.0, num_rows * PANEL)
    _run_tile(
        sums, x, num_rows, group_rows, start, panels.plane_bytes, panels.block_groups, index, num_groups, ahead, share
    )


@jit
def accumulate(sums: Pointer, x: Pointer, num_rows: int, group_rows: int, panel: Pointer, num_groups: int) -> None:
    """sums += x . panel, for a panel of float32 that is in the cache."""
    _run_tile(sums, x, num_rows, group_rows, panel, 0, 1, 0, num_groups, 0, 0)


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
    limit, lane, word = 2 ** (form.input_bits - 1) - 1, ir.IntType(form.input_bits), GROUP // form.pack_inputs
    integers = [e.round(b.fmul(x, e.splat(b.fdiv(F32(limit), largest)))) for x in (low, high)]
    e.store(out, b.trunc(e.join(integers), ir.VectorType(lane, GROUP)))
    e.store(e.at(out, word, 4), b.fmul(largest, F32(form.unit / limit)))
    parts = integers if form.num_scales == 2 else [b.add(*integers)]
    for index, x in enumerate(parts if form.center != 0 else []):
        place, x = e.at(out, word + 1 + index, 4), b.mul(x, constant(INTS, -(form.center or 1)))
        if not _has_short_sums(form):
            e.store(place, e.reduce(x, b.add))
            continue
        for half in range(2):
            members = [i for i in range(LANES) if i // 2 % 2 == half]
            e.store(e.at(place, half, 2), b.trunc(e.reduce(e.shuffle(x, x, members), b.add), I16))
    if form.has_mins:
        total = b.sitofp(e.reduce(b.add(*integers), b.add), F32)
        e.store(e.at(out, form.staged_words - 1, 4), b.fmul(total, b.fmul(largest, F32(-1 / limit))))


@primitive(NOTHING, PointerType, PointerType, INT, INT, PointerType, *[INT] * 6)
def _run_tile(
    e: IREmitter,
    sums: TypedPointer,
    x: TypedPointer,
    num_rows: ir.Value,
    group_rows: ir.Value,
    start: TypedPointer,
    plane_bytes: ir.Value,
    block_groups: ir.Value,
    index: ir.Value,
    num_groups: ir.Value,
    ahead: ir.Value,
    span: ir.Value,
) -> None:
    """sums[row, output] += x[row] . panel `index`[output], for at most `TARGET.tile_rows` rows.

    Each group of `x` has room for `group_rows` rows. Meanwhile `span` bytes of each plane are prefetched at an even
    pace, from its byte `ahead` on.
    """
    panel = (start.address, plane_bytes, block_groups, index, num_groups)
    operands = (sums.address, x.address, group_rows, *panel, ahead, span)
    done = e.b.append_basic_block()
    switch = e.b.switch(num_rows, done)
    for count in range(1, TARGET.tile_rows + 1):
        switch.add_case(count, case := e.b.append_basic_block())
        e.b.position_at_end(case)
        e.b.call(_define_tile(e.b.module, start.element, count, operands), operands)
        e.b.branch(done)
    e.b.position_at_end(done)


def _has_short_sums(form: PanelFormat) -> bool:
    """Whether an output has two integer sums of 16 bits. They may wrap on the way, but their final values fit."""
    return form.input_bits == 8 and not TARGET.has_vnni


def _plan_streaming(form: PanelFormat) -> tuple[int, int]:
    """How many bytes to prefetch ahead of a few rows, and into which level of the cache.

    Weights are best read just in time. The choice for AVX-512 is the fastest on Zen 4, and the rest on Zen 3.
    """
    if TARGET.name == "avx512" and form.bits == 16:
        return 1024, 2
    return 1024 if form.bits < 16 else 512, 1


def _define_tile(module: ir.Module, element: Element, num_rows: int, operands: Sequence[ir.Value]) -> ir.Function:
    """A function of its own for each height, so that it has all the registers to itself."""
    name = f"tile_{element}_{num_rows}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(VOID, [operand.type for operand in operands]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.alignstack = LINE  # a spilled vector that straddles two lines can halve the speed
        e = IREmitter(ir.IRBuilder(function.append_basic_block()))
        kind = IntegerMicrokernel if FORMATS[element].is_integer else FloatMicrokernel
        kind(e, element, num_rows, *function.args).emit()
        e.b.ret_void()
    return module.globals[name]


class Microkernel(ABC):
    """Emits passes over a panel: one if the registers hold the sums of all its outputs, or else one for each half."""

    def __init__(self, e: IREmitter, element: Element, num_rows: int, *operands: ir.Value) -> None:
        self.e, self.element, self.form, self.rows = e, element, FORMATS[element], range(num_rows)
        self.sums, self.x, self.group_rows, self.start, self.plane_bytes = operands[:5]
        self.block_groups, self.index, self.num_groups, ahead, span = operands[5:]
        self.row_bytes = 4 * self.form.staged_words
        self.num_vectors = 2 if 2 * num_rows <= TARGET.num_accumulators else 1  # of each row, in a pass
        self.ahead = e.variable(e.at(self.start, ahead))
        count = e.b.mul(self.num_groups, I64(2 // self.num_vectors * GROUP // self.run * self.num_prefetches))
        self.pace = e.b.udiv(e.b.add(span, e.b.sub(count, I64(1))), count)

    @property
    def run(self) -> int:
        """The inputs from one call of `prefetch` to the next."""
        return GROUP if self.form.bits < 16 else RUN

    @property
    def num_prefetches(self) -> int:
        """In each plane for such a run: at least one for each line that a pass reads."""
        return -(-self.form.group_bytes * self.run * self.num_vectors // (2 * GROUP * self.form.num_planes * LINE))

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
        b.assume(b.icmp_signed(">", count, I64(0)))
        num_blocks = b.udiv(self.num_groups, count) if form.block_scale else I64(1)
        with e.loop(num_blocks) as number:
            block = find_block(e, self.start, self.plane_bytes, form, b.add(b.mul(self.index, num_blocks), number))
            for offset in range(0, form.block_header_bytes, LINE):
                e.prefetch(e.at(block, offset + HEADER_LEAD), 1)
            with e.loop(count) as within:
                group = b.add(b.mul(number, count), within)
                x, place = b.mul(group, self.group_rows), b.add(b.mul(self.index, self.num_groups), group)
                if self.run == GROUP:
                    self.prefetch()
                at = GroupAddress(find_group(e, self.start, self.plane_bytes, form, place), block)
                yield e.at(self.x, x, self.row_bytes), at

    def broadcast(self, x: ir.Value, row: int, word: ir.Value, kind: ir.Type) -> ir.Value:
        return self.e.splat(self.e.load(self.e.at(self.e.at(x, word, 4), row, self.row_bytes), kind))

    def prefetch(self) -> None:
        e, b = self.e, self.e.b
        level = _plan_streaming(self.form)[1] if len(self.rows) <= STREAMED_ROWS else 2
        for _ in range(self.num_prefetches):
            for plane in range(self.form.num_planes):
                e.prefetch(e.at(b.load(self.ahead), self.plane_bytes, plane), level)
            b.store(e.at(b.load(self.ahead), self.pace), self.ahead)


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
            scales = [b.fmul(load_scales(e, at, self.form, I64(0), half), unit) for half in halves]
            with e.loop(GROUP // RUN) as run:
                if self.run == RUN:
                    self.prefetch()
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
        start = find_floats(e, group, self.plane_bytes, self.form, index, first_half)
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
        e, b, form = self.e, self.e.b, self.form
        halves = [b.add(first_half, I64(i)) for i in range(self.num_vectors)]
        with self.each_group() as (x, at), e.loop(form.num_scales) as part:
            exact = self._sum_part(x, at, part, halves)
            for half, column in zip(halves, zip(*exact, strict=True), strict=True):
                scales = load_scales(e, at, form, part, half)
                mins = load_mins(e, at, form, half) if form.has_mins else None
                if mins and form.center:
                    mins = e.fma(scales, constant(FLOATS, -form.center), mins)
                for row, slot in enumerate(column):
                    place, total = self.find_sums(row, half), b.load(slot)
                    total = _dot_shorts(e, total, constant(PAIRS, 1)) if _has_short_sums(form) else total
                    scale = b.fmul(self.broadcast(x, row, I64(GROUP // form.pack_inputs), F32), scales)
                    y = e.fma(b.sitofp(total, FLOATS), scale, e.load(place, FLOATS))
                    y = e.fma(self.broadcast(x, row, I64(form.staged_words - 1), F32), mins, y) if mins else y
                    e.store(place, y)

    def _sum_part(self, x: ir.Value, at: GroupAddress, part: ir.Value, halves: list[ir.Value]) -> list[list[ir.Value]]:
        """The sums of the inputs that share the group's scale number `part`: [row][half]."""
        e, b, form = self.e, self.e.b, self.form
        word, kind = GROUP // form.pack_inputs + 1, PAIRS if _has_short_sums(form) else INTS
        starts = [
            constant(INTS, 0) if form.center == 0 else self.broadcast(x, row, b.add(part, I64(word)), I32)
            for row in self.rows
        ]
        if form.zero is None:
            zeros = [load_zeros(e, at, form, half) for half in halves]
            exact = [[e.variable(b.mul(start, zero)) for zero in zeros] for start in starts]
        else:
            exact = [[e.variable(b.bitcast(start, kind)) for _ in halves] for start in starts]
        num_turns = GROUP // form.pack_inputs // form.turn_packs // form.num_scales
        unrolled = num_turns if form.input_bits == 8 else 1  # which saves the first addition
        with e.loop(num_turns // unrolled) as step:
            for turn, index in product(range(unrolled), map(I64, range(form.turn_packs))):
                number = b.add(b.add(b.mul(part, I64(num_turns)), step), I64(turn))
                pack = b.add(b.mul(number, I64(form.turn_packs)), index)
                weights = [load_packs(e, at.group, form, number, index, half) for half in halves]
                for row in self.rows:
                    values = b.bitcast(self.broadcast(x, row, pack, I32), PAIRS)
                    for total, weight in zip(exact[row], weights, strict=True):
                        b.store(e.pin(_add_products(e, form, b.load(total), weight, values)), total)
        return exact


def _add_products(e: IREmitter, form: PanelFormat, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    if form.input_bits == 16:
        return e.b.add(total, _dot_shorts(e, weights, inputs))
    if _has_short_sums(form):
        return e.b.add(total, _dot_bytes(e, weights, inputs))
    return e.call("llvm.x86.avx512.vpdpbusd.512", INTS, total, *(e.b.bitcast(x, INTS) for x in (weights, inputs)))


def _dot_shorts(e: IREmitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """x[2i] * y[2i] + x[2i + 1] * y[2i + 1]. Where there is VNNI, LLVM fuses this with the addition that follows."""
    if TARGET.name != "neon":
        return _call_x86(e, "avx512.pmaddw.d.512" if TARGET.name == "avx512" else "avx2.pmadd.wd", I32, x, y)
    return _add_neighbours(e, *(e.b.sext(z, ir.VectorType(I32, PAIRS.count)) for z in (x, y)))


def _dot_bytes(e: IREmitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """The same for the bytes of its operands. Those of `x` are below 64."""
    x, y = (e.b.bitcast(z, QUADS) for z in (x, y))
    if TARGET.name != "neon":
        return _call_x86(e, "avx512.pmaddubs.w.512" if TARGET.name == "avx512" else "avx2.pmadd.ub.sw", I16, x, y)
    return _add_neighbours(e, *(e.b.sext(z, ir.VectorType(I16, QUADS.count)) for z in (x, y)))


def _add_neighbours(e: IREmitter, x: ir.Value, y: ir.Value) -> ir.Value:
    even, odd = ([e.shuffle(z, z, range(first, z.type.count, 2)) for z in (x, y)] for first in (0, 1))
    return e.b.add(e.b.mul(*even), e.b.mul(*odd))


def _call_x86(e: IREmitter, name: str, lane: ir.Type, x: ir.Value, y: ir.Value) -> ir.Value:
    """An instruction that makes one lane of two, once for each register."""
    operands = zip(e.split_registers(x), e.split_registers(y), strict=True)
    return e.join([e.call(f"llvm.x86.{name}", ir.VectorType(lane, a.type.count // 2), a, b) for a, b in operands])
