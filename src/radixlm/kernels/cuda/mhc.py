"""`MhcOps` in Triton. The projection is split along its inputs, and `read_streams` adds up the parts."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, wait_for_inputs
from radixlm.kernels.cuda.mla_decode import padded
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.mhc import MhcOps, MhcWeights

BLOCK = 512  # columns of a program
BLOCK_M = 16


@triton.jit
def project_streams(
    x, matrix, parts, num_rows,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
    PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`parts` is [row, split, OUTPUTS + 1]: the products, and then the sum of the inputs' squares."""
    release_next(OVERLAP)
    SPLITS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    split, n = tl.program_id(1), tl.arange(0, padded(OUTPUTS + 1))[None, :]
    products, squares = tl.zeros((BLOCK_M, padded(OUTPUTS + 1)), tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    wait_for_inputs(OVERLAP)
    for first in range(0, BLOCK, 64):
        k = split * BLOCK + first + tl.arange(0, 64)
        v = tl.load(x + row * WIDTH + k[None, :], (row < num_rows) & (k[None, :] < WIDTH), other=0.0).to(tl.float32)
        w = tl.load(matrix + n * WIDTH + k[:, None], (n < OUTPUTS) & (k[:, None] < WIDTH), other=0.0)
        products = tl.dot(v, w, products, input_precision=PRECISION)
        squares += tl.sum(v * v, 1, keep_dims=True)
    at = parts + (row * SPLITS + split) * (OUTPUTS + 1) + n
    tl.store(at, tl.where(n == OUTPUTS, squares, products), (row < num_rows) & (n <= OUTPUTS))


@triton.jit
def _add_parts(parts, n, wanted, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr):
    split = tl.arange(0, padded(SPLITS))[:, None]
    return tl.sum(tl.load(parts + split * (OUTPUTS + 1) + n[None, :], (split < SPLITS) & wanted[None, :], other=0.0), 0)


@triton.jit
def _find_logits(parts, scales, biases, factor, n, wanted, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr):
    products = _add_parts(parts, n, wanted, SPLITS, OUTPUTS) * factor
    return products * tl.load(scales + n, wanted, other=0.0) + tl.load(biases + n, wanted, other=0.0)


@triton.jit
def read_streams(
    x, parts, scales, biases, out, mixes, norm_eps, eps,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program sums BLOCK columns of one row's streams. One more for each row computes its `mixes`, if it has any."""
    release_next(OVERLAP)
    SPLITS: tl.constexpr = (STREAMS * HIDDEN + BLOCK - 1) // BLOCK
    row, first, s = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK, tl.arange(0, BLOCK_S)
    parts += row * SPLITS * (OUTPUTS + 1)
    wait_for_inputs(OVERLAP)
    factor = tl.rsqrt(tl.sum(_add_parts(parts, s + OUTPUTS, s == 0, SPLITS, OUTPUTS)) / (STREAMS * HIDDEN) + norm_eps)
    if first < HIDDEN:
        gates = tl.sigmoid(_find_logits(parts, scales, biases, factor, s, s < STREAMS, SPLITS, OUTPUTS)) + eps
        column = first + tl.arange(0, BLOCK)
        wanted = (s < STREAMS)[:, None] & (column < HIDDEN)[None, :]
        streams = tl.load(x + (row * STREAMS + s[:, None]) * HIDDEN + column[None, :], wanted, other=0.0)
        tl.store(out + row * HIDDEN + column, tl.sum(streams.to(tl.float32) * gates[:, None], 0), column < HIDDEN)
    else:
        own = mixes + row * (OUTPUTS - STREAMS)
        gates = 2 * tl.sigmoid(_find_logits(parts, scales, biases, factor, STREAMS + s, s < STREAMS, SPLITS, OUTPUTS))
        tl.store(own + s, gates, s < STREAMS)
        at, inside = s[:, None] * STREAMS + s[None, :], (s < STREAMS)[:, None] & (s < STREAMS)[None, :]
        n, is_output = tl.ravel(2 * STREAMS + at), tl.ravel(inside)
        logits = tl.reshape(_find_logits(parts, scales, biases, factor, n, is_output, SPLITS, OUTPUTS), at.shape)
        logits = tl.where(inside, logits, -3e38)
        mixing = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        mixing = tl.where(inside, mixing / tl.sum(mixing, 1, keep_dims=True) + eps, 0.0)
        mixing = tl.where(inside, mixing / (tl.sum(mixing, 0, keep_dims=True) + eps), 0.0)
        for _ in range(ITERATIONS - 1):
            mixing = tl.where(inside, mixing / (tl.sum(mixing, 1, keep_dims=True) + eps), 0.0)
            mixing = tl.where(inside, mixing / (tl.sum(mixing, 0, keep_dims=True) + eps), 0.0)
        tl.store(own + STREAMS + at, mixing, inside)


@triton.jit
def write_streams(
    x, y, mixes,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    row, s = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    own, streams = mixes + row * STREAMS * (STREAMS + 1) + s, x + row * STREAMS * HIDDEN + column
    wait_for_inputs(OVERLAP)
    added = tl.load(y + row * HIDDEN + column, column < HIDDEN, other=0.0).to(tl.float32)
    mixed = tl.load(own, s < STREAMS, other=0.0) * added
    for source in tl.static_range(STREAMS):
        old = tl.load(streams + source * HIDDEN, column < HIDDEN, other=0.0).to(tl.float32)
        mixed += tl.load(own + (source + 1) * STREAMS, s < STREAMS, other=0.0) * old
    tl.debug_barrier()  # it overwrites the streams that it has read
    tl.store(streams + s * HIDDEN, mixed, (s < STREAMS) & (column < HIDDEN))


class CudaMhcOps(MhcOps):
    kernels: CudaKernels

    def read(self, x: Tensor, weights: MhcWeights) -> tuple[Tensor, Tensor]:
        (num_outputs, width), count, num_rows = weights.matrix.shape, weights.num_streams, len(x)
        parts = x.new_empty(num_rows, ceil_div(width, BLOCK), num_outputs + 1, dtype=torch.float32)
        out, mixes = x.new_empty(num_rows, width // count), parts.new_empty(num_rows, num_outputs - count)
        has_tf32 = self.kernels.gpu.capability >= 80  # three of its products are as exact as one of float32
        launch = partial(self.kernels.launch, OUTPUTS=num_outputs, BLOCK=BLOCK, carveout=choose_carveout(num_rows))
        launch(
            project_streams, (ceil_div(num_rows, BLOCK_M), parts.shape[1]), x, weights.matrix, parts, num_rows,
            WIDTH=width, BLOCK_M=BLOCK_M, num_stages=3 if has_tf32 else 2,
            PRECISION="tf32x3" if has_tf32 else "ieee",
        )  # fmt: skip
        launch(
            read_streams, (num_rows, ceil_div(out.shape[1], BLOCK) + (num_outputs > count)), x, parts, weights.scales,
            weights.biases, out, mixes, float(weights.norm_eps), float(weights.eps), STREAMS=count,
            HIDDEN=out.shape[1], ITERATIONS=weights.num_iterations, BLOCK_S=next_power_of_2(count), num_warps=2,
        )  # fmt: skip
        return out, mixes

    def write(self, x: Tensor, y: Tensor, mixes: Tensor) -> None:
        (num_rows, hidden), count = y.shape, x.shape[1] // y.shape[1]
        self.kernels.launch(
            write_streams, (num_rows, ceil_div(hidden, BLOCK)), x, y, mixes, STREAMS=count, HIDDEN=hidden,
            BLOCK_S=next_power_of_2(count), BLOCK=BLOCK, num_warps=2, carveout=choose_carveout(num_rows),
        )  # fmt: skip
