"""`SparseOps` for a CPU. A row's scores and its selection do not depend on the batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.cpu.arguments import GROUP, LANES, PANEL, Floats, Ints, KernelVariant, PagedKV
from radixlm.kernels.cpu.backend import CpuKernels, Launch, cache_args
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.mla import vector_cache_args
from radixlm.kernels.cpu.packing import ELEMENTS
from radixlm.kernels.operands import Heads, KVView, Rows
from radixlm.kernels.sparse_attention import IndexHeads, Places, Selection, SparseOps, as_rows


class StoreIndexKeysArgs(NamedTuple):
    keys: Floats
    stride: int
    cache: PagedKV  # its pool is [page, per_page, width]
    per_page: int
    width: int
    block: int


class GatherLabelsArgs(NamedTuple):
    query_labels: Floats
    key_labels: Floats
    qkv: Floats
    stride: int
    channels: Ints
    cache: PagedKV
    num_query: int
    num_kv: int
    dim: int
    num_channels: int


class SelectTopArgs(NamedTuple):
    positions: Ints
    counts: Ints
    listed: Ints  # may be null
    queries: Floats
    weights: Floats  # may be null
    cache: PagedKV  # its pool is [page, per_page, cached_width]
    per_page: int
    cached_width: int
    num_query: int  # this and the rest are the `IndexHeads`
    dim: int
    top_k: int
    block: int
    num_keys: int
    has_relu: int
    max_blocks: int
    width: int


class ListPlacesArgs(NamedTuple):
    table: Ints
    own_slots: Ints
    own_positions: Ints
    positions: Ints
    counts: Ints
    listed: Ints  # may be null
    slots: Ints
    pages: Ints
    pages_stride: int
    num_keys: int
    width: int
    places: Places


class CopyRowsArgs(NamedTuple):
    out: Floats
    out_rows: Ints  # this and `rows` may be null
    x: Floats
    rows: Ints
    width: int  # of `out`
    stride: int  # of `x`


class CpuSparseOps(SparseOps):
    kernels: CpuKernels

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__(kernels)
        typed = [KernelVariant(kernel, ELEMENTS[kernels.dtype]) for kernel in (SelectTopArgs, StoreIndexKeysArgs)]
        load_kernels([*typed, KernelVariant(ListPlacesArgs), KernelVariant(CopyRowsArgs)])

    def store(self, keys: Tensor, rows: Rows, kv: KVView, block: int = 1) -> None:
        _, per_page, width = kv.pool.shape
        store = StoreIndexKeysArgs(keys, keys.stride(0), vector_cache_args(rows, kv), per_page, width, block)
        self.kernels.launch(Launch(store, len(keys), ELEMENTS[kv.pool.dtype]))

    def label(self, qkv: Tensor, heads: Heads, channels: Tensor, rows: Rows, kv: KVView, labels: KVView) -> Tensor:
        queries, keys = (self.kernels.empty(len(qkv), channels.numel()) for _ in "qk")
        shape = (heads.num_query, heads.num_kv, heads.dim, channels.shape[1])
        gather = GatherLabelsArgs(queries, keys, qkv, qkv.stride(0), channels, cache_args(rows, kv), *shape)
        self.kernels.launch(Launch(gather, len(qkv), ELEMENTS[kv.pool.dtype], heads.dim))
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
        cache = vector_cache_args(rows, kv)
        positions = self.kernels.empty(count, index.num_keys, index.width, dtype=torch.int32)
        counts = self.kernels.empty(count, dtype=torch.int32)
        select = SelectTopArgs(
            positions, counts, listed, queries, weights, cache, per_page, cached_width, index.num_query,
            index.dim, index.top_k, index.block, index.num_keys, index.has_relu, index.max_blocks, index.width,
        )  # fmt: skip
        dim, num_scores = -(-index.dim // GROUP) * GROUP, kv.pages.shape[1] * cache.page_size // index.block + PANEL
        scratch_floats = dim * (LANES + PANEL + index.num_query) + index.num_query * PANEL + num_scores
        self.kernels.launch(Launch(select, count * index.num_keys, ELEMENTS[kv.pool.dtype], scratch_floats))
        return Selection(positions, counts, listed)

    def locate(self, selection: Selection, rows: Rows, pages: Tensor, places: Places) -> tuple[Rows, Tensor]:
        num_rows, num_keys, width = selection.positions.shape
        table = self.kernels.empty(num_rows * places.num_heads, width, dtype=torch.int32)
        slots, positions = self.kernels.empty(2, len(table), dtype=torch.int32).unbind()
        given = (*selection, rows.slots, pages, pages.stride(0), num_keys, width, places)
        self.kernels.launch(Launch(ListPlacesArgs._make((table, slots, positions, *given)), len(table)))
        return as_rows(slots, positions), table

    def copy_rows(self, out: Tensor, out_rows: Tensor | None, x: Tensor, rows: Tensor | None) -> None:
        copy = CopyRowsArgs(out, out_rows, x, rows, out.shape[1], x.stride(0))
        self.kernels.launch(Launch(copy, len(out if out_rows is None else out_rows)))
