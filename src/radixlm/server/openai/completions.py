"""POST /v1/completions."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

from msgspec import Struct

from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import NumTop, parse
from radixlm.errors import RequestError
from radixlm.server.generation import make_order, read_constraint, respelled
from radixlm.server.openai.base import LOWEST_LOGPROB, Choice, OpenAIReply, choice
from radixlm.types import Logprob, Output


class CompletionBody(Struct):
    prompt: Any  # a text or token ids, or a list of either
    echo: bool = False
    logprobs: NumTop | None = None
    suffix: str = ""
    best_of: int | None = None


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _read(self, body: dict[str, Any]) -> RequestGroup:
        own = parse(body, CompletionBody)
        if own.suffix:
            raise RequestError("suffix", "filling in the middle is not supported; write the model's own markers")
        prompts = own.prompt if isinstance(own.prompt, list) and own.prompt else [own.prompt]
        is_text = isinstance(prompts[0], str)
        fields = {
            "text" if is_text else "input_ids": own.prompt,
            "return_logprob": own.logprobs is not None,
            "logprob_start_len": 0 if own.echo else -1,
            "top_logprobs_num": own.logprobs,
        }
        constraint, defaults = read_constraint(body), {"max_new_tokens": 16}
        with respelled(
            {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs", "return_logprob": "logprobs"}
        ):
            order = make_order(self._frontend, body, fields, constraint, defaults)
        if own.best_of not in (None, 1, order.num_samples):
            raise RequestError("best_of", "choosing among samples is not supported; use n")

        self._echoes: list[str] | None = None
        if own.echo and is_text:
            self._echoes = prompts
        elif own.echo:
            self._echoes = [
                self._tokenizer.decode(request.prompt, skip_special_tokens=request.skip_special_tokens)
                for request in order.requests[:: order.num_samples]
            ]
        return order

    def _choice(self, index: int, output: Output, is_first: bool = True) -> Choice:
        request = self.group.requests[index]
        text, first_token = output.text, None
        if is_first and self._echoes:
            text, first_token = self._echoes[index // self.group.num_samples] + text, request.prompt[0]
        if request.logprobs is None:
            return choice(index, output.finish, text=text)
        positions = (output.prompt_logprobs or []) + (output.logprobs or [])[: len(output.token_ids)]
        return choice(index, output.finish, text=text, logprobs=self._logprobs(first_token, positions))

    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterable[Choice]:
        delta = self._choice(index, output, is_first)
        return (delta,) if delta["text"] or delta["logprobs"] or output.finish else ()

    def _logprobs(self, first_token: int | None, positions: list[Logprob]) -> dict[str, Iterable[Any]]:
        """OpenAI's legacy columns. An echoed prompt begins with `first_token`, which nothing predicts."""
        pieces, first = self._tokenizer.token_texts, [] if first_token is None else [first_token]
        return {
            "tokens": [pieces[token] for token in (*first, *(at.token_id for at in positions))],
            "token_logprobs": [None] * len(first) + [max(at.value, LOWEST_LOGPROB) for at in positions],
            "top_logprobs": chain([None] * len(first), map(self._alternatives, positions)),
            "text_offset": [-1] * (len(first) + len(positions)),
        }

    def _alternatives(self, position: Logprob) -> dict[str, float]:
        pieces, top = self._tokenizer.token_texts, dict[str, float]()
        for value, token in position.top:
            top.setdefault(pieces[token], max(value, LOWEST_LOGPROB))  # of tokens that read alike, the best
        return top
