"""Divides a step's attention into tiles of rows that read the same pages, so that each tile reads them once."""

import numpy as np

from radixlm.kernels.cpu.arguments import BLOCK, GROUP, LANES, PANEL
from radixlm.kernels.operands import Heads, Ints, Layout

MAX_QUERIES = 96  # in a tile: enough to pay for laying out a block, few enough to stay in the cache
TASKS_PER_THREAD = 4
EVERY_POSITION = 2**31 - 1


def schedule(layout: Layout, heads: Heads, num_threads: int) -> dict[str, Ints]:
    """The work lists `tiles` and `members` of `arguments.AttendArgs`."""
    first_rows, lengths = layout.first_rows.tolist(), layout.lengths.tolist()
    runs: list[tuple[list[int] | range, int]] = []  # rows, and the number of positions that they share
    alone = set(range(len(lengths)))
    for num_tokens, spans in layout.shared_prefixes if heads.window is None else ():
        if num_tokens >= BLOCK:
            runs.append(([first_rows[span] for span in spans], num_tokens - num_tokens % BLOCK))
            alone.difference_update(spans)
    runs += [(range(first_rows[span], first_rows[span] + lengths[span]), EVERY_POSITION) for span in sorted(alone)]

    size = min(max(sum(lengths) * heads.num_kv // (TASKS_PER_THREAD * num_threads), 1), _count_rows(heads))
    tiles: list[tuple[int, int, int]] = []
    members: list[int] = []
    for rows, num_shared in runs:
        tiles += [(len(members) + i, min(size, len(rows) - i), num_shared) for i in range(0, len(rows), size)]
        members += rows
    return {"tiles": np.array(tiles, np.int32), "members": np.array(members, np.int32)}


def count_scratch_floats(heads: Heads) -> int:
    """The size of the largest tile's `jit.attention.AttentionScratch`."""
    dim, num_rows = -(-heads.dim // GROUP) * GROUP, _count_rows(heads)
    by_row = heads.num_query // heads.num_kv * (dim + BLOCK) + 2 * count_state_floats(heads)
    return 4 * BLOCK + LANES * (dim + 1) + PANEL * max(dim, BLOCK) + num_rows * by_row


def count_state_floats(heads: Heads) -> int:
    """The size of one row's softmax state for one KV head."""
    return heads.num_query // heads.num_kv * (-(-heads.dim // GROUP) * GROUP + LANES + 1)


def count_splits(num_tasks: int, num_threads: int) -> int:
    """The parts to split each task's positions into, so that every thread has several."""
    return -(-TASKS_PER_THREAD * num_threads // num_tasks) if num_threads > 1 and num_tasks else 1


def _count_rows(heads: Heads) -> int:
    return max(MAX_QUERIES * heads.num_kv // heads.num_query, 1)
