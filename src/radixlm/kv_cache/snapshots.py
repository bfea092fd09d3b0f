"""The cache of a model with recurrent layers, which can resume only where a snapshot of their state was kept.

A snapshot is free, reserved for a step in flight, the latest of a lease's output, or at the end of a node. Only the
last kind is evicted, least recently used first. The slots' live states are never cached.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from radixlm.kv_cache.kv_cache import Cache, Hit, Lease
from radixlm.kv_cache.page_pool import PagePool
from radixlm.kv_cache.radix_tree import Node


class Snapshot(NamedTuple):
    num_tokens: int  # that it sums up; whole pages
    state: int


class SnapshotCache(Cache):
    def __init__(self, pools: list[PagePool], page_size: int, states: range) -> None:
        """`states` are the numbers of the snapshots. With none, nothing can be reused."""
        super().__init__(pools, page_size, reuse=bool(states))
        self.states = states
        self.free = list(reversed(states))
        self.kept: OrderedDict[Node, int] = OrderedDict()
        self.latest: dict[Lease, Snapshot | None] = {}  # None until the first is committed
        self._restores: dict[int, int] = {}

    def match(self, namespace: Hashable, tokens: array[int], limit: int) -> Hit:
        while True:
            hit = super().match(namespace, tokens, limit)
            ends = (node.end * self.page_size for node in hit.node.path() if node in self.kept)
            limit = next((end for end in ends if end <= hit.num_tokens), 0)
            if limit == hit.num_tokens:
                return hit

    def find_branch(self, namespace: Hashable, tokens: array[int], limit: int) -> int:
        """How long the hit would be if there were a snapshot everywhere."""
        return super().match(namespace, tokens, limit).num_tokens

    def acquire(self, slot: int, namespace: Hashable, hit: Hit, max_tokens: int) -> Lease:
        if hit.num_tokens:
            self._restores[slot] = self.kept[hit.node]
            self.kept.move_to_end(hit.node)
        return super().acquire(slot, namespace, hit, max_tokens)

    def release(self, lease: Lease) -> None:
        if snapshot := self.latest.pop(lease, None):
            self.keep(lease, snapshot)
        super().release(lease)

    def take_restores(self) -> dict[int, int]:
        """By slot, the snapshots that leases have started from since the last call. `reserve` spares them till then."""
        restores, self._restores = self._restores, {}
        return restores

    def reserve(self) -> int | None:
        """A snapshot for the next step to write, if one can be had. It ends in `keep`, `renew` or `discard`."""
        if self.free:
            return self.free.pop()
        oldest = next((node for node, state in self.kept.items() if state not in self._restores.values()), None)
        return None if oldest is None else self.kept.pop(oldest)

    def reserve_latest(self, lease: Lease) -> int | None:
        """The same, for a lease's output. Those cannot be evicted, so they get half of the snapshots at most."""
        if lease not in self.latest and len(self.latest) >= len(self.states) // 2:
            return None
        self.latest.setdefault(lease, None)
        return self.reserve()

    def keep(self, lease: Lease, snapshot: Snapshot) -> None:
        """Put a committed snapshot in the tree. The lease must have published its tokens."""
        end = snapshot.num_tokens // self.page_size
        node = next(node for node in lease.node.path() if node.start < end)
        node = self.tree.split(node, end - node.start)
        self.tree.locked[node] = None
        if self.kept.setdefault(node, snapshot.state) != snapshot.state:
            self.discard(snapshot.state)
        self.kept.move_to_end(node)

    def renew(self, lease: Lease, snapshot: Snapshot) -> None:
        """Replace a lease's latest snapshot with a committed one. The last of them is kept at its release."""
        if previous := self.latest[lease]:
            self.discard(previous.state)
        self.latest[lease] = snapshot

    def discard(self, state: int) -> None:
        self.free.append(state)

    def _evict_oldest(self, num_pages: int) -> None:
        if (state := self.kept.pop(next(iter(self.tree.idle)), None)) is not None:
            self.discard(state)
        super()._evict_oldest(num_pages)
