"""A second cache in host memory: the same kind of tree under the same keys, over larger pools.

Whatever is published on the device is stored in the host's tree too, so eviction never waits for a copy. A prefix that
only the host has is restored into the device's tree, where it is evictable like any other, and then simply matched.

Both trees list a page as soon as its copy is planned. That is safe because copies run in order, and because a step
waits for those that fill a page that it reads, or touch one that it writes. Each batch of copies has a ticket.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable

import numpy as np

from radixlm.kv_cache.kv_cache import Cache, Hit, Lease
from radixlm.kv_cache.page_pool import PagePool
from radixlm.plan import Copies, Copy

NO_SLOT = -1


class Tier(Cache):
    """A cache that also has leases without a slot, whose pages are filled or read by copying."""

    def pin(self, namespace: Hashable, hit: Hit, num_pages: int = 0) -> Lease:
        """Keep `hit` until the lease is released. It has room for `num_pages` in all."""
        num_writes = len(self._writes)
        lease = Cache.acquire(self, NO_SLOT, namespace, hit, max(num_pages * self.page_size, hit.num_tokens))
        del self._writes[num_writes:]
        return lease

    def find_firsts(self, num_pages: int) -> list[int]:
        """By group, the first page that is needed to resume after `num_pages`."""
        return [self._first_visible(pool, num_pages * self.page_size) for pool in self.pools]

    def extend(self, lease: Lease, firsts: list[int], end: int) -> bool:
        """Give a pin new pages up to `end`, in each group from its entry of `firsts` on, if there are enough."""
        start = lease.num_pages
        begins = [min(max(first, start), end) for first in firsts]
        for group, begin in enumerate(begins):
            if begin > start:
                self._drop(lease, group, start)
        if any(end - begin > pool.num_available for pool, begin in zip(self.pools, begins, strict=True)):
            return False
        for group, (pool, begin) in enumerate(zip(self.pools, begins, strict=True)):
            self._make_room(group, end - begin)
            lease.pages[group, begin:end] = pool.take(end - begin)
            if begin > start:
                lease.first[group] = begin
        lease.num_pages = end
        return True


class TieredCache(Tier):
    def __init__(self, pools: list[PagePool], page_size: int, host_pools: list[PagePool]) -> None:
        super().__init__(pools, page_size)
        self.host = Tier(host_pools, page_size)
        self.copies: list[Copy] = []  # that no plan has taken yet
        self.ticket = 1  # which they will have
        self._awaited = 0
        # By group and device page, the tickets of the last copy to it, and of the last to or from it.
        self._filled = [np.zeros(pool.num_pages, np.int64) for pool in pools]
        self._touched = [np.zeros(pool.num_pages, np.int64) for pool in pools]

    @property
    def last_ticket(self) -> int:
        """That of the last copy planned so far."""
        return self.ticket if self.copies else self.ticket - 1

    def acquire(self, slot: int, namespace: Hashable, hit: Hit, max_tokens: int) -> Lease:
        self._awaited = max(self._awaited, self.find_ticket(hit))
        return super().acquire(slot, namespace, hit, max_tokens)

    def grow(self, lease: Lease, num_tokens: int) -> None:
        start = lease.num_pages
        super().grow(lease, num_tokens)
        for touched, pages in zip(self._touched, lease.pages[:, start : lease.num_pages], strict=True):
            self._awaited = int(touched[pages].max(initial=self._awaited))

    def publish(self, lease: Lease, tokens: array[int], num_computed: int) -> None:
        super().publish(lease, tokens, num_computed)
        host, end = self.host, num_computed // self.page_size
        target = host.pin(lease.namespace, host.match(lease.namespace, tokens, num_computed), end)
        for pool, first in zip(host.pools, lease.first, strict=True):  # of a prefix that is too long, its beginning
            end = min(end, max(first, target.num_pages) + pool.num_available)
        self._copy(lease, target, tokens, end, host)

    def restore(self, namespace: Hashable, tokens: array[int], hit: Hit, host_hit: Hit) -> None:
        """Bring in what a longer hit on the host has beyond `hit`, if there is room."""
        source = self.host.pin(namespace, host_hit)
        self._copy(source, self.pin(namespace, hit, source.num_pages), tokens, source.num_pages, self)
        self.host.release(source)

    def find_ticket(self, hit: Hit) -> int:
        """That of the last copy that fills one of its pages, or 0."""
        groups = zip(self._filled, hit.pages, self.find_firsts(hit.pages.shape[1]), strict=True)
        return max(int(filled[pages[first:]].max(initial=0)) for filled, pages, first in groups)

    def take_copies(self) -> Copies:
        """What has been planned since the last call, and the ticket that the next step must wait for."""
        copies = Copies(self.ticket, self.copies, self._awaited)
        self.ticket += bool(self.copies)
        self.copies = []
        return copies

    def forget(self, lease: Lease, tokens: array[int]) -> None:
        super().forget(lease, tokens)
        self.host.forget(lease, tokens)

    def flush(self) -> None:
        super().flush()
        self.host.flush()

    def _copy(self, source: Lease, target: Lease, tokens: array[int], end: int, tier: Tier) -> None:
        """Fill `target`, a pin of `tier`, up to page `end`; publish it there and release it."""
        start = target.num_pages
        if end > start and tier.extend(target, source.first, end):
            Cache.publish(tier, target, tokens, end * self.page_size)
            for group, pool in enumerate(tier.pools):
                new = slice(max(target.first[group], start), end)
                is_kept = pool.in_tree[target.pages[group, new]]  # the tree may have had some, between holes
                sources, targets = source.pages[group, new][is_kept], target.pages[group, new][is_kept]
                host, device = (sources, targets) if tier is self else (targets, sources)
                self._touched[group][device] = self.ticket
                if tier is self:
                    self._filled[group][device] = self.ticket
                if len(device):
                    self.copies.append(Copy(group, tier is self, host.tolist(), device.tolist()))
        tier.release(target)
