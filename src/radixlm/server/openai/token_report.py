"""A chat's logprobs, and vLLM's additions to a completion or a chat: `prompt_logprobs` and `return_token_ids`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from radixlm.text.detokenizer import TokenTexts
from radixlm.types import Logprob, LogprobQuery, Output, Request

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenReport(NamedTuple):
    num_top: int | None  # the value of `prompt_logprobs`
    has_ids: bool

    def widen(self, query: LogprobQuery | None) -> LogprobQuery | None:
        """A query that also scores the prompt, if that is asked for."""
        if self.num_top is None:
            return query
        return LogprobQuery(0, max(self.num_top, query.num_top if query else 0), wants_ranks=True)

    def describe_prompt(self, request: Request, first: Output, texts: TokenTexts) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt_token_ids": request.prompt.tolist()} if self.has_ids else {}
        if self.num_top is not None:
            fields["prompt_logprobs"] = chain([None], (self._rank(at, texts) for at in first.prompt_logprobs or ()))
        return fields

    def describe_output(self, output: Output) -> dict[str, Any]:
        return {"token_ids": output.token_ids} if self.has_ids else {}

    def _rank(self, position: Logprob, texts: TokenTexts) -> dict[str, Any]:
        """By token id: the prompt's own token, and then the best ones."""
        ranked = {position.token_id: (position.value, position.rank)}
        ranked |= {token: (value, rank) for rank, (value, token) in enumerate(position.top[: self.num_top], 1)}
        return {
            str(token): {"logprob": max(value, LOWEST_LOGPROB), "rank": rank, "decoded_token": texts[token]}
            for token, (value, rank) in ranked.items()
        }


def describe_logprobs(output: Output, query: LogprobQuery, texts: TokenTexts) -> Iterator[dict[str, Any]]:
    """An entry for each of the output's tokens, made as the reply is encoded."""

    def entry(logprob: float, token_id: int) -> dict[str, Any]:
        encoded = list(texts.as_bytes(token_id))
        return {"token": texts[token_id], "logprob": max(logprob, LOWEST_LOGPROB), "bytes": encoded}

    for at in (output.logprobs or [])[: len(output.token_ids)]:
        yield entry(at.value, at.token_id) | {"top_logprobs": [entry(*pair) for pair in at.top[: query.num_top]]}
