"""The product of 4-bit weights (`w4a16_layout.py`) and one row, in Gluon.

A program takes a few strips, and its warps share out their chunks. Codes go from global memory to registers, and each
word is multiplied by one mma.sync. Its second operand has 8 columns, which here hold the eight runs of 8 inputs in a
chunk, so a lane loads one pair of inputs for each chunk. Word j of a chunk has its own sums, of which only columns
2 j and 2 j + 1 count. They are in the lanes with w = j.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radixlm.kernels.cuda.common import activate, release_next, wait_for_inputs
from radixlm.kernels.cuda.w4a16_hopper import apply_gate, count_scale_words, dequantize, find_rows, split_record


@gluon.constexpr_function
def _layout(count, num_warps):
    """Of [strip, thread, count]."""
    return gl.BlockedLayout([1, 1, count], [1, 32, 1], [1, num_warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _write_product(dtype):
    name = "bf16" if dtype == gl.bfloat16 else "f16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};"


@gluon.jit
def _count(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """The indices along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def _load(
    rows, first, COUNT: gl.constexpr, PER_CHUNK: gl.constexpr, INPUTS: gl.constexpr, UNROLL: gl.constexpr,
    EVERY: gl.constexpr = 1, SHARED_BY: gl.constexpr = 1,
):  # fmt: skip
    """COUNT elements for each lane, from every EVERY-th of a warp's chunks. SHARED_BY lanes get the same ones."""
    LAYOUT: gl.constexpr = _layout(COUNT, gl.num_warps())
    POLICY: gl.constexpr = "evict_first" if rows.dtype.element_ty.is_int32() else ""
    thread = _count(32 * gl.num_warps(), 1, LAYOUT)
    chunk = first + thread // 32 * UNROLL
    at = gl.convert_layout(rows, LAYOUT, assert_trivial=True) + (chunk * PER_CHUNK + thread % 32 // SHARED_BY * COUNT)
    at = gl.max_contiguous(gl.multiple_of(at + _count(COUNT, 2, LAYOUT), (16, 16, 16)), (1, 1, COUNT))
    loaded = ()
    for index in gl.static_range(0, UNROLL, EVERY):
        if INPUTS // 64 % (UNROLL * gl.num_warps()):
            loaded += (gl.load(at + index * PER_CHUNK, chunk + index < INPUTS // 64, 0, eviction_policy=POLICY),)
        else:
            loaded += (gl.load(at + index * PER_CHUNK, eviction_policy=POLICY),)
    return loaded


@gluon.jit
def _load_weights(weight, scales, strips, first, INPUTS: gl.constexpr, KIND: gl.constexpr, UNROLL: gl.constexpr):
    codes = _load(weight + strips * (2 * INPUTS), first, 4, 128, INPUTS, UNROLL)
    return codes, _load(
        scales + strips * count_scale_words(KIND, INPUTS), first, 1 if KIND == "fp4" else 2,
        count_scale_words(KIND, 128) // 2, INPUTS, UNROLL, 2 if KIND == "int4" else 1, 4,
    )  # fmt: skip


@gluon.jit
def _spread(values, LAYOUT: gl.constexpr):
    return gl.convert_layout(values, gl.SliceLayout(2, LAYOUT), assert_trivial=True)[:, :, None]


@gluon.jit
def _normalize(pair, inverse_rms, gains, DTYPE: gl.constexpr):
    """For two inputs in one register. Both are converted back by one instruction."""
    first, second = gl.split(gains * inverse_rms)
    pair = gl.convert_layout(pair, first.type.layout, assert_trivial=True)
    first *= pair.to(gl.uint16).to(DTYPE, bitcast=True)
    second *= (pair >> 16).to(gl.uint16).to(DTYPE, bitcast=True)
    CODE: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [first, second], gl.uint32, True, 1)


@gluon.jit
def _find_inverse_rms(x, eps, INPUTS: gl.constexpr):
    BLOCK: gl.constexpr = 256 * gl.num_warps()
    k = gl.arange(0, BLOCK, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))
    squares = gl.zeros_like(k, dtype=gl.float32)
    for first in gl.static_range(0, INPUTS, BLOCK):
        v = gl.load(x + first + k, first + k < INPUTS, 0.0).to(gl.float32)
        squares += v * v
    return gl.rsqrt(gl.sum(squares) / INPUTS + eps)


@gluon.jit
def strip_matvec(
    x, weight, scales, factors, bias, out, gain, eps, picks, num_chunks,
    EXPERTS: gl.constexpr, INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, KIND: gl.constexpr,
    GATE: gl.constexpr, ACTIVATION: gl.constexpr, CLAMP: gl.constexpr, ADD: gl.constexpr, PAIRS_PER_ROW: gl.constexpr,
    WAITS_FIRST: gl.constexpr, STRIPS: gl.constexpr, UNROLL: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """A dense layer, with an RMS norm if there is a `gain`. With `picks`, the experts in the grid's second dimension.

    The experts' first layer WAITS_FIRST, and only then releases their second, which can therefore read `picks` and its
    weights before it waits.
    """
    DTYPE: gl.constexpr = x.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    LAYOUT: gl.constexpr = _layout(4, WARPS)
    PAIRS: gl.constexpr = _layout(2, WARPS)
    if WAITS_FIRST:
        wait_for_inputs(OVERLAP)
    release_next(OVERLAP)
    first_strip, turn = gl.program_id(0) * STRIPS, gl.program_id(1)
    if picks is not None:
        expert = gl.load(picks + turn, cache_modifier=".cg")  # without a wait, the L1 cache may hold older picks
        first_strip += gl.maximum(expert, 0) * (HEIGHT // (16 if GATE is None else 8))
    strips = (first_strip + _count(STRIPS, 0, LAYOUT)).to(gl.int64)
    codes, records = _load_weights(weight, scales, strips, 0, INPUTS, KIND, UNROLL)
    n = _count(8, 1, PAIRS) + 8 * _count(2, 2, PAIRS)
    rows = find_rows(first_strip + _count(STRIPS, 0, PAIRS), n, EXPERTS * HEIGHT, GATE)
    factor = 1.0 if factors is None else gl.load(factors + rows)
    shift = 0.0 if bias is None else gl.load(bias + rows).to(gl.float32)
    if gain is not None:
        gains = _load(gain + _count(1, 0, LAYOUT), 0, 2, 64, INPUTS, UNROLL)
    if not WAITS_FIRST:
        wait_for_inputs(OVERLAP)
    row = (x + turn // PAIRS_PER_ROW * INPUTS).to(gl.pointer_type(gl.uint32)) + _count(1, 0, LAYOUT)
    inputs = _load(row, 0, 1, 32, INPUTS, UNROLL)
    if gain is not None:
        inverse_rms = _find_inverse_rms(x, eps, INPUTS)

    thread, step = _count(32 * WARPS, 1, LAYOUT), _count(4, 2, LAYOUT)
    zeros = gl.zeros((STRIPS, 32 * WARPS, 4), gl.float32, LAYOUT)
    c0, c1, c2, c3 = zeros, zeros, zeros, zeros
    # With a constant bound the loop is unrolled, and the assembler then delays the loads to save registers.
    for ahead in range(UNROLL * WARPS, num_chunks + UNROLL * WARPS, UNROLL * WARPS):
        current_codes, current_records, current_inputs = codes, records, inputs
        if gain is not None:
            current_gains = gains
        if INPUTS // 64 > UNROLL * WARPS and ahead < num_chunks:
            codes, records = _load_weights(weight, scales, strips, ahead, INPUTS, KIND, UNROLL)
            inputs = _load(row, ahead, 1, 32, INPUTS, UNROLL)
            if gain is not None:
                gains = _load(gain + _count(1, 0, LAYOUT), ahead, 2, 64, INPUTS, UNROLL)
        for chunk in gl.static_range(UNROLL):
            pair = split_record(current_inputs[chunk])[0]
            if gain is not None:
                pair = _normalize(pair, inverse_rms, current_gains[chunk], DTYPE)
            pair = _spread(pair, LAYOUT)
            first, last = split_record(current_records[chunk // 2 if KIND == "int4" else chunk])
            first, last = _spread(first, LAYOUT), _spread(last, LAYOUT)
            a0, a1, a2, a3 = dequantize(current_codes[chunk], first, last, step, KIND, DTYPE)
            b0, b1 = gl.where(thread & 4 == 0, pair, 0), gl.where(thread & 4 == 0, 0, pair)
            c0, c1, c2, c3 = gl.inline_asm_elementwise(
                _write_product(DTYPE), "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", [a0, a1, a2, a3, b0, b1, c0, c1, c2, c3],
                (gl.float32, gl.float32, gl.float32, gl.float32), False, 1,
            )  # fmt: skip

    counts = step == thread % 4
    y = gl.join(gl.sum(gl.where(counts, c0 + c1, 0.0), 2), gl.sum(gl.where(counts, c2 + c3, 0.0), 2))
    y = gl.convert_layout(gl.sum(gl.sum(gl.reshape(y, (STRIPS, WARPS, 8, 4, 2)), 3), 1), PAIRS) * factor + shift
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    own = gl.program_id(0) * STRIPS + _count(STRIPS, 0, PAIRS)
    if GATE is None:
        column = own * 16 + n
    else:
        a, b = gl.split(y)
        y, column = _spread(apply_gate(a, b, GATE, CLAMP), PAIRS), own * 8 + _count(8, 1, PAIRS)
    target = out + turn * OUTPUTS + column
    if ADD:
        y += gl.load(target, column < OUTPUTS).to(gl.float32)
    gl.store(target, y, column < OUTPUTS)
