"""Estimates the acceptance rate of a draft head or model, and tracks how far a draft model has read. Integers only.

The rate can be measured only by drafting. So when drafts seem not to pay, a small share of the time goes to trials.
"""

from dataclasses import dataclass

import numpy as np

from radixlm.kv_cache import Allocation, KVCache
from radixlm.plan import Draft
from radixlm.scheduler import Sequence
from radixlm.scheduler.draft_costs import DraftCosts
from radixlm.scheduler.drafts import DraftEstimator, DraftOutcome

MAX_CREDIT, MAX_DEBT = 16.0, 0.5  # steps. Finding out that drafts have begun to fail is not held against trials
TRIAL_CHANCE = 0.95
PRIOR_DRAFTS = 8  # a sequence's own record counts as much as everyone's once it has this many
OPTIMISM = 0.08  # about a new sequence, so that drafts which nearly pay are still tried
MAX_CATCH_UP_SHARE = 0.1  # of the time that a sequence may still run


@dataclass(slots=True)
class AcceptRecord:
    """Decaying counts of recent drafts. A span's drafts count only up to and including its first rejected one."""

    num_right: float = 0.0
    num_judged: float = 0.0

    def add(self, outcome: DraftOutcome, memory: int) -> None:
        num_judged = min(outcome.num_accepted + 1, outcome.num_drafts)
        decay = (1 - 1 / memory) ** num_judged
        self.num_right = self.num_right * decay + outcome.num_accepted
        self.num_judged = self.num_judged * decay + num_judged


class HeadEstimator(DraftEstimator):
    """For a drafter that keeps up with the model in every step."""

    trial_share = 0.005  # of the time; keeping up costs something too
    keeps_up = True

    def __init__(self, costs: DraftCosts) -> None:
        self._costs = costs
        self._overall = AcceptRecord(12, 16)  # hopeful, so that a few early misses do not end all drafting
        self._records: dict[int, AcceptRecord] = {}  # by slot
        self._credit = 0.0  # the steps' worth of time that trials may lose

    def admit(self, seq: Sequence, alloc: Allocation) -> None:
        self._records[alloc.slot] = AcceptRecord()

    def begin_step(self) -> None:
        self._credit = min(self._credit + self.trial_share, MAX_CREDIT)

    def estimate(self, seq: Sequence, alloc: Allocation, limit: int) -> list[float]:
        own, usual = self._records[alloc.slot], self._overall.num_right / self._overall.num_judged
        chance = (own.num_right + PRIOR_DRAFTS * min(usual + OPTIMISM, 1)) / (own.num_judged + PRIOR_DRAFTS)
        chances = [chance**depth for depth in range(1, limit + 1)]
        if chances and self._credit > 2 * self._price_start(seq, alloc):  # which leaves as much for trials
            chances[0] = max(chance, TRIAL_CHANCE)
        return chances

    def learn(self, outcomes: list[DraftOutcome], num_spans: int) -> None:
        for outcome in outcomes:
            self._records[outcome.alloc.slot].add(outcome, 32)
            self._overall.add(outcome, 64)
        counts = [outcome.num_drafts for outcome in outcomes]
        cost = self._costs.drafted_step(num_spans, sum(counts), max(counts, default=0)) / self._costs.step(num_spans)
        gain = 1 + sum(outcome.num_accepted for outcome in outcomes) / num_spans - cost
        # A success earns the next trial, but is not saved up for later failures.
        self._credit = max(min(self._credit + gain, max(self._credit, 0.0)), -MAX_DEBT)

    def _price_start(self, seq: Sequence, alloc: Allocation) -> float:
        """What the drafter must spend before its first draft."""
        return 0.0


@dataclass(slots=True)
class DraftProgress:
    num_read: int  # positions for which the draft model has keys; an upper bound, like `Sequence.num_planned`
    num_marked: int  # pages


class DraftModelEstimator(HeadEstimator):
    """For a whole model, which costs too much to run when there are no drafts. It catches up when there are.

    So a page of its cache group may be in the tree and not yet hold its keys.
    """

    trial_share = 0.015
    keeps_up = False

    def __init__(self, costs: DraftCosts, caches: list[KVCache], chunk_tokens: int, *, adapts: bool) -> None:
        super().__init__(costs)
        self._caches, self._adapts = caches, adapts
        self._group = len(caches[0].paged_pools) - 1
        self._chunk_tokens = self._budget = chunk_tokens
        self._progress: dict[int, DraftProgress] = {}  # by slot

    def admit(self, seq: Sequence, alloc: Allocation) -> None:
        super().admit(seq, alloc)
        is_written = alloc.cache.pools[self._group].flags[alloc.pages[self._group, : alloc.num_pages]]
        num_pages = int(np.append(is_written, False).argmin())
        self._progress[alloc.slot] = DraftProgress(num_pages * alloc.cache.page_size, num_pages)

    def begin_step(self) -> None:
        super().begin_step()
        self._budget = self._chunk_tokens

    def estimate(self, seq: Sequence, alloc: Allocation, limit: int) -> list[float]:
        if self._adapts and self._price_start(seq, alloc) > MAX_CATCH_UP_SHARE * (seq.end - seq.num_planned):
            return []
        return super().estimate(seq, alloc, limit)

    def complete(self, seq: Sequence, alloc: Allocation, draft: Draft) -> Draft | None:
        progress, start = self._progress[alloc.slot], seq.num_planned - 1
        owed = range(progress.num_read, min(start, progress.num_read + max(self._budget, 1)))
        self._budget -= len(owed)
        self._credit -= self._costs.catch_up(max(len(owed) - 1, 0))
        count = draft.num_tokens if owed.stop == start else 0
        progress.num_read = owed.stop + count  # the last draft is written, and not read
        num_pages = min(owed.stop, seq.num_computed) // alloc.cache.page_size
        if num_pages > progress.num_marked:
            pages = alloc.pages[self._group, progress.num_marked : num_pages]
            alloc.cache.pools[self._group].flags[pages] = True
            progress.num_marked = num_pages
        return draft._replace(num_tokens=count, catch_up=owed)

    def rewind(self, alloc: Allocation, count: int) -> None:
        self._progress[alloc.slot].num_read -= count

    def reset(self) -> None:
        for cache in self._caches:
            cache.pools[self._group].flags[:] = False

    def _price_start(self, seq: Sequence, alloc: Allocation) -> float:
        return self._costs.catch_up(seq.num_planned - 1 - self._progress[alloc.slot].num_read)
