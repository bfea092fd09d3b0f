"""Scheduling for data-parallel attention: one queue and one set of slots, over a cache for each team of ranks.

A sequence gets its home team when it starts, and again after a retraction. Its admission tells the ranks, as the
request's `replica`. A team that runs out of pages retracts its own newest sequence, and leaves the others alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from radixlm.kv_cache import Hit, Lease
from radixlm.kv_cache.teams import TeamCaches
from radixlm.plan import Admission
from radixlm.scheduler.scheduler import Limits, Scheduler
from radixlm.scheduler.sequence import Sequence

# A team is passed over, whatever it has cached, once it has more sequences than the idlest one by both of these.
OVERLOAD_RATIO = 1.5
OVERLOAD_MARGIN = 4
WORTHWHILE = 0.2  # the share of a prompt that a longer hit must save in order to outweigh a lighter load


@dataclass(slots=True)
class Load:
    """Of a team's running sequences."""

    num_sequences: int = 0
    num_tokens: int = 0  # that its attention reads in a step
    num_reserved: int = 0  # pages: headroom, and those that prompts have yet to take


class TeamScheduler(Scheduler):
    cache: TeamCaches

    def __init__(self, cache: TeamCaches, limits: Limits, policy: str = "fcfs") -> None:
        super().__init__(cache, limits, policy)
        self._loads: list[Load] = []  # by team; they hold during admission only
        self._open: list[int] = []  # likewise: the teams that no earlier request is waiting for
        self._num_missed = [0] * len(cache.parts)  # tokens, ever; it spreads new prefixes over equally busy teams
        self._max_chunk = limits.chunk_tokens

    def _continue_running(self) -> tuple[list[Sequence], dict[Sequence, int], int]:
        """Prompts share the step's budget, since one that took it all would leave the other teams' attention idle."""
        num_prompts = len(self.waiting) * bool(self._free_slots)
        num_prompts += sum(seq.num_planned < seq.num_prompt_tokens for seq in self.running)
        num_shares = 1 if self.limits.whole_prompts else min(max(num_prompts, 1), len(self.cache.parts))
        self._max_chunk = -(-self.limits.chunk_tokens // num_shares)
        return super()._continue_running()

    def _cut_chunk(self, seq: Sequence, start: int, budget: int, *, is_first: bool) -> int:
        return super()._cut_chunk(seq, start, min(budget, self._max_chunk), is_first=is_first)

    def _choose_victim(self, growing: list[tuple[Lease, int]]) -> Sequence | None:
        cache, needs = self.cache, Counter[int]()
        for lease, end in growing:
            needs[cache.homes[lease.slot]] += cache.count_pages(end) - lease.num_pages
        for team, num_needed in needs.items():
            if any(num_needed > pool.num_available for pool in cache.parts[team].pools):
                return next(seq for seq, lease in reversed(self.running.items()) if cache.homes[lease.slot] == team)
        return None

    def _admit(self, chunks: dict[Sequence, int], budget: int) -> list[Admission]:
        self._loads = [Load() for _ in self.cache.parts]
        for seq, lease in self.running.items() if self._free_slots else ():
            self._count(seq, self.cache.homes[lease.slot], lease.num_pages)
        return [
            Admission(slot, structs.replace(request, replica=self.cache.homes[slot]), tokens)
            for slot, request, tokens in super()._admit(chunks, budget)
        ]

    def _offers(self) -> Iterator[Sequence]:
        """One that insists on a full team is passed over. That team takes nobody after it, and so makes room."""
        self._open = list(range(len(self.cache.parts)))
        for seq in super()._offers():
            team = seq.request.replica
            if team is None or (team in self._open and self._fits(seq, self._match(seq), 0)):
                yield seq
            elif team in self._open:
                self._open.remove(team)
                if not self._open:
                    return

    def _match(self, seq: Sequence) -> Hit:
        """In the best team that has room for it, or else in the best."""
        caches, loads = self.cache.parts, self._loads
        teams = self._open if seq.request.replica is None else [seq.request.replica]
        hits = {team: caches[team].match(seq.namespace, seq.tokens, seq.first_logit) for team in teams}
        limit = min(loads[team].num_sequences for team in teams) * OVERLOAD_RATIO + OVERLOAD_MARGIN
        calm = {team for team in teams if loads[team].num_sequences <= limit}
        enough = max(hits[team].num_tokens for team in calm) - WORTHWHILE * len(seq.tokens)

        def rate(team: int) -> tuple[bool, bool, int, int]:
            return team not in calm, hits[team].num_tokens < enough, loads[team].num_tokens, self._num_missed[team]

        ranked = [hits[team] for team in sorted(teams, key=rate)]
        return next((hit for hit in ranked if self._fits(seq, hit, 0)), ranked[0])

    def _fits(self, seq: Sequence, hit: Hit, num_reserved: int) -> bool:
        """Only its own team's headroom counts."""
        team = self.cache.find_team(hit)
        load, cache = self._loads[team], self.cache.parts[team]
        return not load.num_sequences or self._fits_in(cache, seq, hit, load.num_reserved + self._count_headroom(seq))

    def _start(self, seq: Sequence, hit: Hit) -> Lease:
        team = self.cache.find_team(hit)
        self._count(seq, team, self.cache.count_pages(hit.num_tokens + self._max_chunk))
        self._num_missed[team] += len(seq.tokens) - hit.num_tokens
        return super()._start(seq, hit)

    def _count(self, seq: Sequence, team: int, num_pages: int) -> None:
        """It has `num_pages` once this step's are taken."""
        load = self._loads[team]
        load.num_sequences += 1
        load.num_tokens += len(seq.tokens)
        load.num_reserved += self._count_headroom(seq) + max(self.cache.count_pages(len(seq.tokens)) - num_pages, 0)
