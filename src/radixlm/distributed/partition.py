"""Divides heads, features, experts and layers among ranks. Shares may differ in size, so any number of ranks works."""

from __future__ import annotations

import math
from typing import NamedTuple

from radixlm.errors import StartupError

# Features are cut at multiples of one of these. The first suits all kernels, and the second all quantized matrices.
UNITS = (128, 32, 16, 2, 1)
EVEN_ENOUGH = 16  # units in a share, from which one more or less does not matter


class Partition(NamedTuple):
    """One of `count` ranks that divide something."""

    place: int
    count: int  # type: ignore[assignment]

    def take(self, total: int, what: str, flag: str = "--tp-size") -> range:
        """Its share of `total` things."""
        if total < self.count:
            raise StartupError(f"{self.count} ranks cannot share the model's {total} {what}; lower {flag}")
        return range(total * self.place // self.count, total * (self.place + 1) // self.count)

    def take_features(self, total: int) -> range:
        counts = {unit: math.ceil(total / unit) for unit in UNITS}
        is_even = counts[UNITS[0]] % self.count == 0 or counts[UNITS[0]] >= EVEN_ENOUGH * self.count
        unit = next((unit for unit in UNITS[0 if is_even else 1 :] if counts[unit] >= self.count), 1)
        share = spread(self.take(counts[unit], "features"), unit)
        return range(share.start, min(share.stop, total))

    def take_heads(self, num_query: int, num_kv: int) -> HeadShare:
        """Whole groups of heads. If they are too few, some ranks hold the same KV head, and divide its queries."""
        group = num_query // num_kv
        if num_kv >= self.count:
            kv = self.take(num_kv, "heads")
            return HeadShare(spread(kv, group), kv, 1)
        self.take(num_query, "attention heads")
        holders = [Partition(head, num_kv).take(self.count, "ranks") for head in range(num_kv)]
        head, ranks = next((head, ranks) for head, ranks in enumerate(holders) if self.place in ranks)
        queries = Partition(self.place - ranks.start, len(ranks)).take(group, "heads")
        return HeadShare(shift(queries, head * group), range(head, head + 1), len(ranks))


class HeadShare(NamedTuple):
    queries: range
    kv: range
    num_copies: int  # the ranks that hold these KV heads


def spread(share: range, size: int) -> range:
    """Convert a range of heads or units to the range of their features, of which each has `size`."""
    return range(share.start * size, share.stop * size)


def shift(share: range, offset: int) -> range:
    return range(share.start + offset, share.stop + offset)
