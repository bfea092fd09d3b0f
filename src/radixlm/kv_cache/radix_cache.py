"""Prefix matching, page allocation and eviction.

One radix tree covers all cache groups. A node may lack some of a group's pages, so a hit is the deepest position from
which every group can resume. Eviction trims the least recently used unlocked leaf.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radixlm.kv_cache.groups import CacheGroup
from radixlm.kv_cache.page_pool import HOLE, PagePool, Pages
from radixlm.kv_cache.radix_tree import RadixNode, RadixTree
from radixlm.plan import PageWrite, SharedPrefix

NO_SLOT = -1
FALLBACK_SHARE = 3  # fallback snapshots give way to others beyond one part in so many of the pool
PageMask = NDArray[np.bool_]  # [group, page]


class CacheHit(NamedTuple):
    """A cached prefix. It stays valid until the cache next changes."""

    cache: KVCache
    num_tokens: int
    node: RadixNode  # in which it ends
    pages: Pages  # [group, page]


@dataclass(eq=False, slots=True)
class Allocation:
    """The pages that one running sequence holds, or that a connector has pinned."""

    cache: KVCache
    slot: int
    namespace: Hashable
    node: RadixNode  # locked; the sequence's tokens are in the tree up to its end
    pages: Pages  # [group, page]; there are only holes outside [first[group], num_pages)
    first: list[int]
    num_pages: int
    num_common: int  # so many leading pages are the tree's own and not copies of them


class KVCache:
    def __init__(self, groups: list[CacheGroup], page_size: int, *, reuse: bool = True, dp_rank: int = 0) -> None:
        self.page_size, self.dp_rank = page_size, dp_rank
        self.pools = [PagePool(group) for group in groups]
        self.paged_pools = [pool for pool in self.pools if not pool.group.is_recurrent]  # which grow with a sequence
        self.largest_pool = max(self.paged_pools, key=lambda pool: pool.num_pages)  # by which usage is reported
        self.snapshot_pool = self.pools[-1] if groups[-1].is_recurrent else None
        self.reuse = reuse and all(group.num_pages for group in groups)
        self.has_window = any(group.window for group in groups)
        self.tree = RadixTree(page_size, len(groups))
        self._writes: list[PageWrite] = []
        # Snapshots are evicted on their own, least recently used first. By page: a node at or below it, and its index.
        self._snapshots: OrderedDict[int, tuple[RadixNode, int]] = OrderedDict()

    def count_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def match(self, namespace: Hashable, tokens: array[int], limit: int, *, needs_snapshot: bool = True) -> CacheHit:
        """The longest prefix of `tokens[:limit]` from which a sequence can resume. Changes nothing."""
        nodes, pages = self._find_path(namespace, tokens, limit // self.page_size)
        num_pages = self._find_resumable(pages if needs_snapshot else pages[: len(self.paged_pools)])
        node = next(node for node in nodes if node.end >= num_pages)
        return CacheHit(self, num_pages * self.page_size, node, pages[:, :num_pages])

    def has_room(self, hit: CacheHit, num_tokens: int, chunk_tokens: int, num_reserved_pages: int) -> bool:
        """Whether a sequence could start from `hit` and compute `num_tokens` more."""
        for pool, pages in zip(self.paged_pools, hit.pages, strict=False):
            num_revived = len(pool.unread(pages[self._find_first_needed(pool, hit.num_tokens) :]))
            num_new = self.count_pages(pool.group.count_held_tokens(num_tokens, chunk_tokens))
            if num_revived + num_new + num_reserved_pages > pool.num_available:
                return False
        return True

    def count_available(self) -> int:
        """The pages by which an allocation could grow."""
        return min(pool.num_available for pool in self.paged_pools)

    def allocate(self, slot: int, namespace: Hashable, hit: CacheHit, max_tokens: int) -> Allocation:
        """Start a sequence from `hit`."""
        num_pages = hit.pages.shape[1]
        node = self.tree.split(hit.node, num_pages - hit.node.start)
        self.tree.lock(node)
        pages = np.full((len(self.pools), self.count_pages(max_tokens)), HOLE, np.int32)
        first = [self._find_first_needed(pool, hit.num_tokens) for pool in self.pools]
        for group, (pool, index) in enumerate(zip(self.pools, first, strict=True)):
            held = pages[group, index:num_pages] = hit.pages[group, index:]
            self._hold(pool, held)
            self._writes.append(PageWrite(group, slot, index, held.tolist()))
        return Allocation(self, slot, namespace, node, pages, first, num_pages, num_pages)

    def grow(self, alloc: Allocation, num_tokens: int) -> None:
        """Give `alloc` room for `num_tokens`. The caller has checked that the pages are available."""
        count = self.count_pages(num_tokens) - alloc.num_pages
        if count <= 0:
            return
        for group in range(len(self.paged_pools)):
            taken = alloc.pages[group, alloc.num_pages : alloc.num_pages + count] = self._take(group, count)
            self._writes.append(PageWrite(group, alloc.slot, alloc.num_pages, taken.tolist()))
        alloc.num_pages += count

    def take_snapshot_page(self, alloc: Allocation, num_tokens: int, *, is_fallback: bool = False) -> int | None:
        """A page for a snapshot after `num_tokens`, if there is one. The caller puts it in `alloc`, or drops it."""
        group, pool = len(self.pools) - 1, self.pools[-1]
        if not pool.num_available:
            return None
        if is_fallback and np.count_nonzero(pool.num_readers[pool.flags]) >= pool.num_pages // FALLBACK_SHARE:
            return None
        page = int(self._take(group, 1)[0])
        pool.flags[page] = is_fallback
        self._writes.append(PageWrite(group, alloc.slot, num_tokens // self.page_size - 1, [page]))
        return page

    def touch_snapshot(self, namespace: Hashable, tokens: array[int], limit: int) -> None:
        """Count the last snapshot of `tokens[:limit]` as recently used."""
        for page in self.match(namespace, tokens, limit).pages[-1, -1:].tolist():
            self._snapshots.move_to_end(page)

    def take_writes(self) -> list[PageWrite]:
        """The pages that allocations have gained since the last call."""
        writes, self._writes = self._writes, []
        return writes

    def insert(self, alloc: Allocation, tokens: array[int], num_computed: int) -> None:
        """Put the whole pages of `tokens[:num_computed]` in the tree, for other requests to reuse."""
        node, end = alloc.node, num_computed // self.page_size
        if not self.reuse or end <= node.end:
            return
        for child, count in list(self.tree.descend(node, alloc.namespace, self._key(tokens, node.end, end))):
            node = self.tree.split(child, count)
            self._fill_holes(node, alloc)
        if node.end < end:
            holes = np.full((len(self.pools), end - node.end), HOLE, np.int32)
            node = self.tree.attach(node, alloc.namespace, self._key(tokens, node.end, end), holes)
            self._fill_holes(node, alloc)
        self.tree.lock(node)
        self.tree.unlock(alloc.node)
        alloc.node = node

    def free_unneeded(self, alloc: Allocation, num_computed: int) -> None:
        """Free the pages behind a window, and every snapshot but the latest one that is not in the tree yet."""
        for group, pool in enumerate(self.paged_pools):
            self._drop(alloc, group, self._find_first_needed(pool, num_computed - num_computed % self.page_size))
        if self.snapshot_pool and self.reuse:
            own = np.flatnonzero(alloc.pages[-1, alloc.node.end : alloc.num_pages] != HOLE)
            self._drop(alloc, len(self.pools) - 1, alloc.node.end + int(own.max(initial=0)))

    def free(self, alloc: Allocation) -> None:
        for group in range(len(self.pools)):
            self._drop(alloc, group, alloc.num_pages)
        self.tree.unlock(alloc.node)

    def evict_prefix(self, namespace: Hashable, tokens: array[int]) -> None:
        """Evict what is cached of `tokens`, except for the prefixes that other sequences share."""
        for node in reversed(self._find_path(namespace, tokens, len(tokens) // self.page_size)[0][1:]):
            if not node.children and not node.num_locks:
                self.tree.idle.move_to_end(node, last=False)
                self._evict_oldest(node.end)

    def flush(self) -> None:
        """Evict every prefix that is not locked."""
        while self.tree.idle:
            self._evict_oldest(next(iter(self.tree.idle)).end)

    # For connectors, which read and write pages by copying them.

    def find_needed(self, num_tokens: int) -> PageMask:
        """The pages that are needed to resume after `num_tokens`."""
        firsts = np.array([self._find_first_needed(pool, num_tokens) for pool in self.pools])
        return np.arange(num_tokens // self.page_size) >= firsts[:, None]

    def pin(self, namespace: Hashable, tokens: array[int], wanted: PageMask) -> Allocation:
        """Hold those of the wanted pages of `tokens` that the tree has, until the allocation is freed."""
        nodes, found = self._find_path(namespace, tokens, wanted.shape[1])
        node = self.tree.split(nodes[-1], found.shape[1] - nodes[-1].start)
        self.tree.lock(node)
        pages = np.full(wanted.shape, HOLE, np.int32)
        np.copyto(pages[:, : node.end], found, where=wanted[:, : node.end])
        for pool, row in zip(self.pools, pages, strict=True):
            self._hold(pool, row[row != HOLE])
        return Allocation(self, NO_SLOT, namespace, node, pages, [0] * len(pages), wanted.shape[1], 0)

    def allocate_missing(self, pinned: Allocation, missing: PageMask) -> bool:
        """Put new pages in those of its holes that are marked as missing, unless there are too few."""
        counts = missing.sum(axis=1).tolist()
        if any(count > pool.num_available for count, pool in zip(counts, self.pools, strict=True)):
            return False
        for group, count in enumerate(counts):
            pinned.pages[group, missing[group]] = self._take(group, count)
        return True

    def insert_pinned(self, pinned: Allocation, tokens: array[int], num_tokens: int) -> None:
        """Like `insert`, for pages anywhere in the prefix."""
        for node in pinned.node.path():
            self._fill_holes(node, pinned)
        self.insert(pinned, tokens, num_tokens)

    def _key(self, tokens: array[int], first_page: int, end_page: int) -> bytes:
        return tokens[first_page * self.page_size : end_page * self.page_size].tobytes()

    def _find_path(self, namespace: Hashable, tokens: array[int], num_pages: int) -> tuple[list[RadixNode], Pages]:
        """The root and the nodes that match the first pages of `tokens`, and their matching pages."""
        root = self.tree.root
        steps = [(root, 0), *self.tree.descend(root, namespace, self._key(tokens, 0, num_pages))]
        return [node for node, _ in steps], np.concatenate([node.pages[:, :count] for node, count in steps], axis=1)

    def _find_first_needed(self, pool: PagePool, position: int) -> int:
        return pool.group.find_first_needed(position, self.page_size)

    def _find_resumable(self, pages: Pages) -> int:
        """The most leading pages after which no group lacks one that it needs."""
        holes = pages == HOLE
        if not holes.any():
            return int(pages.shape[1])
        ends = np.arange(pages.shape[1] + 1)
        usable = np.ones(len(ends), np.bool_)
        for pool, row in zip(self.pools, holes, strict=False):
            num_holes_before, lookback = np.concatenate([[0], row.cumsum()]), pool.lookback
            firsts = 0 if lookback is None else np.maximum(ends * self.page_size - lookback, 0) // self.page_size
            usable &= num_holes_before == num_holes_before[firsts]
        return int(ends[usable][-1])

    def _fill_holes(self, node: RadixNode, alloc: Allocation) -> None:
        is_common = alloc.num_common == node.start
        for pool, theirs, ours in zip(self.pools, node.pages, alloc.pages[:, node.start : node.end], strict=True):
            missing = (theirs == HOLE) & (ours != HOLE)
            theirs[missing] = ours[missing]
            pool.adopt(ours[missing])
            is_common = is_common and (pool.lookback is not None or bool(missing.all()))
            for index in np.flatnonzero(ours != HOLE).tolist() if pool is self.snapshot_pool else ():
                self._snapshots[page := int(theirs[index])] = node, node.start + index
                self._snapshots.move_to_end(page)
        if is_common:
            alloc.num_common = node.end

    def _hold(self, pool: PagePool, pages: Pages) -> None:
        pool.hold(pages)
        for page in pages.tolist() if pool is self.snapshot_pool else ():
            self._snapshots.move_to_end(page)

    def _drop(self, alloc: Allocation, group: int, end: int) -> None:
        if end > alloc.first[group]:
            pages = alloc.pages[group, alloc.first[group] : end]
            self.pools[group].drop(pages[pages != HOLE])
            pages[:] = HOLE
            alloc.first[group] = end

    def _take(self, group: int, count: int) -> Pages:
        pool = self.pools[group]
        if pool.num_free < count:
            self._evict_snapshots(count) if pool is self.snapshot_pool else self._evict_pages(group, count)
        return pool.take(count)

    def _evict_pages(self, group: int, count: int) -> None:
        """Until `count` of the group's pages are free."""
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

    def _evict_snapshots(self, count: int) -> None:
        """Until `count` are free. While fallbacks fill their share of the pool, the oldest of those goes first."""
        pool = self.pools[-1]
        while pool.num_free < count:
            evictable = pool.in_tree & (pool.num_readers == 0)
            num_fallbacks = np.count_nonzero(pool.flags & (pool.in_tree | (pool.num_readers > 0)))
            if num_fallbacks >= pool.num_pages // FALLBACK_SHARE and (evictable & pool.flags).any():
                evictable &= pool.flags
            page = next(page for page in self._snapshots if evictable[page])
            below, index = self._snapshots.pop(page)
            node = next(node for node in below.path() if node.start <= index)  # it may have been split since
            node.pages[-1, index - node.start] = HOLE
            pool.evict(np.array([page], np.int32))

    def _evict_oldest(self, num_pages: int) -> None:
        removed = self.tree.trim(next(iter(self.tree.idle)), num_pages)
        for pool, pages in zip(self.pools, removed, strict=True):
            pool.evict(pages[pages != HOLE])


def find_shared_prefixes(allocs: Iterable[Allocation]) -> list[SharedPrefix]:
    """Group the allocations by index, each under the ancestor whose sharing saves attention the most reads."""
    groups: dict[RadixNode, tuple[int, list[int]]] = {}
    for index, alloc in enumerate(allocs):
        node, best, best_saving = alloc.node, None, 0
        while node.parent is not None:
            saving = (node.num_locks - 1) * node.end
            if saving > best_saving and node.end <= alloc.num_common:
                best, best_saving = node, saving
            node = node.parent
        if best is not None:
            groups.setdefault(best, (best.end * alloc.cache.page_size, []))[1].append(index)
    return [SharedPrefix(num_tokens, spans) for num_tokens, spans in groups.values() if len(spans) > 1]
