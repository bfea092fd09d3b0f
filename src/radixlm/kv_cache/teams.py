"""The caches of data-parallel attention. Each team of ranks has its own tree and pools, and numbers its own pages."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable
from itertools import chain

from radixlm.kv_cache.kv_cache import Cache, Hit, Lease
from radixlm.plan import PageWrite, SharedPrefix


class TeamCaches(Cache):
    """It has no pages itself, and hands each lease to the team in which that began."""

    def __init__(self, caches: list[Cache], common_group: int | None = None) -> None:
        """Every rank holds all teams' pages of the `common_group`, one team's after another's."""
        first = caches[0]
        super().__init__([], first.page_size, reuse=first.reuse)
        self.has_window = first.has_window
        self.homes: dict[int, int] = {}  # by slot: the team of its latest lease
        self._caches, self._common_group = caches, common_group
        self._teams = {cache.tree.root: team for team, cache in enumerate(caches)}

    @property
    def parts(self) -> list[Cache]:
        return self._caches

    def find_team(self, hit: Hit) -> int:
        node = hit.node
        while node.parent is not None:
            node = node.parent
        return self._teams[node]

    def match(self, namespace: Hashable, tokens: array[int], limit: int) -> Hit:
        return max((cache.match(namespace, tokens, limit) for cache in self._caches), key=lambda hit: hit.num_tokens)

    def acquire(self, slot: int, namespace: Hashable, hit: Hit, max_tokens: int) -> Lease:
        team = self.homes[slot] = self.find_team(hit)
        return self._caches[team].acquire(slot, namespace, hit, max_tokens)

    def count_available(self, lease: Lease) -> int:
        return self._find(lease).count_available(lease)

    def grow(self, lease: Lease, num_tokens: int) -> None:
        self._find(lease).grow(lease, num_tokens)

    def publish(self, lease: Lease, tokens: array[int], num_computed: int) -> None:
        self._find(lease).publish(lease, tokens, num_computed)

    def slide(self, lease: Lease, num_computed: int) -> None:
        self._find(lease).slide(lease, num_computed)

    def release(self, lease: Lease) -> None:
        self._find(lease).release(lease)

    def forget(self, lease: Lease, tokens: array[int]) -> None:
        self._find(lease).forget(lease, tokens)

    def take_writes(self) -> list[PageWrite]:
        return list(chain.from_iterable(map(self._take_writes, range(len(self._caches)))))

    def flush(self) -> None:
        for cache in self._caches:
            cache.flush()

    def find_shared(self, leases: Iterable[tuple[int, Lease]]) -> list[SharedPrefix]:
        """It follows each lease up its own tree, so no group spans two teams."""
        return self._caches[0].find_shared(leases)

    def _find(self, lease: Lease) -> Cache:
        return self._caches[self.homes[lease.slot]]

    def _take_writes(self, team: int) -> Iterable[PageWrite]:
        for write in self._caches[team].take_writes():
            if write.group == self._common_group:
                first = team * self._caches[team].pools[write.group].num_pages
                write = write._replace(pages=[first + page for page in write.pages])
            yield write
