"""x @ weight.T in Triton, with the bias, gate or activation, and residual fused into the epilogue.

A gated matrix is read with its two halves interleaved, so that one thread holds both outputs of a pair.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import activate, gated, is_last, prefetch, release_next, wait_for_inputs
from radixlm.kernels.cuda.w8a8 import multiply_blocks


@triton.jit
def _weight_rows(block, index, num_outputs, GATE: tl.constexpr, BLOCK_N: tl.constexpr):
    """The matrix's row for each `index` in a block. Past the end they repeat the last one, to save a mask."""
    n = block * BLOCK_N + index
    if GATE is None:
        return tl.minimum(n, num_outputs - 1).to(tl.int64)
    else:
        return (tl.minimum(n // 2, num_outputs - 1) + n % 2 * num_outputs).to(tl.int64)


@triton.jit
def _finish(
    y, bias, out, block, m, num_rows, num_outputs, GATE: tl.constexpr, ADD: tl.constexpr, BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr = None,
):  # fmt: skip
    if bias is not None:
        rows = _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N)
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATE is not None:
        a, b = tl.split(tl.reshape(y, (y.shape[0], BLOCK_N // 2, 2)))
        y = gated(a, b, GATE)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    n = block * y.shape[1] + tl.arange(0, y.shape[1])
    target = out + m.to(tl.int64)[:, None] * num_outputs + n[None, :]
    inside = (m < num_rows)[:, None] & (n < num_outputs)[None, :]
    if ADD:
        y += tl.load(target, inside).to(tl.float32)
    tl.store(target, y, inside)


@triton.jit
def matvec(
    x, weight, bias, out, num_rows, num_outputs, num_inputs, num_prefetched, gain, eps,
    GATE: tl.constexpr, ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """For one row. Each block of weights is loaded an iteration early, and the first before x has been computed.

    An RMS norm is fused: its weight (`gain`) scales x, and 1 / rms, known only after the last block, scales the result.
    """
    release_next(OVERLAP)
    block, k = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    w_at = weight + _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N)[:, None] * num_inputs + k
    w = tl.load(w_at, k < num_inputs, other=0.0, eviction_policy="evict_first")
    if gain is not None:
        g = tl.load(gain + k, k < num_inputs, other=0.0)
    if num_prefetched:
        lane = tl.arange(0, 256)
        rest = weight + _weight_rows(block, lane, num_outputs, GATE, BLOCK_N) * num_inputs + BLOCK_K
        prefetch(rest, lane < BLOCK_N, 2 * tl.maximum(tl.minimum(num_inputs - BLOCK_K, num_prefetched), 0), OVERLAP)
    wait_for_inputs(OVERLAP)

    products = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for first in range(0, num_inputs, BLOCK_K):
        v = tl.load(x + first + k, first + k < num_inputs, other=0.0).to(tl.float32)
        ahead = first + BLOCK_K + k < num_inputs
        next_w = tl.load(w_at + first + BLOCK_K, ahead, other=0.0, eviction_policy="evict_first")
        if gain is not None:
            squares += v * v
            v *= g
            g = tl.load(gain + first + BLOCK_K + k, ahead, other=0.0)
        products += w.to(tl.float32) * v
        w = next_w
    y = tl.sum(products, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / num_inputs + eps)
    _finish(y, bias, out, block, tl.arange(0, BLOCK_M), num_rows, num_outputs, GATE, ADD, BLOCK_N, ACTIVATION)


@triton.jit
def matmul(
    x, weight, bias, out, num_rows, num_outputs, num_inputs, num_prefetched, partials, counters, scales, x_scales,
    GATE: tl.constexpr, ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Any number of rows. BLOCK_K * SPLITS divides `num_inputs`.

    SPLITS above 1 is split-K: that many programs share a tile, and the last to finish adds up their `partials`.
    With `scales` and `x_scales`, both operands are block-FP8: see `w8a8.py`.
    """
    release_next(OVERLAP)
    # Programs that run together cover a band of rows, so that both operands stay in the L2 cache.
    BAND: tl.constexpr = 16
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    num_blocks = tl.cdiv(num_outputs * (1 if GATE is None else 2), BLOCK_N)
    band, within = tile // (BAND * num_blocks), tile % (BAND * num_blocks)
    height = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - band * BAND, BAND)
    block, m = within // height, (band * BAND + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    share = num_inputs // (SPLITS * BLOCK_K) * BLOCK_K
    if num_prefetched:
        lane = tl.arange(0, 256)
        rows = weight + _weight_rows(block, lane, num_outputs, GATE, BLOCK_N) * num_inputs + split * share
        num_bytes = (2 if scales is None else 1) * tl.minimum(share, num_prefetched)
        prefetch(rows, (lane < BLOCK_N) & (within % height == 0), num_bytes, OVERLAP)
    k = split * share + tl.arange(0, BLOCK_K)
    w_rows = _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N)
    w_at = weight + w_rows[None, :] * num_inputs + k[:, None]
    x_at = x + m.to(tl.int64)[:, None] * num_inputs + k[None, :]
    wait_for_inputs(OVERLAP)

    if scales is None:
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, share, BLOCK_K):
            y = tl.dot(tl.load(x_at + first, (m < num_rows)[:, None], other=0.0), tl.load(w_at + first), y)
    else:
        n, num_groups, first_group = tl.arange(0, BLOCK_N), num_inputs // BLOCK_K, split * share // BLOCK_K
        y = multiply_blocks(
            x_at, m < num_rows, w_at, x_scales + tl.minimum(m, num_rows - 1) * num_groups + first_group,
            scales + _weight_rows(block, 0, num_outputs, GATE, BLOCK_N) * num_groups + first_group,
            scales + _weight_rows(block, BLOCK_N - 1, num_outputs, GATE, BLOCK_N) * num_groups + first_group,
            n >= BLOCK_N // 2 if GATE is None else (n & 1) == 1, share // BLOCK_K,
        )  # fmt: skip
    if SPLITS > 1:
        SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        partials += tile * SPLITS * SIZE + tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tl.store(partials + split * SIZE, y)
        if not is_last(counters + tile, SPLITS):
            return
        y = tl.load(partials, cache_modifier=".cg")
        for other in tl.static_range(1, SPLITS):
            y += tl.load(partials + other * SIZE, cache_modifier=".cg")
    _finish(y, bias, out, block, m, num_rows, num_outputs, GATE, ADD, BLOCK_N, ACTIVATION)
