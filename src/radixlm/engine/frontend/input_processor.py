"""Builds the `Request`s that the scheduler runs: one for each prompt and sample of a call.

Every route and `Engine` method comes through here, and nothing else builds a request. The scheduler trusts the result:
every token id is inside the vocabulary and every length fits.
"""

from __future__ import annotations

import uuid
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.engine.channel import send_files_once
from radixlm.engine.frontend.admin import refuse_adapter
from radixlm.engine.frontend.bootstrap import read_bootstraps
from radixlm.engine.frontend.inputs import CallOptions, PromptOptions
from radixlm.engine.frontend.media_inputs import MediaInputs
from radixlm.engine.frontend.prompts import (
    PromptBatch,
    PromptProcessor,
    TokenizedPrompt,
    check_token_ids,
    check_unicode,
)
from radixlm.engine.frontend.sampling_params import SamplingResolver, reseed
from radixlm.engine.frontend.validation import per_prompt, renaming_errors
from radixlm.errors import RequestError
from radixlm.text.branch_points import BranchPoints
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import EngineInfo, LogprobQuery, Request, Stopping

MAX_LOGPROBS = 2**22  # of one call over HTTP: positions times the values at each
MIN_LOWERED_LIMIT = 8192  # tokens; a call whose logprobs leave room for fewer must set its own limit
MAX_CHOSEN_TOKENS = 1024  # in `token_ids_logprob`
MAX_HIDDEN_VALUES = 2**23  # of one request
MAX_ROUTED_VALUES = 2**28  # of one call over HTTP: positions times layers times picks
MAX_KEPT_TOKENS = 2**27  # of one call over HTTP, divided equally among its requests


@dataclass(frozen=True)
class CallLimits:
    num_requests: int
    num_values: int  # prompt tokens, and numbers in embeddings and hidden states, over all of a call's requests
    is_local: bool = False  # the caller is in this process, and may name any file or URL


@dataclass(frozen=True)
class RequestGroup:
    """The requests of one call: prompt by prompt, with each prompt's samples together."""

    id: str
    requests: list[Request]
    num_samples: int
    is_batch: bool  # the caller expects a list

    @property
    def num_prompt_tokens(self) -> int:
        """A prompt counts once for all its samples."""
        return sum(len(request.prompt) for request in self.requests[:: self.num_samples])


class InputProcessor:
    def __init__(
        self,
        args: ServerArgs,
        ready: EngineInfo,
        tokenizer: Tokenizer | None,
        limits: CallLimits,
        media: MediaInputs | None = None,
        find_adapter: Callable[[str | None], int] = refuse_adapter,
    ) -> None:
        self._args = args
        self._ready = ready
        self._find_adapter = find_adapter
        self.limits = limits
        self._branch_points = BranchPoints(tokenizer) if tokenizer and ready.has_snapshots else None
        self.resolver = SamplingResolver(args, ready, tokenizer)
        self.prompts = PromptProcessor(ready, tokenizer, media, truncates=args.allow_auto_truncate)

    def process(
        self,
        batch: PromptBatch,
        prompt_options: Iterable[PromptOptions],
        call: CallOptions,
        *,
        stream: bool = False,
        is_cumulative: bool = False,
    ) -> RequestGroup:
        """For a model that generates. `is_cumulative` says that each streamed event repeats all earlier output."""
        self.require_generation()
        count = len(batch.values)
        self.check_count(batch.field, count)
        options = list(prompt_options)
        num_samples = options[0].params.n
        if any(each.params.n != num_samples for each in options):
            raise RequestError("n", "must be the same for every prompt")
        self.check_count("n", count * num_samples)
        num_reserved = max(each.params.max_new_tokens or 0 for each in options)
        prompts = self.prompts.truncating(call.truncate_prompt_tokens, call.truncation_side != "right", num_reserved)
        self._check_values(batch.field, num_samples * prompts.estimate_least_tokens(batch.field, batch.values))

        call_id, identities = self._identify(call, count, batch.is_batch)
        bootstraps = read_bootstraps(self._args, call, batch, num_samples)
        adapters = list(map(self._find_adapter, per_prompt("lora_path", call.lora_path, count)))
        requests: list[Request] = []
        num_values = num_logprobs = num_routed = 0
        for i, prompt in enumerate(prompts.read(batch)):
            identity, params = identities[i] | {"bootstrap": bootstraps[i], "adapter": adapters[i]}, options[i].params
            with renaming_errors(params.given_as):
                request = self._build(prompt, options[i], identity, stream)
            if (query := request.logprobs) and not self.limits.is_local:
                share = MAX_LOGPROBS // (count * num_samples) if params.max_new_tokens is None else 0
                request, cost = _fit_logprobs(request, query, share, stream and is_cumulative)
                num_logprobs += num_samples * cost
                _check_logprobs(num_logprobs, query)
            if params.wants_kept_tokens:
                request = self._list_kept_tokens(request, count * num_samples)
            if (start := request.routed_experts_start) is not None:
                num_routed += num_samples * (len(prompt.tokens) + request.stopping.max_new_tokens - start)
                self._check_routed(num_routed)
            num_values += num_samples * (len(prompt.tokens) + self._count_vectors(request))
            self._check_values(batch.field, num_values)
            requests += _samples(request, num_samples)
        requests = send_files_once(requests) if batch.files else requests
        return RequestGroup(call_id, requests, num_samples, batch.is_batch or num_samples > 1)

    def process_pooled(
        self, field: str, prompts: Iterable[array[int]], count: int, call: CallOptions, *, is_batch: bool
    ) -> RequestGroup:
        """For a model that pools. The `count` prompts come from `PromptProcessor.check`."""
        assert self._ready.pooling is not None
        if any(per_prompt("lora_path", call.lora_path or None, count)):
            raise RequestError("lora_path", "a model that pools takes no adapters; merge the adapter into it")
        self.check_count(field, count)
        call_id, identities = self._identify(call, count, is_batch)
        requests, num_values = [], 0
        for identity, prompt in zip(identities, prompts, strict=True):
            num_values += len(prompt) + self._ready.pooling.size
            self._check_values(field, num_values)
            requests.append(Request(prompt=prompt, stopping=Stopping(0), hidden_states="last", **identity))
        return RequestGroup(call_id, requests, 1, is_batch)

    def process_window(self, request: Request, call: CallOptions) -> RequestGroup:
        """For a speech model: gives one of the requests of `transcription.py` its identity."""
        check_token_ids("model", request.prompt, self._ready.vocab_size)
        check_token_ids("model", request.logprobs.token_ids if request.logprobs else (), self._ready.vocab_size)
        call_id, (identity,) = self._identify(call, 1, is_batch=False)
        adapter = self._find_adapter(*per_prompt("lora_path", call.lora_path, 1))
        return RequestGroup(call_id, [replace(request, adapter=adapter, **identity)], 1, is_batch=False)

    def require_generation(self) -> None:
        if self._ready.speech:
            raise RequestError("model", "this model transcribes speech; use /v1/audio/transcriptions")
        if pooling := self._ready.pooling:
            routes = "/classify, /v1/classify or /v1/rerank" if pooling.labels else "/encode or /v1/embeddings"
            raise RequestError("model", f"this model pools a prompt into a vector and cannot generate; use {routes}")

    def _identify(self, call: CallOptions, count: int, is_batch: bool) -> tuple[str, list[dict[str, Any]]]:
        """The call's id, and for each prompt the fields of its `Request` that say whose it is and where it runs."""
        replica = call.data_parallel_rank if call.routed_dp_rank is None else call.routed_dp_rank
        if (replica or 0) >= self._args.dp_size:
            raise RequestError("data_parallel_rank", f"must be less than --dp-size, which is {self._args.dp_size}")
        priority = -call.priority if self._args.schedule_low_priority_values_first else call.priority
        priority *= self._args.enable_priority_scheduling or self._args.schedule_policy == "priority"
        call_id = call.rid if call.rid and isinstance(call.rid, str) else uuid.uuid4().hex
        rids = call.rid if isinstance(call.rid, list) else _numbered(call_id, count) if is_batch else [call_id]
        keys = per_prompt("extra_key", call.extra_key, count), per_prompt("cache_salt", call.cache_salt, count)
        salts = [repr(pair) if any(pair) else "" for pair in zip(*keys, strict=True)]
        return call_id, [
            {"rid": check_unicode("rid", rid), "cache_salt": salt, "priority": priority, "replica": replica}
            for rid, salt in zip(per_prompt("rid", rids, count), salts, strict=True)
        ]

    def _build(self, prompt: TokenizedPrompt, options: PromptOptions, fields: dict[str, Any], stream: bool) -> Request:
        params, resolver = options.params, self.resolver
        stopping = resolver.stopping(params, len(prompt.tokens))
        query = options.logprobs and self._check_query(options.logprobs, prompt, stopping)
        grammar = resolver.grammar(params)
        return Request(
            **fields | {"cache_salt": fields["cache_salt"] + prompt.digest},
            prompt=prompt.tokens,
            sampling=resolver.sampling(params),
            stopping=stopping,
            logprobs=query,
            stream_interval=(params.stream_interval or self._args.stream_interval) if stream else 0,
            skip_special_tokens=params.skip_special_tokens and not grammar,  # a grammar allows only those it names
            grammar=grammar,
            reasoning=resolver.reasoning(params, prompt.tokens, stopping, options.reply),
            embeddings=prompt.embeddings,
            hidden_states=options.hidden_states,
            routed_experts_start=self._find_experts_start(options.routed_experts_start, len(prompt.tokens)),
            media=prompt.media,
            branch_points=self._branch_points.find(prompt.tokens) if self._branch_points else (),
        )

    def _find_experts_start(self, start: int | None, num_prompt_tokens: int) -> int | None:
        if start is not None and not self._ready.num_routed_values:
            raise RequestError("return_routed_experts", "start the server with --enable-return-routed-experts")
        if (start or 0) > num_prompt_tokens:
            raise RequestError("routed_experts_start_len", f"must not exceed the prompt's {num_prompt_tokens} tokens")
        return num_prompt_tokens - 1 if start == -1 else start

    def _check_routed(self, num_positions: int) -> None:
        if num_positions > (limit := MAX_ROUTED_VALUES // self._ready.num_routed_values) and not self.limits.is_local:
            problem = f"a call may ask for those of {limit} tokens; limit the new tokens, or split the call"
            raise RequestError("return_routed_experts", problem)

    def _list_kept_tokens(self, request: Request, num_requests: int) -> Request:
        """Without a filter every token is kept, and none is listed."""
        sampling, query = request.sampling, request.logprobs
        if query is None or (sampling.temperature and sampling.top_p == 1 and not (sampling.top_k or sampling.min_p)):
            return request
        limit = 2**31 - 1 if self.limits.is_local else MAX_KEPT_TOKENS // num_requests
        return replace(request, logprobs=replace(query, max_kept_tokens=limit))

    def _check_query(self, query: LogprobQuery, prompt: TokenizedPrompt, stopping: Stopping) -> LogprobQuery:
        start, length, vocab_size = query.prompt_start, len(prompt.tokens), self._ready.vocab_size
        if start == length and stopping.max_new_tokens == 0:
            start = None
        if start is not None and start >= length:
            raise RequestError("logprob_start_len", f"must be below the prompt's {length} tokens")
        if start is not None and prompt.embeddings:
            raise RequestError("logprob_start_len", "input_embeds has no tokens to score; leave it out")
        if query.num_top > vocab_size:
            raise RequestError("top_logprobs_num", f"the vocabulary has only {vocab_size} tokens")
        if not isinstance(query.token_ids, int) and len(query.token_ids) > MAX_CHOSEN_TOKENS:
            raise RequestError("token_ids_logprob", f"may name at most {MAX_CHOSEN_TOKENS} tokens")
        token_ids = check_token_ids("token_ids_logprob", query.token_ids, vocab_size)
        return replace(query, prompt_start=start, token_ids=tuple(token_ids))

    def check_count(self, field: str, num_requests: int) -> None:
        if num_requests > self.limits.num_requests:
            unit = "vectors" if self._ready.pooling else "completions"
            raise RequestError(field, f"a call may ask for {self.limits.num_requests} {unit}, not {num_requests}")

    def _check_values(self, field: str, num_values: int) -> None:
        if num_values > (limit := self.limits.num_values):
            raise RequestError(field, f"a call may hold {limit} prompt tokens and numbers; split it")

    def _count_vectors(self, request: Request) -> int:
        """The numbers in a request's input embeddings, plus the most that its hidden states can hold."""
        if request.hidden_states and not self._args.enable_return_hidden_states:
            raise RequestError("return_hidden_states", "start the server with --enable-return-hidden-states")
        num_positions = {"all": len(request.prompt) + request.stopping.max_new_tokens, "last": 1, None: 0}
        count = num_positions[request.hidden_states] * self._ready.hidden_size
        if count > MAX_HIDDEN_VALUES:
            problem = f'up to {count} numbers are asked for, and the limit is {MAX_HIDDEN_VALUES}; ask for "last"'
            raise RequestError("return_hidden_states", f"{problem}, or for fewer tokens")
        return count + len(request.embeddings or b"") // 4


def _fit_logprobs(request: Request, query: LogprobQuery, share: int, is_cumulative: bool) -> tuple[Request, int]:
    """Lowers an open-ended request's token limit to its `share` of the logprobs, and counts the most it can report.

    The count is weighted by memory: a position costs as much as four packed values, and a cumulative stream keeps its
    values unpacked.
    """
    weight = max((1 + query.num_top + len(query.token_ids)) * (4 if is_cumulative else 1), 4)
    num_scored = 0 if query.prompt_start is None else len(request.prompt) - query.prompt_start
    stopping, limit = request.stopping, share // weight - num_scored
    if max(MIN_LOWERED_LIMIT, stopping.min_new_tokens) <= limit < stopping.max_new_tokens:
        request = replace(request, stopping=replace(stopping, max_new_tokens=limit))
    return request, (num_scored + request.stopping.max_new_tokens) * weight


def _check_logprobs(count: int, query: LogprobQuery) -> None:
    if count > MAX_LOGPROBS:
        problem = f"over {MAX_LOGPROBS} logprobs are asked for; ask for fewer, limit the new tokens, or split the call"
        field = "top_logprobs_num" if query.num_top else "token_ids_logprob" if query.token_ids else "return_logprob"
        raise RequestError(field, problem)


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}_{i}" for i in range(count)]


def _samples(request: Request, count: int) -> list[Request]:
    """The `count` requests of one prompt."""
    if count == 1:
        return [request]
    samples = []
    for i, rid in enumerate(_numbered(request.rid, count)):
        bootstrap = request.bootstrap and replace(request.bootstrap, is_first=not i)
        samples.append(replace(request, rid=rid, sampling=reseed(request.sampling, i), bootstrap=bootstrap))
    return samples
