"""POST /v1/completions."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.inputs import LogprobStart, PromptOptions
from radixlm.engine.frontend.prompts import PromptBatch
from radixlm.engine.frontend.validation import NumTop, renaming_errors
from radixlm.errors import RequestError
from radixlm.server.generation import GenerationBody, StreamOptions, fill_in_middle
from radixlm.server.openai.base import Choice, ChoicesWriter, choice
from radixlm.server.openai.token_report import LOWEST_LOGPROB, TokenReport
from radixlm.types import Logprob, LogprobQuery, Output

FIELD_NAMES = {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs", "return_logprob": "logprobs"}


class CompletionBody(GenerationBody):
    prompt: Any  # a text or token ids, or a list of either
    add_special_tokens: bool = True
    suffix: str = ""
    echo: bool = False
    logprobs: NumTop | None = None
    best_of: int | None = None
    stream_options: StreamOptions | None = None
    return_hidden_states: bool | Literal["last"] = False
    prompt_logprobs: NumTop | None = None
    return_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: LogprobStart = 0


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, frontend: Frontend, body: CompletionBody) -> None:
        tokenizer, params = frontend.require_tokenizer(), body.sampling_params(frontend, max_new_tokens=16)
        if body.best_of not in (None, 1, params.n):
            raise RequestError("best_of", "choosing among samples is not supported; use n")
        query = None if body.logprobs is None else LogprobQuery(0 if body.echo else None, body.logprobs)
        self._report, self._num_top = TokenReport(body.prompt_logprobs, body.return_token_ids), body.logprobs
        options = PromptOptions(params, self._report.widen(query), "last" if body.return_hidden_states else None)
        if body.return_routed_experts:
            options = options._replace(routed_experts_start=body.routed_experts_start_len)
        with renaming_errors({} if query else {"logprobs": "prompt_logprobs"}), renaming_errors(FIELD_NAMES):
            batch = PromptBatch.detect(body.prompt, body.add_special_tokens)
            if body.suffix:
                if body.echo or body.truncate_prompt_tokens:
                    raise RequestError("suffix", "cannot be given with echo or truncate_prompt_tokens; leave one out")
                batch, params = fill_in_middle(frontend, batch, body.suffix, params)
                options = options._replace(params=params)
            self.group = body.make_requests(frontend, batch, options)
        super().__init__(frontend, body, body.stream_options)
        self._echoes: list[str] = batch.values if body.echo else []
        if body.echo and (batch.field != "text" or body.truncate_prompt_tokens):
            self._echoes = [
                tokenizer.decode(request.prompt, skip_special_tokens=request.skip_special_tokens)
                for request in self.group.requests[:: params.n]
            ]

    def _choice(self, index: int, output: Output, is_first: bool = True) -> Choice:
        request = self.group.requests[index]
        text, first_token = output.text, None
        if is_first and self._echoes:
            text, first_token = self._echoes[index // self.group.num_samples] + text, request.prompt[0]
        fields = self._describe_prompt(index, output) if is_first else {}
        if self._num_top is not None:
            echoed = output.prompt_logprobs if self._echoes else None
            positions = (echoed or []) + (output.logprobs or [])[: len(output.token_ids)]
            fields["logprobs"] = self._logprobs(first_token, positions)
        return choice(index, output.finish, text=text, **fields)

    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterable[Choice]:
        delta = self._choice(index, output, is_first)
        has_more = delta["logprobs"] or "prompt_logprobs" in delta or self._report.has_ids
        return (delta,) if delta["text"] or has_more or output.finish else ()

    def _logprobs(self, first_token: int | None, positions: list[Logprob]) -> dict[str, Iterable[Any]]:
        """OpenAI's legacy columns. An echoed prompt begins with `first_token`, which has no logprob."""
        first = [] if first_token is None else [first_token]
        return {
            "tokens": [self._token_texts[token] for token in (*first, *(at.token_id for at in positions))],
            "token_logprobs": [None] * len(first) + [max(at.value, LOWEST_LOGPROB) for at in positions],
            "top_logprobs": chain([None] * len(first), map(self._alternatives, positions)),
            "text_offset": [-1] * (len(first) + len(positions)),
        }

    def _alternatives(self, position: Logprob) -> dict[str, float]:
        """Keyed by text, so of tokens that decode alike only the best is kept."""
        top: dict[str, float] = {}
        for value, token in position.top[: self._num_top]:
            top.setdefault(self._token_texts[token], max(value, LOWEST_LOGPROB))
        return top
