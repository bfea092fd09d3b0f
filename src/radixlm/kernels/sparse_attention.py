"""Sparse attention in plain PyTorch: each row selects some positions of its context, and attends only to those.

`select` scores the context with small index keys, which have a cache of their own, and keeps the top k. `attend` then
lists where the selected positions are in the KV cache. That list is a page table with pages of one position, so
attention over a selection is a decoding step of the dense kernels, in which every row is a sequence of its own. On
CUDA only latent attention works that way, and `attend` has a kernel that reads the selection itself.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Heads, Ints, KVView, Layout, Norm, Rows
from radixlm.kernels.reference import Ops, to_cache


@dataclass(frozen=True)
class IndexHeads:
    """How one layer scores and selects positions.

    The candidates are the complete blocks up to the row's own position. A block's key is cached at its last position.
    Its score is the sum over the queries of weight * relu(query . key). A row selects the `top_k` best blocks, of which
    the earlier wins a tie, and also the positions after the last complete block.
    """

    num_query: int  # for each key
    dim: int
    top_k: int
    block: int = 1  # positions
    num_keys: int = 1  # side by side at the start of a cached vector; one for all KV heads, or one for each
    has_relu: bool = True
    max_dense: int = 0  # a row with no more candidates than this selects them all

    @property
    def max_blocks(self) -> int:
        return max(self.top_k, self.max_dense)

    @property
    def width(self) -> int:
        """The most positions that a row selects."""
        return (self.max_blocks + 1) * self.block - 1


class Selection(NamedTuple):
    """The positions that some rows attend to. All tensors are int32."""

    positions: Tensor  # [selecting row, index key, `IndexHeads.width`], ascending; undefined past the row's count
    counts: Tensor  # [selecting row]; a padding row selects position 0
    listed: Tensor | None  # the row that each is, or -1 for padding; None if all rows select


class Places(NamedTuple):
    """Numbers a pool's vectors: page * page_step + KV head * head_step + position in page."""

    page_size: int
    num_heads: int
    page_step: int
    head_step: int


class SparseOps(Ops):
    def allocate_pool(self, num_layers: int, num_pages: int, page_size: int, width: int) -> Tensor:
        """Index keys: [layer, page, position in page, width]. They are never FP8, and are not initialised."""
        shape = (num_layers, num_pages, page_size, width)
        return torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device)

    def schedule(self, num_rows: int, heads: Heads, index: IndexHeads) -> dict[str, Ints]:
        """The work lists of `attend`, for so many selecting rows."""
        work: dict[str, Ints] = self.kernels.schedule(lay_out_selections(num_rows * heads.num_kv, index), _group(heads))
        return work

    def rotate(self, x: Tensor, heads: Heads, norm: Norm | None, rotations: Tensor, rows: Rows, kv: KVView) -> None:
        """Normalise and rotate the `heads.num_query` heads of `x` in place, as `rotate_and_store` does queries."""
        unused = replace(kv, pool=kv.pool[None, :, None].expand(2, -1, -1, -1, -1))
        self.kernels.rotate_and_store(x, heads, (norm, norm) if norm else None, rotations, rows, unused)

    def store(self, keys: Tensor, rows: Rows, kv: KVView, block: int = 1) -> None:
        """Cache each row of `keys` at that row's position, if that is the last of a `block`."""
        is_last = rows.positions % block == block - 1
        kv.pool[find_vectors(kv, rows.slots[is_last], rows.positions[is_last])] = to_cache(keys[is_last], kv.pool)

    def label(self, qkv: Tensor, heads: Heads, channels: Tensor, rows: Rows, kv: KVView, labels: KVView) -> Tensor:
        """For double sparsity: store some `channels`, int32 [KV head, channel], of each row's cached key in `labels`.

        Returns the same channels of its queries, summed for each KV head: [row, KV head * channel].
        """
        pages, within = find_pages(kv, rows.slots, rows.positions, kv.pool.shape[3])
        grouped = qkv[:, : heads.num_query * heads.dim].float().view(len(qkv), heads.num_kv, -1, heads.dim)
        heavy = channels.long().expand(len(qkv), -1, -1)
        self.store(kv.pool[0][pages, :, within].float().gather(2, heavy).flatten(1), rows, labels)
        return grouped.sum(dim=2).gather(2, heavy).flatten(1).to(qkv.dtype)

    def select(
        self,
        queries: Tensor,
        weights: Tensor | None,
        index: IndexHeads,
        rows: Rows,
        kv: KVView,
        listed: Tensor | None = None,
    ) -> Selection:
        """`queries` is [row, index key * query * dim], and `weights` [row, query] or None for ones."""
        wanted = range(len(queries)) if listed is None else listed.tolist()
        positions = rows.positions.new_zeros(len(wanted), index.num_keys, index.width)
        counts, block = rows.positions.new_ones(len(wanted)), index.block
        for at, row in enumerate(wanted):
            seen = torch.arange(int(rows.positions[row]) + 1, device=queries.device).expand(index.num_keys, -1)
            if (num_blocks := seen.shape[1] // block) > index.max_blocks:
                cached = kv.pool[find_vectors(kv, rows.slots[row], seen[0, block - 1 :: block])]
                keys = cached[:, : index.num_keys * index.dim].float().view(num_blocks, index.num_keys, -1)
                products = torch.einsum("kqd,bkd->kbq", queries[row].float().view(index.num_keys, -1, index.dim), keys)
                products = products.relu() if index.has_relu else products
                scores = (products if weights is None else products * weights[row].float()).sum(dim=2)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : index.top_k].sort().values
                whole = best[:, :, None] * block + seen[0, :block]
                seen = torch.cat([whole.flatten(1), seen[:, num_blocks * block :]], dim=1)
            positions[at, :, : seen.shape[1]], counts[at] = seen, seen.shape[1]
        return Selection(positions, counts, listed)

    def attend(
        self, qkv: Tensor, heads: Heads, selection: Selection, rows: Rows, kv: KVView, out: Tensor | None = None
    ) -> Tensor:
        """`Kernels.attend` over the selected positions, with `kv.work` from `schedule`.

        If the selection lists its rows, only those rows of `out` are written.
        """
        _, num_pages, num_kv, page_size, dim = kv.pool.shape
        half, page, head, place, _ = kv.pool.stride()
        pool = kv.pool.as_strided((2, num_pages * num_kv * page_size, 1, 1, dim), (half, place, place, place, 1))
        queries = self.kernels.empty(len(selection.counts), heads.num_query * dim)
        self.copy_rows(queries, None, qkv, selection.listed)
        own, table = self.locate(selection, rows, kv.pages, Places(page_size, num_kv, page // place, head // place))
        view = replace(kv, pool=pool, pages=table)
        y: Tensor = self.kernels.attend(queries.view(len(table), -1), _group(heads), own, view).view(queries.shape)
        if out is None:
            return y
        self.copy_rows(out, selection.listed, y, None)
        return out

    def view_latents(self, selection: Selection, rows: Rows, kv: KVView) -> tuple[Rows, KVView]:
        """The selected positions of a latent cache, as `MlaOps.attend` takes them."""
        _, page_size, width = kv.pool.shape
        own, table = self.locate(selection, rows, kv.pages, Places(page_size, 1, page_size, 0))
        return own, replace(kv, pool=kv.pool.view(-1, 1, width), pages=table)

    def locate(self, selection: Selection, rows: Rows, pages: Tensor, places: Places) -> tuple[Rows, Tensor]:
        """A sequence for each selecting row and KV head: its last row, and its page table."""
        slots = rows.slots if selection.listed is None else rows.slots[selection.listed]
        heads = torch.arange(places.num_heads, dtype=torch.int32, device=pages.device)[:, None]
        table = pages[slots[:, None, None], selection.positions // places.page_size] * places.page_step
        table = (table + selection.positions % places.page_size + heads * places.head_step).flatten(0, 1)
        own_slots = torch.arange(len(table), dtype=torch.int32, device=pages.device)
        return as_rows(own_slots, selection.counts.repeat_interleave(places.num_heads) - 1), table

    def copy_rows(self, out: Tensor, out_rows: Tensor | None, x: Tensor, rows: Tensor | None) -> None:
        """out[out_rows] = x[rows], as far as `out` is wide. None is all rows in order, and a row of -1 is skipped."""
        out[slice(None) if out_rows is None else out_rows] = x[slice(None) if rows is None else rows, : out.shape[1]]


def lay_out_selections(count: int, index: IndexHeads) -> Layout:
    """A decoding step of `count` sequences, each as long as a selection can be."""
    rows, ones = np.arange(count, dtype=np.int32), np.ones(count, np.int32)
    return Layout(rows, ones * (index.width - 1), ones, rows, [], None)


def as_rows(slots: Tensor, positions: Tensor) -> Rows:
    """For attention, which reads no tokens or horizons."""
    return Rows(slots, slots, positions, positions)


def find_pages(kv: KVView, slots: Tensor, positions: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """The page of each position, and its place in that page."""
    return kv.pages[slots, positions // page_size], positions % page_size


def find_vectors(kv: KVView, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a pool of [page, vector, width]. If it has fewer vectors than positions, neighbours share one."""
    page_size = kv.page_size or kv.pool.shape[1]
    pages, within = find_pages(kv, slots, positions, page_size)
    return pages, within * kv.pool.shape[1] // page_size


def _group(heads: Heads) -> Heads:
    """One KV head and its queries."""
    assert not (heads.window or heads.alibi or heads.two_way), "these depend on where a key is"
    return replace(heads, num_query=heads.num_query // heads.num_kv, num_kv=1, always_causal=True)
