"""Gated DeltaNet and Mamba-2 for long spans, CHUNK rows at a time on the tensor cores.

Let S be a head's matrix before a chunk, g the products of its decays up to each row, and D[i, j] = g[i] / g[j]. Then

    updates   U = T (V - g K S), where T = inverse(I + beta * strictly_lower(D * K K^T)) * beta^T
    outputs   O = g Q S + P U,   where P = lower(D * Q K^T)
    matrix    S = g[-1] S + K^T (D[-1] * U)

That is the WY form of the DeltaNet papers. With U = dt * V it is the state space duality form of Mamba-2. T and P do
not depend on S, so `solve_chunks` computes them for all chunks at once, and `scan_chunks` then takes a span's in order.

The delta rule's operands are float16 whatever the model's dtype, for its three more bits: no entry of Q, K, T or P
exceeds 1. Mamba's are unbounded, and have the model's dtype. Sums and the matrix are float32.
"""

import triton
import triton.language as tl

from radixlm.kernels import operands
from radixlm.kernels.cuda.common import finish_product, release_next, softplus, wait_for_inputs
from radixlm.kernels.cuda.recurrent_step import (
    L2_EPS,
    MIN_LOG,
    find_history,
    find_record,
    find_steps,
    load_filter,
    load_rate,
    sigmoid,
)

CHUNK = tl.constexpr(operands.RECURRENT_CHUNK)
LEVELS = tl.constexpr(operands.RECURRENT_CHUNK.bit_length() - 1)


@triton.jit
def convolve_chunks(
    x, taps, bias, pool, spans, chunks, convolved,
    G: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one query head, key head or tile of one chunk, which it pads with zeros to CHUNK rows.

    A thread takes a strip of ROWS consecutive rows, so that it loads most inputs only once.
    """
    release_next(OVERLAP)
    NUM_PARTS: tl.constexpr = 2 * G.num_keys + G.num_tiles
    part, chunk = tl.program_id(0) % NUM_PARTS, tl.program_id(0) // NUM_PARTS
    turn = tl.arange(0, CHUNK // ROWS)[:, None] * ROWS
    d = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (CHUNK // ROWS, BLOCK))
    listed = chunks + 4 * chunk
    row, end, span = tl.load(listed) + turn, tl.load(listed + 1), tl.load(listed + 2)
    first, source = tl.load(spans + 4 * span), tl.load(spans + 4 * span + 1)
    kind, key_head = tl.minimum(part // G.num_keys, 2), part % G.num_keys  # 0, 1 and 2 are q, k and v
    tile = tl.where(kind == 2, part - 2 * G.num_keys, key_head * (G.num_tiles // G.num_keys))
    channel = tl.where(kind == 0, G.queries_at, G.keys_at) + key_head * G.key_dim
    channel = tl.where(kind == 2, G.values_at + tile * G.tile, channel)
    inside = d < tl.where(kind == 2, G.tile, G.key_dim)
    history = find_history(find_record(pool, source, tile, G), x, G) + kind * G.key_dim
    weights = load_filter(taps, bias, channel + d, inside, G)
    wait_for_inputs(OVERLAP)

    inputs, at = (), x + row.to(tl.int64) * G.width + channel
    for back in tl.static_range(1 - G.num_taps, 0):
        is_fresh, old = row + back >= first, history + (row + back - first + G.num_taps - 1) * G.history_width
        given = tl.where(is_fresh, at + back * G.width, old) + d
        inputs += (tl.load(given, inside & (row < end) & (is_fresh | (source >= 0)), other=0.0),)
    for index in tl.static_range(ROWS):
        inputs += (tl.load(at + index * G.width + d, inside & (row + index < end), other=0.0),)
    out = convolved + (chunk.to(tl.int64) * CHUNK + turn) * G.num_channels + channel + d
    for index in tl.static_range(ROWS):
        y = weights[0]
        for tap in tl.static_range(tl.constexpr(G.num_taps)):
            y += weights[tap + 1] * inputs[index + tap].to(tl.float32)
        y *= sigmoid(y)
        scale = 1.0
        if G.is_delta:
            inverse = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + L2_EPS)
            scale = tl.where(kind == 2, 1.0, inverse * tl.where(kind == 0, G.key_dim**-0.5, 1.0))
        tl.store(out + index * G.num_channels, y * tl.where(row + index < end, scale, 0.0), inside)


@triton.jit
def decay_chunks(
    scalars, rates, step_biases, chunks, decays, G: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr
):
    """By chunk and head, `decays` gets four rows: g, D[-1], log g, and beta. For Mamba, dt D[-1] and dt."""
    release_next(OVERLAP)
    chunk, turn = tl.program_id(0), tl.arange(0, CHUNK)[:, None]
    head, row = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :], tl.load(chunks + 4 * chunk) + turn
    steps, real = find_steps(scalars, row, G) + head, row < tl.load(chunks + 4 * chunk + 1)
    wait_for_inputs(OVERLAP)
    step = softplus(tl.load(steps, real, other=0.0).to(tl.float32) + tl.load(step_biases + head))
    logs = tl.where(real, tl.maximum(-load_rate(rates, head, G) * step, MIN_LOG), 0.0)
    log, at = tl.cumsum(logs, 0), decays + (chunk.to(tl.int64) * G.num_heads + head) * (4 * CHUNK) + turn
    until = tl.exp(tl.cumsum(logs, 0, reverse=True) - logs)
    tl.store(at, tl.exp(log))
    tl.store(at + CHUNK, until if G.is_delta else until * step)
    tl.store(at + 2 * CHUNK, log)
    strengths = sigmoid(tl.load(steps - G.num_heads, real, other=0.0).to(tl.float32)) if G.is_delta else step
    tl.store(at + 3 * CHUNK, strengths)


@triton.jit
def _invert(lower):
    """inverse(I + lower), by diagonal blocks of doubling size. A series in powers of `lower` would overflow."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    negated = (-lower).to(tl.float16)
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        blocks = inverse.to(tl.float16)
        corners = tl.where((i ^ j) >> level == 1, tl.dot(blocks, negated), 0.0)
        inverse = tl.dot(corners.to(tl.float16), blocks, inverse)
    return inverse


@triton.jit
def solve_chunks(convolved, decays, skips, squares, G: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr):
    """A program takes HEADS heads of one chunk, which share their keys. By chunk and head, `squares` gets P and T.

    Mamba has no T. Its P is multiplied by dt, and has the skip on its diagonal.
    """
    release_next(OVERLAP)
    chunk, first_head = tl.program_id(0) // (G.num_heads // HEADS), tl.program_id(0) % (G.num_heads // HEADS) * HEADS
    turn, d = tl.arange(0, CHUNK), tl.arange(0, G.block_k)[None, :]
    i, j = turn[:, None], turn[None, :]
    at = (
        convolved
        + chunk.to(tl.int64) * (CHUNK * G.num_channels)
        + first_head // (G.num_heads // G.num_keys) * G.key_dim
    )
    wait_for_inputs(OVERLAP)

    keys = tl.load(at + G.keys_at + i * G.num_channels + d, d < G.key_dim, other=0.0)
    scores = tl.dot(tl.load(at + G.queries_at + i * G.num_channels + d, d < G.key_dim, other=0.0), tl.trans(keys))
    if G.is_delta:
        overlaps = tl.dot(keys, tl.trans(keys))
    for head in range(first_head, first_head + HEADS):
        index = chunk.to(tl.int64) * G.num_heads + head
        logs, strengths = decays + (4 * index + 2) * CHUNK, decays + (4 * index + 3) * CHUNK
        ratios = tl.where(i >= j, tl.exp(tl.load(logs + i) - tl.load(logs + j)), 0.0)
        if G.is_delta:
            square = squares + index * (2 * CHUNK * CHUNK) + i * CHUNK + j
            tl.store(square, scores * ratios)
            lower = tl.where(i > j, overlaps * ratios * tl.load(strengths + i), 0.0)
            tl.store(square + CHUNK * CHUNK, _invert(lower) * tl.load(strengths + j))
        else:
            weighted = scores * ratios * tl.load(strengths + j) + tl.where(i == j, tl.load(skips + head), 0.0)
            tl.store(squares + index * (CHUNK * CHUNK) + i * CHUNK + j, weighted)


@triton.jit
def scan_chunks(
    convolved, squares, decays, pool, chunks, long_spans, out,
    G: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_V columns of one head's matrix, for one long span.

    Everything is transposed, so that a product that reads an earlier one's result finds it in registers.
    """
    release_next(OVERLAP)
    PARTS: tl.constexpr = (G.value_dim + BLOCK_V - 1) // BLOCK_V
    entry = long_spans + 3 * tl.program_id(1)
    first_chunk, end_chunk = tl.load(entry), tl.load(entry + 1)
    head, v = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    turn, d = tl.arange(0, CHUNK), tl.arange(0, G.block_k)[None, :]
    column, inside = head * G.value_dim + v, (v < G.value_dim) | (G.value_dim % BLOCK_V == 0)
    cells = (column // G.tile * G.num_record_floats + G.matrix_at + column % G.tile)[:, None] + d * G.tile
    key_at = turn[:, None] * G.num_channels + head // (G.num_heads // G.num_keys) * G.key_dim + d
    value_at, square_at = turn[:, None] * G.num_channels + G.values_at + column[None, :], turn[:, None] * CHUNK + turn
    live = find_record(pool, tl.load(entry + 2), 0, G)
    wait_for_inputs(OVERLAP)

    matrix = tl.load(live + cells, inside[:, None] & (d < G.key_dim), other=0.0)
    for chunk in tl.range(first_chunk, end_chunk, num_stages=STAGES):
        at, listed = convolved + tl.cast(chunk, tl.int64) * (CHUNK * G.num_channels), chunks + 4 * chunk
        begin, end, target = tl.load(listed), tl.load(listed + 1), tl.load(listed + 3)
        index = tl.cast(chunk, tl.int64) * G.num_heads + head
        keys = tl.load(at + G.keys_at + key_at, d < G.key_dim, other=0.0)
        queries = tl.load(at + G.queries_at + key_at, d < G.key_dim, other=0.0)
        values = tl.trans(tl.load(at + value_at, inside[None, :], other=0.0))
        square = squares + index * ((1 + G.is_delta) * CHUNK * CHUNK) + square_at
        scores, decay = tl.trans(tl.load(square)), decays + index * (4 * CHUNK)
        since, until, whole = tl.load(decay + turn), tl.load(decay + CHUNK + turn), tl.load(decay + CHUNK - 1)

        rounded, updates = matrix.to(keys.dtype), values
        if G.is_delta:
            solved = tl.trans(tl.load(square + CHUNK * CHUNK))
            recalled = -since[None, :] * tl.dot(rounded, tl.trans(keys))
            updates = tl.dot(recalled.to(keys.dtype), solved, tl.dot(values, solved))
        y = tl.dot(updates.to(keys.dtype), scores, since[None, :] * tl.dot(rounded, tl.trans(queries)))
        matrix = tl.dot((updates * until[None, :]).to(keys.dtype), keys, matrix * whole)
        row = begin + turn[None, :]
        tl.store(out + row.to(tl.int64) * G.num_outputs + column[:, None], y, inside[:, None] & (row < end))
        matrix = finish_product(matrix, OVERLAP)
        if target >= 0:
            tl.store(find_record(pool, target, 0, G) + cells, matrix, inside[:, None] & (d < G.key_dim))
