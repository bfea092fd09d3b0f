"""Gated DeltaNet and Mamba-2 token by token, from the convolution to the output in one kernel: decoding.

`recurrent_geometry.py` describes the records, and `model_runner/recurrent_states.py` the work lists.
"""

import triton
import triton.language as tl

from radixlm.kernels import gated_delta
from radixlm.kernels.cuda import recurrent_geometry
from radixlm.kernels.cuda.common import prefetch, release_next, softplus, wait_for_inputs

PENDING = tl.constexpr(recurrent_geometry.PENDING)
MIN_LOG = tl.constexpr(-30.0)  # of one decay, in a sum that it would otherwise rob of its precision
THREADS = tl.constexpr(128)  # of the default four warps
L2_EPS = tl.constexpr(gated_delta.L2_EPS)


@triton.jit
def find_record(pool, state, tile, G: tl.constexpr):
    return pool + (state.to(tl.int64) * G.num_tiles + tile) * G.num_record_floats


@triton.jit
def find_history(record, x, G: tl.constexpr):
    return (record + G.history_at).to(x.dtype)


@triton.jit
def load_rate(rates, head, G: tl.constexpr):
    return tl.load(rates + head) if G.is_delta else tl.exp(tl.load(rates + head))


@triton.jit
def find_steps(scalars, row, G: tl.constexpr):
    """A row's time steps. The delta rule's strengths come just before them."""
    return scalars + (tl.cast(row, tl.int64) + 1) * G.scalars_width - G.num_heads


@triton.jit
def sigmoid(x):
    """In half the instructions of `tl.sigmoid`, which the convolution of a prompt would wait for."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def open_gate(z, G: tl.constexpr):
    return z * sigmoid(z) if G.gate == "silu" else sigmoid(z)


@triton.jit
def load_filter(taps, bias, channel, inside, G: tl.constexpr):
    """The bias, then the taps."""
    weights = (tl.zeros(channel.shape, tl.float32) if bias is None else tl.load(bias + channel, inside, other=0.0),)
    for tap in tl.static_range(tl.constexpr(G.num_taps)):
        weights += (tl.load(taps + tap * G.num_channels + channel, inside, other=0.0),)
    return weights


@triton.jit
def _load_window(at, mask, G: tl.constexpr):
    """The history, after a place for the input that has dropped out of it."""
    window = (tl.zeros(at.shape, at.dtype.element_ty),)
    for tap in tl.static_range(G.num_taps - 1):
        window += (tl.load(at + tap * G.history_width, mask, other=0.0),)
    return window


@triton.jit
def _store_window(at, window, mask, G: tl.constexpr):
    for tap in tl.static_range(G.num_taps - 1):
        tl.store(at + tap * G.history_width, window[tap + 1], mask)


@triton.jit
def _convolve(window, fresh, weights, G: tl.constexpr):
    y, moved = weights[0] + weights[G.num_taps] * fresh.to(tl.float32), ()
    for tap in tl.static_range(1, tl.constexpr(G.num_taps)):
        y += weights[tap] * window[tap].to(tl.float32)
        moved += (window[tap],)
    return y * sigmoid(y), moved + (fresh,)  # noqa: RUF005


@triton.jit
def _load_row(x, scalars, row, exists, key_channel, column, head, in_key, in_tile, G: tl.constexpr):
    at = x + tl.cast(row, tl.int64) * G.width
    return (
        tl.load(at + G.queries_at + key_channel, in_key & exists, other=0.0),
        tl.load(at + G.keys_at + key_channel, in_key & exists, other=0.0),
        tl.load(at + G.values_at + column, in_tile & exists, other=0.0),
        tl.load(at + G.num_channels + column, in_tile & exists, other=0.0),
        tl.load(find_steps(scalars, row, G) - G.num_heads + head, exists, other=0.0),
        tl.load(find_steps(scalars, row, G) + head, exists, other=0.0),
    )


@triton.jit
def _sum_parts(terms):
    """Sum over the keys' dim, as far as a thread can by itself: [key dim, tile] to [PENDING, tile]."""
    return tl.sum(tl.reshape(terms, (terms.shape[0] // PENDING, PENDING, terms.shape[1])), 0)


@triton.jit
def advance_tokens(
    x, scalars, taps, bias, rates, step_biases, factors, pool, spans, stops, owners, out,
    num_spans, min_long, ahead, num_early, eps, G: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of one span, with the matrix in registers. Span i also clears row i if that is padding.

    `factors` are the delta rule's gains, or Mamba's skips. Spans of `min_long` rows or more, if that is not 0, are left
    to `scan_chunks`: their stops only get their history, and their live state the matrix from before the span, with
    nothing pending. In a step without those, the outputs are also normalised and gated if `G.normalizes`.
    """
    release_next(OVERLAP)
    tile, span = tl.program_id(0), spans + 4 * tl.program_id(1)
    first, source, first_stop, end_stop = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    later = tl.load(span + 4 * ahead + 1, tl.program_id(1) + ahead < num_spans, other=-1)
    is_padding = tl.load(owners + tl.program_id(1)) < 0
    d, v, slot = tl.arange(0, G.block_k), tl.arange(0, G.block_v), tl.arange(0, PENDING)[:, None]
    in_key, in_tile = d < G.key_dim, v < G.tile
    key_channel, column = tile // (G.num_tiles // G.num_keys) * G.key_dim + d, tile * G.tile + v
    head = (tile * G.tile if G.num_panels == 1 else column) // G.value_dim
    cells, in_matrix = G.matrix_at + d[:, None] * G.tile + v[None, :], in_key[:, None] & in_tile[None, :]

    # An earlier step wrote the record. While this program computes, a later one's record is on its way to the L2 cache.
    record, exists = find_record(pool, source, tile, G), source >= 0
    is_wanted = (tl.arange(0, THREADS) == 0) & (later >= 0)
    prefetch(find_record(pool, later, tile, G), is_wanted, 4 * G.num_record_floats, OVERLAP)
    is_early = tl.program_id(1) < num_early  # the others start too late to gain from loading before they wait
    if not is_early:
        wait_for_inputs(OVERLAP)
    coming = _load_row(x, scalars, first, (end_stop > 0) & ~is_early, key_channel, column, head, in_key, in_tile, G)
    count = tl.minimum(tl.maximum(tl.load(record, exists, other=0.0).to(tl.int32), 0), PENDING * G.defers)
    last = tl.load(stops + 2 * end_stop - 2, end_stop > 0, other=-1)
    live = tl.load(stops + 2 * end_stop - 1, end_stop > 0, other=-2)
    history = find_history(record, x, G)
    query_window = _load_window(history + d, in_key & exists, G)
    key_window = _load_window(history + G.key_dim + d, in_key & exists, G)
    value_window = _load_window(history + 2 * G.key_dim + v, in_tile & exists, G)
    query_filter = load_filter(taps, bias, G.queries_at + key_channel, in_key, G)
    key_filter = load_filter(taps, bias, G.keys_at + key_channel, in_key, G)
    value_filter = load_filter(taps, bias, G.values_at + column, in_tile, G)
    rate, step_bias = load_rate(rates, head, G), tl.load(step_biases + head)
    factor = tl.load(factors + v, in_tile, other=0.0) if G.is_delta else tl.load(factors + head)
    PANEL: tl.constexpr = G.tile // G.num_panels
    logs_at, pending_at = record + 1 + (0 if G.num_panels == 1 else v // PANEL), record + G.pending_at
    log, logs = tl.load(logs_at, exists, other=0.0), tl.load(record + 1 + (slot + 1) * G.num_panels, exists, other=0.0)
    for panel in tl.static_range(1, tl.constexpr(G.num_panels)):
        own = tl.load(record + 1 + (slot + 1) * G.num_panels + panel, exists, other=0.0)
        logs = tl.where(v < panel * PANEL, logs, own)
    keys = tl.load(pending_at + slot * (G.key_dim + G.tile) + d, in_key & exists & G.defers, other=0.0)
    updates = tl.load(pending_at + slot * (G.key_dim + G.tile) + G.key_dim + v, in_tile & exists & G.defers, other=0.0)
    matrix = tl.load(record + cells, in_matrix & exists, other=0.0, eviction_policy="evict_first")

    defers = (last == first + 1) & (end_stop == first_stop + 1) & (live == source) & (count < PENDING) & G.defers
    is_long, is_pending = (min_long > 0) & (last - first >= min_long), slot < tl.where(defers, count, 0)
    keys, updates = tl.where(is_pending, keys, 0.0), tl.where(is_pending, updates * tl.exp(log - logs), 0.0)
    log = tl.where(count > 0, log, 0.0)
    since = tl.where(defers, tl.exp(log), 1.0)
    if count > 0 and not defers:
        matrix *= tl.exp(log)
        for index in range(count):
            at = pending_at + index * (G.key_dim + G.tile)
            weight = tl.exp(log - tl.load(logs_at + (index + 1) * G.num_panels))
            added = weight * tl.load(at + G.key_dim + v, in_tile, other=0.0)
            matrix += tl.load(at + d, in_key, other=0.0)[:, None] * added
    if is_early:
        wait_for_inputs(OVERLAP)
        coming = _load_row(x, scalars, first, end_stop > 0, key_channel, column, head, in_key, in_tile, G)

    tl.store(out + tl.program_id(1).to(tl.int64) * G.num_outputs + column, 0.0, in_tile & is_padding)
    for stop in range(first_stop, end_stop):
        # Loaded, since Triton 3.6 drops a loop-carried value that is used only as an inner loop's bound.
        begin = tl.load(stops + 2 * stop - 2, stop > first_stop, other=first)
        end = tl.load(stops + 2 * stop, stop < end_stop - 1, other=last)
        if is_long:
            begin = tl.maximum(begin, end - (G.num_taps - 1))
            coming = _load_row(x, scalars, begin, begin < end, key_channel, column, head, in_key, in_tile, G)
        for row in range(begin, end):
            query, key, value, gate, strength, step = coming
            query, query_window = _convolve(query_window, query, query_filter, G)
            key, key_window = _convolve(key_window, key, key_filter, G)
            value, value_window = _convolve(value_window, value, value_filter, G)
            step, strength = softplus(step.to(tl.float32) + step_bias), sigmoid(strength.to(tl.float32))
            gains = factor * open_gate(gate.to(tl.float32), G)
            coming = _load_row(x, scalars, row + 1, row + 1 < last, key_channel, column, head, in_key, in_tile, G)
            if not is_long:
                # Everything is linear in the parts, so the warps exchange their sums only once.
                # Adding zeros gives these the layout of `keys`, in which a warp sums a whole vector by itself.
                wide_query, wide_key = query + 0.0 * keys, key + 0.0 * keys
                decay, overlap = tl.exp(-rate * step), tl.sum(wide_query * wide_key, 1)[:, None]
                tall_query, tall_key = query[:, None], key[:, None]
                read = since * _sum_parts(matrix * tall_query)
                if G.defers:
                    read += updates * tl.sum(keys * wide_query, 1)[:, None]
                if G.is_delta:
                    recalled = since * _sum_parts(matrix * tall_key)
                    if G.defers:
                        recalled += updates * tl.sum(keys * wide_key, 1)[:, None]
                    query_scale = tl.rsqrt(tl.sum(wide_query * wide_query, 1) + L2_EPS)[:, None] * G.key_dim**-0.5
                    key_scale = tl.rsqrt(tl.sum(wide_key * wide_key, 1) + L2_EPS)[:, None]
                    changes = key_scale * strength * (value * (1 / PENDING) - decay * key_scale * recalled)
                    y, update = tl.split(tl.sum(tl.join((decay * read + overlap * changes) * query_scale, changes), 0))
                    if G.normalizes:
                        y *= tl.where(min_long == 0, tl.rsqrt(tl.sum(y * y) / G.tile + eps) * gains, 1.0)
                else:
                    update = step * value
                    y = tl.sum(decay * read + overlap * (update * (1 / PENDING)), 0) + factor * value
                tl.store(out + tl.cast(row, tl.int64) * G.num_outputs + column, y, in_tile)
                if defers:
                    tl.store(pending_at + count * (G.key_dim + G.tile) + d, key, in_key)
                    tl.store(pending_at + count * (G.key_dim + G.tile) + G.key_dim + v, update, in_tile)
                    total, leads = log + tl.maximum(-rate * step, MIN_LOG), in_tile & (v % PANEL == 0)
                    tl.store(record + 1 + (count + 1) * G.num_panels + v // PANEL, total, leads)
                    tl.debug_barrier()  # every thread has read the total
                    tl.store(record + 1 + v // PANEL, total, leads)
                else:
                    matrix = matrix * decay + tall_key * update

        target = record if defers else find_record(pool, tl.load(stops + 2 * stop + 1), tile, G)
        tl.debug_barrier()  # the target may be the source
        tl.store(target, tl.where(defers, count + 1.0, 0.0))
        past = find_history(target, x, G)
        _store_window(past + d, query_window, in_key, G)
        _store_window(past + G.key_dim + d, key_window, in_key, G)
        _store_window(past + 2 * G.key_dim + v, value_window, in_tile, G)
        if not defers and (stop == end_stop - 1 or not is_long):
            tl.store(target + cells, matrix, in_matrix)
