"""Builds the work lists of `attention.py` for one step, with the longest items first.

The host's lengths are upper bounds, and only decide how the work is split. The kernels read the true lengths on the
device. Each list is an int32 table with these columns:

    tiles    first row of a span, its length, the tile's first (token, head) pair
    decode   number of parts of this row, this part, row, first key, first part's index, shared parts, counter
    shared   number of members, first member, the tile's first (member, head) pair, part, first key, end key
    members  a row that shares a prefix, its first part's index
"""

import numpy as np

from radixlm.kernels.cuda.common import ceil_div
from radixlm.kernels.cuda.tiling import AttentionTiling
from radixlm.kernels.operands import Heads, Ints, Layout

MAX_SHARED_PARTS = 16
MIN_SHARED_TOKENS = 128  # a shorter prefix costs less to read again than its parts cost to merge
MIN_SAVED_TOKENS = 4096  # over a whole step; below this the extra launch does not pay


def schedule(layout: Layout, heads: Heads, tiling: AttentionTiling) -> dict[str, Ints]:
    work = {}
    is_single = layout.lengths == 1
    num_single = np.count_nonzero(is_single)
    if num_single < len(is_single):
        work["tiles"] = _cut_spans(layout, ~is_single, heads, tiling)
    if num_single or layout.num_padded_rows:
        work |= _cut_contexts(layout, is_single, heads, tiling)
    return work


def _enumerate_runs(counts: Ints) -> tuple[Ints, Ints]:
    """[2, 3] gives ([0, 0, 1, 1, 1], [0, 1, 0, 1, 2])."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[owners]


def _table(columns: list[Ints], costs: Ints, num_rows: int | None = None) -> Ints:
    table = np.zeros((num_rows or len(costs), len(columns)), np.int32)
    table[: len(costs)] = np.array(columns).T[(-costs).argsort(kind="stable")]
    return table


def _cut_spans(layout: Layout, wanted: np.ndarray, heads: Heads, tiling: AttentionTiling) -> Ints:
    group, size = heads.num_query // heads.num_kv, tiling.extend.block_m
    span, tile = _enumerate_runs(-(-layout.lengths * group // size) * wanted)
    first_pairs = tile * size
    return _table(
        [layout.first_rows[span], layout.lengths[span], first_pairs], layout.starts[span] + first_pairs // group
    )


def _cut_contexts(layout: Layout, wanted: np.ndarray, heads: Heads, tiling: AttentionTiling) -> dict[str, Ints]:
    padded = layout.num_padded_rows
    first_keys, num_shared_parts = np.zeros((2, len(wanted)), np.int32)
    prefixes = [] if heads.window or heads.alibi else _choose_prefixes(layout, tiling)
    items = _cut_prefixes(prefixes, heads, tiling, first_keys, num_shared_parts) if prefixes else []

    lengths = (np.minimum(layout.starts + 1, heads.window) if heads.window else layout.starts + 1 - first_keys) * wanted
    part_length = max(ceil_div(int(lengths.sum()), tiling.num_decode_items), tiling.min_part_tokens)
    num_parts = np.maximum(lengths // part_length, wanted)
    stored = num_parts + num_shared_parts
    first_parts = stored.cumsum() - stored
    span, part = _enumerate_runs(num_parts)
    per_span = np.array(
        [num_parts, layout.first_rows, first_keys, first_parts, num_shared_parts, (num_parts > 1).cumsum()]
    )
    counts, *rest = per_span[:, span]
    work = {
        "decode": _table([counts, part, *rest], lengths[span] // counts, padded and padded + tiling.num_decode_items)
    }

    if prefixes:
        spans = [span for _, members in prefixes for span in members]
        work["members"] = np.zeros((padded or len(spans), 2), np.int32)
        work["members"][: len(spans)] = np.array([layout.first_rows[spans], first_parts[spans]]).T
        group = heads.num_query // heads.num_kv
        most = padded and padded // 2 + padded * group // tiling.shared.block_m + tiling.num_shared_items
        table = np.array(items, np.int32)
        work["shared"] = _table(list(table.T), table[:, 5] - table[:, 4], most)
    return work


def _choose_prefixes(layout: Layout, tiling: AttentionTiling) -> list[tuple[int, list[int]]]:
    """The shared prefixes that are worth cascade attention, as (number of whole key blocks, spans)."""
    block = tiling.shared.block_n
    prefixes = [(n // block, spans) for n, spans in layout.shared_prefixes if n >= max(MIN_SHARED_TOKENS, block)]
    num_saved = block * sum(num_blocks * (len(spans) - 1) for num_blocks, spans in prefixes)
    return prefixes if num_saved >= MIN_SAVED_TOKENS else []


def _cut_prefixes(
    prefixes: list[tuple[int, list[int]]], heads: Heads, tiling: AttentionTiling, first_keys: Ints, num_parts: Ints
) -> list[tuple[int, ...]]:
    """The items of `shared`. It also fills in each span's first unshared key and its number of shared parts."""
    group, tile = heads.num_query // heads.num_kv, tiling.shared
    total = sum(num_blocks * ceil_div(len(spans) * group, tile.block_m) for num_blocks, spans in prefixes)
    blocks_per_part = max(total / tiling.num_shared_items, MIN_SHARED_TOKENS / tile.block_n)
    items: list[tuple[int, ...]] = []
    first_member = 0
    for num_blocks, spans in prefixes:
        count = min(max(int(num_blocks / blocks_per_part), 1), MAX_SHARED_PARTS, num_blocks)
        cuts = [num_blocks * part // count * tile.block_n for part in range(count + 1)]
        items += [
            (len(spans), first_member, first_pair, part, cuts[part], cuts[part + 1])
            for part in range(count)
            for first_pair in range(0, len(spans) * group, tile.block_m)
        ]
        first_keys[spans], num_parts[spans] = cuts[-1], count
        first_member += len(spans)
    return items
