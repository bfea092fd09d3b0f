"""Latent attention for long spans, on keys and values that are expanded for the step.

At DeepSeek's sizes a query then meets a key in 320 products instead of 1,088. `gather` copies the spans' contexts out
of the pool, each padded with zeros to whole blocks, cuBLAS expands them, and `attend` is ordinary causal attention.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.attention import LOWEST, _load, _store
from radixlm.kernels.cuda.common import release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache
from radixlm.kernels.cuda.mla_decode import padded, softmax_step


@triton.jit
def gather(
    pool, pages, slots, positions, runs, latents, keys, pages_stride,
    RANK: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    run = runs + 2 * tl.program_id(0)
    last_row, n = tl.load(run), tl.load(run + 1) + tl.arange(0, RUN)
    inside = n <= tl.load(positions + last_row)
    page = tl.load(pages + tl.load(slots + last_row).to(tl.int64) * pages_stride + n // PAGE, inside, other=0)
    source = pool + (page.to(tl.int64) * PAGE + n % PAGE) * (RANK + ROTARY)
    place = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    wait_for_inputs(OVERLAP)
    DTYPE: tl.constexpr = latents.dtype.element_ty
    _store(latents + place * RANK, from_cache(_load(source, inside, RANK, padded(RANK)), DTYPE), n >= 0, RANK)
    key = from_cache(_load(source + RANK, inside, ROTARY, padded(ROTARY)), DTYPE)
    _store(keys + place * ROTARY, key, n >= 0, ROTARY)


@triton.jit
def _accumulate(
    acc, best, total, q, q_rotary, last, expanded, keys, begin, end, HEADS: tl.constexpr, PLAIN: tl.constexpr,
    ROTARY: tl.constexpr, VALUE: tl.constexpr, SCALE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Add the blocks that begin in [begin, end). Each query sees up to its `last` position, if that is given."""
    WIDTH: tl.constexpr = HEADS * (PLAIN + VALUE)
    for first in range(begin, end, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        at = expanded + n.to(tl.int64) * WIDTH
        scores = tl.dot(q, tl.trans(_load(at, None, PLAIN, padded(PLAIN))), input_precision="ieee")
        key = _load(keys + n * ROTARY, None, ROTARY, padded(ROTARY))
        scores = tl.dot(q_rotary, tl.trans(key), scores, input_precision="ieee")
        if last is not None:
            scores = tl.where(n[None, :] <= last[:, None], scores, float("-inf"))
        weights, decay, best, total = softmax_step(scores, best, total, SCALE, 1)
        v = _load(at + PLAIN, None, VALUE, padded(VALUE))
        acc = tl.dot(weights.to(v.dtype), v, acc * decay, input_precision="ieee")
    return acc, best, total


@triton.jit
def attend(
    queries, expanded, keys, positions, tiles, out,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr, QUERIES_ROW: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one head of BLOCK_M tokens. `expanded` is [place, head, plain key then value]."""
    release_next(OVERLAP)
    head, tile = tl.program_id(0) % HEADS, tiles + 3 * (tl.program_id(0) // HEADS)
    first_row, count, place = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2).to(tl.int64)
    token, start = tl.arange(0, BLOCK_M), tl.load(positions + first_row)
    row, open_end = (first_row + token).to(tl.int64), start // BLOCK_N * BLOCK_N
    expanded, keys = expanded + (place * HEADS + head) * (PLAIN + VALUE), keys + place * ROTARY
    wait_for_inputs(OVERLAP)

    at = queries + row * QUERIES_ROW + head * (PLAIN + ROTARY)
    q, q_rotary = (
        _load(at, token < count, PLAIN, padded(PLAIN)),
        _load(at + PLAIN, token < count, ROTARY, padded(ROTARY)),
    )
    acc = tl.zeros((BLOCK_M, padded(VALUE)), tl.float32)
    best, total = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc, best, total = _accumulate(
        acc, best, total, q, q_rotary, None, expanded, keys, 0, open_end, HEADS, PLAIN, ROTARY, VALUE, SCALE, BLOCK_N
    )  # fmt: skip
    acc, best, total = _accumulate(
        acc, best, total, q, q_rotary, start + token, expanded, keys, open_end, start + count,
        HEADS, PLAIN, ROTARY, VALUE, SCALE, BLOCK_N,
    )  # fmt: skip
    _store(out + (row * HEADS + head) * VALUE, acc * (1 / total)[:, None], token < count, VALUE)
