"""Lengthens the scheduler's decoding spans by their drafts, and commits those that were accepted. Integers only.

With a step in flight the host does not know how many of its drafts will be accepted, so it plans as if all were. That
makes the next span's start, and the pages taken for it, upper bounds. Both are corrected at commit.

Drafts take only pages that are to spare, so they never cause a retraction.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from radixlm.kv_cache import Lease
from radixlm.plan import Draft, PageWrite, Plan, Result, Span
from radixlm.scheduler import Scheduler, Sequence
from radixlm.scheduler.draft_costs import Costs, choose_counts
from radixlm.scheduler.grammar_budget import SLOW_SECONDS
from radixlm.scheduler.scheduler import Owners

RECENT_STEPS = 64


class Reach(NamedTuple):
    max_depth: int  # drafts of one span
    max_spans: int  # a step with more has no drafts
    max_rows: int  # of a step with drafts
    max_drafts: int  # in a step


class Outcome(NamedTuple):
    lease: Lease
    num_drafts: int
    num_accepted: int


class Forecaster:
    """The host's half of a source of drafts."""

    def admit(self, owners: Owners) -> None:
        """Sequences start or resume. It is also the time to let go of those that no longer run."""

    def see_pages(self, writes: list[PageWrite]) -> None:
        """Leases have taken these pages."""

    def begin_step(self) -> None:
        """Called for every plan, after its admissions and before its forecasts."""

    def forecast(self, seq: Sequence, lease: Lease, limit: int) -> list[float]:
        """For up to `limit` drafts, the chance that each is accepted with all before it."""
        raise NotImplementedError

    def order(self, seq: Sequence, lease: Lease, draft: Draft) -> Draft | None:
        """Fill in what the drafter needs. It may get fewer drafts. `seq.num_planned` does not count them yet."""
        raise NotImplementedError

    def rewind(self, lease: Lease, count: int) -> None:
        """Its sequence has `count` fewer positions than were planned."""

    def learn(self, outcomes: list[Outcome], num_spans: int) -> None:
        """What became of a step's drafts."""

    def forget(self) -> None:
        """The prefix cache was emptied, or a step failed."""


@dataclass
class Tally:
    num_spans: int = 0  # that decoded, with or without drafts
    num_accepted: int = 0
    recent_spans: float = 0.0
    recent_accepted: float = 0.0

    def add(self, num_spans: int, num_accepted: int) -> None:
        self.num_spans += num_spans
        self.num_accepted += num_accepted
        self.recent_spans += num_spans - self.recent_spans / RECENT_STEPS
        self.recent_accepted += num_accepted - self.recent_accepted / RECENT_STEPS

    def read(self) -> tuple[float, float]:
        """See `Status.accept_lengths`."""
        return 1 + self.num_accepted / max(self.num_spans, 1), 1 + self.recent_accepted / max(self.recent_spans, 1)


@dataclass
class _Step:
    owners: Owners
    num_decoding: int
    counts: dict[Sequence, int] = field(default_factory=dict)  # of drafts; 0 once a jump has made them useless
    is_exact: bool = True  # whether its starts are


class Planner:
    def __init__(self, scheduler: Scheduler, forecaster: Forecaster, reach: Reach, costs: Costs | None) -> None:
        """Without `costs`, it drafts as much as it can."""
        self.tally = Tally()
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._forecaster, self._reach, self._costs = forecaster, reach, costs
        self._in_flight: deque[_Step] = deque()

    def plan(self) -> Plan | None:
        return self._scheduler.plan(self._amend)

    def commit(self, plan: Plan, result: Result) -> list[Sequence]:
        step = self._in_flight.popleft()
        ended, num_accepted = self._accept(step, result) if step.counts else ([], 0)
        if step.counts or not step.is_exact:  # what is left for the scheduler is one position, and the token after it
            spans = [
                Span(lease.slot, seq.num_computed + len(result.accepted.get(lease.slot, ())), 1, 1)
                for seq, lease in step.owners[: step.num_decoding]
            ]
            plan = plan._replace(spans=spans + plan.spans[step.num_decoding :])
        advanced = self._scheduler.commit(plan, result)
        self.tally.add(step.num_decoding, num_accepted)
        if self._in_flight and self._in_flight[0].counts and self._scheduler.num_guided:
            self._void_jumped(self._in_flight[0])
        return ended + advanced

    def find_guides(self) -> dict[int, Sequence | None]:
        """By slot, for the latest plan; None where a jump has overtaken it. Every earlier plan must be committed."""
        if not self._scheduler.num_guided:
            return {}
        step = self._in_flight[-1]
        return {
            lease.slot: seq if len(seq.tokens) == seq.num_computed + 1 else None
            for seq, lease in step.owners
            if seq.guide is not None and seq.lease is lease
        }

    def settle(self) -> None:
        self._scheduler.settle()
        if not self._scheduler.running:
            self._forecaster.admit([])

    def flush(self) -> None:
        self._scheduler.flush()
        self._forecaster.forget()

    def abandon(self) -> list[Sequence]:
        self._in_flight.clear()
        self._forecaster.forget()
        return self._scheduler.abandon()

    def _amend(self, plan: Plan, owners: Owners, num_decoding: int) -> Plan:
        step = _Step(owners, num_decoding, is_exact=not (self._in_flight and self._in_flight[-1].counts))
        self._in_flight.append(step)
        self._forecaster.see_pages(plan.page_writes)
        if admitted := owners[len(owners) - len(plan.admissions) :]:
            for seq, _ in admitted:
                seq.num_accepted = seq.num_accepted or 0
            self._forecaster.admit(admitted)
        self._forecaster.begin_step()
        if not num_decoding == len(owners) <= self._reach.max_spans:
            return plan

        chances = [self._forecaster.forecast(seq, lease, self._find_limit(seq)) for seq, lease in owners]
        if not any(chances):
            return plan
        max_drafts = min(self._reach.max_drafts, self._reach.max_rows - len(owners))
        spans, drafts = plan.spans[:], []
        for index, count in enumerate(choose_counts(chances, self._costs, max_drafts)):
            if count and (draft := self._order(index, *owners[index], count)):
                drafts.append(draft)
                if count := draft.num_tokens:
                    step.counts[owners[index][0]] = count
                    spans[index] = spans[index]._replace(length=1 + count, num_logits=1 + count)
        self._forecaster.see_pages(writes := self._cache.take_writes())
        return plan._replace(page_writes=plan.page_writes + writes, spans=spans, drafts=drafts)

    def _find_limit(self, seq: Sequence) -> int:
        if seq.request.hidden_states or (seq.guide and seq.guide.seconds > SLOW_SECONDS):
            return 0
        end = min(seq.end, seq.restart[0]) if seq.restart else seq.end
        return max(min(end - seq.num_planned, self._reach.max_depth), 0)

    def _order(self, index: int, seq: Sequence, lease: Lease, count: int) -> Draft | None:
        cache = self._cache
        num_spare = cache.count_available(lease) - 2 * len(self._scheduler.running)
        count = min(count, (lease.num_pages + max(num_spare, 0)) * cache.page_size - seq.num_planned)
        draft = Draft(index, count, seq.num_computed, seq.guide is not None)
        ordered = self._forecaster.order(seq, lease, draft) if count else None
        if ordered:
            seq.num_planned += ordered.num_tokens
            cache.grow(lease, seq.num_planned)
        return ordered

    def _accept(self, step: _Step, result: Result) -> tuple[list[Sequence], int]:
        """Append the accepted drafts. Returns the sequences that end on one of them, and how many were taken."""
        ended, outcomes, total = [], [], 0
        for seq, lease in step.owners:
            if seq.lease is not lease or not (count := step.counts.get(seq)):
                continue
            tokens = result.accepted.get(lease.slot, [])
            outcomes.append(Outcome(lease, count, len(tokens)))
            self._rewind(seq, lease, count - len(tokens))
            logprobs, finish, num_before = result.accepted_logprobs.get(lease.slot, []), None, len(seq.tokens)
            for index, token_id in enumerate(tokens):
                seq.logprobs += logprobs[index : index + 1]
                if finish := seq.append(token_id):
                    break
            num_gained = len(seq.tokens) - num_before - bool(finish)  # over the one token that any step gives
            seq.num_accepted = (seq.num_accepted or 0) + num_gained
            total += num_gained
            if finish:
                seq.num_computed = len(seq.tokens) - 1
                self._scheduler.finish(seq, finish)
                ended.append(seq)
        self._forecaster.learn(outcomes, len(step.owners))
        return ended, total

    def _void_jumped(self, step: _Step) -> None:
        """A span that a jump has overtaken will accept nothing, and the next plan has to know."""
        for seq, lease in step.owners:
            if seq.lease is lease and len(seq.tokens) > seq.num_computed + 1 and (count := step.counts.get(seq)):
                self._rewind(seq, lease, count)
                step.counts[seq] = 0

    def _rewind(self, seq: Sequence, lease: Lease, count: int) -> None:
        seq.num_planned -= count
        self._forecaster.rewind(lease, count)
