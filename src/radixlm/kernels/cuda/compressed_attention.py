"""`CompressedAttentionOps` in Triton. Every grid depends only on the number of rows, so they fit in a CUDA graph."""

import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.compressed_attention import CompressedAttentionOps, CompressedHeads
from radixlm.kernels.cuda.attention import LOWEST, _load, _start_at_sinks, _store, _store_part
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache
from radixlm.kernels.cuda.mla_decode import padded, softmax_step
from radixlm.kernels.cuda.sparse_attention import AttentionParts
from radixlm.kernels.cuda.sparse_index import find_row, find_vector
from radixlm.kernels.cuda.tiling import AttentionTile, choose_carveout
from radixlm.kernels.operands import KVView, Norm, Rows
from radixlm.kernels.sparse_attention import Selection

BLOCK_H = 16  # heads of a program
MAX_FEW_ROWS = 64


@triton.jit
def _rotate(x, gain, eps, angles, DIM: tl.constexpr, ROTARY: tl.constexpr, SIGN: tl.constexpr):
    """Normalise and rotate float32 [head, padded(DIM)]. A SIGN of -1 rotates it back."""
    if gain is not None:
        d = tl.arange(0, x.shape[1])[None, :]
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * tl.load(gain + d, d < DIM, other=0.0)
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROTARY) // 2
    turns = (pair >= 0) & (pair < ROTARY // 2)
    cos = tl.load(angles + pair, turns, other=1.0).to(tl.float32)
    sin = tl.load(angles + ROTARY // 2 + pair, turns, other=0.0).to(tl.float32) * SIGN
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)


@triton.jit
def rotate_ends(
    x, rotations, gain, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, BLOCK_H: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    own = x + (row * HEADS + head) * DIM
    wait_for_inputs(OVERLAP)
    y = _load(own, head < HEADS, DIM, padded(DIM)).to(tl.float32)
    _store(own, _rotate(y, gain, eps, rotations + row * ROTARY, DIM, ROTARY, 1), head < HEADS, DIM)


@triton.jit
def compress_blocks(
    out, biases, gain, eps, pool, pages, slots, positions, pages_stride,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One row, with an online softmax for each feature."""
    release_next(OVERLAP)
    COUNT: tl.constexpr = WIDTH // DIM * RATIO
    STRIDE: tl.constexpr = 2 * WIDTH + ROTARY
    row, slot, end = find_row(None, tl.program_id(0), slots, positions)
    table, d = pages + slot * pages_stride, tl.arange(0, padded(DIM))[None, :]
    y = tl.zeros((1, padded(DIM)), tl.float32)
    wait_for_inputs(OVERLAP)
    if (slot >= 0) & (end % RATIO == 0):
        best, total = tl.full(y.shape, LOWEST, tl.float32), tl.zeros(y.shape, tl.float32)
        for start in range(0, COUNT, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)[:, None]
            exists, column = (n < COUNT) & (end - COUNT + n >= 0), n // RATIO * DIM + d
            inputs, wanted = pool + find_vector(table, end - COUNT + n, exists, PAGE, PAGE) * STRIDE, exists & (d < DIM)
            scores = tl.load(inputs + WIDTH + column, wanted, other=0.0).to(tl.float32)
            scores += tl.load(biases + n % RATIO * WIDTH + column, wanted, other=0.0)
            new_best = tl.maximum(best, tl.max(tl.where(exists, scores, LOWEST), 0, keep_dims=True))
            weights, decay = tl.exp(tl.where(exists, scores - new_best, LOWEST)), tl.exp(best - new_best)
            values = tl.load(inputs + column, wanted, other=0.0).to(tl.float32)
            y = y * decay + tl.sum(weights * values, 0, keep_dims=True)
            best, total = new_best, total * decay + tl.sum(weights, 0, keep_dims=True)
        angles = pool + find_vector(table, end - RATIO, slot >= 0, PAGE, PAGE) * STRIDE + 2 * WIDTH
        y = _rotate(y / total, gain, eps, angles, DIM, ROTARY, 1)
    tl.store(out + row * DIM + d, y, d < DIM)


@triton.jit
def _attend_to(q, pool, places, wanted, sums, best, total, DIM: tl.constexpr):
    offsets = places * DIM
    if DIM % 16:  # see `mla_decode._average`
        offsets = tl.multiple_of(offsets, 1)
    vectors = from_cache(_load(pool + offsets, wanted, DIM, padded(DIM)), q.dtype)
    scores = tl.where(wanted[None, :], tl.dot(q, tl.trans(vectors), input_precision="ieee"), float("-inf"))
    weights, decay, best, total = softmax_step(scores, best, total, DIM**-0.5, 1)
    return tl.dot(weights.to(q.dtype), vectors, sums * decay, input_precision="ieee"), best, total


@triton.jit
def attend_compressed(
    out, queries, sinks, rotations, recent, recent_pages, entries, entry_pages, selected, counts, slots, positions,
    parts, lse, num_splits, pages_stride, num_rows,
    HEADS: tl.constexpr, PER_GROUP: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, WINDOW: tl.constexpr,
    RATIO: tl.constexpr, SELECTED: tl.constexpr, PAGE: tl.constexpr, PER_PAGE: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`num_splits` programs take turns at BLOCK_H heads of one row. A padding row sees only the sink."""
    release_next(OVERLAP)
    TILES: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    row, slot, length = find_row(None, tl.program_id(0) // TILES, slots, positions)
    head, length = tl.program_id(0) % TILES * BLOCK_H + tl.arange(0, BLOCK_H), tl.where(slot >= 0, length, 0)
    part, step = tl.program_id(1), num_splits * BLOCK_N
    best, total = _start_at_sinks(sinks + head, (head < HEADS) & (part == 0))
    sums = tl.zeros((BLOCK_H, padded(DIM)), tl.float32)
    wait_for_inputs(OVERLAP)

    q = _load(queries + (row * HEADS + head) * DIM, head < HEADS, DIM, padded(DIM))
    for start in range(tl.maximum(length - WINDOW, 0) + (num_splits - 1 - part) * BLOCK_N, length, step):
        n = start + tl.arange(0, BLOCK_N)
        places = find_vector(recent_pages + slot * pages_stride, n, n < length, PAGE, PAGE)
        sums, best, total = _attend_to(q, recent, places, n < length, sums, best, total, DIM)
    if entries is not None:
        count = (length if counts is None else tl.minimum(tl.load(counts + row), length)) // RATIO
        for start in range(part * BLOCK_N, count, step):
            n = start + tl.arange(0, BLOCK_N)
            last = (n + 1) * RATIO - 1
            if selected is not None:
                last = tl.load(selected + row * SELECTED + last, n < count, other=0)
            places = find_vector(entry_pages + slot * pages_stride, last, n < count, PAGE, PER_PAGE)
            sums, best, total = _attend_to(q, entries, places, n < count, sums, best, total, DIM)

    sums = _rotate(sums, None, 0.0, rotations + row * ROTARY, DIM, ROTARY, -1)
    at = (head // PER_GROUP * num_rows + row) * PER_GROUP + head % PER_GROUP
    if num_splits == 1:
        _store(out + at * DIM, sums * (1 / tl.maximum(total, 1e-30))[:, None], head < HEADS, DIM)
    else:
        _store_part(parts, lse, at * num_splits + part, sums, best, total, head < HEADS, DIM)


class CudaCompressedAttentionOps(CompressedAttentionOps):
    kernels: CudaKernels

    def rotate(self, x: Tensor, dim: int, norm: Norm | None, rotations: Tensor) -> None:
        num_heads, gains = x.shape[1] // dim, (norm.weight, float(norm.eps)) if norm else (None, 0.0)
        block = min(next_power_of_2(num_heads), BLOCK_H)
        self.kernels.launch(
            rotate_ends, (len(x), ceil_div(num_heads, block)), x, rotations, *gains,
            HEADS=num_heads, DIM=dim, ROTARY=rotations.shape[1], BLOCK_H=block, carveout=choose_carveout(len(x)),
        )  # fmt: skip

    def compress(self, biases: Tensor, norm: Norm, rows: Rows, inputs: KVView) -> Tensor:
        (ratio, width), dim, (_, page_size, stride) = biases.shape, len(norm.weight), inputs.pool.shape
        out = self.kernels.empty(len(rows.slots), dim)
        self.kernels.launch(
            compress_blocks, (len(out), 1), out, biases, norm.weight, float(norm.eps), inputs.pool, inputs.pages,
            rows.slots, rows.positions, inputs.pages.stride(0), RATIO=ratio, WIDTH=width, DIM=dim,
            ROTARY=stride - 2 * width, PAGE=page_size, BLOCK_N=8, num_stages=1, carveout=choose_carveout(len(out)),
        )  # fmt: skip
        return out

    def attend(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        sinks: Tensor,
        rotations: Tensor,
        rows: Rows,
        recent: KVView,
        entries: KVView | None,
        selection: Selection | None,
    ) -> Tensor:
        kernels, num_rows = self.kernels, len(queries)
        out = kernels.empty(heads.num_groups, num_rows, heads.group_width)
        compressed = (kernels.view_pool(entries.pool), entries.pages) if entries else (None, None)
        tile, carveout = self.tile(heads, num_rows), choose_carveout(num_rows)
        num_tasks = num_rows * ceil_div(heads.count, tile.block_m)
        num_splits = 2 * kernels.gpu.num_multiprocessors // num_tasks if num_rows <= MAX_FEW_ROWS else 1
        parts = AttentionParts.allocate(out, num_rows, heads.count, heads.dim, num_splits)
        kernels.launch(
            attend_compressed, (num_tasks, parts.num_splits), out, queries, sinks, rotations,
            kernels.view_pool(recent.pool), recent.pages, *compressed, *(selection or (None, None))[:2], rows.slots,
            rows.positions, *parts, recent.pages.stride(0), num_rows, HEADS=heads.count,
            PER_GROUP=heads.count // heads.num_groups, DIM=heads.dim, ROTARY=rotations.shape[1], WINDOW=heads.window,
            RATIO=heads.ratio, SELECTED=selection.positions.shape[2] if selection else 0, PAGE=recent.pool.shape[1],
            PER_PAGE=entries.pool.shape[1] if entries else 0, BLOCK_H=tile.block_m, BLOCK_N=tile.block_n,
            num_warps=tile.num_warps, num_stages=tile.num_stages, carveout=carveout,
        )  # fmt: skip
        parts.merge(kernels, out, None, carveout)
        return out

    def tile(self, heads: CompressedHeads, num_rows: int) -> AttentionTile:
        capability = self.kernels.gpu.capability
        if self.kernels.dtype.itemsize != 2 or capability < 80:
            return AttentionTile(BLOCK_H, 16, 4, 1)
        if capability == 90 and num_rows > MAX_FEW_ROWS and heads.count > BLOCK_H and heads.dim <= 512:
            return AttentionTile(64, 64, 8, 2)
        return AttentionTile(BLOCK_H, 32, 4, 2)
