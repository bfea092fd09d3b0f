"""`SparseOps` for CUDA. The kernels are in `sparse_select.py`."""

from functools import partial

import torch
from torch import Tensor

from radixlm.kernels.cuda import sparse_select
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div
from radixlm.kernels.operands import Heads, KVView, Rows
from radixlm.kernels.sparse_attention import IndexHeads, Places, Selection, SparseOps, as_rows

MAX_SCORES = 1 << 26  # held at once. Each row has room for the longest context, so a step's rows may take turns
PROGRAMS_PER_MULTIPROCESSOR = 4
SCAN_BLOCK = 1024


class CudaSparseOps(SparseOps):
    kernels: CudaKernels

    def store(self, keys: Tensor, rows: Rows, kv: KVView, block: int = 1) -> None:
        (_, per_page, width), pool = kv.pool.shape, self.kernels.view_pool(kv.pool)
        self.kernels.launch(
            sparse_select.store_index_keys, (len(keys), 1), keys, pool, kv.pages, rows.slots, rows.positions,
            kv.pages.stride(0), keys.stride(0), WIDTH=width, BLOCK=block, PAGE=kv.page_size or per_page,
            PER_PAGE=per_page, num_warps=2,
        )  # fmt: skip

    def label(self, qkv: Tensor, heads: Heads, channels: Tensor, rows: Rows, kv: KVView, labels: KVView) -> Tensor:
        queries, keys = (qkv.new_empty(len(qkv), channels.numel()) for _ in "qk")
        self.kernels.launch(
            sparse_select.gather_labels, (len(qkv), heads.num_kv), queries, keys, qkv, channels,
            self.kernels.view_pool(kv.pool)[0], kv.pages, rows.slots, rows.positions, kv.pages.stride(0),
            GROUP=heads.num_query // heads.num_kv, KV_HEADS=heads.num_kv, DIM=heads.dim, CHANNELS=channels.shape[1],
            STRIDE=qkv.shape[1], PAGE=kv.pool.shape[3], num_warps=2,
        )  # fmt: skip
        self.store(keys, rows, labels)
        return queries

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
        page_size = kv.page_size or per_page
        positions, counts = rows.slots.new_empty(count, index.num_keys, index.width), rows.slots.new_empty(count)
        longest = ceil_div(kv.pages.shape[1] * page_size, index.block)
        step = max(MAX_SCORES // (longest * index.num_keys), 1)
        scores = queries.new_empty(min(step, count) * index.num_keys, longest, dtype=torch.float32)
        has_tensor_cores = queries.itemsize == 2 and self.kernels.gpu.capability >= 80
        block_n = 64 if has_tensor_cores else 16  # without them, the operands take float32's shared memory
        launch = partial(self.kernels.launch, KEYS=index.num_keys, BLOCK=index.block, MAX_BLOCKS=index.max_blocks)
        for first in range(0, count, step):
            num_tasks = min(step, count - first) * index.num_keys
            num_programs = PROGRAMS_PER_MULTIPROCESSOR * self.kernels.gpu.num_multiprocessors
            num_splits = min(ceil_div(num_programs, num_tasks), ceil_div(longest, block_n))
            located = (rows.slots, rows.positions, listed, first)
            launch(
                sparse_select.score_blocks, (num_tasks, num_splits), scores, queries, weights, kv.pool, kv.pages,
                *located, num_splits, kv.pages.stride(0), longest, QUERIES=index.num_query, DIM=index.dim,
                RELU=index.has_relu, CACHED=cached_width, PAGE=page_size, PER_PAGE=per_page, BLOCK_N=block_n,
                num_stages=1,
            )  # fmt: skip
            launch(
                sparse_select.select_top, (num_tasks, 1), positions, counts, scores, *located, longest,
                TOP_K=index.top_k, WIDTH=index.width, BLOCK_N=SCAN_BLOCK, num_warps=8, num_stages=1,
            )  # fmt: skip
        return Selection(positions, counts, listed)

    def locate(self, selection: Selection, rows: Rows, pages: Tensor, places: Places) -> tuple[Rows, Tensor]:
        num_rows, num_keys, width = selection.positions.shape
        table = pages.new_empty(num_rows * places.num_heads, width)
        slots, positions = pages.new_empty(len(table)), pages.new_empty(len(table))
        self.kernels.launch(
            sparse_select.list_places, (len(table), ceil_div(width, SCAN_BLOCK)), table, slots, positions, *selection,
            rows.slots, rows.positions, pages, pages.stride(0), places.page_step, places.head_step,
            HEADS=places.num_heads, KEYS=num_keys, WIDTH=width, PAGE=places.page_size, BLOCK_N=SCAN_BLOCK,
        )  # fmt: skip
        # Attention reads its rows and page table before it waits for earlier kernels: see `common.py`.
        self.kernels.launch(sparse_select.fence, (1, 1), table, num_warps=1, overlap=False)
        return as_rows(slots, positions), table

    def copy_rows(self, out: Tensor, out_rows: Tensor | None, x: Tensor, rows: Tensor | None) -> None:
        count, width = len(out if out_rows is None else out_rows), out.shape[1]
        self.kernels.launch(
            sparse_select.copy_rows, (count, ceil_div(width, SCAN_BLOCK)), out, out_rows, x, rows,
            WIDTH=width, STRIDE=x.stride(0), BLOCK_N=SCAN_BLOCK,
        )  # fmt: skip
