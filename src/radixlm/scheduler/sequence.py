"""A request's progress. Only the scheduler writes to it."""

from __future__ import annotations

from collections.abc import Hashable

from radixlm.cache import Lease
from radixlm.types import Finish, Logprob, Request


class Sequence:
    """While it runs: num_computed < len(tokens), and num_computed <= num_planned <= end."""

    def __init__(self, request: Request, namespace: Hashable) -> None:
        self.request = request
        self.namespace = namespace  # all that shapes its KV besides the tokens
        self.tokens = request.prompt[:]  # append-only
        self.num_prompt_tokens = len(request.prompt)
        # The last token is chosen but never computed.
        self.end = self.num_prompt_tokens + max(request.stopping.max_new_tokens - 1, 0)

        self.lease: Lease | None = None
        self.num_computed = 0  # positions whose step has been committed
        self.num_planned = 0  # the same, with the step in flight
        self.num_held_steps = 0
        self.num_cached_tokens = 0
        self.num_retractions = 0

        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.finish: Finish | None = None

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still wanted. Only what lies before it may come from the cache."""
        query = self.request.logprobs
        if query is not None and query.prompt_start is not None:
            position = query.prompt_start + len(self.prompt_logprobs)
            if position < self.num_prompt_tokens - 1:
                return position
        return len(self.tokens) - 1

    def append(self, token_id: int) -> Finish | None:
        """Take a sampled token, and say whether it is the last."""
        stopping = self.request.stopping
        if stopping.max_new_tokens:
            self.tokens.append(token_id)
        if len(self.tokens) - self.num_prompt_tokens >= stopping.max_new_tokens:
            return Finish("length")
        return Finish("stop", token_id) if token_id in stopping.token_ids else None
