"""The experts' two products on Hopper, for steps that give each expert many rows. See `matmul_hopper.py`."""

from functools import partial

from torch import Tensor

from radixlm.kernels.cuda import moe_matmul
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import next_power_of_2
from radixlm.kernels.cuda.linear_hopper import Activations, ExpertTiles, HopperTile
from radixlm.kernels.cuda.quant_linear import QuantizedMatrix
from radixlm.kernels.moe import ExpertWeights, Routing
from radixlm.kernels.operands import Matrix

TILE = HopperTile(128, 256)  # its height is the kernel's EXPERT_ROWS
MIN_LOAD = 16  # rows for each expert. With fewer, reading the weights is the limit, and small tiles are as fast


def suits(kernels: CudaKernels, load: float, routing: Routing, experts: ExpertWeights) -> bool:
    """Whether to use `multiply_experts`, if each expert gets `load` rows on average."""
    is_plain = experts.clamped is None and experts.orders is None and not routing.scales_inputs
    can_multiply = all(each.bias is None and kernels.hopper.can_multiply(each) for each in (experts.up, experts.down))
    return load >= MIN_LOAD and is_plain and can_multiply


def multiply_experts(
    kernels: CudaKernels, x: Tensor, weights: ExpertWeights, members: Tensor, counts: Tensor, num_picks: int
) -> Tensor:
    """A row of outputs for each pair. Those of experts that another rank holds are zero."""
    (num_rows, hidden), up, down = x.shape, weights.up, weights.down
    num_pairs, most_used = num_rows * num_picks, min(len(counts), num_rows * num_picks)
    num_tiles = most_used + (num_pairs - most_used) // TILE.block_m
    pairs, experts = members.new_empty(num_tiles, TILE.block_m), members.new_empty(1 + num_tiles)
    kernels.launch(
        moe_matmul.list_tiles, (num_tiles, 1), members, counts, pairs, experts, num_rows,
        EXPERTS=len(counts), BLOCK_E=next_power_of_2(len(counts)), BLOCK_M=TILE.block_m, num_warps=1,
    )  # fmt: skip

    def prepare(y: Tensor, matrix: Matrix) -> Activations:
        if isinstance(matrix, QuantizedMatrix):
            return Activations(*kernels.quantized.round(y, matrix))
        return Activations(y)

    if isinstance(down, QuantizedMatrix) and down.has_groups:
        codes, scales = kernels.quantized.allocate_inputs(num_pairs, down)
        inner = Activations(codes[:num_pairs], scales)
    else:
        inner = Activations(x.new_empty(num_pairs, weights.inner))
    multiply = partial(kernels.hopper.multiply, TILE)
    multiply(prepare(x, up), up, inner, experts=ExpertTiles(pairs, experts, weights.inner, num_picks))
    if inner.scales is None:
        inner = prepare(inner.values, down)
    out = x.new_zeros(num_pairs, hidden) if weights.held else x.new_empty(num_pairs, hidden)
    multiply(inner, down, Activations(out), experts=ExpertTiles(pairs, experts, weights.height, 1))
    return out
