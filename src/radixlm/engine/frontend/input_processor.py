"""Turns a `GenerateInput` into the `Request`s that the loop trusts: one for each prompt and sample.

This is the only place that builds a request. After it, every id is inside the vocabulary and every length fits.
"""

from __future__ import annotations

import uuid
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.engine.frontend.admin import refuse_adapter
from radixlm.engine.frontend.bootstrap import read_bootstraps
from radixlm.engine.frontend.inputs import GenerateInput
from radixlm.engine.frontend.media_inputs import MediaInputs, send_files_once
from radixlm.engine.frontend.prompts import PromptProcessor, check_unicode, split_prompts
from radixlm.engine.frontend.sampling_params import Params, reseed
from radixlm.errors import RequestError
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import LogprobQuery, Ready, Request, Stopping

INPUTS = ("text", "input_ids", "input_embeds")  # the first that is given counts
MAX_LOGPROBS = 2**22  # of one call over HTTP: positions times the values at each
MIN_LOWERED_LIMIT = 8192  # tokens; a call whose logprobs leave room for fewer must set its own limit
MAX_HIDDEN_VALUES = 2**23  # of one request


@dataclass(frozen=True)
class CallLimits:
    """Bounds on one call."""

    num_requests: int
    num_values: int  # prompt tokens, and numbers in embeddings and hidden states, over all its requests
    is_local: bool = False  # the caller is in this process, and may name any file or URL


@dataclass(frozen=True)
class RequestGroup:
    """A call's requests: prompt by prompt, each prompt's samples together."""

    id: str
    requests: list[Request]
    num_samples: int
    is_batch: bool  # the caller expects a list
    is_local: bool = False


class InputProcessor:
    def __init__(
        self,
        args: ServerArgs,
        ready: Ready,
        tokenizer: Tokenizer | None,
        limits: CallLimits,
        media: MediaInputs | None = None,
        find_adapter: Callable[[str | None], int] = refuse_adapter,
    ) -> None:
        self._args = args
        self._ready = ready
        self._limits = limits
        self._find_adapter = find_adapter
        self._params = Params(args, ready, tokenizer)
        self.prompts = PromptProcessor(ready, tokenizer, media, truncates=args.allow_auto_truncate)
        self.grammars = self._params.grammars

    def order(self, call: GenerateInput, defaults: Mapping[str, Any] | None = None) -> RequestGroup:
        """Check a call and fan it out. `defaults` are a protocol's own, beneath the operator's preferred ones."""
        self.require_generation()
        field = next((name for name in INPUTS if getattr(call, name) is not None), "text")
        inputs, is_batch = split_prompts(field, getattr(call, field))
        self._check_count(field, len(inputs))

        def each(name: str) -> list[Any]:
            return _spread(name, getattr(call, name), len(inputs))

        given = [params or {} for params in each("sampling_params")]
        params = [self._params.merge(own, defaults or {}) for own in given]
        num_samples = params[0].n
        if any(own.n != num_samples for own in params):
            raise RequestError("n", "must be the same for every prompt")
        self._check_count("n", len(inputs) * num_samples)
        self._check_values(field, num_samples * self.prompts.estimate_least_tokens(field, inputs))

        call_id, names, salts = _identify(call, len(inputs), is_batch)
        wanted, starts, tops = each("return_logprob"), each("logprob_start_len"), each("top_logprobs_num")
        chosen = _chosen_tokens(call.token_ids_logprob, len(inputs))
        bootstraps = read_bootstraps(self._args, call, len(inputs), num_samples)
        requests: list[Request] = []
        num_values = num_logprobs = 0
        states, adapters = each("return_hidden_states"), list(map(self._find_adapter, each("lora_path")))
        for i, prompt in enumerate(self.prompts.read(call, field, inputs, is_batch)):
            length, is_explicit = len(prompt.tokens), given[i].get("max_new_tokens") is not None
            stopping = self._params.stopping(params[i], length, explicit=is_explicit)
            query = self._params.query(length, stopping, starts[i], tops[i], chosen[i]) if wanted[i] else None
            if prompt.embeddings and query and query.prompt_start is not None:
                raise RequestError("logprob_start_len", "input_embeds has no tokens to score; leave it out")
            grammar = self._params.grammar(params[i])
            request = Request(
                rid=names[i],
                prompt=prompt.tokens,
                sampling=self._params.sampling(params[i]),
                stopping=stopping,
                logprobs=query,
                stream_interval=(params[i].stream_interval or self._args.stream_interval) if call.stream else 0,
                skip_special_tokens=params[i].skip_special_tokens and not grammar,  # it allows only those it names
                priority=self._priority(call),
                cache_salt=salts[i] + prompt.digest,
                grammar=grammar,
                embeddings=prompt.embeddings,
                hidden_states="all" if states[i] is True else states[i] or None,
                media=prompt.media,
                bootstrap=bootstraps[i],
                replica=self._replica(call),
                adapter=adapters[i],
            )
            if query and not self._limits.is_local:
                share = MAX_LOGPROBS // (len(inputs) * num_samples) if params[i].max_new_tokens is None else 0
                request, count = self._fit_logprobs(request, query, share, is_native=defaults is None)
                num_logprobs += num_samples * count
                _check_logprobs(num_logprobs, query)
            num_values += num_samples * (length + self._count_vectors(request))
            self._check_values(field, num_values)
            requests += _samples(request, num_samples)
        requests = send_files_once(requests) if call.has_files else requests
        return RequestGroup(call_id, requests, num_samples, is_batch or num_samples > 1, self._limits.is_local)

    def order_pooled(
        self, call: GenerateInput, field: str, prompts: Iterable[array[int]], count: int, *, is_batch: bool
    ) -> RequestGroup:
        """`order` for a model that pools. The `count` prompts come from `PromptProcessor.check`."""
        assert self._ready.pooling is not None
        self._check_count(field, count)
        call_id, names, salts = _identify(call, count, is_batch)
        fields: dict[str, Any] = {"stopping": Stopping(0), "hidden_states": "last", "priority": self._priority(call)}
        requests, num_values = [], 0
        for name, salt, prompt in zip(names, salts, prompts, strict=True):
            num_values += len(prompt) + self._ready.pooling.size
            self._check_values(field, num_values)
            requests.append(Request(name, prompt, cache_salt=salt, replica=self._replica(call), **fields))
        return RequestGroup(call_id, requests, 1, is_batch)

    def require_generation(self) -> None:
        if pooling := self._ready.pooling:
            routes = "/classify, /v1/classify or /v1/rerank" if pooling.labels else "/encode or /v1/embeddings"
            raise RequestError("model", f"this model pools a prompt into a vector and cannot generate; use {routes}")

    def _check_count(self, field: str, num_requests: int) -> None:
        if num_requests > self._limits.num_requests:
            unit = "vectors" if self._ready.pooling else "completions"
            raise RequestError(field, f"a call may ask for {self._limits.num_requests} {unit}, not {num_requests}")

    def _check_values(self, field: str, num_values: int) -> None:
        if num_values > (limit := self._limits.num_values):
            raise RequestError(field, f"a call may hold {limit} prompt tokens and numbers; split it")

    def _priority(self, call: GenerateInput) -> int:
        return -call.priority if self._args.schedule_low_priority_values_first else call.priority

    def _replica(self, call: GenerateInput) -> int | None:
        if (call.data_parallel_rank or 0) >= self._args.dp_size:
            raise RequestError("data_parallel_rank", f"must be less than --dp-size, which is {self._args.dp_size}")
        return call.data_parallel_rank

    def _fit_logprobs(self, request: Request, query: LogprobQuery, share: int, is_native: bool) -> tuple[Request, int]:
        """Lower an open-ended request's token limit to its `share` of the logprobs. Also count the most it can report.

        The count is weighted by memory: a position costs as much as four packed values, and a stream whose events
        repeat all that came before keeps its values unpacked.
        """
        is_cumulative = request.stream_interval and is_native and not self._args.incremental_streaming_output
        weight = max((1 + query.num_top + len(query.token_ids)) * (4 if is_cumulative else 1), 4)
        num_scored = 0 if query.prompt_start is None else len(request.prompt) - query.prompt_start
        stopping, limit = request.stopping, share // weight - num_scored
        if max(MIN_LOWERED_LIMIT, stopping.min_new_tokens) <= limit < stopping.max_new_tokens:
            request = replace(request, stopping=replace(stopping, max_new_tokens=limit))
        return request, (num_scored + request.stopping.max_new_tokens) * weight

    def _count_vectors(self, request: Request) -> int:
        """The numbers in a request's embeddings, and the most in its hidden states."""
        if request.hidden_states and not self._args.enable_return_hidden_states:
            raise RequestError("return_hidden_states", "start the server with --enable-return-hidden-states")
        num_positions = {"all": len(request.prompt) + request.stopping.max_new_tokens, "last": 1, None: 0}
        count = num_positions[request.hidden_states] * self._ready.hidden_size
        if count > MAX_HIDDEN_VALUES:
            problem = f'up to {count} numbers are asked for, and the limit is {MAX_HIDDEN_VALUES}; ask for "last"'
            raise RequestError("return_hidden_states", f"{problem}, or for fewer tokens")
        return count + len(request.embeddings or b"") // 4


def _spread(field: str, value: Any, num_prompts: int) -> list[Any]:
    """One value for each prompt."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(field, f"expected one value, or one for each of {num_prompts} prompts; got {len(value)}")
    return value


def _identify(call: GenerateInput, num_prompts: int, is_batch: bool) -> tuple[str, list[str], list[str]]:
    """The call's id, and each prompt's id and cache salt."""
    call_id = call.rid if call.rid and isinstance(call.rid, str) else uuid.uuid4().hex
    names = call.rid if isinstance(call.rid, list) else _numbered(call_id, num_prompts, is_batch)
    keys = (_spread(name, getattr(call, name), num_prompts) for name in ("extra_key", "cache_salt"))
    salts = [repr(pair) if any(pair) else "" for pair in zip(*keys, strict=True)]
    return call_id, [check_unicode("rid", name) for name in _spread("rid", names, num_prompts)], salts


def _chosen_tokens(value: list[Any] | None, num_prompts: int) -> list[Any]:
    """`_spread` for `token_ids_logprob`, whose one value is itself a list."""
    if value and not isinstance(value[0], int):
        return _spread("token_ids_logprob", value, num_prompts)
    return [value] * num_prompts


def _numbered(name: str, count: int, several: bool) -> list[str]:
    return [f"{name}_{i}" for i in range(count)] if several else [name]


def _check_logprobs(count: int, query: LogprobQuery) -> None:
    if count > MAX_LOGPROBS:
        problem = f"over {MAX_LOGPROBS} logprobs are asked for; ask for fewer, limit the new tokens, or split the call"
        field = "top_logprobs_num" if query.num_top else "token_ids_logprob" if query.token_ids else "return_logprob"
        raise RequestError(field, problem)


def _samples(request: Request, count: int) -> list[Request]:
    """`count` requests for one prompt."""
    if count == 1:
        return [request]
    samples = []
    for i, rid in enumerate(_numbered(request.rid, count, several=True)):
        bootstrap = request.bootstrap and replace(request.bootstrap, is_first=not i)
        samples.append(replace(request, rid=rid, sampling=reseed(request.sampling, i), bootstrap=bootstrap))
    return samples
