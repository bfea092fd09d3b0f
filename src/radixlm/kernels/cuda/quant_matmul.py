"""Triton kernels for quantized matrices. `dequantize.py` gives the layout, and the epilogue is `matmul.py`'s."""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import finish_product, is_last, prefetch, release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import BOOST, as_tiny_floats, load_weights, load_words, scale_rows, split_scales
from radixlm.kernels.cuda.matmul import _finish, _weight_rows


@triton.jit
def _prefetch_rows(
    weight, block, first, count, wanted, num_outputs,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GATE: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Prefetch `count` columns from `first` on, of a block's rows."""
    PER_BYTE: tl.constexpr = 1 if KIND == "int8" or KIND == "sint8" or KIND == "fp8" or KIND == "q5_k" else 2
    lane = tl.arange(0, 256)
    at = (_weight_rows(block, lane, num_outputs, GATE, BLOCK_N) * INPUTS + first) // PER_BYTE
    prefetch(weight.to(tl.pointer_type(tl.uint8)) + at, (lane < BLOCK_N) & wanted, count // PER_BYTE, OVERLAP)


@triton.jit
def quant_matvec(
    x, weight, scales, bias, out, num_prefetched, gain, eps, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, GATE: tl.constexpr,
    ADD: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One row, as in `matmul.matvec`. A thread sums a run of 16 bytes of codes, and then applies its zero and scale.

    BLOCK_N divides the matrix's height, so that a thread's rows are a constant apart and share one address.
    """
    release_next(OVERLAP)
    RUN: tl.constexpr = 32 if KIND == "int4" else 16
    PER_WORD: tl.constexpr = RUN // 4
    block, runs = tl.program_id(0), tl.arange(0, BLOCK_K // RUN) * RUN
    rows, first_row = tl.arange(0, BLOCK_N), block.to(tl.int64) * BLOCK_N
    if GATE is not None:
        rows, first_row = rows // 2 + rows % 2 * OUTPUTS, block.to(tl.int64) * (BLOCK_N // 2)
    ours = weight + first_row * (INPUTS // PER_WORD)
    scales += first_row * (INPUTS // GROUP) + rows[None, :] * (INPUTS // GROUP)  # [run, row] deals runs out to threads
    words = load_words(ours, rows, 0, INPUTS // PER_WORD, BLOCK_K // PER_WORD, True)
    stored = tl.load(scales + tl.minimum(runs, INPUTS - 1)[:, None] // GROUP)
    if INPUTS > BLOCK_K and num_prefetched:
        count = tl.minimum(INPUTS - BLOCK_K, num_prefetched)
        _prefetch_rows(weight, block, BLOCK_K, count, True, OUTPUTS, INPUTS, KIND, GATE, BLOCK_N, OVERLAP)
    k = tl.arange(0, BLOCK_K)
    if gain is not None:
        g = tl.load(gain + k, k < INPUTS, other=0.0)
    wait_for_inputs(OVERLAP)

    sums, squares = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        v = tl.load(x + first + k, first + k < INPUTS, other=0.0).to(tl.float32)
        if gain is not None:
            squares += v * v
            v *= g
        v = tl.reshape(v, (BLOCK_K // RUN, RUN))
        values, unit = as_tiny_floats(words, KIND, OVERLAP)
        scale, zero = split_scales(tl.trans(stored), KIND)
        boosted = v if KIND == "fp8" and OVERLAP else v * BOOST
        if KIND == "int4":
            boosted = v * ((227 - tl.arange(0, RUN) // 8 * 4) << 23).to(tl.float32, bitcast=True)[None, :]
        total = tl.sum(values * boosted[None], 2)  # by indexing, or the compiler moves the codes to the layout of x
        total *= unit
        if KIND != "fp8":
            total -= zero.to(tl.float32) * tl.sum(v, 1)[None]
        sums += total * scale

        ahead = first + BLOCK_K
        if ahead < INPUTS:
            words = load_words(ours, rows, ahead // PER_WORD, INPUTS // PER_WORD, BLOCK_K // PER_WORD, True)
            if GROUP < INPUTS:
                stored = tl.load(scales + tl.minimum(ahead + runs, INPUTS - 1)[:, None] // GROUP)
            if gain is not None:
                g = tl.load(gain + ahead + k, ahead + k < INPUTS, other=0.0)
    y = tl.sum(sums, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    _finish(y, bias, out, block, tl.arange(0, 1), 1, OUTPUTS, GATE, ADD, BLOCK_N, ACTIVATION)


@triton.jit
def quant_matmul(
    x, weight, scales, bias, out, num_prefetched, num_outputs, num_rows, x_scales, partials, counters,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, GATE: tl.constexpr,
    ADD: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Any number of rows, as in `matmul.matmul`. With `x_scales`, x has 8 bits too, and each has one scale a row.

    It computes weight @ x.T, because only a tensor core's first operand can come from registers.
    """
    release_next(OVERLAP)
    BAND: tl.constexpr = 16
    SHARE: tl.constexpr = INPUTS // SPLITS
    tile, start = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS * SHARE
    band_tiles = BAND * tl.cdiv(num_outputs * (1 if GATE is None else 2), BLOCK_N)
    lowest, within = tile // band_tiles * BAND, tile % band_tiles
    height = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - lowest, BAND)
    block, m = within // height, (lowest + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    if num_prefetched:
        count, leads = tl.minimum(SHARE, num_prefetched), within % height == 0
        _prefetch_rows(weight, block, start, count, leads, num_outputs, INPUTS, KIND, GATE, BLOCK_N, OVERLAP)
    rows, k = _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N), start + tl.arange(0, BLOCK_K)
    real = tl.minimum(m, num_rows - 1)  # rows past the end repeat the last one, to save a mask
    x_at = x + real.to(tl.int64)[None, :] * INPUTS + k[:, None]
    wait_for_inputs(OVERLAP)

    y = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if x.dtype.element_ty.is_int() else tl.float32)
    for first in range(0, SHARE, BLOCK_K):
        v = tl.load(x_at + first)
        if x_scales is None:
            w = load_weights(
                weight, scales, rows, start + first, INPUTS, KIND, GROUP, NATIVE, BLOCK_K, v.dtype, OVERLAP
            )
            y = finish_product(tl.dot(w, v, y, input_precision="ieee"), OVERLAP)
        else:
            w = tl.load(weight + rows[:, None] * INPUTS + k[None, :] + first)
            y = tl.dot(w, v, y, input_precision="ieee", out_dtype=y.dtype)
    y = y.to(tl.float32)
    if SPLITS > 1:
        SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        partials += tile * SPLITS * SIZE + tl.arange(0, BLOCK_N)[:, None] * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        tl.store(partials + tl.program_id(0) % SPLITS * SIZE, y)
        if not is_last(counters + tile, SPLITS):
            return
        y = tl.load(partials, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            y += tl.load(partials + split * SIZE, cache_modifier=".cg")
    if x_scales is not None:
        y *= split_scales(tl.load(scales + rows), KIND)[0][:, None] * tl.load(x_scales + real)[None, :]
    y = scale_rows(y, scales, rows, INPUTS, KIND)
    _finish(tl.trans(y), bias, out, block, m, num_rows, num_outputs, GATE, ADD, BLOCK_N, ACTIVATION)


@triton.jit
def expand(
    weight, scales, out, height, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Dequantize a whole matrix. The next kernel must not start early, since it reads weights before it waits."""
    first = tl.program_id(0) % (INPUTS // BLOCK_K) * BLOCK_K
    rows = _weight_rows(tl.program_id(0) // (INPUTS // BLOCK_K), tl.arange(0, BLOCK_N), height, None, BLOCK_N)
    w = load_weights(weight, scales, rows, first, INPUTS, KIND, GROUP, NATIVE, BLOCK_K, out.dtype.element_ty, OVERLAP)
    w = scale_rows(w, scales, rows, INPUTS, KIND)
    wait_for_inputs(OVERLAP)
    tl.store(out + rows[:, None] * INPUTS + first + tl.arange(0, BLOCK_K)[None, :], w)


@triton.jit
def quant_embed(
    token_ids, weight, scales, out, num_rows, scale, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    NATIVE: tl.constexpr, ADD: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`rowwise.embed` for a quantized table."""
    release_next(OVERLAP)
    m, first = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * BLOCK_K
    rows = tl.load(token_ids + m, m < num_rows, other=0).to(tl.int64)
    w = load_weights(weight, scales, rows, first, INPUTS, KIND, GROUP, NATIVE, BLOCK_K, tl.float32, OVERLAP)
    y = scale_rows(w, scales, rows, INPUTS, KIND) * scale
    target, inside = out + m[:, None] * INPUTS + first + tl.arange(0, BLOCK_K)[None, :], (m < num_rows)[:, None]
    if ADD:
        y += tl.load(target, inside).to(tl.float32)
    tl.store(target, y, inside)


@triton.jit
def rescale(
    sums, x_scales, scales, bias, out, num_rows, OUTPUTS: tl.constexpr, GATE: tl.constexpr, ADD: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Apply the scales and the epilogue to cuBLAS's product of two FP8 matrices."""
    release_next(OVERLAP)
    NUM_BLOCKS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    block, m = tl.program_id(0) % NUM_BLOCKS, tl.program_id(0) // NUM_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)
    n = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    real = tl.minimum(m, num_rows - 1).to(tl.int64)[:, None]
    sums += real * (OUTPUTS if GATE is None else 2 * OUTPUTS) + n
    wait_for_inputs(OVERLAP)
    factor = tl.load(x_scales + real)
    y = tl.load(sums, n < OUTPUTS).to(tl.float32) * factor * tl.load(scales + n, n < OUTPUTS)
    if GATE is None:
        _finish(y, bias, out, block, m, num_rows, OUTPUTS, None, ADD, BLOCK, ACTIVATION)
    else:
        up = tl.load(sums + OUTPUTS, n < OUTPUTS).to(tl.float32) * factor * tl.load(scales + OUTPUTS + n, n < OUTPUTS)
        _finish(tl.interleave(y, up), bias, out, block, m, num_rows, OUTPUTS, GATE, ADD, 2 * BLOCK, ACTIVATION)


@triton.jit
def reorder(
    x, orders, picks, out, WIDTH: tl.constexpr, PICKS: tl.constexpr, PICKS_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Permute a row's inputs for an act-order matrix. With `picks`, once for each of the row's experts."""
    release_next(OVERLAP)
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    if picks is not None:
        orders += tl.maximum(tl.load(picks + pair // PICKS * PICKS_STRIDE + pair % PICKS), 0) * WIDTH
    source = x + pair // PICKS * WIDTH + tl.load(orders + column, column < WIDTH, other=0)
    tl.store(out + pair * WIDTH + column, tl.load(source), column < WIDTH)
