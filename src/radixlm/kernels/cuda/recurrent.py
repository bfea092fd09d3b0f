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

MAX_OVERLAPPED_ROWS = 8  # up to here, starting early gains more than a large L1 cache for the loads in flight
PREFETCH_DISTANCE = 64  # in programs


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


def choose_tile(kernels: CudaKernels, num_columns: int) -> int:
    """Deterministic mode takes prompts token by token, so it spreads a head over more programs."""
    return 64 if kernels.is_batch_invariant and num_columns % 64 == 0 else num_columns


def mix(
    kernels: CudaKernels,
    x: Tensor,
    scalars: Tensor,
    shape: Geometry,
    weights: RecurrentWeights,
    norm: Norm | None,
    states: KVView,
) -> Tensor:
    """The rows of `scalars`, which may be `x`, end with the strengths and time steps."""
    work, num_rows, eps = states.work, x.shape[0], float(norm.eps if norm else 0)
    num_spans, out = work["spans"].shape[0], x.new_empty(num_rows, shape.num_outputs)
    can_chunk = shape.itemsize == 2 and kernels.gpu.capability >= 80 and not kernels.is_batch_invariant
    convolved = _convolve_chunks(kernels, x, shape, weights, states) if can_chunk and "chunks" in work else None
    carveout = choose_carveout(num_rows) if num_rows <= MAX_OVERLAPPED_ROWS else 25
    kernels.launch(
        advance_tokens, (shape.num_tiles, num_spans),
        x, scalars, *weights, states.pool, work["spans"], work["stops"], work["owners"], out,
        num_spans, 0 if convolved is None else MIN_LONG_SPAN, ceil_div(PREFETCH_DISTANCE, shape.num_tiles),
        max(2 * kernels.gpu.num_multiprocessors // shape.num_tiles, 1), eps,
        G=shape, maxnreg=255 if shape.block_k * shape.block_v > 8192 else 168, num_stages=1, carveout=carveout,
    )  # fmt: skip
    if convolved is not None:
        squares, decays = _solve_chunks(kernels, scalars, convolved, shape, weights, states)
        _scan_chunks(kernels, convolved, squares, decays, shape, states, out)
    if convolved is not None or not shape.normalizes:
        width = norm.weight.shape[-1] if norm else shape.tile
        block = next_power_of_2(width)
        num_groups = max(2048 // block, 1)
        kernels.launch(
            gate_and_normalize, (num_rows, ceil_div(shape.num_outputs, num_groups * width)),
            x, norm.weight if norm else None, work["owners"], out, eps, G=shape, WIDTH=width, GROUPS=num_groups,
            BLOCK=block, num_warps=4 if block <= 2048 else 8, carveout=choose_carveout(num_rows),
        )  # fmt: skip
    return out


def _convolve_chunks(
    kernels: CudaKernels, x: Tensor, shape: Geometry, weights: RecurrentWeights, states: KVView
) -> Tensor:
    chunks, block = states.work["chunks"], max(shape.block_k, shape.block_v)
    dtype = torch.float16 if shape.is_delta else x.dtype
    convolved = x.new_empty(chunks.shape[0], RECURRENT_CHUNK, shape.num_channels, dtype=dtype)
    kernels.launch(
        convolve_chunks, (chunks.shape[0] * (2 * shape.num_keys + shape.num_tiles), 1),
        x, weights.taps, weights.bias, states.pool, states.work["spans"], chunks, convolved,
        G=shape, ROWS=4, BLOCK=block, num_warps=8, maxnreg=80 if block <= 128 else 255, carveout=25,
    )  # fmt: skip
    return convolved


def _solve_chunks(
    kernels: CudaKernels, scalars: Tensor, convolved: Tensor, shape: Geometry, weights: RecurrentWeights, states: KVView
) -> tuple[Tensor, Tensor]:
    num_chunks, heads = convolved.shape[0], math.gcd(shape.num_heads, 8)
    squares = convolved.new_empty(num_chunks, shape.num_heads, 1 + shape.is_delta, RECURRENT_CHUNK, RECURRENT_CHUNK)
    decays = convolved.new_empty(num_chunks, shape.num_heads, 4, RECURRENT_CHUNK, dtype=torch.float32)
    kernels.launch(
        decay_chunks, (num_chunks, shape.num_heads // heads),
        scalars, weights.rates, weights.step_biases, states.work["chunks"], decays, G=shape, HEADS=heads,
    )  # fmt: skip
    # An inversion is a chain of products that wait for each other, so it needs many programs on a multiprocessor.
    heads = 1 if shape.is_delta else math.gcd(shape.num_heads // shape.num_keys, 8)
    kernels.launch(
        solve_chunks, (num_chunks * shape.num_heads // heads, 1), convolved, decays, weights.factors, squares,
        G=shape, HEADS=heads, maxnreg=128 if shape.is_delta else 255, num_stages=1,
    )  # fmt: skip
    return squares, decays


def _scan_chunks(
    kernels: CudaKernels,
    convolved: Tensor,
    squares: Tensor,
    decays: Tensor,
    shape: Geometry,
    states: KVView,
    out: Tensor,
) -> None:
    work, gpu, num_long = states.work, kernels.gpu, states.work["long_spans"].shape[0]
    blocks = (64, 128) if gpu.capability == 90 and shape.value_dim == 128 else (64,)
    counts = {block: shape.num_heads * ceil_div(shape.value_dim, block) for block in blocks}
    # A multiprocessor holds one program, and one of 128 columns takes 1.5 times as long as one of 64.
    best = min(blocks, key=lambda block: ceil_div(counts[block] * num_long, gpu.num_multiprocessors) * (64 + block))
    for block in blocks:  # the other gets no programs, but so the warm-up compiles it
        stage_bytes = 2 * RECURRENT_CHUNK * (2 * shape.block_k + block + (1 + shape.is_delta) * RECURRENT_CHUNK)
        kernels.launch(
            scan_chunks, (counts[block], num_long if block == best else 0),
            convolved, squares, decays, states.pool, work["chunks"], work["long_spans"], out,
            G=shape, BLOCK_V=block, STAGES=max(min((gpu.shared_bytes - (16 << 10)) // stage_bytes, 3), 1),
            num_warps=block // 16,
        )  # fmt: skip
