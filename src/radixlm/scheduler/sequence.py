"""A request's progress through the scheduler, which alone writes to it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING

from radixlm.kv_cache import Allocation, CacheHit, KVCache
from radixlm.types import RULED_OUT, Finish, Logprob, Request

if TYPE_CHECKING:
    from radixlm.grammar.matcher import GrammarMatcher
    from radixlm.text.reasoning_tracker import ReasoningTracker

PASSING_RATIO = 2  # a request may go ahead of a prompt that has so many times as much left to compute

Restart = tuple[int, Hashable]  # once a sequence has more tokens than this, it is computed afresh in that namespace


class Sequence:
    """While it runs: num_computed < len(tokens), and num_computed <= num_planned <= end."""

    def __init__(
        self,
        request: Request,
        namespace: Hashable,
        matcher: GrammarMatcher | None = None,
        restart: Restart | None = None,
        reasoning: ReasoningTracker | None = None,
    ) -> None:
        self.request = request
        self.call = request.call or request.rid
        self.matcher = matcher
        self.reasoning = reasoning  # None once the reasoning is over
        self.namespace = namespace  # everything besides the tokens that determines its KV
        self.restart = restart
        self.tokens = request.prompt[:]  # append-only
        self.num_prompt_tokens = len(request.prompt)
        # The last token is chosen but never computed.
        self.end = self.num_prompt_tokens + max(request.stopping.max_new_tokens - 1, 0)

        self.max_cached = 2**31  # only so many positions may come from the prefix cache, or enter it
        self.arrival = 0  # counts the scheduler's requests
        self.round = 0  # 0 for the first few requests of its API call, 1 for the next few, and so on
        self.alloc: Allocation | None = None
        self.num_computed = 0  # positions whose step has been committed
        self.num_planned = 0  # the same, with the steps in flight
        self.num_held_steps = 0
        self.num_cached_tokens = 0
        self.num_uncached = 0  # tokens that it had to compute when it last started; an estimate while it waits
        self.num_retractions = 0
        self.retracted_at = 0  # its length at the last one
        self.num_accepted: int | None = None  # of its tokens, those that were drafts; None without speculation
        self.admitted_at: float | None = None  # the first time, for metrics only

        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.hidden_states: list[bytes] = []
        self.routed_experts: list[bytes] = []  # by position, from `request.routed_experts_start` on
        self.finish: Finish | None = None

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still wanted. Only what lies before it may come from the cache."""
        if self.request.hidden_states == "all":
            return min(len(self.hidden_states), len(self.tokens) - 1)
        query = self.request.logprobs
        if query is not None and query.prompt_start is not None:
            position = query.prompt_start + len(self.prompt_logprobs)
            if position < self.num_prompt_tokens - 1:
                return position
        return len(self.tokens) - 1

    @property
    def max_hit(self) -> int:
        """The most tokens that it may take from a cache."""
        return min(self.first_logit, self.max_cached)

    @property
    def num_unplanned(self) -> int:
        return len(self.tokens) - self.num_planned

    def passes(self, other: Sequence, num_tokens: int) -> bool:
        """Whether it may go ahead of a sequence that has so many tokens left to compute."""
        if self.request.priority != other.request.priority:
            return self.request.priority > other.request.priority
        return not self.round and self.num_uncached * PASSING_RATIO <= num_tokens

    def match(self, cache: KVCache) -> CacheHit:
        return cache.match(self.namespace, self.tokens, self.max_hit)

    def add_hidden_states(self, vectors: list[bytes]) -> None:
        self.hidden_states += vectors
        if self.request.hidden_states == "last":
            del self.hidden_states[:-1]

    def add_routed_experts(self, first: int, rows: list[bytes]) -> None:
        """A position that is computed again after a retraction keeps the picks that its logprob came from."""
        self.routed_experts += rows[(self.request.routed_experts_start or 0) + len(self.routed_experts) - first :]

    def append(self, token_id: int) -> Finish | None:
        """Take a sampled token, and any that the grammar forces after it. Says whether they are the last."""
        if self.matcher is None:
            return self._take(token_id)
        forced, ending = self.matcher.advance(token_id)
        finish = self._take(token_id)
        for token_id in forced:
            if finish:
                break
            if query := self.request.logprobs:  # what the mask would have left
                chosen = [0.0 if other == token_id else RULED_OUT for other in query.token_ids]
                self.logprobs.append(Logprob.of(token_id, 0.0, [(0.0, token_id)][: query.num_top], chosen))
            finish = self._take(token_id)
        return ending if ending and ending.reason == "abort" else finish or ending

    def accept(self, drafts: list[int], logprobs: Iterable[Logprob]) -> tuple[int, Finish | None]:
        """Append the accepted drafts. Returns the tokens gained over a step without drafts, and any finish."""
        num_before, finish = len(self.tokens), None
        for token_id, logprob in zip_longest(drafts, logprobs):
            if logprob is not None:
                self.logprobs.append(logprob)
            if finish := self.append(token_id):
                self.num_computed = len(self.tokens) - 1
                break
        num_gained = len(self.tokens) - num_before - bool(finish)
        self.num_accepted = (self.num_accepted or 0) + num_gained
        return num_gained, finish

    def _take(self, token_id: int) -> Finish | None:
        stopping = self.request.stopping
        if stopping.max_new_tokens:
            self.tokens.append(token_id)
        if self.reasoning:
            self.reasoning.advance(token_id)
            self.reasoning = None if self.reasoning.is_done else self.reasoning
        if len(self.tokens) - self.num_prompt_tokens >= stopping.max_new_tokens:
            return Finish("length")
        return Finish("stop", token_id) if token_id in stopping.token_ids else None


Batched = list[tuple[Sequence, Allocation]]  # for each span of a plan
