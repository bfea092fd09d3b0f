"""The gated delta rule in Triton. `convolve` and `finish` run rows in parallel, and `recur` runs them in order.

A head's state matrix is stored as [panel, key dim, PANEL], where a panel is PANEL of its columns. Panels are
independent, so one warp keeps a panel in registers from a span's first row to its last. Between the kernels, a row is
float32: the convolved channels, then each value head's decay, then each one's strength (beta).

Where there are tensor cores, `gated_delta_chunks.py` advances the matrices of long spans. It reads `halves`, a copy of
the convolved channels in float16.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, softplus, wait_for_inputs
from radixlm.kernels.cuda.gated_delta_chunks import CHUNK, is_long, scan_chunks, solve_chunks
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.gated_delta import L2_EPS, PANEL, DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.operands import KVView

BLOCK_HEADS = 8
MIN_CHUNKED_ROWS = 64  # of a step, besides each span's first. Fewer would not pay for two more launches


class ChunkTile(NamedTuple):
    block_v: int
    num_warps: int
    num_stages: int


@triton.jit
def _load_input(x, past, row, first_row, has_past, channel, mask, WIDTH, CHANNELS, TAPS):
    """The convolution's input at `row`, which is in the state `past` if it lies before the span."""
    fresh = tl.load(x + row.to(tl.int64) * WIDTH + channel, mask & (row >= first_row), other=0.0)
    at = (row - first_row + TAPS - 1) * CHANNELS + channel
    return fresh.to(tl.float32) + tl.load(past + at, mask & (row < first_row) & has_past, other=0.0)


@triton.jit
def convolve(
    x, taps, rates, step_biases, pool, spans, owners, mixed, halves, eps,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_VALUES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes some of one row's channels, in runs as long as a key, and normalises queries and keys."""
    release_next(OVERLAP)
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_DIM + VALUES * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + VALUES * VALUE_DIM + 2 * VALUES
    MATRICES: tl.constexpr = VALUES * KEY_DIM * VALUE_DIM
    row, d = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    channel = head * KEY_DIM + d
    inside = (d < KEY_DIM) & (channel < CHANNELS)
    span = tl.load(owners + row)
    first_row = tl.load(spans + 4 * span, span >= 0, other=0)
    source = tl.load(spans + 4 * span + 1, span >= 0, other=-1)
    past = pool + source.to(tl.int64) * (MATRICES + (TAPS - 1) * CHANNELS) + MATRICES
    wait_for_inputs(OVERLAP)

    y = tl.zeros((BLOCK_HEADS, BLOCK_K), tl.float32)
    for tap in tl.static_range(TAPS):
        given = _load_input(
            x, past, row + (tap - TAPS + 1), first_row, source >= 0, channel, inside, WIDTH, CHANNELS, TAPS
        )
        y += given * tl.load(taps + tap * CHANNELS + channel, inside, other=0.0)
    y *= tl.sigmoid(y)
    inverse = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + eps)
    out = mixed + row.to(tl.int64) * (CHANNELS + 2 * VALUES)
    y *= tl.where(head < 2 * KEYS, inverse, 1.0)
    tl.store(out + channel, y, inside)
    if halves is not None:
        tl.store(halves + row.to(tl.int64) * CHANNELS + channel, y, inside)

    if tl.program_id(1) == 0:
        h = tl.arange(0, BLOCK_VALUES)
        scalars = x + row.to(tl.int64) * WIDTH + (WIDTH - 2 * VALUES) + h
        strength = tl.load(scalars, h < VALUES, other=0.0).to(tl.float32)
        step = tl.load(scalars + VALUES, h < VALUES, other=0.0).to(tl.float32)
        step += tl.load(step_biases + h, h < VALUES, other=0.0)
        tl.store(out + CHANNELS + h, tl.exp(-tl.load(rates + h, h < VALUES, other=0.0) * softplus(step)), h < VALUES)
        tl.store(out + CHANNELS + VALUES + h, tl.sigmoid(strength), h < VALUES)


@triton.jit
def recur(
    x, mixed, pool, spans, stops, read, scale,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr, SHARE: tl.constexpr, PANEL: tl.constexpr,
    SKIPS_LONG: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one panel of one span. It also stores the convolution's last inputs for SHARE channels.

    With SKIPS_LONG, that is all it does for a long span.
    """
    release_next(OVERLAP)
    OUTPUTS: tl.constexpr = VALUES * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_DIM + OUTPUTS
    STATE: tl.constexpr = OUTPUTS * KEY_DIM + (TAPS - 1) * CHANNELS
    panel, span = tl.program_id(0), spans + 4 * tl.program_id(1)
    head = panel // (VALUE_DIM // PANEL)
    first_row, source, first_stop, end_stop = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    d, lane = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, PANEL)[None, :]
    cells, inside = (panel * KEY_DIM + d) * PANEL + lane, d < KEY_DIM
    query_at, column = head // (VALUES // KEYS) * KEY_DIM + d, panel * PANEL + lane
    if SKIPS_LONG:
        is_short = not is_long(first_row, stops, end_stop)
        inside &= is_short
    state = pool + source.to(tl.int64) * STATE
    matrix = tl.load(state + cells, inside & (source >= 0), other=0.0)  # an earlier step wrote it
    wait_for_inputs(OVERLAP)

    start = first_row
    for stop in range(first_stop, end_stop):
        end, target = tl.load(stops + 2 * stop), pool + tl.load(stops + 2 * stop + 1).to(tl.int64) * STATE
        for row in tl.range(start, tl.where(is_short, end, 0) if SKIPS_LONG else end, num_stages=4):
            at = mixed + tl.cast(row, tl.int64) * (CHANNELS + 2 * VALUES)
            query = tl.load(at + query_at, inside, other=0.0)
            key = tl.load(at + KEYS * KEY_DIM + query_at, inside, other=0.0)
            value = tl.load(at + 2 * KEYS * KEY_DIM + column)
            decay, strength = tl.load(at + CHANNELS + head), tl.load(at + CHANNELS + VALUES + head)
            matrix *= decay
            matrix += key * (strength * (value - tl.sum(matrix * key, 0, keep_dims=True)))
            tl.store(
                read + tl.cast(row, tl.int64) * OUTPUTS + column, tl.sum(matrix * query, 0, keep_dims=True) * scale
            )
        start = end
        tl.store(target + cells, matrix, inside)

        tap, channel = tl.arange(0, BLOCK_TAPS)[:, None], panel * SHARE + tl.arange(0, SHARE)[None, :]
        wanted = (tap < TAPS - 1) & (channel < CHANNELS)
        last = _load_input(
            x, state + OUTPUTS * KEY_DIM, end - (TAPS - 1) + tap, first_row, source >= 0, channel, wanted,
            CHANNELS + OUTPUTS + 2 * VALUES, CHANNELS, TAPS,
        )  # fmt: skip
        tl.debug_barrier()  # the target may be the source
        tl.store(target + OUTPUTS * KEY_DIM + tap * CHANNELS + channel, last, wanted)


@triton.jit
def finish(
    x, read, gain, owners, out, eps,
    VALUES: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Normalise and gate some of one row's heads."""
    release_next(OVERLAP)
    OUTPUTS: tl.constexpr = VALUES * VALUE_DIM
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)[None, :]
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    column, inside = head * VALUE_DIM + d, (head < VALUES) & (d < VALUE_DIM)
    real = inside & (tl.load(owners + row) >= 0)
    weight = tl.load(gain + d, d < VALUE_DIM, other=0.0)
    wait_for_inputs(OVERLAP)
    y = tl.load(read + row * OUTPUTS + column, real, other=0.0)
    z = tl.load(x + row * (CHANNELS + OUTPUTS + 2 * VALUES) + CHANNELS + column, real, other=0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / VALUE_DIM + eps)
    tl.store(out + row * OUTPUTS + column, y * weight * z * tl.sigmoid(z), inside)


@triton.jit
def finish_with_sigmoid(
    x, read, gain, owners, out, eps,
    VALUES: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`finish` for a layer whose output gate is a sigmoid."""
    release_next(OVERLAP)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)[None, :]
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    at, inside = (row * VALUES + head) * VALUE_DIM + d, (head < VALUES) & (d < VALUE_DIM)
    gates, real = x + row * (CHANNELS + 2 * VALUES) + CHANNELS + at, inside & (tl.load(owners + row) >= 0)
    wait_for_inputs(OVERLAP)
    y = tl.load(read + at, real, other=0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / VALUE_DIM + eps) * tl.load(gain + d, d < VALUE_DIM, other=0.0)
    tl.store(out + at, y * tl.sigmoid(tl.load(gates, real, other=0.0).to(tl.float32)), inside)


@triton.jit
def gate_outputs(x, gates, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    release_next(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    wait_for_inputs(OVERLAP)
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    tl.store(x + at, y * tl.sigmoid(tl.load(gates + at, inside, other=0.0).to(tl.float32)), inside)


class CudaGatedDeltaOps(GatedDeltaOps):
    def tile_chunks(self, heads: DeltaHeads, num_rows: int, num_spans: int) -> ChunkTile | None:
        """Not measured. None leaves every span to `recur`, as in a graph, which has as many spans as rows."""
        kernels = self.kernels
        is_able = kernels.dtype.itemsize == 2 and 80 <= kernels.gpu.capability <= 90 and heads.key_dim <= 128
        if not is_able or kernels.is_batch_invariant or num_rows - num_spans < MIN_CHUNKED_ROWS:
            return None
        block_v = math.gcd(heads.value_dim, 64)
        return ChunkTile(block_v, block_v // 16, 3)

    def mix(self, x: Tensor, heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        launch, num_rows, num_panels = self.kernels.launch, x.shape[0], heads.num_outputs // PANEL
        spans, owners, carveout = states.work["spans"], states.work["owners"], choose_carveout(num_rows)
        mixed = x.new_empty(num_rows, heads.num_channels + 2 * heads.num_values, dtype=torch.float32)
        read, out = mixed.new_empty(num_rows, heads.num_outputs), x.new_empty(num_rows, heads.num_outputs)
        tile = self.tile_chunks(heads, num_rows, spans.shape[0])
        halves = x.new_empty(num_rows, heads.num_channels, dtype=torch.float16) if tile else None
        shape = {
            "KEYS": heads.num_keys,
            "VALUES": heads.num_values,
            "KEY_DIM": heads.key_dim,
            "VALUE_DIM": heads.value_dim,
            "TAPS": heads.num_taps,
            "BLOCK_K": next_power_of_2(heads.key_dim),
        }
        launch(
            convolve, (num_rows, ceil_div(heads.num_channels, BLOCK_HEADS * heads.key_dim)),
            x, weights.taps, weights.rates, weights.step_biases, states.pool, spans, owners, mixed, halves, L2_EPS,
            **shape, BLOCK_HEADS=BLOCK_HEADS, BLOCK_VALUES=next_power_of_2(heads.num_values), carveout=carveout,
        )  # fmt: skip
        if tile:
            num_chunks, num_spans = ceil_div(num_rows, CHUNK.value), spans.shape[0]
            most_long = min(num_spans, (num_rows - num_spans) // (CHUNK.value - 1))
            logs = mixed.new_empty(num_chunks, heads.num_values, CHUNK.value)
            solved = (halves, logs.new_empty(*logs.shape, 2 * CHUNK.value, dtype=torch.float16), logs)
            launch(solve_chunks, (num_chunks, heads.num_values), mixed, *solved, num_rows, **shape, num_warps=2)
            launch(
                scan_chunks, (heads.num_outputs // tile.block_v, most_long),
                *solved, states.pool, spans, states.work["stops"], read, num_spans, heads.key_dim**-0.5,
                **shape, BLOCK_V=tile.block_v, PANEL=PANEL, num_warps=tile.num_warps, num_stages=tile.num_stages,
            )  # fmt: skip
        launch(
            recur, (num_panels, spans.shape[0]),
            x, mixed, states.pool, spans, states.work["stops"], read, heads.key_dim**-0.5,
            **shape, BLOCK_TAPS=next_power_of_2(heads.num_taps), PANEL=PANEL, SKIPS_LONG=tile is not None,
            SHARE=next_power_of_2(ceil_div(heads.num_channels, num_panels)), num_warps=1, carveout=carveout,
        )  # fmt: skip
        launch(
            finish if heads.gate == "silu" else finish_with_sigmoid,
            (num_rows, ceil_div(heads.num_values, BLOCK_HEADS)),
            x, read, weights.norm.weight, owners, out, float(weights.norm.eps),
            VALUES=heads.num_values, VALUE_DIM=heads.value_dim, CHANNELS=heads.num_channels,
            BLOCK_V=next_power_of_2(heads.value_dim), BLOCK_HEADS=BLOCK_HEADS, carveout=carveout,
        )  # fmt: skip
        return out

    def gate(self, x: Tensor, gates: Tensor) -> None:
        num_rows, width = x.shape
        grid = (num_rows, ceil_div(width, 1024))
        self.kernels.launch(gate_outputs, grid, x, gates, WIDTH=width, BLOCK=1024, carveout=choose_carveout(num_rows))
