"""Scheduling over a cache with a host tier: when to restore a prefix, and when to start the request that wanted it.

While others run, that request keeps its place in the queue until its pages have arrived, so no step waits for them.
On an idle device it starts at once, behind the copy. A plan may consist of copies alone.
"""

from __future__ import annotations

from collections.abc import Iterator

from radixlm.kv_cache.host_connector import TieredCache
from radixlm.plan import Plan, Result
from radixlm.scheduler.scheduler import Amend, Limits, Scheduler
from radixlm.scheduler.sequence import Sequence

MAX_HELD = 16  # requests whose prefixes are on their way at once


class TieredScheduler(Scheduler):
    cache: TieredCache

    def __init__(self, cache: TieredCache, limits: Limits, policy: str = "fcfs") -> None:
        super().__init__(cache, limits, policy)
        self._copied = 0  # the latest ticket that is known to be done

    @property
    def has_work(self) -> bool:
        return bool(self.sequences or self.cache.copies)

    def plan(self, amend: Amend | None = None) -> Plan | None:
        plan = super().plan(amend)
        if plan is None:
            if not self.cache.copies:
                return None
            self._in_flight.append([])
            plan = Plan([], [], [], [])
        return plan._replace(copies=self.cache.take_copies())

    def commit(self, plan: Plan, result: Result) -> list[Sequence]:
        self._copied = result.copied
        return super().commit(plan, result)

    def _offers(self) -> Iterator[Sequence]:
        cache, is_busy, num_held = self.cache, bool(self.running), 0
        num_reserved = sum(self._count_headroom(seq) for seq in self.running)
        for seq in super()._offers():
            key = seq.namespace, seq.tokens, seq.first_logit
            hit, host_hit = cache.match(*key), cache.host.match(*key)
            num_reserved += self._count_headroom(seq)
            if host_hit.num_tokens > hit.num_tokens:
                if self.running and not self._fits(seq, hit, num_reserved):
                    return
                cache.restore(seq.namespace, seq.tokens, hit, host_hit)
                hit = cache.match(*key)
            if not num_held and (not is_busy or cache.find_ticket(hit) <= self._copied):
                yield seq
                continue
            num_held += 1
            num_reserved += cache.count_pages(len(seq.tokens))
            if num_held == MAX_HELD:
                return
