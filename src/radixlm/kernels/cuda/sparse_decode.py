"""The Triton kernels that attend to a selection, or list it for the kernels of latent attention."""

import triton
import triton.language as tl

from radixlm.kernels.cuda.attention import _load, _start, _store, _store_part
from radixlm.kernels.cuda.common import release_next, tanh, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache
from radixlm.kernels.cuda.mla_decode import padded, softmax_step
from radixlm.kernels.cuda.sparse_index import find_row, find_vector


@triton.jit
def attend_selected(
    out, qkv, keys, values, pages, selected, counts, listed, slots, positions, parts, lse, num_splits,
    pages_stride, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, PAGE: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """`num_splits` programs take one KV head of one row. If there are several, `merge_selected` follows."""
    release_next(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    task, part, g, within = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(GROUP)), tl.arange(0, BLOCK_N)
    index, head = task // KV_HEADS, task % KV_HEADS
    row, slot, _ = find_row(listed, index, slots, positions)
    table, selected = pages + slot * pages_stride, selected + (index.to(tl.int64) * KEYS + head % KEYS) * WIDTH
    keys, values = keys + head * PAGE * DIM, values + head * PAGE * DIM
    out += (row * HEADS + head * GROUP) * DIM
    wait_for_inputs(OVERLAP)

    count = tl.where(slot >= 0, tl.load(counts + index), 0)
    share = tl.cdiv(count, num_splits * BLOCK_N) * BLOCK_N
    begin, end = part * share, tl.minimum((part + 1) * share, count)
    # Positions are read two blocks ahead and their pages one, which leaves the pipeline to the keys and values.
    position = tl.load(selected + begin + within, begin + within < end, other=0).to(tl.uint32)
    following = tl.load(selected + begin + BLOCK_N + within, begin + BLOCK_N + within < end, other=0).to(tl.uint32)
    q = _load(qkv + row * STRIDE + (head * GROUP + g) * DIM, (g < GROUP) & (row >= 0), DIM, padded(DIM))
    if keys.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # which FP8 becomes in one instruction
    page, in_page = tl.load(table + position // PAGE, begin + within < end, other=0), position % PAGE
    acc, best, total = _start(q)
    for first in range(begin, end, BLOCK_N):
        n, at = first + within, (page.to(tl.int64) * (KV_HEADS * PAGE) + in_page) * DIM
        page, in_page = tl.load(table + following // PAGE, n + BLOCK_N < end, other=0), following % PAGE
        following = tl.load(selected + n + 2 * BLOCK_N, n + 2 * BLOCK_N < end, other=0).to(tl.uint32)
        k = from_cache(_load(keys + at, n < end, DIM, padded(DIM)), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP is not None:
            scores = tanh(scores * (SCALE / CAP))
        scores = tl.where((n < end)[None, :], scores, float("-inf"))
        weights, decay, best, total = softmax_step(scores, best, total, SCALE if CAP is None else CAP, 1)
        v = from_cache(_load(values + at, n < end, DIM, padded(DIM)), q.dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay, input_precision="ieee")
    if value_scale is not None:
        acc *= value_scale
    if num_splits == 1:
        _store(out + g * DIM, acc * (1 / tl.maximum(total, 1e-30))[:, None], (g < GROUP) & (row >= 0), DIM)
    else:
        _store_part(
            parts, lse, (index * HEADS + head * GROUP + g) * num_splits + part, acc, best, total, g < GROUP, DIM
        )


@triton.jit
def merge_selected(
    out, parts, lse, num_splits, listed, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_P: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One query head of one row, which has at most BLOCK_P parts."""
    release_next(OVERLAP)
    index, head, p, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_P), tl.arange(0, padded(DIM))
    row, at = (
        (index if listed is None else tl.load(listed + index)).to(tl.int64),
        (index * HEADS + head) * num_splits + p,
    )
    wait_for_inputs(OVERLAP)
    mass = tl.load(lse + at, p < num_splits, other=float("-inf"))
    part, weights = _load(parts + at * DIM, p < num_splits, DIM, padded(DIM)), tl.exp2(mass - tl.max(mass))
    y = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row * HEADS + head) * DIM + d, y, (d < DIM) & (row >= 0))


@triton.jit
def list_places(
    table, own_slots, own_positions, selected, counts, listed, slots, positions, pages, pages_stride,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program lists BLOCK_N of one row's selected latents."""
    release_next(OVERLAP)
    index, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    _, slot, _ = find_row(listed, index, slots, positions)
    wait_for_inputs(OVERLAP)
    count = tl.load(counts + index)
    position = tl.load(selected + index * WIDTH + i, i < count, other=0)
    place = find_vector(pages + slot * pages_stride, position, (i < count) & (slot >= 0), PAGE, PAGE)
    tl.store(table + index * WIDTH + i, place, i < WIDTH)
    tl.store(own_slots + index, index, tl.program_id(1) == 0)
    tl.store(own_positions + index, count - 1, tl.program_id(1) == 0)


@triton.jit
def fence(unused, OVERLAP: tl.constexpr):
    """Launched without overlap, so that later kernels may read what earlier ones wrote before they wait."""
    release_next(OVERLAP)
    wait_for_inputs(OVERLAP)
