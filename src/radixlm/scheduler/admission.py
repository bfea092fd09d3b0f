"""Admission control: whether a waiting request fits in a KV cache, and under data-parallel attention in which.

A request is admitted when its prompt fits with room left for every running sequence's next tokens. It gets its cache
when it starts, and again after a retraction.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from radixlm.kv_cache import Allocation, CacheHit, KVCache
from radixlm.scheduler.limits import SchedulerLimits
from radixlm.scheduler.sequence import Sequence

HEADROOM_TOKENS = 256  # admission leaves each running sequence room for this much more output
# A cache is passed over, whatever it holds, once it has more sequences than the idlest one by both of these.
OVERLOAD_RATIO = 1.5
OVERLOAD_MARGIN = 4
WORTHWHILE = 0.2  # the share of a prompt that a longer hit must save in order to outweigh a lighter load


@dataclass(slots=True)
class CacheLoad:
    """Totals over the sequences that run in one KV cache."""

    num_sequences: int = 0
    num_tokens: int = 0  # that attention reads in a step
    num_reserved_pages: int = 0  # headroom, and the pages that prompts have yet to take


class AdmissionControl:
    def __init__(self, caches: list[KVCache], look_up: Callable[[Sequence, KVCache], int]) -> None:
        """`look_up` says how much of a sequence the connectors could load into a cache."""
        self._caches, self._look_up = caches, look_up
        self._num_missed = [0] * len(caches)  # tokens, ever; it spreads new prefixes over equally busy caches
        # These hold while one step admits requests.
        self.open_ranks: list[int] = []  # the caches that no earlier request is waiting for
        self._loads: list[CacheLoad] = []
        self._limits: SchedulerLimits

    def begin(
        self, running: Mapping[Sequence, Allocation], limits: SchedulerLimits, leaving: Collection[Sequence] = ()
    ) -> None:
        """All the pages of those that are `leaving` count as free, though some may be shared."""
        self.open_ranks, self._limits = list(range(len(self._caches))), limits
        self._loads = [CacheLoad() for _ in self._caches]
        for seq, alloc in running.items():
            if seq in leaving:
                self._loads[alloc.cache.dp_rank].num_reserved_pages -= alloc.num_pages
            else:
                self.reserve(seq, alloc.cache, alloc.num_pages)

    def match(self, seq: Sequence) -> CacheHit | None:
        """Its hit in the best cache that has room for it, or else in the best.

        None if it names a cache that is full. That cache admits nobody after it in this step, and so makes room.
        """
        if len(self._caches) == 1:
            return seq.match(self._caches[0])
        if (dp_rank := seq.request.replica) is None:
            ranked = self._rank_caches(seq)
            return next((hit for hit in ranked if self.fits(seq, hit)), ranked[0])
        if dp_rank in self.open_ranks:
            if self.fits(seq, hit := seq.match(self._caches[dp_rank])):
                return hit
            self.open_ranks.remove(dp_rank)
        return None

    def fits(self, seq: Sequence, hit: CacheHit) -> bool:
        load, num_tokens = self._loads[hit.cache.dp_rank], len(seq.tokens) - hit.num_tokens
        num_reserved = load.num_reserved_pages + self._count_headroom(seq, hit.cache)
        return not load.num_sequences or hit.cache.has_room(hit, num_tokens, self._limits.chunk_tokens, num_reserved)

    def admit(self, seq: Sequence, alloc: Allocation) -> None:
        self.reserve(seq, alloc.cache, alloc.num_pages)
        self._num_missed[alloc.cache.dp_rank] += len(seq.tokens) - seq.num_computed

    def reserve(self, seq: Sequence, cache: KVCache, num_held_pages: int) -> None:
        load, num_tokens = self._loads[cache.dp_rank], len(seq.tokens)
        load.num_sequences += 1
        load.num_tokens += num_tokens
        load.num_reserved_pages += self._count_headroom(seq, cache)
        if num_tokens > num_held_pages * cache.page_size:
            load.num_reserved_pages += cache.count_pages(num_tokens) - num_held_pages

    def _count_headroom(self, seq: Sequence, cache: KVCache) -> int:
        num_tokens = min(seq.end + 1 - len(seq.tokens), HEADROOM_TOKENS)
        return -(-int(num_tokens * self._limits.conservativeness) // cache.page_size)

    def _rank_caches(self, seq: Sequence) -> list[CacheHit]:
        """Best first: not overloaded, then with most of the prompt cached, then with the fewest running tokens."""
        loads, hits = self._loads, {rank: seq.match(self._caches[rank]) for rank in self.open_ranks}
        cached = {rank: max(hit.num_tokens, self._look_up(seq, hit.cache)) for rank, hit in hits.items()}
        limit = min(loads[rank].num_sequences for rank in hits) * OVERLOAD_RATIO + OVERLOAD_MARGIN
        calm = {rank for rank in hits if loads[rank].num_sequences <= limit}
        enough = max(cached[rank] for rank in calm) - WORTHWHILE * len(seq.tokens)

        def rate(rank: int) -> tuple[bool, bool, int, int]:
            return rank not in calm, cached[rank] < enough, loads[rank].num_tokens, self._num_missed[rank]

        return [hits[rank] for rank in sorted(hits, key=rate)]
