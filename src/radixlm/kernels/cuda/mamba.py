"""`MambaOps` for CUDA: LFM2's convolution. Mamba-2's kernels, which the delta rule shares, are in `recurrent.py`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda import recurrent
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, wait_for_inputs
from radixlm.kernels.cuda.recurrent_geometry import Geometry
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.operands import KVView, Norm

CONV_ROWS, CONV_CHANNELS = 16, 128


@triton.jit
def _load_rows(x, row, channel, mask, CHANNELS):
    """The convolution's input, which is the first part of a row times the third."""
    at = x + row.to(tl.int64) * (3 * CHANNELS) + channel
    return tl.load(at, mask, other=0.0).to(tl.float32) * tl.load(at + 2 * CHANNELS, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_history(x, past, row, first_row, has_past, channel, mask, CHANNELS):
    """The convolution's input at `row`. Before the span, it is in the state that ends at `past`."""
    old = tl.load(past + (row - first_row) * CHANNELS + channel, mask & (row < first_row) & has_past, other=0.0)
    return old + _load_rows(x, row, channel, mask & (row >= first_row), CHANNELS)


@triton.jit
def _finish_rows(y, x, bias, row, channel, mask, CHANNELS):
    if bias is not None:
        y += tl.load(bias + channel, channel < CHANNELS, other=0.0)
    gates = tl.load(x + row.to(tl.int64) * (3 * CHANNELS) + CHANNELS + channel, mask, other=0.0)
    return tl.where(mask, y * gates.to(tl.float32), 0.0)


@triton.jit
def causal_conv(
    x, taps, bias, pool, spans, stops, owners, out, num_rows, num_spans,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, STATE: tl.constexpr,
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
                x, past, early + (tap - TAPS + 1), first, source >= 0, channel, is_early, CHANNELS
            )
        total = _finish_rows(total, x, bias, early, channel, is_early, CHANNELS)
        tl.store(out + early.to(tl.int64) * CHANNELS + channel, total, is_early)
        for stop in range(first_stop, end_stop):
            end, target, back = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1), turn - (TAPS - 1)
            last = _load_history(x, past, end + back, first, source >= 0, channel, kept, CHANNELS)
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
            y += weight * _load_rows(x, row + (tap - TAPS + 1), channel, is_late & (owner >= 0), CHANNELS)
        y = _finish_rows(y, x, bias, row, channel, is_late & (owner >= 0), CHANNELS)
        tl.store(out + row.to(tl.int64) * CHANNELS + channel, y, (is_late | (inside & (owner < 0))) & (row < num_rows))


class CudaMambaOps(MambaOps):
    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, states: KVView) -> Tensor:
        num_rows, (num_taps, num_channels), work = x.shape[0], taps.shape, states.work
        out, num_spans = x.new_empty(num_rows, num_channels), work["spans"].shape[0]
        self.kernels.launch(
            causal_conv, (num_spans + ceil_div(num_rows, CONV_ROWS), ceil_div(num_channels, CONV_CHANNELS)),
            x, taps, bias, states.pool, work["spans"], work["stops"], work["owners"], out, num_rows, num_spans,
            CHANNELS=num_channels, TAPS=num_taps, STATE=states.pool.shape[1],
            BLOCK_R=CONV_ROWS, BLOCK_C=CONV_CHANNELS, BLOCK_T=next_power_of_2(num_taps),
            carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return out

    def count_state_floats(self, heads: MambaHeads, num_taps: int) -> int:
        return self._describe(heads, num_taps).num_state_floats

    def mix(self, x: Tensor, heads: MambaHeads, weights: MambaWeights, norm: Norm | None, states: KVView) -> Tensor:
        shape = self._describe(heads, weights.taps.shape[0])
        return recurrent.mix(self.kernels, x, x, shape, recurrent.RecurrentWeights(*weights), norm, states)

    def _describe(self, heads: MambaHeads, num_taps: int) -> Geometry:
        kernels, sizes = self.kernels, (heads.num_groups, heads.count, heads.state_dim, heads.dim)
        most = math.gcd(heads.num_outputs // heads.num_groups, 128 if heads.state_dim <= 128 else 64)
        tile, defers = recurrent.choose_tile(kernels, most), not kernels.is_batch_invariant
        return Geometry(False, *sizes, tile, num_taps, kernels.dtype.itemsize, defers)
