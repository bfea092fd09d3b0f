"""Launches the kernels that Gated DeltaNet and Mamba-2 share, from the convolution to the gated norm."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, wait_for_inputs
from radixlm.kernels.cuda.recurrent_chunks import convolve_chunks, decay_chunks, scan_chunks, solve_chunks
from radixlm.kernels.cuda.recurrent_geometry import Geometry
from radixlm.kernels.cuda.recurrent_step import advance_tokens, open_gate
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.operands import MIN_LONG_SPAN, RECURRENT_CHUNK, KVView, Norm

T = dict(warps=4, regs=255, ahead=96, early=True, carve=100, tile=128, defers=True, rows=8, cwarps=4, cregs=168, ccarve=25, heads=8, sregs=255, bv=64, stages=3, fin=2048)


class RecurrentWeights(NamedTuple):
    taps: Tensor
    bias: Tensor | None
    rates: Tensor  # Mamba's are logarithms
    step_biases: Tensor
    factors: Tensor  # the delta rule's gains, or Mamba's skips


@triton.jit
def gate_and_normalize(
    x, gain, owners, out, eps,
    G: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """In place, for GROUPS runs of WIDTH columns in one row. The delta rule gates after the norm, and Mamba before."""
    release_next(OVERLAP)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    column = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * WIDTH + d
    inside = (d < WIDTH) & (column < G.num_outputs)
    real = inside & (tl.load(owners + row) >= 0)
    weight = 1.0 if gain is None else tl.load(gain + d, d < WIDTH) if G.is_delta else tl.load(gain + column, inside)
    wait_for_inputs(OVERLAP)
    y = tl.load(out + row * G.num_outputs + column, real, other=0.0).to(tl.float32)
    gates = open_gate(tl.load(x + row * G.width + G.num_channels + column, real, other=0.0).to(tl.float32), G)
    if gain is not None:
        measured = y if G.is_delta else y * gates
        weight *= tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + row * G.num_outputs + column, y * gates * weight, real)


def mix(
    kernels: CudaKernels, x: Tensor, scalars: Tensor, shape: Geometry, weights: RecurrentWeights, norm: Norm | None, states: KVView
) -> Tensor:
    work, num_rows, eps = states.work, x.shape[0], float(norm.eps if norm else 0)
    num_spans, out, carveout = work["spans"].shape[0], x.new_empty(num_rows, shape.num_outputs), choose_carveout(num_rows)
    can_chunk = shape.itemsize == 2 and kernels.gpu.capability >= 80 and not kernels.is_batch_invariant
    convolved = _convolve_chunks(kernels, x, shape, weights, states) if can_chunk and "chunks" in work else None
    kernels.launch(
        advance_tokens, (shape.num_tiles, num_spans),
        x, scalars, *weights, states.pool, work["spans"], work["stops"], work["owners"], out,
        num_spans, 0 if convolved is None else MIN_LONG_SPAN, ceil_div(T["ahead"], shape.num_tiles),
        eps,
        G=shape, DEFERS=T["defers"] and not kernels.is_batch_invariant, EARLY=T["early"], THREADS=32 * T["warps"], num_warps=T["warps"], maxnreg=T["regs"], num_stages=1, carveout=min(carveout, T["carve"]),
    )  # fmt: skip
    if convolved is not None:
        _scan_chunks(kernels, scalars, convolved, shape, weights, states, out)
    if convolved is not None or not shape.is_delta or shape.tile < shape.value_dim:
        width = norm.weight.shape[-1] if norm else shape.tile
        block = next_power_of_2(width)
        num_groups = max(T["fin"] // block, 1)
        kernels.launch(
            gate_and_normalize, (num_rows, ceil_div(shape.num_outputs, num_groups * width)),
            x, norm and norm.weight, work["owners"], out, eps,
            G=shape, WIDTH=width, GROUPS=num_groups, BLOCK=block, num_warps=4 if block <= 2048 else 8, carveout=carveout,
        )  # fmt: skip
    return out


def _convolve_chunks(
    kernels: CudaKernels, x: Tensor, shape: Geometry, weights: RecurrentWeights, states: KVView
) -> Tensor:
    chunks, dtype = states.work["chunks"], torch.float16 if shape.is_delta else x.dtype
    convolved = x.new_empty(chunks.shape[0] * RECURRENT_CHUNK, shape.num_channels, dtype=dtype)
    kernels.launch(
        convolve_chunks, (chunks.shape[0] * (2 * shape.num_keys + shape.num_tiles), 1),
        x, weights.taps, weights.bias, states.pool, states.work["spans"], chunks, convolved,
        G=shape, ROWS=T["rows"], BLOCK=max(shape.block_k, shape.block_v), num_warps=T["cwarps"], maxnreg=T["cregs"], carveout=T["ccarve"],
    )  # fmt: skip
    return convolved


def _scan_chunks(
    kernels: CudaKernels,
    x: Tensor,
    convolved: Tensor,
    shape: Geometry,
    weights: RecurrentWeights,
    states: KVView,
    out: Tensor,
) -> None:
    work, num_chunks, sharing = states.work, states.work["chunks"].shape[0], shape.num_heads // shape.num_keys
    squares = convolved.new_empty(num_chunks, shape.num_heads, 1 + shape.is_delta, RECURRENT_CHUNK, RECURRENT_CHUNK)
    decays = x.new_empty(num_chunks, shape.num_heads, 4, RECURRENT_CHUNK, dtype=torch.float32)
    heads = math.gcd(shape.num_heads, 8)
    kernels.launch(
        decay_chunks, (num_chunks, shape.num_heads // heads),
        x, weights.rates, weights.step_biases, work["chunks"], decays, G=shape, HEADS=heads,
    )  # fmt: skip
    heads = sharing if sharing <= T["heads"] else math.gcd(sharing, T["heads"])
    kernels.launch(
        solve_chunks, (num_chunks * shape.num_heads // heads, 1),
        convolved, decays, weights.factors, squares,
        G=shape, HEADS=heads, maxnreg=T["sregs"], num_stages=1,
    )  # fmt: skip
    stage_bytes = 2 * RECURRENT_CHUNK * (2 * shape.block_k + T["bv"] + (1 + shape.is_delta) * RECURRENT_CHUNK)
    kernels.launch(
        scan_chunks, (shape.num_heads * ceil_div(shape.value_dim, T["bv"]), work["long_spans"].shape[0]),
        convolved, squares, decays, states.pool, work["spans"], work["stops"], work["long_spans"], out,
        G=shape, BLOCK_V=T["bv"], STAGES=max(min((kernels.gpu.shared_bytes - (16 << 10)) // stage_bytes, 3), 1), num_warps=T["bv"] // 16,
    )  # fmt: skip
