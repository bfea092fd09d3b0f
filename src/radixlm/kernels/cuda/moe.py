"""`MoeOps` for CUDA. Every grid depends only on the number of rows, so the launches fit in a CUDA graph."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.cuda import matvec, moe_hopper, moe_matmul
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Gpu
from radixlm.kernels.cuda.quant_linear import QuantizedMatrix
from radixlm.kernels.cuda.tiling import MatmulTile, choose_carveout
from radixlm.kernels.cuda.w4a16_layout import StripMatrix
from radixlm.kernels.cuda.w4a16_linear import ExpertRows
from radixlm.kernels.moe import ExpertWeights, HashedPicks, MoeOps, RouterWeights, Routing
from radixlm.kernels.operands import Matrix, Norm, size_class

MAX_DEQUANTIZED_LOAD = 8  # rows for each expert. Beyond it, dequantizing the weights takes longer than reading them
MAX_DIRECT_ROWS = 2  # with more, reading an expert once for each of its rows costs more than the sort saves
MAX_PRELOADED_WIDTH = 32768  # of the rows of weights that a program of `matvec.py` holds in its registers


class MoeTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


class CudaMoeOps(MoeOps):
    kernels: CudaKernels

    def rounds(self, num_rows: int, router: RouterWeights, matrix: QuantizedMatrix) -> bool:
        """Whether to quantize the inputs too, for the 8-bit tensor cores."""
        capability, load = self.kernels.gpu.capability, _estimate_load(num_rows, router.routing)
        is_heavy = (load > MAX_DEQUANTIZED_LOAD and capability <= 90) or (matrix.kind == "fp8" and capability == 90)
        return matrix.rounds_inputs and (is_heavy or self.kernels.is_batch_invariant)

    def tile(self, num_rows: int, router: RouterWeights, matrix: Matrix) -> MoeTile:
        gpu, load, itemsize = self.kernels.gpu, _estimate_load(num_rows, router.routing), self.kernels.dtype.itemsize
        if not isinstance(matrix, QuantizedMatrix):
            return tile_moe(gpu, load, matrix.weight.shape[1], itemsize, False)
        if self.rounds(num_rows, router, matrix):
            # Tiles of fewer than 64 rows use another instruction, which rounds differently.
            least = 64 if self.kernels.is_batch_invariant else 0
            return tile_w8a8_moe(gpu, max(load, least), matrix.num_inputs, matrix.has_groups)
        tile = tile_moe(gpu, load, matrix.num_inputs, itemsize, True)
        return tile._replace(block_k=min(tile.block_k, 64)) if self.kernels.is_batch_invariant else tile

    def is_direct(self, num_rows: int, routing: Routing, experts: ExpertWeights) -> bool:
        """Whether to use the kernels of `matvec.py`, which read the picks unsorted."""
        matrices = experts.up, experts.down
        is_plain = experts.clamped is None and experts.orders is None and all(each.bias is None for each in matrices)
        can_read = self.kernels.dtype.itemsize == 2 and all(map(_can_preload, matrices))
        is_tuned = self.kernels.gpu.capability == 90 and not self.kernels.is_batch_invariant
        fits = max(routing.num_picks * experts.inner, experts.height) <= MAX_PRELOADED_WIDTH
        return num_rows <= MAX_DIRECT_ROWS and is_plain and can_read and is_tuned and fits

    def tile_direct(self, matrix: Matrix, width: int) -> MatmulTile:
        """Measured on an H200. Each thread holds up to about 100 registers of weights."""
        itemsize = 1 if isinstance(matrix, QuantizedMatrix) else 2
        is_up, row_bytes = bool(matrix.gate or matrix.activation), width * itemsize
        block_n, num_warps = (8, 4) if is_up and row_bytes <= 6144 else (4, 4) if row_bytes <= 10240 else (2, 8)
        return MatmulTile(1, block_n, 512 * num_warps // itemsize, num_warps, 0, 0)

    def count_columns(self, routing: Routing) -> int:
        return next_power_of_2(routing.num_picks)

    def apply(
        self,
        x: Tensor,
        norm: Norm | None,
        router: RouterWeights,
        experts: ExpertWeights,
        slots: Tensor | None,
        add_to: Tensor | None,
        kept_picks: Tensor | None = None,
        scored: Tensor | None = None,
        hashed: HashedPicks | None = None,
    ) -> Tensor:
        (num_rows, hidden), r = x.shape, router.routing
        out = torch.empty_like(x) if add_to is None else add_to
        if not num_rows:
            return out
        launch = partial(self.kernels.launch, carveout=choose_carveout(num_rows))
        is_direct, given = self.is_direct(num_rows, r, experts), x
        if norm and (norm.centered or not is_direct):
            x, norm = self.kernels.normalize(x, norm), None
        if scored is None and router.norm is None:
            logits = self.kernels.logits(x, router.matrix, norm, None)
        else:
            logits = self.kernels.logits(given if scored is None else scored, router.matrix, router.norm, None)
        picks, weights = self.route(logits, router, slots, kept_picks, hashed)
        if is_direct:
            self._mix_directly(x, norm, r, experts, picks, weights, out, add_to is not None)
            return out
        before, after = (weights, None) if r.scales_inputs else (None, weights)
        held = experts.held or range(r.num_experts)
        if num_rows == 1 and before is None and self.kernels.strips.takes_picks(experts):
            members, counts = picks, None
        else:
            members, counts = picks.new_empty(len(held), num_rows), picks.new_empty(len(held))
            block = 256 if num_rows <= 256 else 2048
            launch(
                moe_matmul.sort_by_expert, (len(held), 1), picks, members, counts, num_rows, FIRST=held.start,
                PICKS=r.num_picks, BLOCK_P=picks.shape[1], BLOCK=block, num_warps=4 if block == 256 else 16,
            )  # fmt: skip

        num_pairs, pairs_per_row, quantized = num_rows * r.num_picks, r.num_picks, self.kernels.quantized
        if experts.orders is not None:
            x, pairs_per_row = quantized.reorder(x, experts.orders, picks, r.num_picks), 1
        products = [(experts.up, experts.inner, experts.inner), (experts.down, hidden, experts.height)]
        if counts is not None and moe_hopper.suits(self.kernels, _estimate_load(num_rows, r), r, experts):
            x, products = moe_hopper.multiply_experts(self.kernels, x, experts, members, counts, r.num_picks), []
        for matrix, width, height in products:
            # `combine` reads every pair.
            allocate = x.new_zeros if experts.held and matrix is experts.down else x.new_empty
            y = allocate(num_pairs, width)
            if isinstance(matrix, StripMatrix):
                rows = ExpertRows(members, counts, pairs_per_row, before, experts.clamped)
                self.kernels.strips.multiply_experts(x, matrix, y, rows, len(held), _estimate_load(num_rows, r))
                x, pairs_per_row, before = y, 1, None
                continue
            tile, most_used = self.tile(num_rows, router, matrix), min(len(held), num_pairs)
            num_tiles = most_used + (num_pairs - most_used) // tile.block_m
            num_blocks = ceil_div(width * (2 if matrix.gate else 1), tile.block_n)
            limit, slope, offset = experts.clamped or (None, None, None)
            weight, scales, x_scales, codes = matrix.weight, None, None, {}
            if isinstance(matrix, QuantizedMatrix):
                scales, codes = matrix.scales, quantized.describe(matrix)
                if self.rounds(num_rows, router, matrix):
                    x, x_scales = quantized.round(x, matrix)
                    weight = weight.view(x.dtype)
            launch(
                moe_matmul.grouped_matmul, (num_tiles * num_blocks, 1),
                x, weight, matrix.bias, y, members, counts, num_rows, scales, x_scales, before,
                EXPERTS=len(held), INPUTS=x.shape[1], OUTPUTS=width, HEIGHT=height,
                PAIRS_PER_ROW=pairs_per_row, GATE=matrix.gate, ACTIVATION=matrix.activation,
                LIMIT=limit, SLOPE=slope, OFFSET=offset, **codes,
                BLOCK_E=next_power_of_2(len(held)), BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
                BLOCK_K=tile.block_k, num_warps=tile.num_warps, num_stages=tile.num_stages,
            )  # fmt: skip
            x, pairs_per_row, before = y, 1, None
        launch(
            moe_matmul.combine, (num_rows * ceil_div(hidden, 512), 1), x, after, out,
            WIDTH=hidden, PICKS=r.num_picks, ADD=add_to is not None, BLOCK=512, num_warps=2,
        )  # fmt: skip
        return out

    def _mix_directly(
        self, x: Tensor, norm: Norm | None, r: Routing, experts: ExpertWeights, picks: Tensor, weights: Tensor,
        out: Tensor, adds: bool,
    ) -> None:  # fmt: skip
        (num_rows, hidden), up, down, held = x.shape, experts.up, experts.down, experts.held or range(r.num_experts)
        inner = x.new_empty(num_rows, r.num_picks * experts.inner)

        def launch(kernel: Any, matrix: Matrix, x: Tensor, height: int, *args: Any, **constants: Any) -> None:
            tile = self.tile_direct(matrix, x.shape[1])
            scales, group = (matrix.scales, matrix.group_size) if isinstance(matrix, QuantizedMatrix) else (None, None)
            self.kernels.launch(
                kernel, (ceil_div(height, tile.block_n), num_rows), x, matrix.weight, scales, *args,
                FIRST=held.start, EXPERTS=len(held), PICKS=r.num_picks, BLOCK_P=picks.shape[1], GROUP=group,
                **constants, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k, num_warps=tile.num_warps,
                carveout=choose_carveout(1),
            )  # fmt: skip

        launch(
            matvec.experts_up, up, x, inner.shape[1] * (2 if up.gate else 1), inner, picks, weights,
            *((norm.weight, float(norm.eps)) if norm else (None, 0.0)),
            ROUTED=r.num_routed, TOP_K=r.top_k, INPUTS=hidden, OUTPUTS=experts.inner, GATE=up.gate,
            ACTIVATION=up.activation, SCALES_INPUTS=r.scales_inputs,
        )  # fmt: skip
        launch(
            matvec.experts_down, down, inner, hidden, out, picks,
            INPUTS=experts.inner, OUTPUTS=hidden, HEIGHT=experts.height, ADD=adds,
        )  # fmt: skip

    def route(
        self,
        logits: Tensor,
        router: RouterWeights,
        slots: Tensor | None,
        kept_picks: Tensor | None = None,
        hashed: HashedPicks | None = None,
    ) -> tuple[Tensor, Tensor]:
        r, num_rows = router.routing, len(logits)
        width = self.count_columns(r)
        if kept_picks is None:
            picks = logits.new_empty(num_rows, width, dtype=torch.int32)
        else:
            picks = kept_picks[: num_rows * width].view(num_rows, width)
        weights = logits.new_empty(num_rows, r.num_picks)
        self.kernels.launch(
            moe_matmul.route, (num_rows, 1), logits, router.logit_bias, router.choice_bias, router.expert_scales,
            *(hashed or (None, None)), picks if slots is None else slots, picks, weights,
            int(slots is not None), float(r.scale),
            STRIDE=logits.shape[1], ROUTED=r.num_routed, TOP_K=r.top_k, PICKS=r.num_picks, GROUPS=r.num_groups,
            TOP_GROUPS=r.top_groups, SCORING=r.scoring, NORMALIZED=r.normalized,
            GATES_SHARED=r.gates_shared, BLOCK_G=next_power_of_2(r.num_groups),
            BLOCK_E=next_power_of_2(r.num_routed // r.num_groups), BLOCK_P=picks.shape[1], num_warps=1,
            carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return picks, weights


def _can_preload(matrix: Matrix) -> bool:
    if isinstance(matrix, StripMatrix):
        return False
    return matrix.kind == "fp8" if isinstance(matrix, QuantizedMatrix) else matrix.weight.shape[1] % 16 == 0


def _estimate_load(num_rows: int, routing: Routing) -> float:
    return size_class(num_rows) * routing.top_k / routing.num_routed


@cache
def tile_w8a8_moe(gpu: Gpu, load: float, num_inputs: int, has_groups: bool) -> MoeTile:
    """Measured for block-FP8 on an H200.

    Block-FP8 holds two sums for each output, so two programs fit a multiprocessor's registers only at 64 rows.
    """
    block_m, block_k = 64 if load <= 64 or has_groups else 128, min(num_inputs & -num_inputs, 128)
    if load <= MAX_DEQUANTIZED_LOAD:
        return MoeTile(16, 128, block_k, 4, 3)
    return MoeTile(block_m, 128, block_k, block_m // 16, 4 if gpu.capability == 90 and block_m == 64 else 3)


@cache
def tile_moe(gpu: Gpu, load: float, num_inputs: int, itemsize: int, is_quantized: bool) -> MoeTile:
    """For experts that get `load` rows each on average. Measured on an H200, and shrunk to fit smaller GPUs."""
    if itemsize != 2 or gpu.capability < 80:
        return MoeTile(16 if load <= 8 else 32, 64, 32, 4, 2)
    if load <= 8:
        tile = MoeTile(16, 64, 128, 4, 4)
    elif load <= 16 and (is_quantized or num_inputs % 128 == 0):
        tile = MoeTile(32, 128, 128, 4, 3)
    elif load <= (64 if is_quantized else 32):
        tile = MoeTile(64, 128, 64, 4, 4)
    elif is_quantized:
        tile = MoeTile(128, 128, 64, 4 if gpu.capability == 90 else 8, 4)
    else:
        tile = MoeTile(128, 256 if gpu.capability == 90 else 128, 64, 8, 4)
    block_k = min(tile.block_k, max(num_inputs & -num_inputs, 32))
    num_stages = int(0.9 * gpu.shared_bytes) // (2 * block_k * (tile.block_m + tile.block_n))
    return tile._replace(block_k=block_k, num_stages=min(tile.num_stages, num_stages))
