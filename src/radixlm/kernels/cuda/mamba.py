"""Mamba-2's convolution and scan in Triton. The matrices are stored as one [head * dim, state dim].

A program of the scan keeps a panel, which is some rows of that, in registers from a span's first token to its last.
Decoding updates it token by token. Prefill takes CHUNK tokens at a time with matrix products, which is the state space
duality (SSD) form of the Mamba-2 paper.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, softplus, wait_for_inputs
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.mamba import DIM_MULTIPLE, MambaHeads, MambaOps, ScanWeights
from radixlm.kernels.operands import KVView

CONV_ROWS, CONV_CHANNELS = 16, 128
CHUNK = 32  # also the largest panel. It is below 64, so that Hopper does not use wgmma: see `common.finish_product`


@triton.jit
def _load_rows(x, row, channel, mask, WIDTH, CHANNELS, GATED):
    at = x + row.to(tl.int64) * WIDTH + channel
    y = tl.load(at, mask, other=0.0).to(tl.float32)
    if GATED:
        y *= tl.load(at + 2 * CHANNELS, mask, other=0.0).to(tl.float32)
    return y


@triton.jit
def _load_history(x, past, row, first_row, has_past, channel, mask, WIDTH, CHANNELS, GATED):
    """The convolution's input at `row`. Before the span, it is in the state that ends at `past`."""
    old = tl.load(past + (row - first_row) * CHANNELS + channel, mask & (row < first_row) & has_past, other=0.0)
    return old + _load_rows(x, row, channel, mask & (row >= first_row), WIDTH, CHANNELS, GATED)


@triton.jit
def _finish_rows(y, x, bias, row, channel, mask, WIDTH, CHANNELS, GATED):
    if bias is not None:
        y += tl.load(bias + channel, channel < CHANNELS, other=0.0)
    if GATED:
        y *= _load_rows(x + CHANNELS, row, channel, mask, WIDTH, CHANNELS, False)
    else:
        y *= tl.sigmoid(y)
    return tl.where(mask, y, 0.0)


@triton.jit
def causal_conv(
    x, taps, bias, pool, spans, stops, owners, out, num_rows, num_spans,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, STATE: tl.constexpr, GATED: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_C channels, either of one span or of BLOCK_R rows.

    A span's program computes the rows that need its state, and then writes its states. So no state is overwritten while
    another program reads it.
    """
    release_next(OVERLAP)
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    inside = channel < CHANNELS
    if tl.program_id(0) < num_spans:
        span, turn = spans + 4 * tl.program_id(0), tl.arange(0, BLOCK_T)[:, None]
        first, source, first_stop, end_stop = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
        past, early, kept = pool + (source + 1).to(tl.int64) * STATE, first + turn, inside & (turn < TAPS - 1)
        is_early = kept & (early < tl.load(stops + 2 * end_stop - 2, end_stop > 0, other=-1))
        wait_for_inputs(OVERLAP)
        total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for tap in tl.static_range(TAPS):
            total += tl.load(taps + tap * CHANNELS + channel, inside, other=0.0) * _load_history(
                x, past, early + (tap - TAPS + 1), first, source >= 0, channel, is_early, WIDTH, CHANNELS, GATED
            )
        total = _finish_rows(total, x, bias, early, channel, is_early, WIDTH, CHANNELS, GATED)
        tl.store(out + early.to(tl.int64) * CHANNELS + channel, total, is_early)
        for stop in range(first_stop, end_stop):
            end, target, back = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1), turn - (TAPS - 1)
            last = _load_history(x, past, end + back, first, source >= 0, channel, kept, WIDTH, CHANNELS, GATED)
            tl.debug_barrier()  # the target may be the source
            tl.store(pool + (target + 1).to(tl.int64) * STATE + back * CHANNELS + channel, last, kept)
    else:
        row = ((tl.program_id(0) - num_spans) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
        owner = tl.load(owners + row, row < num_rows, other=-1)
        is_late = inside & (row >= tl.load(spans + 4 * owner, owner >= 0, other=num_rows) + (TAPS - 1))
        wait_for_inputs(OVERLAP)
        y = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + tap * CHANNELS + channel, inside, other=0.0)
            y += weight * _load_rows(x, row + (tap - TAPS + 1), channel, is_late & (owner >= 0), WIDTH, CHANNELS, GATED)
        y = _finish_rows(y, x, bias, row, channel, is_late & (owner >= 0), WIDTH, CHANNELS, GATED)
        tl.store(out + row.to(tl.int64) * CHANNELS + channel, y, (is_late | (inside & (owner < 0))) & (row < num_rows))


@triton.jit
def selective_scan(
    x, convolved, log_rates, step_biases, skips, pool, spans, stops, owners, out,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, STATE_DIM: tl.constexpr, STATE: tl.constexpr,
    PANEL: tl.constexpr, BLOCK_S: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one panel of one span. With CHUNK = 1, span i also clears row i if that is padding."""
    release_next(OVERLAP)
    OUTPUTS: tl.constexpr = HEADS * DIM
    CHANNELS: tl.constexpr = OUTPUTS + 2 * GROUPS * STATE_DIM
    WIDTH: tl.constexpr = CHANNELS + OUTPUTS + HEADS
    span, head = spans + 4 * tl.program_id(1), tl.program_id(0) // (DIM // PANEL)
    start, source, first_stop, end_stop = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    column, d = tl.program_id(0) * PANEL + tl.arange(0, PANEL), tl.arange(0, BLOCK_S)[None, :]
    cells, inside = column[:, None] * STATE_DIM + d, d < STATE_DIM
    b_at, dt_at = convolved + OUTPUTS + head // (HEADS // GROUPS) * STATE_DIM + d, x + CHANNELS + OUTPUTS + head
    rate, step_bias, skip = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head), tl.load(skips + head)
    panel = tl.load(pool + source.to(tl.int64) * STATE + cells, inside & (source >= 0), other=0.0)  # of an earlier step
    is_padding = tl.load(owners + tl.program_id(1)) < 0
    wait_for_inputs(OVERLAP)

    if CHUNK == 1:
        tl.store(out + tl.program_id(1).to(tl.int64) * OUTPUTS + column, 0.0, is_padding)
    for stop in range(first_stop, end_stop):
        end, target = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1)
        # Loaded, since Triton 3.6 drops a loop-carried value that is used only as an inner loop's bound.
        begin = tl.load(stops + 2 * stop - 2, stop > first_stop, other=start)
        for first in range(begin, end, CHUNK):
            if CHUNK == 1:
                row = tl.cast(first, tl.int64)
                b = tl.load(b_at + row * CHANNELS, inside, other=0.0).to(tl.float32)
                c = tl.load(b_at + row * CHANNELS + GROUPS * STATE_DIM, inside, other=0.0).to(tl.float32)
                value = tl.load(convolved + row * CHANNELS + column).to(tl.float32)
                z = tl.load(x + row * WIDTH + CHANNELS + column).to(tl.float32)
                dt = softplus(tl.load(dt_at + row * WIDTH).to(tl.float32) + step_bias)
                panel = panel * tl.exp(-rate * dt) + (dt * value)[:, None] * b
                tl.store(out + row * OUTPUTS + column, (tl.sum(panel * c, 1) + skip * value) * z * tl.sigmoid(z))
            else:
                turn = tl.arange(0, CHUNK)
                rows, real = (first + turn).to(tl.int64)[:, None], (first + turn < end)[:, None]
                b = tl.load(b_at + rows * CHANNELS, real & inside, other=0.0)
                c = tl.load(b_at + rows * CHANNELS + GROUPS * STATE_DIM, real & inside, other=0.0)
                value = tl.load(convolved + rows * CHANNELS + column[None, :], real, other=0.0).to(tl.float32)
                z = tl.load(x + rows * WIDTH + CHANNELS + column[None, :], real, other=0.0).to(tl.float32)
                dt = tl.load(dt_at + (first + turn).to(tl.int64) * WIDTH, first + turn < end, other=0.0).to(tl.float32)
                dt = tl.where(first + turn < end, softplus(dt + step_bias), 0.0)
                elapsed, whole, change = tl.cumsum(dt, 0), tl.sum(dt, 0), dt[:, None] * value
                decays = tl.exp(-rate * tl.maximum(elapsed[:, None] - elapsed[None, :], 0.0))  # [to, from]
                scores = tl.dot(c, tl.trans(b), input_precision="ieee")
                scores = tl.where(turn[:, None] >= turn[None, :], scores * decays, 0.0)
                y = tl.dot(c.to(tl.float32), tl.trans(panel), input_precision=PRECISION)
                y = tl.dot(scores, change, y * tl.exp(-rate * elapsed)[:, None], input_precision=PRECISION)
                tl.store(out + rows * OUTPUTS + column[None, :], (y + skip * value) * z * tl.sigmoid(z), real)
                change *= tl.exp(-rate * tl.maximum(whole - elapsed, 0.0))[:, None]
                panel *= tl.exp(-rate * whole)
                panel = tl.dot(tl.trans(change), b.to(tl.float32), panel, input_precision=PRECISION)
        tl.store(pool + target.to(tl.int64) * STATE + cells, panel, inside)


class CudaMambaOps(MambaOps):
    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, states: KVView, *, is_gated: bool) -> Tensor:
        (num_rows, width), (num_taps, num_channels), work = x.shape, taps.shape, states.work
        out, num_spans = x.new_empty(num_rows, num_channels), work["spans"].shape[0]
        self.kernels.launch(
            causal_conv, (num_spans + ceil_div(num_rows, CONV_ROWS), ceil_div(num_channels, CONV_CHANNELS)),
            x, taps, bias, states.pool, work["spans"], work["stops"], work["owners"], out, num_rows, num_spans,
            WIDTH=width, CHANNELS=num_channels, TAPS=num_taps, STATE=states.pool.shape[1], GATED=is_gated,
            BLOCK_R=CONV_ROWS, BLOCK_C=CONV_CHANNELS, BLOCK_T=next_power_of_2(num_taps),
            carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return out

    def scan(self, x: Tensor, convolved: Tensor, heads: MambaHeads, weights: ScanWeights, states: KVView) -> Tensor:
        num_rows, num_spans, work = x.shape[0], states.work["spans"].shape[0], states.work
        # A graph has as many spans as rows, whatever their lengths.
        chunk = 1 if num_rows == num_spans or self.kernels.is_batch_invariant else CHUNK
        out, panel = x.new_empty(num_rows, heads.num_outputs), math.gcd(heads.dim, max(chunk, DIM_MULTIPLE))
        self.kernels.launch(
            selective_scan, (heads.num_outputs // panel, num_spans),
            x, convolved, *weights, states.pool, work["spans"], work["stops"], work["owners"], out,
            HEADS=heads.count, GROUPS=heads.num_groups, DIM=heads.dim, STATE_DIM=heads.state_dim,
            STATE=states.pool.shape[1], PANEL=panel, BLOCK_S=next_power_of_2(heads.state_dim), CHUNK=chunk,
            PRECISION="ieee" if x.dtype == torch.float32 else "tf32", num_stages=2, carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return out
