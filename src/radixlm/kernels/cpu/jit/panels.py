"""Emits the loads of a packed matrix's weights and scales. `formats` has the layouts, and `packing` writes them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise, zip_longest
from operator import add
from typing import NamedTuple

from llvmlite import ir

from radixlm.kernels.cpu.arguments import BITS, GROUP, LANES, PANEL
from radixlm.kernels.cpu.formats import BIT_FIELDS, FORMATS, PanelFormat
from radixlm.kernels.cpu.jit.emitter import BYTES, FLOATS, I8, I16, I32, I64, INTS, IREmitter, constant
from radixlm.kernels.cpu.jit.language import INT, VECTOR, PointerType, TypedPointer, primitive
from radixlm.kernels.cpu.target import TARGET

PAIRS, QUADS = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)  # a pack for each of 16 outputs


class GroupAddress(NamedTuple):
    """Where a group of a panel begins, and where its block's header does."""

    group: ir.Value
    block: ir.Value


@primitive(VECTOR, PointerType, INT, INT, INT, INT)
def load_weights(
    e: IREmitter, start: TypedPointer, plane_bytes: ir.Value, block_groups: ir.Value, column: ir.Value, half: ir.Value
) -> ir.Value:
    """The weights of one input, for one half of a panel's outputs. `column` is counted through all the panels."""
    b, form = e.b, FORMATS[start.element]
    number, index = b.udiv(column, I64(GROUP)), b.urem(column, I64(GROUP))
    block = find_block(e, start.address, plane_bytes, form, b.udiv(number, block_groups))
    at = GroupAddress(find_group(e, start.address, plane_bytes, form, number), block)
    if form.is_integer:
        pack, per_turn = b.udiv(index, I64(form.pack_inputs)), I64(form.turn_packs)
        packs = b.bitcast(load_packs(e, at.group, form, b.udiv(pack, per_turn), b.urem(pack, per_turn), half), INTS)
        above = b.mul(b.trunc(b.urem(b.not_(index), I64(form.pack_inputs)), I32), I32(form.input_bits))
        levels = b.ashr(b.shl(packs, e.splat(above)), constant(INTS, 32 - form.input_bits))
        zeros = load_zeros(e, at, form, half) if form.zero is None else constant(INTS, form.zero)
        values = b.sitofp(b.sub(levels, zeros), FLOATS)
    elif form.block_scale:
        values = e.widen_fp8(e.load(find_floats(e, at.group, plane_bytes, form, index, half), BYTES), "e4m3")
    else:
        return e.load_floats(find_floats(e, at.group, plane_bytes, form, index, half), start.element)
    scales = load_scales(e, at, form, b.udiv(index, I64(GROUP // form.num_scales)), half)
    weights = b.fmul(b.fmul(values, constant(FLOATS, form.unit)), scales)
    return b.fsub(weights, load_mins(e, at, form, half)) if form.has_mins else weights


def find_block(e: IREmitter, start: ir.Value, plane_bytes: ir.Value, form: PanelFormat, number: ir.Value) -> ir.Value:
    """The header of a block. Blocks, like groups, are counted through all the panels."""
    return e.at(e.at(start, plane_bytes, form.num_planes), number, form.block_header_bytes)


def find_group(e: IREmitter, start: ir.Value, plane_bytes: ir.Value, form: PanelFormat, number: ir.Value) -> ir.Value:
    if form.bits >= 16:
        return e.at(start, number, form.group_bytes // form.num_planes)
    turn, plane = e.b.udiv(number, I64(form.num_planes)), e.b.urem(number, I64(form.num_planes))
    return e.at(e.at(start, plane, plane_bytes), turn, form.group_bytes)


def find_floats(
    e: IREmitter, group: ir.Value, plane_bytes: ir.Value, form: PanelFormat, index: ir.Value, half: ir.Value
) -> ir.Value:
    size, num_planes = form.bits // 8, I64(form.num_planes if form.bits == 16 else 1)
    plane = e.at(group, e.b.urem(index, num_planes), plane_bytes)
    return e.at(e.at(plane, e.b.udiv(index, num_planes), PANEL * size), half, LANES * size)


def load_scales(e: IREmitter, at: GroupAddress, form: PanelFormat, part: ir.Value, half: ir.Value) -> ir.Value:
    """The group's scale number `part`, times its block's. A format has at least one of the two."""
    group = e.at(at.group, part, form.group_header_bytes // (form.num_scales + form.has_mins))
    headers = (group, form.group_scale), (at.block, form.block_scale)
    factors = [e.load_floats(e.at(start, half, LANES * BITS[kind] // 8), kind) for start, kind in headers if kind]
    return reduce(e.b.fmul, factors)


def load_mins(e: IREmitter, at: GroupAddress, form: PanelFormat, half: ir.Value) -> ir.Value:
    """In both headers they follow the scales, and are stored like them."""
    return load_scales(e, at._replace(block=e.at(at.block, form.block_header_bytes // 2)), form, I64(1), half)


def load_zeros(e: IREmitter, at: GroupAddress, form: PanelFormat, half: ir.Value) -> ir.Value:
    return e.b.sext(e.load(e.at(e.at(at.block, form.block_header_bytes - PANEL), half, LANES), BYTES), INTS)


def load_packs(
    e: IREmitter, group: ir.Value, form: PanelFormat, turn: ir.Value, index: ir.Value, half: ir.Value
) -> ir.Value:
    """The levels of a turn's pack `index`. If that is a constant, LLVM keeps only its own shifts and masks."""
    b, turn_bytes = e.b, form.turn_packs * form.pack_inputs * PANEL * form.bits // 8
    start = e.at(e.at(group, form.group_header_bytes), turn, turn_bytes)
    if form.bits == 8:
        return b.sext(e.load(e.at(e.at(start, index, 2 * PANEL), half, 2 * LANES), ir.VectorType(I8, 2 * LANES)), PAIRS)

    def choose(values: Sequence[int]) -> ir.Value:
        return b.extract_element(ir.VectorType(I16, len(values))(list(values)), index)

    def spread(values: Sequence[int]) -> ir.Value:
        vector = e.splat(choose(values))
        return e.shuffle(vector, vector, range(2 * LANES))

    codes, filled = constant(PAIRS, 0), [0] * form.turn_packs
    lanes = 0x0101 if form.input_bits == 8 else 1  # x86 cannot shift bytes, so two are shifted and masked together
    for pieces in zip_longest(*BIT_FIELDS[form.input_bits, form.bits], fillvalue=(0, 0, 0)):
        words, firsts, sizes = zip(*pieces, strict=True)
        if isinstance(index, ir.Constant) and not sizes[index.constant]:  # which would only cost time to compile
            break
        stored = e.load(e.at(e.at(start, b.zext(choose(words), I64), 4 * PANEL), half, 4 * LANES), PAIRS)
        piece = b.and_(b.lshr(stored, spread(firsts)), spread([((1 << size) - 1) * lanes for size in sizes]))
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
    name = "llvm.x86.avx512.pshuf.b.512" if TARGET.name == "avx512" else "llvm.x86.avx2.pshuf.b"
    parts = e.split_registers(e.b.bitcast(codes, QUADS))
    repeated = parts[0].type(list(table) * (parts[0].type.count // len(table)))
    return e.b.bitcast(e.join([e.call(name, part.type, repeated, part) for part in parts]), PAIRS)
