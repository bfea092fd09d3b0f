"""`MlaOps` for CUDA. Long spans go to the kernels of `mla_prefill.py`, and all other rows to `mla_decode.py`.

The work lists are those of `attention_schedule.py`, and these:

    absorbed  a row that `mla_decode.py` handles
    runs      last row of a span, first of the RUN positions that one program gathers for it
    expanded  first row of a tile, its number of rows, where its span's context was gathered to

In deterministic mode every row, of a prompt too, is one item of `decode`, and has nothing to merge.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from radixlm.kernels.cuda import attention_launch, mla_decode, mla_prefill
from radixlm.kernels.cuda.attention_schedule import _enumerate_runs, _table, count_parts, schedule
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div
from radixlm.kernels.cuda.launcher import Gpu
from radixlm.kernels.cuda.tiling import AttentionTile, AttentionTiling, choose_carveout
from radixlm.kernels.mla import LatentHeads, MlaOps
from radixlm.kernels.operands import Ints, KVView, Layout, Matrix, Norm, Rows

RUN = 16
MIN_EXPANDED_SPAN = 256  # expanding a position costs what 171 queries save on it, at DeepSeek's sizes
# The most scratch memory for expanding cached context. The warm-up has none, so this must fit the pool's margin.
MAX_EXPANDED_PAST_BYTES = 1 << 28
MAX_FEW_ROWS = 64


@dataclass(frozen=True)
class MlaTiling:
    attention: AttentionTiling
    num_ahead: int  # how far ahead, if at all, `decode` brings positions into the L2 cache; at most 256
    hopper_decode: AttentionTile | None
    expanded: AttentionTile
    prepare: tuple[AttentionTile, AttentionTile]  # for few rows and for many
    finish: tuple[AttentionTile, AttentionTile]


@cache
def tile_mla(gpu: Gpu, heads: LatentHeads, itemsize: int) -> MlaTiling:
    """A query's accumulator has a float for each latent dimension, so the registers hold at most 64 queries."""
    small = AttentionTile(16, 16, 4, 1)
    wide = narrow = AttentionTile(8 if heads.rank > 256 else 16, 16, 4, 1)  # without tensor cores, operands are float32
    flat = small
    prepare = finish = (small, small)
    if itemsize == 2 and gpu.capability >= 80:
        wide, narrow, flat = AttentionTile(32, 16, 8, 2), AttentionTile(16, 32, 4, 2), AttentionTile(64, 32, 4, 2)
        prepare = AttentionTile(16, 64, 4, 1), AttentionTile(64, 128, 4, 1)
        finish = small, AttentionTile(32, 32, 4, 1)
    if itemsize == 2 and gpu.capability == 90:
        wide, flat = AttentionTile(64, 64, 8, 2), AttentionTile(128, 64, 8, 3)
        finish = AttentionTile(16, 32, 4, 1), AttentionTile(64, 64, 8, 1)
        narrow = AttentionTile(16, 32, 4, 3) if heads.count <= 16 else wide
    if max(heads.plain_dim, heads.value_dim) > 128:  # as in GLM-4.7-Flash: half as many keys fit in shared memory
        flat = replace(flat, block_n=max(flat.block_n // 2, 16))
    fits_hopper = itemsize == 2 and heads.count <= 16 and (heads.rank, heads.rotary_dim) == (512, 64)
    hopper_decode = AttentionTile(16, 64, 4, 2) if gpu.has_hopper_attention and fits_hopper else None
    num_programs = gpu.num_multiprocessors * (2 if narrow.block_m == 16 and not hopper_decode else 1)
    num_items = max(num_programs // ceil_div(heads.count, narrow.block_m), 1)
    attention = AttentionTiling(
        extend=wide, shared=wide, decode=narrow, light_decode=narrow, num_decode_items=num_items,
        num_lone_items=num_items, num_shared_items=gpu.num_multiprocessors, min_part_tokens=64,
        num_multiprocessors=gpu.num_multiprocessors,
    )  # fmt: skip
    # With two stages, a block's copy begins only when the block before it is done.
    return MlaTiling(attention, narrow.block_n if narrow.num_stages == 2 else 0, hopper_decode, flat, prepare, finish)


class CudaMlaOps(MlaOps):
    kernels: CudaKernels

    def tile(self, heads: LatentHeads) -> MlaTiling:
        tiling = tile_mla(self.kernels.gpu, heads, self.kernels.dtype.itemsize)
        if self.kernels.is_batch_invariant:  # the tiles for few rows serve any number
            return replace(tiling, prepare=(tiling.prepare[0],) * 2, finish=(tiling.finish[0],) * 2, hopper_decode=None)
        return tiling

    def schedule(self, layout: Layout, heads: LatentHeads) -> dict[str, Ints]:
        if self.kernels.is_batch_invariant:
            return _list_whole_rows(layout)
        tiling, work = self.tile(heads), {}
        if heads.count >= tiling.attention.shared.block_m:  # one row's heads fill a tile
            layout = replace(layout, shared_prefixes=[])
        is_long = layout.lengths >= MIN_EXPANDED_SPAN
        if is_long.any():
            position_bytes = self.kernels.dtype.itemsize * heads.count * (heads.plain_dim + heads.value_dim)
            past = (layout.starts * is_long).cumsum(dtype=np.int64) * (layout.starts > 0)
            is_long &= past <= MAX_EXPANDED_PAST_BYTES // position_bytes
        if is_long.any():
            work, layout = _cut_long_spans(layout, is_long, tiling.expanded), _without(layout, is_long)
        span, offset = _enumerate_runs(layout.lengths)
        padded = layout.num_padded_rows
        work["absorbed"] = np.arange(padded, dtype=np.int32) if padded else layout.first_rows[span] + offset
        return work | schedule(layout, heads.absorbed(), tiling.attention)

    def attend(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        norm: Norm,
        up: tuple[Matrix, ...],
        rotations: Tensor,
        rows: Rows,
        kv: KVView,
        selected: tuple[Rows, KVView] | None = None,
    ) -> Tensor:
        num_rows, tiling, listed, weight = queries.shape[0], self.tile(heads), kv.work["absorbed"], up[0].weight
        kv = replace(kv, pool=self.kernels.view_pool(kv.pool)) if kv.pool.itemsize == 1 else kv
        mixed = queries.new_empty(num_rows, heads.count, heads.rank)
        out = queries.new_empty(num_rows, heads.count * heads.value_dim)
        num_listed = listed.shape[0]
        before, after = tiling.prepare[num_listed > MAX_FEW_ROWS], tiling.finish[num_listed > MAX_FEW_ROWS]
        launch = partial(
            self.kernels.launch, HEADS=heads.count, RANK=heads.rank, PLAIN=heads.plain_dim, VALUE=heads.value_dim,
            carveout=choose_carveout(num_rows),
        )  # fmt: skip

        count = ceil_div(num_listed, before.block_m) * heads.count * ceil_div(heads.rank, before.block_n)
        launch(
            mla_decode.prepare, (count + num_rows, 1), queries, latents, norm.weight, weight, rotations, rows.slots,
            rows.positions, kv.pages, kv.pool, listed, mixed, num_listed, count, kv.pages.stride(0), float(norm.eps),
            ROTARY=heads.rotary_dim, QUERIES_ROW=queries.shape[1], LATENTS_ROW=latents.shape[1], PAGE=kv.pool.shape[1],
            **_constants(before),
        )  # fmt: skip
        self._average(mixed, queries, heads, *(selected or (rows, kv)))
        count = ceil_div(num_listed, after.block_m) * heads.count * ceil_div(heads.value_dim, after.block_n)
        launch(mla_decode.finish, (count, 1), mixed, weight, listed, out, num_listed, **_constants(after))
        if "runs" in kv.work:
            self._expand(out, queries, heads, weight, rows, kv)
        return out

    def _average(self, mixed: Tensor, queries: Tensor, heads: LatentHeads, rows: Rows, kv: KVView) -> None:
        work, tiling, carveout = kv.work, self.tile(heads), choose_carveout(queries.shape[0])
        pool = self.kernels.view_pool(kv.pool)

        def launch(kernel: Any, num_programs: int, *args: Tensor, **constants: Any) -> None:
            self.kernels.launch(
                kernel, (num_programs, 1), mixed, queries, pool, kv.pages, rows.slots, *args, kv.pages.stride(0),
                HEADS=heads.count, RANK=heads.rank, PLAIN=heads.plain_dim, ROTARY=heads.rotary_dim,
                QUERIES_ROW=queries.shape[1], PAGE=kv.pool.shape[1], SCALE=heads.scale, carveout=carveout, **constants,
            )  # fmt: skip

        def orient(tile: AttentionTile) -> dict[str, Any]:
            return _constants(tile) | {"TRANSPOSED": 16 <= tile.block_m < tile.block_n}

        if (tiles := work.get("tiles")) is not None:
            launch(mla_decode.extend, tiles.shape[0], rows.positions, tiles, **orient(tiling.attention.extend))
        if (items := work.get("decode")) is None:
            return
        merges = work.get("merges")  # deterministic mode has none
        num_parts = 1 if merges is None else count_parts(work, heads.absorbed(), tiling.attention)
        parts, lse = attention_launch.allocate_parts(mixed, num_parts, heads.count, heads.rank)
        if (shared := work.get("shared")) is not None:
            args = (shared, work["members"], parts, lse)
            launch(mla_decode.shared, shared.shape[0], *args, **orient(tiling.attention.shared))
        args = (rows.positions, items, parts, lse)
        if (tile := tiling.hopper_decode) and attention_launch.suits_hopper(pool):
            from radixlm.kernels.cuda.attention_hopper_decode import pipelined_mla_decode

            launch(pipelined_mla_decode, items.shape[0], *args, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n)
        else:
            tile = tiling.attention.decode
            num_programs = items.shape[0] * ceil_div(heads.count, tile.block_m)
            launch(mla_decode.decode, num_programs, *args, AHEAD=tiling.num_ahead, **orient(tile))
        if merges is not None:
            attention_launch.merge(self.kernels.launch, mixed, parts, lse, merges)

    def _expand(self, out: Tensor, queries: Tensor, heads: LatentHeads, up: Tensor, rows: Rows, kv: KVView) -> None:
        runs, tiles, launch = kv.work["runs"], kv.work["expanded"], self.kernels.launch
        latents, keys = (queries.new_empty(runs.shape[0] * RUN, dim) for dim in (heads.rank, heads.rotary_dim))
        launch(
            mla_prefill.gather, (runs.shape[0], 1), kv.pool, kv.pages, rows.slots, rows.positions, runs, latents, keys,
            kv.pages.stride(0), RANK=heads.rank, ROTARY=heads.rotary_dim, PAGE=kv.pool.shape[1], RUN=RUN,
        )  # fmt: skip
        launch(
            mla_prefill.attend, (tiles.shape[0] * heads.count, 1), queries, latents @ up.T, keys, rows.positions, tiles,
            out, HEADS=heads.count, PLAIN=heads.plain_dim, ROTARY=heads.rotary_dim, VALUE=heads.value_dim,
            QUERIES_ROW=queries.shape[1], SCALE=heads.scale, **_constants(self.tile(heads).expanded),
        )  # fmt: skip


def _constants(tile: AttentionTile) -> dict[str, Any]:
    return dict(zip(("BLOCK_M", "BLOCK_N", "num_warps", "num_stages"), vars(tile).values(), strict=True))


def _list_whole_rows(layout: Layout) -> dict[str, Ints]:
    span, offset = _enumerate_runs(layout.lengths)
    rows, zeros = layout.first_rows[span] + offset, np.zeros_like(span)
    items = _table([zeros + 1, zeros, rows, *[zeros] * 4], layout.starts[span] + offset, layout.num_padded_rows)
    return {"absorbed": np.arange(len(items), dtype=np.int32) if layout.num_padded_rows else rows, "decode": items}


def _cut_long_spans(layout: Layout, wanted: np.ndarray, tile: AttentionTile) -> dict[str, Ints]:
    first_rows, lengths = layout.first_rows, layout.lengths
    sizes = -(-(layout.starts + lengths) // tile.block_n) * tile.block_n * wanted
    span, run = _enumerate_runs(sizes // RUN)
    runs = np.stack([(first_rows + lengths - 1)[span], run * RUN], axis=1)
    span, index = _enumerate_runs(-(-lengths // tile.block_m) * wanted)
    first = index * tile.block_m
    columns = [
        first_rows[span] + first,
        np.minimum(lengths[span] - first, tile.block_m),
        (sizes.cumsum() - sizes)[span],
    ]
    return {"runs": runs, "expanded": _table(columns, layout.starts[span] + first)}


def _without(layout: Layout, unwanted: np.ndarray) -> Layout:
    """The layout of the other spans, which keep their rows. Spans that share a prefix have length 1, so all stay."""
    kept = ~unwanted
    renumbered = kept.cumsum() - 1
    shared = [prefix._replace(spans=renumbered[prefix.spans].tolist()) for prefix in layout.shared_prefixes]
    slots, starts, lengths, rows = (a[kept] for a in (layout.slots, layout.starts, layout.lengths, layout.first_rows))
    return replace(layout, slots=slots, starts=starts, lengths=lengths, first_rows=rows, shared_prefixes=shared)
