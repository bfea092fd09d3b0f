"""What a consumer of `matmul_hopper.py` does with a tile's sums, which are a tuple of parts, each [ROWS, column]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radixlm.kernels.cuda.common import activate, is_last
from radixlm.kernels.cuda.dequantize import FP8_MAX, split_scales
from radixlm.kernels.cuda.matmul_hopper_tiles import find_expert_start, find_rows, index_scale, row_layout
from radixlm.kernels.cuda.w8a8 import INPUT_GROUP

ROWS = gl.constexpr(64)  # of one consumer


@gluon.jit
def add_splits(parts, work, splits, item, first_row, CONSUMER: gl.constexpr, BLOCK_M: gl.constexpr):
    """Split-K: the sum of all of a tile's items, if this is the last of them to finish; and whether it is."""
    num_rows, _, _, num_whole, num_splits, _, _, _ = work
    partials, counters = splits
    LAYOUT: gl.constexpr = parts[0].type.layout
    WIDTH: gl.constexpr = parts[0].shape[1]
    SIZE: gl.constexpr = BLOCK_M * WIDTH * len(parts)
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    at = CONSUMER * ROWS * WIDTH + row * 8 + (column // 8 * (ROWS * 8) + column % 8)[None, :]  # a warp's are adjacent
    inside, tile = first_row + row < num_rows, (item - num_whole) // num_splits
    for index in gl.static_range(len(parts)):
        gl.store(partials + ((item - num_whole) * SIZE + at) + index * BLOCK_M * WIDTH, parts[index], inside)
    finishes = is_last(counters + 2 * tile + CONSUMER, num_splits)

    TOGETHER: gl.constexpr = 256 // (WIDTH * len(parts))  # as many items' loads in flight as the registers hold
    parts, end = (gl.zeros_like(parts[0]),) * len(parts), (tile + finishes.to(gl.int32)) * num_splits
    for first in range(tile * num_splits, end, TOGETHER):
        sums = ()
        for index in gl.static_range(len(parts)):
            y = parts[index]
            for split in gl.static_range(TOGETHER):
                source = partials + (first * SIZE + at) + (split * SIZE + index * BLOCK_M * WIDTH)
                y += gl.load(source, inside & (first + split < end), other=0.0, cache_modifier=".cg")
            sums += (y,)
        parts = sums
    return parts, finishes


@gluon.jit
def scale_by_row(parts, work, row_scales, first_row, first_output, GATE: gl.constexpr, PAIRS_PER_ROW: gl.constexpr):
    """For operands with one scale for each row."""
    x_scales, scales, height = row_scales
    LAYOUT: gl.constexpr = parts[0].type.layout
    WIDTH: gl.constexpr = parts[0].shape[1]
    COUNT: gl.constexpr = len(parts) if GATE is None else len(parts) // 2
    rows = find_rows(work, first_row, ROWS, gl.SliceLayout(1, LAYOUT))
    of_rows, scaled = gl.load(x_scales + rows // PAIRS_PER_ROW, rows >= 0)[:, None], ()
    top = find_expert_start(work, first_row) + first_output + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    for index in gl.static_range(len(parts)):
        row = top + index % COUNT * WIDTH + index // COUNT * (height // 2)
        of_outputs = gl.load(scales + row, row < height)
        if of_outputs.dtype.is_int():
            of_outputs = split_scales(of_outputs, "sint8")[0]
        scaled += (parts[index] * of_rows * of_outputs[None, :],)
    return scaled


@gluon.jit
def _activate(x, KIND: gl.constexpr):
    """`activate` with the hardware's tanh, which is good to 11 bits and takes a quarter of the instructions."""
    if KIND == "silu" or KIND == "gelu_tanh":
        angle = 0.5 * x if KIND == "silu" else x * (0.7978845608028654 + 0.035677408136300125 * x * x)
        tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [angle], gl.float32, True, 1)
        return gl.fma(0.5 * x, tanh, 0.5 * x)
    else:
        return activate(x, KIND)


@gluon.jit
def _add_bias(y, bias, offset, first_output, num_outputs):
    if bias is not None:
        column = first_output + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
        y += gl.load(bias + offset + column, column < num_outputs, other=0.0).to(gl.float32)[None, :]
    return y


@gluon.jit
def _quantize(parts, work, out_scales, first_row, first_output):
    """Store the scales of the parts as inputs of a block-FP8 matrix, and divide the parts by them."""
    gl.static_assert(2 * parts[0].shape[1] == INPUT_GROUP and len(parts) % 2 == 0)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, parts[0].type.layout)
    rows, num_groups, scaled = find_rows(work, first_row, ROWS, BY_ROW), work[1] // INPUT_GROUP, ()
    for index in gl.static_range(0, len(parts), 2):
        largest = gl.max(gl.maximum(gl.abs(parts[index]), gl.abs(parts[index + 1])), 1)
        scale, group = gl.maximum(largest, 1e-20) / FP8_MAX, first_output // INPUT_GROUP + index // 2
        gl.store(out_scales + index_scale(work, rows, group, num_groups), scale, (rows >= 0) & (group < num_groups))
        scaled += (parts[index] * (1 / scale)[:, None], parts[index + 1] * (1 / scale)[:, None])
    return scaled


@gluon.jit
def finish(
    parts, work, results, first_row, first_output, GATE: gl.constexpr, ACTIVATION: gl.constexpr, ADD: gl.constexpr
):  # fmt: skip
    """Apply the bias and the gate or activation, and store the result. With `out_scales`, it is quantized."""
    bias, out, out_scales = results
    num_outputs = work[1]
    WIDTH: gl.constexpr = parts[0].shape[1]
    COUNT: gl.constexpr = len(parts) if GATE is None else len(parts) // 2
    STORE: gl.constexpr = row_layout(WIDTH, 8, 4)
    rows, outputs = find_rows(work, first_row, ROWS, gl.SliceLayout(1, STORE))[:, None], ()
    for index in gl.static_range(COUNT):
        y = _add_bias(parts[index], bias, 0, first_output + index * WIDTH, num_outputs)
        if GATE is not None:
            other = _add_bias(parts[COUNT + index], bias, num_outputs, first_output + index * WIDTH, num_outputs)
            y = _activate(y, GATE) * other
        if ACTIVATION is not None:
            y = _activate(y, ACTIVATION)
        outputs += (y,)
    if out_scales is not None:
        outputs = _quantize(outputs, work, out_scales, first_row, first_output)
    for index in gl.static_range(COUNT):
        column = gl.multiple_of(first_output, WIDTH) + index * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, STORE))
        target = out + rows.to(gl.int64) * num_outputs + column[None, :]
        y = gl.convert_layout(outputs[index].to(out.dtype.element_ty), STORE)
        inside = (rows >= 0) & (column < num_outputs)[None, :]
        if ADD:  # nothing else adds to it, but unlike a load this leaves nothing to wait for
            gl.atomic_add(target, y, inside, sem="relaxed")
        else:
            gl.store(target, y, inside)
