"""Hashed n-gram embeddings in Triton. The look-up reads its table straight from pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda.common import ceil_div, next_power_of_2, release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.ngram_embedding import (
    MIN_SCORE,
    GateNorms,
    HashedTable,
    NGramEmbeddingOps,
    NGramHashes,
    upload_hashes,
)
from radixlm.kernels.operands import KVView, Rows

BLOCK_CHANNELS = 512


@triton.jit
def look_up_ngrams(
    table, scales, hashes, tokens, slots, positions, out, tokens_stride, separator,
    MAX_LENGTH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one row."""
    release_next(OVERLAP)
    row, head, d = tl.program_id(0).to(tl.int64), hashes + MAX_LENGTH + 3 * tl.program_id(1), tl.arange(0, BLOCK)
    slot, position, length = tl.load(slots + row), tl.load(positions + row), tl.load(head)
    own = tokens + slot.to(tl.int64) * tokens_stride + position
    mixed, goes_on = tl.load(own, slot >= 0, other=0).to(tl.int64) * tl.load(hashes), slot >= 0
    for back in tl.static_range(1, MAX_LENGTH):
        token = tl.load(own - back, goes_on & (position >= back), other=separator)
        mixed ^= tl.where(length > back, token.to(tl.int64) * tl.load(hashes + back), 0)
        goes_on &= token != separator
    picked = mixed % tl.load(head + 1) + tl.load(head + 2)
    y = from_cache(tl.load(table + picked * DIM + d, d < DIM), tl.float32).to(tl.float32)
    if scales is not None:
        y *= tl.load(scales + picked)
    wait_for_inputs(OVERLAP)
    tl.store(out + (row * HEADS + tl.program_id(1)) * DIM + d, y, d < DIM)


@triton.jit
def _normalize(x, weights, inside, eps, HIDDEN: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * tl.load(weights, inside, other=0.0)


@triton.jit
def gate_ngrams(
    x, keys_and_value, key_norm, query_norm, output_norm, out, eps, min_score, scale,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one stream of one row."""
    release_next(OVERLAP)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column, inside, keys = tl.program_id(1) * HIDDEN + d, d < HIDDEN, keys_and_value + row * (STREAMS + 1) * HIDDEN
    at = row * STREAMS * HIDDEN + column
    wait_for_inputs(OVERLAP)
    query = tl.load(x + at, inside, other=0.0).to(tl.float32)
    key = _normalize(tl.load(keys + column, inside, other=0.0).to(tl.float32), key_norm + column, inside, eps, HIDDEN)
    score = tl.sum(key * _normalize(query, query_norm + column, inside, eps, HIDDEN)) * scale
    root = tl.sqrt(tl.maximum(tl.abs(score), min_score))
    share = tl.sigmoid(tl.where(score == 0, 0.0, tl.where(score < 0, -root, root)))
    added = share * tl.load(keys + STREAMS * HIDDEN + d, inside, other=0.0).to(tl.float32)
    tl.store(x + at, query + added, inside)
    tl.store(out + at, _normalize(added, output_norm + column, inside, eps, HIDDEN), inside)


@triton.jit
def _find_past(pool, num_states, state, at, PART: tl.constexpr):
    return pool + ((at // PART).to(tl.int64) * num_states + state) * PART + at % PART


@triton.jit
def _recall_input(x, pool, num_states, source, first_row, row, channel, mask, PAST, CHANNELS, PART):
    """The input at `row`, which is in the state `source` if it lies before the span."""
    fresh = tl.load(x + row.to(tl.int64) * CHANNELS + channel, mask & (row >= first_row), other=0.0)
    past = _find_past(pool, num_states, source, (row - first_row + PAST) * CHANNELS + channel, PART)
    return fresh.to(tl.float32) + tl.load(past, mask & (row < first_row) & (source >= 0), other=0.0)


@triton.jit
def dilated_conv(
    x, taps, pool, spans, owners, out, num_states,
    PAST: tl.constexpr, CHANNELS: tl.constexpr, PART: tl.constexpr, BLOCK: tl.constexpr,
    DILATION: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK channels of one row."""
    release_next(OVERLAP)
    row, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    span, inside = tl.load(owners + row), channel < CHANNELS
    first_row = tl.load(spans + 4 * span, span >= 0, other=0)
    source = tl.load(spans + 4 * span + 1, span >= 0, other=-1)
    wait_for_inputs(OVERLAP)
    y = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(PAST // DILATION + 1):
        y += tl.load(taps + tap * CHANNELS + channel, inside, other=0.0) * _recall_input(
            x, pool, num_states, source, first_row, row + (tap * DILATION - PAST), channel, inside & (span >= 0),
            PAST, CHANNELS, PART,
        )  # fmt: skip
    y *= tl.sigmoid(y)
    target = out + row.to(tl.int64) * CHANNELS + channel
    if ADD:
        y += tl.load(target, inside, other=0.0).to(tl.float32)
    tl.store(target, y, inside)


@triton.jit
def save_history(
    x, pool, spans, stops, num_states,
    PAST: tl.constexpr, CHANNELS: tl.constexpr, PART: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK channels of one span's states."""
    release_next(OVERLAP)
    span, channel = spans + 4 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_row, source, inside = tl.load(span), tl.load(span + 1), channel < CHANNELS
    wait_for_inputs(OVERLAP)
    for stop in range(tl.load(span + 2), tl.load(span + 3)):
        first, target = tl.load(stops + 2 * stop) - PAST, tl.load(stops + 2 * stop + 1)
        for index in tl.static_range(PAST):  # oldest first, since the target may be the source
            given = _recall_input(
                x, pool, num_states, source, first_row, first + index, channel, inside, PAST, CHANNELS, PART
            )
            tl.debug_barrier()
            tl.store(_find_past(pool, num_states, target, index * CHANNELS + channel, PART), given, inside)


class CudaNGramEmbeddingOps(NGramEmbeddingOps):
    def look_up(self, tokens: Tensor, rows: Rows, hashes: NGramHashes, table: HashedTable) -> Tensor:
        num_rows, num_heads, dim = rows.slots.shape[0], len(hashes.sizes), table.values.shape[1]
        out: Tensor = self.kernels.empty(num_rows, num_heads * dim)
        self.kernels.launch(
            look_up_ngrams, (num_rows, num_heads), *table, upload_hashes(hashes, out.device),
            tokens, rows.slots, rows.positions, out, tokens.stride(0), hashes.separator,
            MAX_LENGTH=len(hashes.multipliers), HEADS=num_heads, DIM=dim, BLOCK=next_power_of_2(dim),
            num_warps=1, carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return out

    def gate(self, x: Tensor, keys_and_value: Tensor, norms: GateNorms) -> Tensor:
        num_rows, (num_streams, hidden), out = x.shape[0], norms.key.weight.shape, x.new_empty(x.shape)
        self.kernels.launch(
            gate_ngrams, (num_rows, num_streams), x, keys_and_value, *(norm.weight for norm in norms), out,
            float(norms.key.eps), MIN_SCORE, hidden**-0.5,
            STREAMS=num_streams, HIDDEN=hidden, BLOCK=next_power_of_2(hidden),
            num_warps=8, carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return out

    def convolve(self, x: Tensor, taps: Tensor, dilation: int, states: KVView, add_to: Tensor | None) -> Tensor:
        (num_rows, num_channels), (_, num_states, part_floats) = x.shape, states.pool.shape
        out, work = x.new_empty(x.shape) if add_to is None else add_to, states.work
        num_blocks = ceil_div(num_channels, BLOCK_CHANNELS)
        shape = {"PAST": (taps.shape[0] - 1) * dilation, "CHANNELS": num_channels, "PART": part_floats}
        shape |= {"BLOCK": BLOCK_CHANNELS, "carveout": choose_carveout(num_rows)}
        self.kernels.launch(
            dilated_conv, (num_rows, num_blocks), x, taps, states.pool, work["spans"], work["owners"], out, num_states,
            **shape, DILATION=dilation, ADD=add_to is not None,
        )  # fmt: skip
        grid = (work["spans"].shape[0], num_blocks)
        self.kernels.launch(save_history, grid, x, states.pool, work["spans"], work["stops"], num_states, **shape)
        return out
