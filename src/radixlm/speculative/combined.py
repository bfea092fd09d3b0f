"""A draft model or head together with NGRAM. Integers only.

In every step, each sequence drafts with whichever of the two promises more tokens in a given time.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

from radixlm.kv_cache import Allocation
from radixlm.plan import Draft
from radixlm.scheduler import Sequence
from radixlm.scheduler.draft_costs import DraftCosts
from radixlm.scheduler.drafts import DraftEstimator, DraftOutcome
from radixlm.speculative.acceptance_rate import HeadEstimator
from radixlm.speculative.ngram import NgramEstimator


@dataclass(slots=True)
class DraftSources:
    """For one sequence, which of its spans' drafts are n-gram guesses."""

    planned: bool = False
    in_flight: deque[bool] = field(default_factory=deque)
    committed: bool = False  # the latest


class CombinedEstimator(DraftEstimator):
    def __init__(self, model: HeadEstimator, ngrams: NgramEstimator, costs: DraftCosts, max_model_depth: int) -> None:
        self._model, self._ngrams, self._costs, self._max_model_depth = model, ngrams, costs, max_model_depth
        self._sources: dict[Allocation, DraftSources] = {}

    def admit(self, seq: Sequence, alloc: Allocation) -> None:
        self._sources[alloc] = DraftSources()
        self._model.admit(seq, alloc)
        self._ngrams.admit(seq, alloc)

    def release(self, seq: Sequence, alloc: Allocation) -> None:
        del self._sources[alloc]
        self._model.release(seq, alloc)
        self._ngrams.release(seq, alloc)

    def begin_step(self) -> None:
        self._model.begin_step()
        self._ngrams.begin_step()

    def estimate(self, seq: Sequence, alloc: Allocation, limit: int) -> list[float]:
        sources, guessed = self._sources[alloc], self._ngrams.estimate(seq, alloc, limit)
        # A draft model that lags must know exactly where the sequence is, which a guess in flight leaves open.
        can_draft = self._model.keeps_up or not any(sources.in_flight)
        drafted = self._model.estimate(seq, alloc, min(limit, self._max_model_depth)) if can_draft else []
        sources.planned = bool(guessed) and self._rate(guessed, is_guess=True) >= self._rate(drafted, is_guess=False)
        return guessed if sources.planned else drafted

    def is_guessing(self, alloc: Allocation) -> bool:
        return self._sources[alloc].planned

    def complete(self, seq: Sequence, alloc: Allocation, draft: Draft) -> Draft | None:
        sources = self._sources[alloc]
        completed = (self._ngrams if sources.planned else self._model).complete(seq, alloc, draft)
        if completed and completed.num_tokens:
            sources.in_flight.append(sources.planned)
        return completed

    def rewind(self, alloc: Allocation, count: int) -> None:
        sources = self._sources[alloc]
        sources.committed = sources.in_flight.popleft()
        if not sources.committed:
            self._model.rewind(alloc, count)

    def learn(self, outcomes: list[DraftOutcome], num_spans: int) -> None:
        """NGRAM learns from the tokens alone."""
        if drafted := [outcome for outcome in outcomes if not self._sources[outcome.alloc].committed]:
            self._model.learn(drafted, num_spans)

    def reset(self) -> None:
        self._model.reset()
        self._ngrams.reset()

    def _rate(self, chances: list[float], *, is_guess: bool) -> float:
        """A sequence's tokens in a given time, with the best number of these drafts, if all sequences did the same."""
        count = len(self._sources)
        rates = (
            (1 + gain) / self._costs.drafted_step(count, count * depth, 0 if is_guess else depth)
            for depth, gain in enumerate(accumulate(chances), 1)
        )
        return max(rates, default=0.0)
