"""`SparseOps` for CUDA. The kernels are in `sparse_index.py`, `sparse_select.py` and `sparse_decode.py`."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from radixlm.kernels.cuda import sparse_decode, sparse_index, sparse_select
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Aligned
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.operands import Heads, Ints, KVView, Rows
from radixlm.kernels.sparse_attention import IndexHeads, Selection, SparseOps, as_rows

MAX_SCORES = 1 << 26  # held at once. Each row has room for the longest context, so a step's rows may take turns
CHUNK = 1 << 15  # see `sparse_select.py`
SCORES_PER_WARP = 4096
MAX_FEW_ROWS = 512  # a step with more is mostly prompts, whose rows share their contexts
MAX_ATTENTION_SPLITS = 32
AHEAD = 128
SCAN_BLOCK = 1024


class SparseTile(NamedTuple):
    block_n: int
    num_warps: int
    num_stages: int
    num_programs: int  # that fill the GPU
    num_rows: int = 1  # this and the next are for scoring: see `score_blocks`
    num_keys: int = 1


class AttentionParts(NamedTuple):
    """The partial results of attention that is split among programs. There are none if it is not."""

    values: Tensor  # [row, head, split, dim]
    lse: Tensor
    num_splits: int

    @classmethod
    def allocate(cls, out: Tensor, num_rows: int, num_heads: int, dim: int, num_splits: int) -> Self:
        num_splits = min(max(num_splits, 1), MAX_ATTENTION_SPLITS)
        values = out.new_empty(num_rows if num_splits > 1 else 1, num_heads, num_splits, dim, dtype=torch.float32)
        return cls(values, values.new_empty(values.shape[:3]), num_splits)

    def merge(self, kernels: CudaKernels, out: Tensor, listed: Tensor | None, carveout: int) -> None:
        num_rows, num_heads, _, dim = self.values.shape
        grid = (num_rows if self.num_splits > 1 else 0, num_heads)  # the warm-up compiles it even with no programs
        kernels.launch(
            sparse_decode.merge_selected, grid, out, *self, listed, HEADS=num_heads, DIM=dim,
            BLOCK_P=MAX_ATTENTION_SPLITS, num_warps=min(max(next_power_of_2(dim) // 64, 2), 8), carveout=carveout,
        )  # fmt: skip


class CudaSparseOps(SparseOps):
    kernels: CudaKernels

    def store(self, keys: Tensor, rows: Rows, kv: KVView, block: int = 1) -> None:
        (_, per_page, width), pool = kv.pool.shape, self.kernels.view_pool(kv.pool)
        self.kernels.launch(
            sparse_index.store_index_keys, (len(keys), 1), keys, pool, kv.pages, rows.slots, rows.positions,
            kv.pages.stride(0), keys.stride(0), WIDTH=width, BLOCK=block, PAGE=kv.page_size or per_page,
            PER_PAGE=per_page, num_warps=2, carveout=choose_carveout(len(keys)),
        )  # fmt: skip

    def label(self, qkv: Tensor, heads: Heads, channels: Tensor, rows: Rows, kv: KVView, labels: KVView) -> Tensor:
        queries = qkv.new_empty(len(qkv), channels.numel())
        self.kernels.launch(
            sparse_index.store_labels, (len(qkv), heads.num_kv), queries, qkv, channels,
            self.kernels.view_pool(kv.pool)[0], kv.pages, labels.pool, labels.pages, rows.slots, rows.positions,
            kv.pages.stride(0), labels.pages.stride(0), GROUP=heads.num_query // heads.num_kv, KV_HEADS=heads.num_kv,
            DIM=heads.dim, CHANNELS=channels.shape[1], STRIDE=qkv.shape[1], PAGE=kv.pool.shape[3], num_warps=2,
            carveout=choose_carveout(len(qkv)),
        )  # fmt: skip
        return queries

    def schedule(self, num_rows: int, heads: Heads, index: IndexHeads) -> dict[str, Ints]:
        return {}

    def select(
        self,
        queries: Tensor,
        weights: Tensor | None,
        index: IndexHeads,
        rows: Rows,
        kv: KVView,
        listed: Tensor | None = None,
    ) -> Selection:
        count, (_, per_page, cached_width) = len(queries if listed is None else listed), kv.pool.shape
        page_size, kernels = kv.page_size or per_page, self.kernels
        positions, counts = rows.slots.new_empty(count, index.num_keys, index.width), rows.slots.new_empty(count)
        longest = _round_up(ceil_div(kv.pages.shape[1] * page_size, index.block))
        step = max(MAX_SCORES // (longest * index.num_keys), 1)
        scores = queries.new_empty(min(step, count) * index.num_keys, longest, dtype=torch.float32)
        tile = self.tile_scores(index, listed is None and count > MAX_FEW_ROWS)
        chunk = min(max(next_power_of_2(longest), 1024), CHUNK)
        # The programs of one launch that fit the GPU at once may each keep a top k.
        most_parts = min(ceil_div(longest, chunk), max(kernels.gpu.num_multiprocessors // len(scores), 1))
        width = _round_up(most_parts * index.top_k)
        size = len(scores) * width if most_parts > 1 else 0
        finalists = (counts.new_empty(size * index.block), scores.new_empty(size)) if longest > chunk else (None, None)
        launch = partial(
            kernels.launch, KEYS=index.num_keys, BLOCK=index.block, MAX_BLOCKS=index.max_blocks,
            carveout=choose_carveout(len(queries)),
        )  # fmt: skip
        for first in range(0, count, step):
            num_rows, located = min(step, count - first), (rows.slots, rows.positions, listed, first)
            num_tiles = ceil_div(num_rows, tile.num_rows) * ceil_div(index.num_keys, tile.num_keys)
            num_splits = min(max(tile.num_programs // num_tiles, 1), ceil_div(longest, tile.block_n))
            launch(
                sparse_index.score_blocks, (num_tiles, num_splits), scores, queries, weights, kv.pool, kv.pages,
                *located, first + num_rows, num_splits, kv.pages.stride(0), longest, QUERIES=index.num_query,
                DIM=index.dim, RELU=index.has_relu, CACHED=cached_width, PAGE=page_size, PER_PAGE=per_page,
                TILE_ROWS=tile.num_rows, TILE_KEYS=tile.num_keys, BLOCK_N=tile.block_n, AHEAD=AHEAD,
                num_warps=tile.num_warps, num_stages=tile.num_stages,
            )  # fmt: skip
            launch(
                sparse_select.select_top, (num_rows * index.num_keys, most_parts), positions, counts, scores,
                *finalists, kernels.counters, *located, most_parts, longest, width, TOP_K=index.top_k,
                WIDTH=index.width, CHUNK=chunk, num_warps=max(chunk // SCORES_PER_WARP, 4), num_stages=1,
            )  # fmt: skip
        return Selection(positions, counts, listed)

    def attend(
        self, qkv: Tensor, heads: Heads, selection: Selection, rows: Rows, kv: KVView, out: Tensor | None = None
    ) -> Tensor:
        (count, num_keys, width), kernels, tile = selection.positions.shape, self.kernels, self.tile_attention(heads)
        out = qkv.new_empty(count, heads.num_query * heads.dim) if out is None else out
        num_tasks, carveout = count * heads.num_kv, choose_carveout(len(qkv))
        parts = AttentionParts.allocate(out, count, heads.num_query, heads.dim, tile.num_programs // num_tasks)
        kernels.launch(
            sparse_decode.attend_selected, (num_tasks, parts.num_splits), out, qkv,
            *kernels.view_pool(kv.pool).unbind(), kv.pages, *selection, rows.slots, rows.positions, *parts,
            kv.pages.stride(0), float(kv.scales.value) if kv.scales else None, HEADS=heads.num_query,
            KV_HEADS=heads.num_kv, DIM=heads.dim, STRIDE=qkv.stride(0), PAGE=kv.pool.shape[3], SCALE=heads.scale,
            CAP=heads.logit_cap, KEYS=num_keys, WIDTH=width, BLOCK_N=tile.block_n, num_warps=tile.num_warps,
            num_stages=tile.num_stages, carveout=carveout,
        )  # fmt: skip
        parts.merge(kernels, out, selection.listed, carveout)
        return out

    def view_latents(self, selection: Selection, rows: Rows, kv: KVView) -> tuple[Rows, KVView]:
        (count, _, width), (_, page_size, dim) = selection.positions.shape, kv.pool.shape
        table, slots, positions = kv.pages.new_empty(count, width), kv.pages.new_empty(count), kv.pages.new_empty(count)
        launch = partial(self.kernels.launch, carveout=choose_carveout(len(rows.slots)))
        launch(
            sparse_decode.list_places, (count, ceil_div(width, SCAN_BLOCK)), table, slots, positions, *selection,
            rows.slots, rows.positions, kv.pages, kv.pages.stride(0), WIDTH=width, PAGE=page_size, BLOCK_N=SCAN_BLOCK,
        )  # fmt: skip
        # Attention reads its rows and page table before it waits for earlier kernels: see `common.py`.
        launch(sparse_decode.fence, (1, 1), table, num_warps=1, overlap=False)
        return as_rows(slots, positions), replace(kv, pool=kv.pool.view(-1, 1, dim), pages=table)

    def tile_scores(self, index: IndexHeads, has_many_rows: bool) -> SparseTile:
        gpu, dim = self.kernels.gpu, next_power_of_2(index.dim)
        if self.kernels.dtype.itemsize != 2 or gpu.capability < 80:  # the operands then take float32's shared memory
            return SparseTile(16, 4, 1, 4 * gpu.num_multiprocessors)
        num_keys = min(next_power_of_2(index.num_keys), max(256 // dim, 1))
        if has_many_rows:
            num_rows = max(min(128 // (num_keys * next_power_of_2(index.num_query)), 16), 1)
            return SparseTile(64, 4, 3 if dim <= 128 else 2, 8 * gpu.num_multiprocessors, num_rows, num_keys)
        block_n = 128 if num_keys * dim <= 128 else 64
        return SparseTile(block_n, 4, 3 if gpu.capability == 90 else 2, 2 * gpu.num_multiprocessors, 1, num_keys)

    def tile_attention(self, heads: Heads) -> SparseTile:
        tile, num_multiprocessors = (
            self.kernels.tile_attention(heads).light_decode,
            self.kernels.gpu.num_multiprocessors,
        )
        if heads.dim == 128 and self.kernels.gpu.capability == 90 and self.kernels.dtype.itemsize == 2:
            return SparseTile(128, 4, 3, num_multiprocessors)
        if heads.dim <= 128:
            return SparseTile(tile.block_n, tile.num_warps, tile.num_stages, 4 * num_multiprocessors)
        return SparseTile(tile.block_n, tile.num_warps, min(tile.num_stages, 3), 2 * num_multiprocessors)


def _round_up(num_scores: int) -> Aligned:
    return Aligned(ceil_div(num_scores, sparse_index.RUN.value) * sparse_index.RUN.value)
