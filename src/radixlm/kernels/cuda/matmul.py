"""x @ weight.T with the norm before it and the bias, gate and residual after it, in one kernel.

A gated matrix is read with its two halves interleaved, so that each pair of outputs meets in one thread.
The norm's gain scales x, and its 1 / rms, which is known only after the last block, scales the result.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import gated, prefetch, release_next, wait_for_inputs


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
    y, bias, out, block, m, num_rows, num_outputs, GATE: tl.constexpr, ADD: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    if bias is not None:
        y += tl.load(bias + _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N)).to(tl.float32)[
            None, :
        ]
    if GATE is not None:
        a, b = tl.split(tl.reshape(y, (y.shape[0], BLOCK_N // 2, 2)))
        y = gated(a, b, GATE)
    n = block * y.shape[1] + tl.arange(0, y.shape[1])
    target = out + m.to(tl.int64)[:, None] * num_outputs + n[None, :]
    inside = (m < num_rows)[:, None] & (n < num_outputs)[None, :]
    if ADD:
        y += tl.load(target, inside).to(tl.float32)
    tl.store(target, y, inside)


@triton.jit
def matvec(
    x, weight, bias, gain, out, eps, num_rows, num_outputs, num_inputs,
    GATE: tl.constexpr, ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One row. Each block of weights is in registers before it is needed, the first even before x exists."""
    release_next(OVERLAP)
    block, k = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    w_at = weight + _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N)[:, None] * num_inputs + k
    w = tl.load(w_at, k < num_inputs, other=0.0, eviction_policy="evict_first")
    if gain is not None:
        g = tl.load(gain + k, k < num_inputs, other=0.0)
    if PREFETCH:
        lane = tl.arange(0, 256)
        rest = weight + _weight_rows(block, lane, num_outputs, GATE, BLOCK_N) * num_inputs + BLOCK_K
        prefetch(rest, lane < BLOCK_N, 2 * tl.maximum(tl.minimum(num_inputs - BLOCK_K, PREFETCH), 0), OVERLAP)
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
    _finish(y, bias, out, block, tl.arange(0, BLOCK_M), num_rows, num_outputs, GATE, ADD, BLOCK_N)


@triton.jit
def matmul(
    x, weight, bias, gain, out, eps, num_rows, num_outputs, num_inputs,
    GATE: tl.constexpr, ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Any number of rows. BLOCK_K divides `num_inputs`."""
    release_next(OVERLAP)
    # Programs that run together cover a band of rows, so that both operands stay in the L2 cache.
    BAND: tl.constexpr = 16
    num_blocks = tl.cdiv(num_outputs * (1 if GATE is None else 2), BLOCK_N)
    band, within = tl.program_id(0) // (BAND * num_blocks), tl.program_id(0) % (BAND * num_blocks)
    height = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - band * BAND, BAND)
    block, m = within // height, (band * BAND + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    if PREFETCH:
        lane = tl.arange(0, 256)
        rows = weight + _weight_rows(block, lane, num_outputs, GATE, BLOCK_N) * num_inputs
        prefetch(rows, (lane < BLOCK_N) & (within % height == 0), 2 * tl.minimum(num_inputs, PREFETCH), OVERLAP)
    k = tl.arange(0, BLOCK_K)
    w_at = (
        weight
        + _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, GATE, BLOCK_N)[None, :] * num_inputs
        + k[:, None]
    )
    x_at = x + m.to(tl.int64)[:, None] * num_inputs + k[None, :]
    wait_for_inputs(OVERLAP)

    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for first in range(0, num_inputs, BLOCK_K):
        v = tl.load(x_at + first, (m < num_rows)[:, None], other=0.0)
        if gain is not None:
            wide = v.to(tl.float32)
            squares += wide * wide
            v = (wide * tl.load(gain + first + k)[None, :]).to(v.dtype)
        y = tl.dot(v, tl.load(w_at + first), y)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / num_inputs + eps)[:, None]
    _finish(y, bias, out, block, m, num_rows, num_outputs, GATE, ADD, BLOCK_N)
