"""Speculative decoding's host side: how many drafts each decoding span gets. Integers only.

With a step in flight the host does not know how many of its drafts will be accepted, so it plans as if all were. That
makes the next span's start, and the pages taken for it, upper bounds. Both are corrected at commit.

Drafts take only pages that are to spare, so they never cause a retraction.

A draft beside a prefill chunk costs what it does in any other step. But it pays only by sparing a later step, and a
step with a chunk would run anyway. So its chance is discounted by the share of recent steps that had chunks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from radixlm.kv_cache import Allocation
from radixlm.plan import Draft, DraftLimits, Span
from radixlm.scheduler.draft_costs import DraftCosts, choose_counts
from radixlm.scheduler.grammar_budget import SLOW_SECONDS
from radixlm.scheduler.sequence import Batched, Sequence

RECENT_STEPS = 64
REPLY_STEPS = 256  # about as long as a reply


class DraftOutcome(NamedTuple):
    alloc: Allocation
    num_drafts: int
    num_accepted: int


class DraftEstimator:
    """The host's half of a drafter. It estimates how likely drafts are to be accepted."""

    def admit(self, seq: Sequence, alloc: Allocation) -> None:
        """A sequence starts or resumes."""

    def release(self, seq: Sequence, alloc: Allocation) -> None:
        """It has finished or been retracted."""

    def begin_step(self) -> None:
        """Called for every plan, after its admissions and before its estimates."""

    def estimate(self, seq: Sequence, alloc: Allocation, limit: int) -> list[float]:
        """For up to `limit` drafts, the chance that each is accepted with all before it."""
        raise NotImplementedError

    def is_guessing(self, alloc: Allocation) -> bool:
        """Whether the latest estimate was for an n-gram guess, which costs nothing to draft."""
        return False

    def complete(self, seq: Sequence, alloc: Allocation, draft: Draft) -> Draft | None:
        """Add what the drafter needs, perhaps for fewer drafts. `seq.num_planned` does not count them yet."""
        return draft

    def rewind(self, alloc: Allocation, count: int) -> None:
        """Its sequence has `count` fewer positions than were planned. Called once for each span with drafts."""

    def learn(self, outcomes: list[DraftOutcome], num_spans: int) -> None:
        """Update the estimates from how many of a step's drafts were accepted."""

    def reset(self) -> None:
        """The prefix cache was emptied, or a step failed."""


@dataclass
class AcceptStats:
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


class DraftPlanner:
    def __init__(self, estimator: DraftEstimator, limits: DraftLimits, costs: DraftCosts | None) -> None:
        """Without `costs`, it drafts as much as the limits allow."""
        self.estimator, self.stats = estimator, AcceptStats()
        self._limits, self._costs = limits, costs
        self._chunk_share = 0.0  # of recent steps, those with a prefill chunk

    def plan(self, batch: Batched, spans: list[Span], num_decoding: int, num_running: int) -> Iterator[Draft]:
        """The decoding spans come first. The caller gives each draft its pages before it takes the next."""
        self.estimator.begin_step()
        limits, has_chunks = self._limits, num_decoding < len(batch)
        self._chunk_share += (has_chunks - self._chunk_share) / REPLY_STEPS
        max_drafts = min(limits.max_drafts, limits.max_rows - len(batch))
        if has_chunks:
            batch, num_rows = batch[:num_decoding], sum(span.length for span in spans)
            max_drafts = min(max_drafts, limits.max_mixed_rows - num_rows)
        if num_decoding > limits.max_spans or max_drafts <= 0:
            return
        chances = [self.estimator.estimate(seq, alloc, self._find_limit(seq)) for seq, alloc in batch]
        if not any(chances):
            return
        if has_chunks:
            chances = [[chance * (1 - self._chunk_share) for chance in own] for own in chances]
        guessed = {index for index, (_, alloc) in enumerate(batch) if self.estimator.is_guessing(alloc)}
        for index, count in enumerate(choose_counts(chances, self._costs, max_drafts, guessed)):
            if not count:
                continue
            seq, alloc = batch[index]
            num_pages = alloc.num_pages + max(alloc.cache.count_available() - 2 * num_running, 0)
            if count := min(count, num_pages * alloc.cache.page_size - seq.num_planned):
                wanted = Draft(index, count, seq.num_computed, seq.matcher is not None)
                if draft := self.estimator.complete(seq, alloc, wanted):
                    yield draft

    def _find_limit(self, seq: Sequence) -> int:
        if seq.request.hidden_states or (seq.matcher and seq.matcher.seconds > SLOW_SECONDS):
            return 0
        end = min(seq.end, seq.restart[0]) if seq.restart else seq.end
        return max(min(end - seq.num_planned, self._limits.max_depth), 0)
