"""The host tier of the prefix cache (`--enable-hierarchical-cache`): a second `KVCache` whose pools are in host memory.

Whatever is inserted on the device is stored on the host too, so eviction never waits for a copy. A prefix that only
the host has is loaded into the device's tree, where it is evictable like any other, and is then an ordinary hit.

Both trees list a page as soon as its copy is planned. That is safe because copies run in order, and because a step
waits for those that fill a page that it reads, or touch one that it writes. Each plan's copies have a ticket.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from typing import Any

import numpy as np

from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.groups import CacheGroup
from radixlm.kv_cache.page_pool import HOLE
from radixlm.kv_cache.radix_cache import Allocation, CacheHit, KVCache, PageMask
from radixlm.plan import Copies, Copy, PageWrite
from radixlm.types import Request


class HostConnector(KVConnector):
    def __init__(self, caches: list[KVCache], host_groups: list[CacheGroup]) -> None:
        self.tiers = [KVCache(host_groups, cache.page_size, dp_rank=cache.dp_rank) for cache in caches]
        self._caches = caches
        self._copies: list[Copy] = []  # that no plan has taken yet
        self._ticket = 1  # which they will have
        self._awaited = 0
        # By cache, group and device page: the tickets of the last copy to it, and of the last to or from it.
        self._filled = [[np.zeros(pool.num_pages, np.int64) for pool in cache.pools] for cache in caches]
        self._touched = [[np.zeros(pool.num_pages, np.int64) for pool in cache.pools] for cache in caches]

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    @property
    def last_ticket(self) -> int:
        """The ticket of the last copy planned so far."""
        return self._ticket if self._copies else self._ticket - 1

    def look_up(self, cache: KVCache, namespace: Hashable, tokens: array[int], limit: int) -> int:
        return self.tiers[cache.dp_rank].match(namespace, tokens, limit).num_tokens

    def load(self, cache: KVCache, namespace: Hashable, tokens: array[int], limit: int) -> None:
        host = self.tiers[cache.dp_rank]
        wanted = cache.find_needed(self.look_up(cache, namespace, tokens, limit))
        source, target = host.pin(namespace, tokens, wanted), cache.pin(namespace, tokens, wanted)
        self._copy(source, target, tokens, wanted & (target.pages == HOLE), is_load=True)
        host.free(source)

    def find_ticket(self, hit: CacheHit) -> int:
        groups = zip(self._filled[hit.cache.dp_rank], hit.pages, hit.cache.find_needed(hit.num_tokens), strict=True)
        return max(int(filled[pages[needed]].max(initial=0)) for filled, pages, needed in groups)

    def store(self, request: Request, alloc: Allocation, tokens: array[int], num_computed: int) -> None:
        if not alloc.cache.reuse:
            return
        host = self.tiers[alloc.cache.dp_rank]
        wanted = alloc.pages[:, : num_computed // host.page_size] != HOLE
        target = host.pin(alloc.namespace, tokens, wanted)
        missing = wanted & (target.pages == HOLE)
        fits = (missing.cumsum(axis=1) <= [[pool.num_available] for pool in host.pools]).all(axis=0)
        self._copy(alloc, target, tokens, missing & fits, is_load=False)  # of a prefix that is too long, its beginning

    def take_copies(self, writes: list[list[PageWrite]]) -> Copies:
        for cache, filled, touched, own in zip(self._caches, self._filled, self._touched, writes, strict=True):
            for group, _, _, pages in own:  # the step only reads the pages that are in the tree
                tickets = np.where(cache.pools[group].in_tree[pages], filled[group][pages], touched[group][pages])
                self._awaited = int(tickets.max(initial=self._awaited))
        copies = Copies(self._ticket, self._copies, self._awaited)
        self._ticket += bool(self._copies)
        self._copies = []
        return copies

    def read_usage(self) -> dict[str, Any]:
        pools, page_size = [tier.largest_pool for tier in self.tiers], self.tiers[0].page_size
        return {
            "num_host_tokens": sum(pool.num_pages - pool.num_free for pool in pools) * page_size,
            "num_host_pool_tokens": sum(pool.num_pages for pool in pools) * page_size,
        }

    def evict_prefix(self, request: Request, namespace: Hashable, tokens: array[int]) -> None:
        for host in self.tiers:
            host.evict_prefix(namespace, tokens)

    def flush(self) -> None:
        for host in self.tiers:
            host.flush()

    def _copy(
        self, source: Allocation, target: Allocation, tokens: array[int], missing: PageMask, *, is_load: bool
    ) -> None:
        """Plan the copies of the pages that the pinned `target` is missing. Then insert it, and free it."""
        cache, dp_rank = target.cache, target.cache.dp_rank
        if missing.any() and cache.allocate_missing(target, missing):
            cache.insert_pinned(target, tokens, (np.flatnonzero(missing.any(axis=0))[-1] + 1).item() * cache.page_size)
            for group in np.flatnonzero(missing.any(axis=1)).tolist():
                indices = np.flatnonzero(missing[group])
                sources, targets = source.pages[group, indices], target.pages[group, indices]
                cache.pools[group].flags[targets] = source.cache.pools[group].flags[sources]
                host, device = (sources, targets) if is_load else (targets, sources)
                self._touched[dp_rank][group][device] = self._ticket
                if is_load:
                    self._filled[dp_rank][group][device] = self._ticket
                self._copies.append(Copy(group, is_load, host.tolist(), device.tolist(), dp_rank))
        cache.free(target)
