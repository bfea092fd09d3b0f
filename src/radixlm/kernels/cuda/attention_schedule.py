"""Builds the work lists of `attention.py` for one step, with the longest items first.

The host's lengths are upper bounds, and only decide how the work is split. The kernels read the true lengths on the
device. Each list is an int32 table with these columns:

    tiles    first row of a span, its length, the tile's first (token, head) pair, first key, limit on the keys,
             this part's index for the span's first token, number of parts of each token
    decode   number of parts of this row, this part, row, first key, first part's index, shared parts, counter
    shared   number of members, first member, the tile's first (member, head) pair, part, first key, end key
    members  a row that shares a prefix, its first part's index
    merges   number of parts of a row that has several, row, first part's index
"""

import numpy as np
from torch import Tensor

from radixlm.kernels.cuda.common import ceil_div
from radixlm.kernels.cuda.tiling import AttentionTiling
from radixlm.kernels.operands import Heads, Ints, Layout

MAX_SHARED_PARTS = 16
MIN_SHARED_TOKENS = 128  # a shorter prefix costs less to read again than its parts cost to merge
MIN_SAVED_TOKENS = 4096  # over a whole step; below this the extra launch does not pay
MAX_IMBALANCE = 1.3  # of one wave's longest part over its mean load; beyond it two waves of shorter parts are faster
MIN_REBALANCED_TOKENS = 512  # of that mean load
STRETCHES = np.linspace(1, 2, 33)[:, None]  # the lengths of parts to try, over the mean load
MAX_TILE_PARTS = 16
MIN_TILE_PART_TOKENS = 1024
TILE_OVERHEAD_TOKENS = 256  # starting, storing and merging a tile's part takes as long as this many keys
KEY_ALIGNMENT = 128  # of a tile's parts: a multiple of every kernel's block
NO_LIMIT = np.iinfo(np.int32).max


def schedule(layout: Layout, heads: Heads, tiling: AttentionTiling) -> dict[str, Ints]:
    work, num_stored = {"merges": np.zeros((0, 3), np.int32)}, 0
    is_single = layout.lengths == 1
    num_single = np.count_nonzero(is_single)
    if num_single or layout.num_padded_rows:
        work, num_stored = _cut_contexts(layout, is_single, heads, tiling)
    if num_single < len(is_single):
        work["tiles"], merges = _cut_spans(layout, ~is_single, heads, tiling, num_stored)
        work["merges"] = np.concatenate([work["merges"], merges])
    return work


def count_parts(work: dict[str, Tensor], heads: Heads, tiling: AttentionTiling) -> int:
    """The most parts that work lists of these shapes can refer to."""
    count = work["decode"].shape[0] if "decode" in work else 0
    if "members" in work:
        count += work["members"].shape[0] * MAX_SHARED_PARTS
    if "tiles" in work:
        tokens_per_tile = ceil_div(tiling.extend.block_m * heads.num_kv, heads.num_query)
        count += min(work["tiles"].shape[0], tiling.max_split_tiles) * tokens_per_tile
    return count


def _enumerate_runs(counts: Ints) -> tuple[Ints, Ints]:
    """[2, 3] gives ([0, 0, 1, 1, 1], [0, 1, 0, 1, 2])."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[owners]


def _table(columns: list[Ints], costs: Ints, num_rows: int | None = None) -> Ints:
    table = np.zeros((num_rows or len(costs), len(columns)), np.int32)
    table[: len(costs)] = np.array(columns).T[(-costs).argsort(kind="stable")]
    return table


def _cut_spans(
    layout: Layout, wanted: np.ndarray, heads: Heads, tiling: AttentionTiling, first_part: int
) -> tuple[Ints, Ints]:
    """The tiles and their merges. Only keys before a span are split off, so all of its rows see all of a part."""
    group, size, lengths = heads.num_query // heads.num_kv, tiling.extend.block_m, layout.lengths
    num_tiles = -(-lengths * group // size) * wanted
    num_parts = np.ones_like(lengths) if heads.window else _count_tile_parts(layout, num_tiles, heads, tiling)
    num_merged = lengths * (num_parts > 1)
    first_parts = first_part + (num_merged * num_parts).cumsum() - num_merged * num_parts
    span, token = _enumerate_runs(num_merged)
    merges = [num_parts[span], layout.first_rows[span] + token, first_parts[span] + token * num_parts[span]]

    span, index = _enumerate_runs(num_tiles * num_parts)
    (part, tile), counts, starts = np.divmod(index, num_tiles[span]), num_parts[span], layout.starts[span]
    first_pairs, share = tile * size, starts // counts // KEY_ALIGNMENT * KEY_ALIGNMENT
    begins, limits = part * share, np.where(part + 1 < counts, (part + 1) * share, NO_LIMIT)
    columns = [layout.first_rows[span], lengths[span], first_pairs, begins, limits, first_parts[span] + part, counts]
    return _table(columns, np.minimum(starts + first_pairs // group, limits) - begins), _table(merges, merges[0])


def _count_tile_parts(layout: Layout, num_tiles: Ints, heads: Heads, tiling: AttentionTiling) -> Ints:
    """Few tiles over long contexts leave multiprocessors idle. This picks the split with the least estimated time."""
    past = layout.starts * (num_tiles > 0)
    if past.max() < 2 * MIN_TILE_PART_TOKENS or 2 * num_tiles.sum() > tiling.max_split_tiles:
        return np.ones_like(past)
    part_lengths = np.maximum(past.max() // np.arange(1, MAX_TILE_PARTS + 1), MIN_TILE_PART_TOKENS)
    counts = np.maximum(past // part_lengths[:, None], 1)  # [choice, span]
    costs = ((past + layout.lengths // 2) / counts + TILE_OVERHEAD_TOKENS) * (num_tiles > 0)
    num_items = counts @ num_tiles
    num_waves = -(-num_items * heads.num_kv // tiling.num_multiprocessors)
    times = np.maximum(num_waves * ((counts * costs) @ num_tiles) / num_items, costs.max(axis=1))
    best: Ints = counts[np.where(num_items <= tiling.max_split_tiles, times, np.inf).argmin()].astype(np.int32)
    return best


def _cut_contexts(
    layout: Layout, wanted: np.ndarray, heads: Heads, tiling: AttentionTiling
) -> tuple[dict[str, Ints], int]:
    """The lists for the spans of one token, and the number of parts that they have room for."""
    padded = layout.num_padded_rows
    first_keys, num_shared_parts = np.zeros((2, len(wanted)), np.int32)
    prefixes = [] if heads.window or heads.alibi else _choose_prefixes(layout, tiling)
    items = _cut_prefixes(prefixes, heads, tiling, first_keys, num_shared_parts) if prefixes else []

    lengths = (np.minimum(layout.starts + 1, heads.window) if heads.window else layout.starts + 1 - first_keys) * wanted
    wave = tiling.num_lone_items if layout.count_rows() == 1 else tiling.num_decode_items
    is_few = 4 * (padded or len(wanted)) <= wave  # their parts then always fit one wave, and are nearly equal
    num_parts = _split_evenly(lengths, wave, tiling.min_part_tokens)
    mean_load = 0 if is_few else int(lengths.sum()) / wave
    if mean_load >= MIN_REBALANCED_TOKENS and (lengths > MAX_IMBALANCE * mean_load * num_parts).any():
        num_parts = _split_evenly(lengths, 2 * wave, tiling.min_part_tokens)
    stored = num_parts + num_shared_parts
    first_parts = stored.cumsum() - stored
    span, part = _enumerate_runs(num_parts)
    per_span = np.array(
        [num_parts, layout.first_rows, first_keys, first_parts, num_shared_parts, (num_parts > 1).cumsum()]
    )
    counts, *rest = per_span[:, span]
    max_items = padded and (wave if is_few else wave + max(wave, padded))
    work = {"decode": _table([counts, part, *rest], lengths[span] // counts, max_items)}
    merged = (stored > 1).nonzero()[0]  # the kernel has programs for every row of this list, so it is kept short
    max_merged = padded and (padded if prefixes else min(padded, wave))
    work["merges"] = _table(
        [stored[merged], layout.first_rows[merged], first_parts[merged]], stored[merged], max_merged
    )

    if prefixes:
        spans = [span for _, members in prefixes for span in members]
        work["members"] = np.zeros((padded or len(spans), 2), np.int32)
        work["members"][: len(spans)] = np.array([layout.first_rows[spans], first_parts[spans]]).T
        group = heads.num_query // heads.num_kv
        most = padded and padded // 2 + padded * group // tiling.shared.block_m + tiling.num_shared_items
        table = np.array(items, np.int32)
        work["shared"] = _table(list(table.T), table[:, 5] - table[:, 4], most)
    return work, int(stored.sum())


def _split_evenly(lengths: Ints, num_items: int, min_part_tokens: int) -> Ints:
    """The shortest parts that make at most `num_items` items, or else parts of twice the mean load."""
    load = max(ceil_div(int(lengths.sum()), num_items), min_part_tokens)
    if len(lengths) <= 1 or lengths.max() <= load:  # a lone row and a large batch need no search
        return (lengths + (load - 1)) // np.int32(load)
    counts: Ints = np.ceil(lengths / (load * STRETCHES)).astype(np.int32)
    return counts[int(np.count_nonzero(counts[:-1].sum(axis=1) > num_items)), :]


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
