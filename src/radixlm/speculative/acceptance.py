"""The host's half of a drafter that is a model: how often it is right, and how far it has read. Integers only.

A model's drafts must be tried to be judged. Where they seem not to pay, trials get a small share of the time.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

import numpy as np

from radixlm.kv_cache import Cache, Lease
from radixlm.plan import Draft, PageWrite
from radixlm.scheduler import Sequence
from radixlm.scheduler.draft_costs import Costs
from radixlm.scheduler.drafts import Forecaster, Outcome
from radixlm.scheduler.scheduler import Owners

MAX_CREDIT, MAX_DEBT = 16.0, 0.5  # steps. Finding out that drafts have begun to fail is not held against trials
TRIAL_CHANCE = 0.95
PRIOR_DRAFTS = 8  # a sequence's own record counts as much as everyone's once it has this many
OPTIMISM = 0.08  # about a new sequence, so that drafts which nearly pay are still tried
MAX_CATCH_UP_SHARE = 0.1  # of the time that a sequence may still run


@dataclass(slots=True)
class Record:
    """Recent drafts that were judged, which are those up to a span's first wrong one."""

    num_right: float = 0.0
    num_judged: float = 0.0

    def add(self, outcome: Outcome, memory: int) -> None:
        num_judged = min(outcome.num_accepted + 1, outcome.num_drafts)
        decay = (1 - 1 / memory) ** num_judged
        self.num_right = self.num_right * decay + outcome.num_accepted
        self.num_judged = self.num_judged * decay + num_judged


class HeadForecaster(Forecaster):
    """For a drafter that keeps up with the model in every step."""

    trial_share = 0.005  # of the time; keeping up costs something too

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._overall = Record(12, 16)  # hopeful, so that a few early misses do not end all drafting
        self._records: dict[int, Record] = {}  # by slot
        self._credit = 0.0  # the steps' worth of time that trials may lose

    def admit(self, owners: Owners) -> None:
        self._records |= {lease.slot: Record() for _, lease in owners}

    def begin_step(self) -> None:
        self._credit = min(self._credit + self.trial_share, MAX_CREDIT)

    def forecast(self, seq: Sequence, lease: Lease, limit: int) -> list[float]:
        own, usual = self._records[lease.slot], self._overall.num_right / self._overall.num_judged
        chance = (own.num_right + PRIOR_DRAFTS * min(usual + OPTIMISM, 1)) / (own.num_judged + PRIOR_DRAFTS)
        chances = [chance**depth for depth in range(1, limit + 1)]
        if chances and self._credit > 2 * self._price_start(seq, lease):  # which leaves as much for trials
            chances[0] = max(chance, TRIAL_CHANCE)
        return chances

    def order(self, seq: Sequence, lease: Lease, draft: Draft) -> Draft | None:
        return draft

    def learn(self, outcomes: list[Outcome], num_spans: int) -> None:
        for outcome in outcomes:
            self._records[outcome.lease.slot].add(outcome, 32)
            self._overall.add(outcome, 64)
        counts = [outcome.num_drafts for outcome in outcomes]
        cost = self._costs.drafted_step(num_spans, sum(counts), max(counts, default=0)) / self._costs.step(num_spans)
        gain = 1 + sum(outcome.num_accepted for outcome in outcomes) / num_spans - cost
        # A success earns the next trial, but is not saved up for later failures.
        self._credit = max(min(self._credit + gain, max(self._credit, 0.0)), -MAX_DEBT)

    def _price_start(self, seq: Sequence, lease: Lease) -> float:
        """What the drafter must spend before its first draft."""
        return 0.0


@dataclass(slots=True)
class Progress:
    num_read: int  # positions for which the draft model has keys; an upper bound, like `Sequence.num_planned`
    num_marked: int  # pages


class ModelForecaster(HeadForecaster):
    """For a whole model, which is too dear to run when there are no drafts. It catches up when there are.

    So a page of its cache group, the last, may be in the tree and not yet hold its keys.
    """

    trial_share = 0.015

    def __init__(self, costs: Costs, cache: Cache, chunk_tokens: int, *, adapts: bool) -> None:
        super().__init__(costs)
        self._cache, self._adapts = cache, adapts
        self._chunk_tokens = self._budget = chunk_tokens
        self._is_written = np.zeros(cache.pools[-1].num_pages, np.bool_)
        self._progress: dict[int, Progress] = {}  # by slot

    def see_pages(self, writes: list[PageWrite]) -> None:
        if writes:
            group = len(self._cache.pools) - 1
            pages = np.fromiter(chain.from_iterable(w.pages for w in writes if w.group == group), np.int64)
            self._is_written[pages] &= self._cache.pools[group].in_tree[pages]

    def admit(self, owners: Owners) -> None:
        super().admit(owners)
        for _, lease in owners:
            num_pages = int(np.append(self._is_written[lease.pages[-1, : lease.num_pages]], False).argmin())
            self._progress[lease.slot] = Progress(num_pages * self._cache.page_size, num_pages)

    def begin_step(self) -> None:
        super().begin_step()
        self._budget = self._chunk_tokens

    def forecast(self, seq: Sequence, lease: Lease, limit: int) -> list[float]:
        if self._adapts and self._price_start(seq, lease) > MAX_CATCH_UP_SHARE * (seq.end - seq.num_planned):
            return []
        return super().forecast(seq, lease, limit)

    def order(self, seq: Sequence, lease: Lease, draft: Draft) -> Draft | None:
        progress, start = self._progress[lease.slot], seq.num_planned - 1
        owed = range(progress.num_read, min(start, progress.num_read + max(self._budget, 1)))
        self._budget -= len(owed)
        self._credit -= self._costs.catch_up(max(len(owed) - 1, 0))
        count = draft.num_tokens if owed.stop == start else 0
        progress.num_read = owed.stop + count  # the last draft is written, and not read
        num_pages = min(owed.stop, seq.num_computed) // self._cache.page_size
        if num_pages > progress.num_marked:
            self._is_written[lease.pages[-1, progress.num_marked : num_pages]] = True
            progress.num_marked = num_pages
        return draft._replace(num_tokens=count, owed=owed)

    def rewind(self, lease: Lease, count: int) -> None:
        self._progress[lease.slot].num_read -= count

    def forget(self) -> None:
        self._is_written[:] = False

    def _price_start(self, seq: Sequence, lease: Lease) -> float:
        return self._costs.catch_up(seq.num_planned - 1 - self._progress[lease.slot].num_read)
