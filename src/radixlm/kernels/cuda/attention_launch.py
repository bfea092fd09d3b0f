"""`Kernels.attend` for CUDA: chooses a kernel for each of a step's work lists, and launches it."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from radixlm.kernels.cuda import attention, attention_fp8
from radixlm.kernels.cuda.attention_schedule import count_parts
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Launcher
from radixlm.kernels.cuda.tiling import AttentionTile, choose_carveout, tile_merge
from radixlm.kernels.operands import Heads, KVView, Rows
from radixlm.kernels.reference import alibi_slopes

if TYPE_CHECKING:
    from radixlm.kernels.cuda.backend import CudaKernels


def attend(kernels: "CudaKernels", qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None) -> Tensor:
    tiling, work, num_rows = kernels.tile_attention(heads), kv.work, qkv.shape[0]
    kv = replace(kv, pool=kernels.view_pool(kv.pool)) if kv.pool.itemsize == 1 else kv
    out = qkv.new_empty(num_rows, heads.num_query * heads.dim)
    parts, lse = allocate_parts(qkv, count_parts(work, heads, tiling), heads.num_query, heads.dim)
    slopes = alibi_slopes(heads, kernels.device) if heads.alibi else None
    launch = partial(_launch, kernels.launch, qkv, heads)

    def launch_portable(kernel: Any, tile: AttentionTile, rows: Rows, kv: KVView, items: Tensor, *args: Any) -> None:
        launch(
            kernel, tile, items.shape[0] * heads.num_kv, rows, kv, items, parts, lse, *args, CAP=heads.logit_cap,
            BLOCK_D=max(next_power_of_2(heads.dim), 16), num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip

    if (tiles := work.get("tiles")) is not None:
        source = _convert_cache(kernels, heads, rows, kv) if "runs" in work else (rows, kv)
        if tiling.hopper and "lookahead" not in work and suits_hopper(source[1].pool):
            from radixlm.kernels.cuda.attention_hopper import pipelined_extend

            tile, count = tiling.hopper.extend, tiles.shape[0] * heads.num_kv
            launch(
                pipelined_extend, tile, min(count, kernels.gpu.num_multiprocessors), *source,
                tiles, parts, lse, sinks, out, count, STAGES=tile.num_stages, maxnreg=168,
            )  # fmt: skip
        else:
            launch_portable(attention.extend, tiling.extend, *source, tiles, work.get("lookahead"), sinks, slopes, out)
    if (items := work.get("decode")) is not None:
        if has_shared := "shared" in work:
            launch_portable(attention.shared, tiling.shared, rows, kv, work["shared"], work["members"])
        if tiling.hopper and suits_hopper(kv.pool):
            from radixlm.kernels.cuda.attention_hopper_decode import pipelined_decode

            tile = tiling.hopper.lone_decode if num_rows == 1 else tiling.hopper.decode
            args = (items, parts, lse, sinks, out, int(has_shared))
            launch(pipelined_decode, tile, items.shape[0] * heads.num_kv, rows, kv, *args, STAGES=tile.num_stages)
        else:
            tile = tiling.light_decode if has_shared or num_rows == 1 else tiling.decode
            launch_portable(attention.decode, tile, rows, kv, items, sinks, slopes, out, int(has_shared))
    merge(kernels.launch, out, parts, lse, work["merges"])
    return out.mul_(kv.scales.value) if kv.scales else out


def suits_hopper(pool: Tensor) -> bool:
    """Hopper's kernels copy 16-bit values as they are, and take any 16 aligned positions to lie in one page."""
    return pool.itemsize == 2 and pool.shape[-2] % 16 == 0


def allocate_parts(queries: Tensor, count: int, num_heads: int, dim: int) -> tuple[Tensor, Tensor]:
    """Room for the results over parts of contexts, and for their log-sum-exps."""
    return queries.new_empty(count, num_heads, dim), queries.new_empty(count, num_heads, dtype=torch.float32)


def merge(launch: Launcher, out: Tensor, parts: Tensor, lse: Tensor, merges: Tensor) -> None:
    (_, num_heads, dim), num_rows = parts.shape, out.shape[0]
    tile = tile_merge(dim, num_rows == 1)
    launch(
        attention.merge, (ceil_div(num_heads, tile.block_h) * ceil_div(dim, tile.block_d), merges.shape[0]),
        out, parts, lse, merges, HEADS=num_heads, DIM=dim, BLOCK_P=tile.block_p, BLOCK_H=tile.block_h,
        BLOCK_D=tile.block_d, num_warps=tile.num_warps, num_stages=1, carveout=choose_carveout(num_rows),
    )  # fmt: skip


def _launch(
    launch: Launcher, qkv: Tensor, heads: Heads, kernel: Any, tile: AttentionTile, num_programs: int,
    rows: Rows, kv: KVView, *args: Any, **constants: Any,
) -> None:  # fmt: skip
    launch(
        kernel, (num_programs, 1), qkv, *kv.pool.unbind(), kv.pages, kv.pages.stride(0), rows.slots, rows.positions,
        *args, HEADS=heads.num_query, KV_HEADS=heads.num_kv, DIM=heads.dim, PAGE=kv.pool.shape[3], SCALE=heads.scale,
        WINDOW=heads.window, CHUNKED=heads.chunked, ROW_HEADS=qkv.shape[1] // heads.dim, BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n, carveout=choose_carveout(qkv.shape[0]), **constants,
    )  # fmt: skip


def _convert_cache(kernels: "CudaKernels", heads: Heads, rows: Rows, kv: KVView) -> tuple[Rows, KVView]:
    """A 16-bit copy of the long spans' contexts. A slot is then a first page, and the table's rows overlap."""
    runs = kv.work["runs"]
    pool, pages = kernels.empty(2, len(runs), heads.num_kv, attention_fp8.RUN, heads.dim), runs.new_empty(len(runs), 1)
    kernels.launch(
        attention_fp8.convert_pages, (len(runs), heads.num_kv), *kv.pool.unbind(), kv.pages,
        rows.slots, rows.positions, runs, *pool.unbind(), pages, kv.pages.stride(0),
        KV_HEADS=heads.num_kv, DIM=heads.dim, PAGE=kv.pool.shape[3], RUN=attention_fp8.RUN,
    )  # fmt: skip
    return replace(rows, slots=kv.work["places"]), replace(kv, pool=pool, pages=pages)
