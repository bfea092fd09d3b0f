"""Leases: the pages that one running sequence reads, and how they enter and leave the tree.

There is one tree for all cache groups. A node may have lost some of a group's pages, so a hit is the deepest point
from which every group can resume: an unwindowed group needs all pages before it, a windowed one its last window.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from radixlm.kv_cache.page_pool import HOLE, PagePool, Pages
from radixlm.kv_cache.radix_tree import Node, RadixTree
from radixlm.plan import PageWrite, SharedPrefix


class Hit(NamedTuple):
    """A cached prefix. It stays valid until the cache next changes."""

    num_tokens: int
    node: Node  # in which it ends
    pages: Pages  # [group, page]


@dataclass(eq=False, slots=True)
class Lease:
    slot: int
    namespace: Hashable
    node: Node  # locked; the sequence's tokens are in the tree up to its end
    pages: Pages  # [group, page]; holds [first[group], num_pages), with holes before
    first: list[int]
    num_pages: int
    num_common: int  # so many leading pages are the tree's own and not copies of them


class Cache:
    def __init__(self, pools: list[PagePool], page_size: int, *, reuse: bool = True) -> None:
        self.pools = pools
        self.page_size = page_size
        self.reuse = reuse
        self.has_window = any(pool.window for pool in pools)
        self.tree = RadixTree(page_size, len(pools))
        self._writes: list[PageWrite] = []

    @property
    def parts(self) -> list[Cache]:
        """The caches whose trees and pools make up this one."""
        return [self]

    def count_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def match(self, namespace: Hashable, tokens: array[int], limit: int) -> Hit:
        """The longest usable prefix of `tokens[:limit]`. Changes nothing."""
        root = self.tree.root
        steps = list(self.tree.descend(root, namespace, self._key(tokens, 0, limit // self.page_size)))
        if not steps:
            return Hit(0, root, root.pages)
        pages = np.concatenate([node.pages[:, :count] for node, count in steps], axis=1)
        num_pages = self._deepest_resumable(pages)
        node = next(node for node, _ in steps if node.end >= num_pages) if num_pages else root
        return Hit(num_pages * self.page_size, node, pages[:, :num_pages])

    def count_revived(self, hit: Hit) -> list[int]:
        """By group, how many evictable pages a lease on `hit` would take."""
        return [
            len(pool.unread(pages[self._first_visible(pool, hit.num_tokens) :]))
            for pool, pages in zip(self.pools, hit.pages, strict=True)
        ]

    def acquire(self, slot: int, namespace: Hashable, hit: Hit, max_tokens: int) -> Lease:
        num_pages = hit.pages.shape[1]
        node = self.tree.split(hit.node, num_pages - hit.node.start)
        self.tree.lock(node)
        pages = np.full((len(self.pools), self.count_pages(max_tokens)), HOLE, np.int32)
        first = [self._first_visible(pool, hit.num_tokens) for pool in self.pools]
        for group, (pool, index) in enumerate(zip(self.pools, first, strict=True)):
            held = pages[group, index:num_pages] = hit.pages[group, index:]
            pool.hold(held)
            self._writes.append(PageWrite(group, slot, index, held.tolist()))
        return Lease(slot, namespace, node, pages, first, num_pages, num_pages)

    def count_available(self, lease: Lease) -> int:
        """The pages by which `lease` could grow."""
        return min(pool.num_available for pool in self.pools)

    def grow(self, lease: Lease, num_tokens: int) -> None:
        """Give `lease` room for `num_tokens`. The caller has checked that the pages are available."""
        count = self.count_pages(num_tokens) - lease.num_pages
        if count <= 0:
            return
        for group, pool in enumerate(self.pools):
            self._make_room(group, count)
            taken = lease.pages[group, lease.num_pages : lease.num_pages + count] = pool.take(count)
            self._writes.append(PageWrite(group, lease.slot, lease.num_pages, taken.tolist()))
        lease.num_pages += count

    def publish(self, lease: Lease, tokens: array[int], num_computed: int) -> None:
        """Offer the whole pages of `tokens[:num_computed]` to other requests."""
        node, end = lease.node, num_computed // self.page_size
        if not self.reuse or end <= node.end:
            return
        for child, count in list(self.tree.descend(node, lease.namespace, self._key(tokens, node.end, end))):
            node = self.tree.split(child, count)
            self._fill_holes(node, lease)
        if node.end < end:
            holes = np.full((len(self.pools), end - node.end), HOLE, np.int32)
            node = self.tree.attach(node, lease.namespace, self._key(tokens, node.end, end), holes)
            self._fill_holes(node, lease)
        self.tree.lock(node)
        self.tree.unlock(lease.node)
        lease.node = node

    def slide(self, lease: Lease, num_computed: int) -> None:
        """Let go of the pages that have fallen behind a window."""
        for group, pool in enumerate(self.pools):
            self._drop(lease, group, self._first_visible(pool, num_computed - num_computed % self.page_size))

    def release(self, lease: Lease) -> None:
        for group in range(len(self.pools)):
            self._drop(lease, group, lease.num_pages)
        self.tree.unlock(lease.node)

    def forget(self, lease: Lease, tokens: array[int]) -> None:
        """Evict what a released lease had of `tokens`, except for the prefixes that other sequences share."""
        steps = self.tree.descend(self.tree.root, lease.namespace, self._key(tokens, 0, len(tokens) // self.page_size))
        for node, _ in reversed(list(steps)):
            if not node.children and not node.num_locks:
                self.tree.idle.move_to_end(node, last=False)
                self._evict_oldest(node.end)

    def take_writes(self) -> list[PageWrite]:
        """The page-table changes since the last call."""
        writes, self._writes = self._writes, []
        return writes

    def flush(self) -> None:
        """Forget every prefix that no lease has locked."""
        while self.tree.idle:
            self._evict_oldest(self.pools[0].num_pages)

    def find_shared(self, leases: Iterable[tuple[int, Lease]]) -> list[SharedPrefix]:
        """Group (span index, lease) pairs, each under the ancestor whose sharing saves the most reads."""
        groups: dict[Node, list[int]] = {}
        for index, lease in leases:
            node, best, best_saving = lease.node, None, 0
            while node.parent is not None:
                saving = (node.num_locks - 1) * node.end
                if saving > best_saving and node.end <= lease.num_common:
                    best, best_saving = node, saving
                node = node.parent
            if best is not None:
                groups.setdefault(best, []).append(index)
        return [SharedPrefix(node.end * self.page_size, spans) for node, spans in groups.items() if len(spans) > 1]

    def _key(self, tokens: array[int], first_page: int, end_page: int) -> bytes:
        return tokens[first_page * self.page_size : end_page * self.page_size].tobytes()

    def _first_visible(self, pool: PagePool, position: int) -> int:
        """The index of the first page that `position` attends to."""
        return max(position - pool.window + 1, 0) // self.page_size if pool.window else 0

    def _deepest_resumable(self, pages: Pages) -> int:
        holes = pages == HOLE
        if not holes.any():
            return int(pages.shape[1])
        ends = np.arange(pages.shape[1] + 1)
        usable = np.ones(len(ends), np.bool_)
        for pool, row in zip(self.pools, holes, strict=True):
            num_holes_before = np.concatenate([[0], row.cumsum()])
            firsts = np.maximum(ends * self.page_size - pool.window + 1, 0) // self.page_size if pool.window else 0
            usable &= num_holes_before == num_holes_before[firsts]
        return int(ends[usable][-1])

    def _fill_holes(self, node: Node, lease: Lease) -> None:
        is_common = lease.num_common == node.start
        for pool, theirs, ours in zip(self.pools, node.pages, lease.pages[:, node.start : node.end], strict=True):
            missing = (theirs == HOLE) & (ours != HOLE)
            theirs[missing] = ours[missing]
            pool.adopt(ours[missing])
            is_common = is_common and (pool.window is not None or bool(missing.all()))
        if is_common:
            lease.num_common = node.end

    def _drop(self, lease: Lease, group: int, end: int) -> None:
        if end > lease.first[group]:
            pages = lease.pages[group, lease.first[group] : end]
            self.pools[group].drop(pages)
            pages[:] = HOLE
            lease.first[group] = end

    def _make_room(self, group: int, count: int) -> None:
        pool = self.pools[group]
        while pool.num_free < count and self.tree.idle:
            self._evict_oldest(count - pool.num_free)
        # What is left lies on locked paths: behind a window, or computed a second time by the lock's holder.
        for node in self.tree.locked:
            if pool.num_free >= count:
                break
            pages = node.pages[group]
            unread = (pages != HOLE) & (pool.num_readers[pages] == 0)
            pool.evict(pages[unread])
            pages[unread] = HOLE

    def _evict_oldest(self, num_pages: int) -> None:
        removed = self.tree.trim(next(iter(self.tree.idle)), num_pages)
        for pool, pages in zip(self.pools, removed, strict=True):
            pool.evict(pages[pages != HOLE])
