"""The gated delta rule for long spans, CHUNK rows at a time on the tensor cores: the WY form of the DeltaNet papers.

Let S be a head's state before a chunk, g the products of its decays up to each row, and D[i, j] = g[i] / g[j]. Then

    updates   U = T (V - g K S), where T = inverse(I + beta * strictly_lower(D * K K^T)) * beta^T
    outputs   O = g Q S + P U,   where P = lower(D * Q K^T)
    state     S = g[-1] S + K^T (D[-1] * U)

T and P do not depend on S, so `solve_chunks` computes them for all chunks at once, and `scan_chunks` then takes a
span's chunks in order. Chunks are cut from the step's rows without regard to spans or snapshots. That works because a
diagonal block of a triangular matrix's inverse is the inverse of that block: a part of a chunk uses its block of T.

The operands are float16 whatever the model's dtype, for its three more bits: no entry of Q, K, T or P exceeds 1. Sums
and the state are float32. `gated_delta.py` gives the layouts of `mixed`, `halves` and the state.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import finish_product, release_next, wait_for_inputs

LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << LEVELS.value)  # a shorter span is left to `gated_delta.recur`


@triton.jit
def is_long(first_row, stops, end_stop):
    """Whether a span, which may be padding, is taken in chunks."""
    return tl.load(stops + 2 * end_stop - 2, end_stop > 0, other=-1) - first_row >= CHUNK


@triton.jit
def _find_long(spans, stops, num_spans, rank):
    """The index of the long span that has `rank` others before it. If there is none, `num_spans` or more."""
    index, count = 0, 0
    for first in range(0, num_spans, 128):
        each = first + tl.arange(0, 128)
        at, exists = spans + 4 * each, each < num_spans
        found = is_long(tl.load(at, exists, other=0), stops, tl.load(at + 3, exists, other=0)).to(tl.int32)
        index += tl.sum((count + tl.cumsum(found) <= rank).to(tl.int32))
        count += tl.sum(found)
    return index


@triton.jit
def _finite(x):
    """A chunk may hold several requests, and one's NaN must not reach another through a product with zero."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def _invert(lower):
    """inverse(I + lower), by diagonal blocks of doubling size. A series in powers of `lower` would overflow."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners, blocks = tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse


@triton.jit
def solve_chunks(
    mixed, halves, squares, logs, num_rows,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one value head of one chunk. By chunk and head, `squares` gets T and P, and `logs` gets log g."""
    release_next(OVERLAP)
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_DIM + VALUES * VALUE_DIM
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    turn, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    rows = chunk * CHUNK + turn
    at, real = mixed + rows * (CHANNELS + 2 * VALUES), rows < num_rows
    query_at = halves + rows[:, None] * CHANNELS + head // (VALUES // KEYS) * KEY_DIM + d
    wait_for_inputs(OVERLAP)

    queries = tl.load(query_at, real[:, None] & (d < KEY_DIM), other=0.0)
    keys = tl.load(query_at + KEYS * KEY_DIM, real[:, None] & (d < KEY_DIM), other=0.0)
    decays = tl.load(at + CHANNELS + head, real, other=1.0)
    strengths = _finite(tl.load(at + CHANNELS + VALUES + head, real, other=0.0))
    log = tl.cumsum(tl.log(tl.where(decays > 1e-12, decays, 1e-12)), 0)  # a decay may have been rounded to zero
    tl.store(logs + (chunk * VALUES + head) * CHUNK + turn, log)

    i, j = turn[:, None], turn[None, :]
    ratios = tl.exp(tl.minimum(log[:, None] - log[None, :], 0.0))
    lower = tl.where(i > j, _finite(tl.dot(keys, tl.trans(keys))) * ratios * strengths[:, None], 0.0)
    squares += ((chunk * VALUES + head) * 2 * CHUNK + i) * CHUNK + j
    tl.store(squares, _invert(lower) * strengths[None, :])
    tl.store(squares + CHUNK * CHUNK, tl.where(i >= j, _finite(tl.dot(queries, tl.trans(keys))) * ratios, 0.0))


@triton.jit
def scan_chunks(
    halves, squares, logs, pool, spans, stops, read, num_spans, scale,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PANEL: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_V columns of one head's state, for one long span. Those without one come last in the grid.

    Everything is transposed, so that a product that reads an earlier one's result finds it in registers.
    """
    release_next(OVERLAP)
    OUTPUTS: tl.constexpr = VALUES * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_DIM + OUTPUTS
    STATE: tl.constexpr = OUTPUTS * KEY_DIM + (TAPS - 1) * CHANNELS
    found = _find_long(spans, stops, num_spans, tl.program_id(1))
    wait_for_inputs(OVERLAP)
    if found >= num_spans:
        return
    span, head = spans + 4 * found, tl.program_id(0) // (VALUE_DIM // BLOCK_V)
    first_row, source, first_stop, end_stop = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    turn, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells = (column[:, None] // PANEL * KEY_DIM + d) * PANEL + column[:, None] % PANEL
    state = tl.load(pool + source.to(tl.int64) * STATE + cells, (d < KEY_DIM) & (source >= 0), other=0.0)
    query_at = turn[:, None] * CHANNELS + head // (VALUES // KEYS) * KEY_DIM + d
    value_at = turn[:, None] * CHANNELS + 2 * KEYS * KEY_DIM + column[None, :]
    squares += (head * 2 * CHUNK + turn[:, None]) * CHUNK + turn[None, :]

    for stop in range(first_stop, end_stop):
        end, target = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1)
        begin = tl.load(stops + 2 * stop - 2, stop > first_stop, other=first_row)  # as in `mamba.selective_scan`
        for index in range(begin // CHUNK, tl.where(end > begin, tl.cdiv(end, CHUNK), 0)):
            chunk, first = tl.cast(index, tl.int64), index * CHUNK
            at, real = halves + chunk * (CHUNK * CHANNELS), (turn >= begin - first) & (turn < end - first)
            queries = tl.load(at + query_at, real[:, None] & (d < KEY_DIM), other=0.0)
            keys = tl.load(at + KEYS * KEY_DIM + query_at, real[:, None] & (d < KEY_DIM), other=0.0)
            values = tl.load(at + value_at, real[:, None], other=0.0)
            squares_at = squares + chunk * (VALUES * 2 * CHUNK * CHUNK)
            solved, scores = tl.load(squares_at), tl.load(squares_at + CHUNK * CHUNK)
            log = tl.load(logs + (chunk * VALUES + head) * CHUNK + turn)
            before = tl.sum(tl.where(turn == begin - first - 1, log, 0.0))
            last = tl.sum(tl.where(turn == tl.minimum(end - first, CHUNK) - 1, log, 0.0))
            since = tl.exp(tl.where(real, log - before, 0.0))[None, :]
            until = tl.exp(tl.where(real, last - log, float("-inf")))[None, :]

            rounded = state.to(tl.float16)
            recalled = -since * tl.dot(rounded, tl.trans(keys))
            y = since * tl.dot(rounded, tl.trans(queries))
            updates = tl.dot(recalled.to(tl.float16), tl.trans(solved), tl.dot(tl.trans(values), tl.trans(solved)))
            y = tl.dot(updates.to(tl.float16), tl.trans(scores), y)
            state = tl.dot((updates * until).to(tl.float16), keys, state * tl.exp(last - before))
            tl.store(read + (chunk * CHUNK + turn[None, :]) * OUTPUTS + column[:, None], y * scale, real[None, :])
            state = finish_product(state, OVERLAP)
        tl.store(pool + target.to(tl.int64) * STATE + cells, state, d < KEY_DIM)
