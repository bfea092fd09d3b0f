"""Turns a `Call` into the `Request`s that the loop trusts: one for each prompt and sample.

This is the only place that builds a request. After it, every id is inside the vocabulary and every length fits.
"""

from __future__ import annotations

import hashlib
import json
import random
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.engine.admin import refuse_adapter
from radixlm.engine.attachments import Attachments, send_files_once
from radixlm.engine.bootstrap import read_bootstraps
from radixlm.engine.call import Call, SamplingParams, parse
from radixlm.engine.embeddings import Embedded, check_embeddings, split_embeddings
from radixlm.errors import RequestError, StartupError
from radixlm.grammar.sources import KINDS, Grammars
from radixlm.types import Grammar, LogprobQuery, Placed, Ready, Request, Sampling, Stopping

if TYPE_CHECKING:
    from radixlm.text.tokenizer import Tokenizer

INPUTS = ("text", "input_ids", "input_embeds")  # the first that is given counts
GREEDY_BELOW = 1e-6
MIN_TOP_P = 1e-9  # keeps only the best token, as any smaller value would, and is not zero in float32
SEED_BITS = 63
MAX_CHARS_PER_TOKEN = 32  # a longer text is not tokenised just to be found too long
MAX_CHOSEN_TOKENS = 1024  # in `token_ids_logprob`
MAX_LOGPROBS = 2**22  # of one request: positions times the values at each
MAX_HIDDEN_VALUES = 2**23  # likewise


@dataclass(frozen=True)
class Limits:
    """Bounds on one call."""

    num_requests: int
    num_values: int  # prompt tokens and logprobs, over all its requests
    is_local: bool = False  # the caller is in this process, and may name any file or URL


@dataclass(frozen=True)
class Order:
    """A call's requests: prompt by prompt, each prompt's samples together."""

    id: str
    requests: list[Request]
    num_samples: int
    is_batch: bool  # the caller expects a list


def preferred_params(args: ServerArgs) -> dict[str, Any]:
    preferred: dict[str, Any] = json.loads(args.preferred_sampling_params or "{}")
    try:
        parse(preferred, SamplingParams)
    except RequestError as error:
        raise StartupError(f"--preferred-sampling-params has a bad {error}") from None
    return preferred


class Intake:
    def __init__(
        self,
        args: ServerArgs,
        ready: Ready,
        tokenizer: Tokenizer | None,
        limits: Limits,
        attachments: Attachments | None = None,
        find_adapter: Callable[[str | None], int] = refuse_adapter,
    ) -> None:
        self._args = args
        self._ready = ready
        self._tokenizer = tokenizer
        self._limits = limits
        self._attachments = attachments
        self._find_adapter = find_adapter
        self._preferred = preferred_params(args)
        self._seeds = random.Random(args.random_seed)
        eos = (*ready.eos_token_ids, tokenizer.eos_token_id if tokenizer else None)
        self._eos = frozenset(token for token in eos if token is not None and 0 <= token < ready.vocab_size)
        added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        self.grammars = Grammars(args, {token.content: index for index, token in added.items()}, self._eos)

    def order(self, call: Call, defaults: Mapping[str, Any] | None = None, *, add_special_tokens: bool = True) -> Order:
        """Check a call and fan it out. `defaults` are a protocol's own, beneath the operator's preferred ones."""
        self.require_generation()
        field = next((name for name in INPUTS if getattr(call, name) is not None), "text")
        inputs, is_batch = self.split(field, getattr(call, field))

        def each(name: str) -> list[Any]:
            return _spread(name, getattr(call, name), len(inputs))

        given = [params or {} for params in each("sampling_params")]
        params = [self._params(own, defaults or {}) for own in given]
        num_samples = params[0].n
        if any(own.n != num_samples for own in params):
            raise RequestError("n", "must be the same for every prompt")
        self._check_count("n", len(inputs) * num_samples)

        call_id, names, salts = _identify(call, len(inputs), is_batch)
        wanted, starts, tops = each("return_logprob"), each("logprob_start_len"), each("top_logprobs_num")
        chosen = _chosen_tokens(call.token_ids_logprob, len(inputs))
        bootstraps = read_bootstraps(self._args, call, len(inputs), num_samples)
        requests: list[Request] = []
        num_values = 0
        states, adapters = each("return_hidden_states"), list(map(self._find_adapter, each("lora_path")))
        for i, (value, placed) in enumerate(self.expand(call, field, inputs, is_batch, add_special_tokens)):
            embedded = check_embeddings(value, self._ready.hidden_size) if field == "input_embeds" else None
            prompt = self.check_prompt(field, [0] * embedded.num_tokens if embedded else value)
            if placed and placed[-1].runs[-1][1] > len(prompt):  # truncation may cut only text
                raise self._too_long(field, f"{len(value)} tokens")
            stopping = self._stopping(params[i], len(prompt), explicit=given[i].get("max_new_tokens") is not None)
            query = self._query(len(prompt), stopping, starts[i], tops[i], chosen[i]) if wanted[i] else None
            grammar = self._grammar(params[i])
            request = Request(
                rid=names[i],
                prompt=prompt,
                sampling=self._sampling(params[i]),
                stopping=stopping,
                logprobs=query,
                stream_interval=(params[i].stream_interval or self._args.stream_interval) if call.stream else 0,
                skip_special_tokens=params[i].skip_special_tokens and not grammar,  # it allows only those it names
                priority=self._priority(call),
                cache_salt=salts[i],
                grammar=grammar,
                hidden_states="all" if states[i] is True else states[i] or None,
                media=placed,
                bootstrap=bootstraps[i],
                replica=self._replica(call),
                adapter=adapters[i],
            )
            request = _embed(request, embedded) if embedded else request
            num_values += num_samples * (len(prompt) + _count_logprobs(request) + self._count_vectors(request))
            self._check_values(field, num_values)
            requests += _samples(request, num_samples)
        requests = send_files_once(requests) if call.has_files else requests
        return Order(call_id, requests, num_samples, is_batch or num_samples > 1)

    def expand(
        self, call: Call, field: str, inputs: list[Any], is_batch: bool, add_special_tokens: bool
    ) -> Iterator[tuple[Any, tuple[Placed, ...]]]:
        """Each prompt with its text tokenised, and with its files in it."""
        if not call.has_files:
            yield from ((each, ()) for each in (self.encode(inputs, add_special_tokens) if field == "text" else inputs))
            return
        if field == "input_embeds":
            raise RequestError(field, "cannot be given with pictures or video; send text or input_ids")
        assert self._attachments is not None
        inputs = self.check_texts(inputs) if field == "text" else [_as_ids(field, each) for each in inputs]
        for value, items in zip(inputs, self._attachments.gather(call, len(inputs), is_batch), strict=True):
            if not items:
                yield next(iter(self.encode([value], add_special_tokens))) if field == "text" else value, ()
                continue
            count = sum(sum(item.lengths) for group in items.values() for item in group)
            if count >= self._ready.max_length:
                raise self._too_long(field, f"its files alone take {count} tokens; ask for less detail")
            yield self._attachments.place(value, items, add_special_tokens)

    def order_pooled(
        self, call: Call, field: str, prompts: Iterable[array[int]], count: int, *, is_batch: bool
    ) -> Order:
        """`order` for a model that pools. The `count` prompts come from `check_prompt`."""
        assert self._ready.pooling is not None
        self._check_count(field, count)
        call_id, names, salts = _identify(call, count, is_batch)
        fields: dict[str, Any] = {"stopping": Stopping(0), "hidden_states": "last", "priority": self._priority(call)}
        requests, num_values = [], 0
        for name, salt, prompt in zip(names, salts, prompts, strict=True):
            num_values += len(prompt) + self._ready.pooling.size
            self._check_values(field, num_values)
            requests.append(Request(name, prompt, cache_salt=salt, replica=self._replica(call), **fields))
        return Order(call_id, requests, 1, is_batch)

    def require_generation(self) -> None:
        if pooling := self._ready.pooling:
            routes = "/classify, /v1/classify or /v1/rerank" if pooling.labels else "/encode or /v1/embeddings"
            raise RequestError("model", f"this model pools a prompt into a vector and cannot generate; use {routes}")

    def split(self, field: str, value: Any) -> tuple[list[Any], bool]:
        """The prompts in `text` or `input_ids`, and whether they came as a batch."""
        if value is None:
            raise RequestError("text", "give either text or input_ids")
        if field == "input_embeds":
            prompts, is_batch = split_embeddings(value)
            self._check_count(field, len(prompts))
            return prompts, is_batch
        if isinstance(value, str) and field == "text":
            return [value], False
        value = _as_list(field, value)
        if not value:
            raise RequestError(field, "must not be empty")
        if field == "input_ids" and np.isscalar(value[0]):
            return [value], False
        self._check_count(field, len(value))
        return list(value), True

    def _check_count(self, field: str, num_requests: int) -> None:
        if num_requests > self._limits.num_requests:
            unit = "vectors" if self._ready.pooling else "completions"
            raise RequestError(field, f"a call may ask for {self._limits.num_requests} {unit}, not {num_requests}")

    def _check_values(self, field: str, num_values: int) -> None:
        if num_values > (limit := self._limits.num_values):
            raise RequestError(field, f"a call may hold {limit} prompt tokens, logprobs and numbers; split it")

    def _priority(self, call: Call) -> int:
        return -call.priority if self._args.schedule_low_priority_values_first else call.priority

    def _replica(self, call: Call) -> int | None:
        if (call.data_parallel_rank or 0) >= self._args.dp_size:
            raise RequestError("data_parallel_rank", f"must be less than --dp-size, which is {self._args.dp_size}")
        return call.data_parallel_rank

    def _params(self, given: dict[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
        merged = {**defaults, **self._preferred}
        merged |= {name: value for name, value in given.items() if value is not None or name == "max_new_tokens"}
        params = parse(merged, SamplingParams)
        return replace(params, max_new_tokens=None) if merged.get("max_new_tokens", 0) is None else params

    def encode(self, texts: list[str], add_special_tokens: bool) -> Iterable[list[int]]:
        texts = self.check_texts(texts)
        assert self._tokenizer is not None
        return self._tokenizer.encode(texts, add_special_tokens=add_special_tokens)

    def check_texts(self, texts: list[str]) -> list[str]:
        """`texts`, fit to be tokenised."""
        if self._tokenizer is None:
            raise RequestError("text", "there is no tokenizer (--skip-tokenizer-init); send input_ids")
        limit = self._ready.max_length * MAX_CHARS_PER_TOKEN
        if (longest := max(map(len, texts))) > limit and not self._args.allow_auto_truncate:
            raise self._too_long("text", f"{longest} characters")
        return [_unicode("text", text[:limit]) for text in texts]

    def check_prompt(self, field: str, ids: Any) -> array[int]:
        prompt = self._token_ids(field, ids)
        if not prompt:
            raise RequestError(field, "must not be empty")
        if len(prompt) > self._ready.max_prompt_length and not self._args.allow_auto_truncate:
            raise self._too_long(field, f"{len(prompt)} tokens")
        del prompt[self._ready.max_prompt_length :]
        return prompt

    def _too_long(self, field: str, size: str) -> RequestError:
        # Clients recognise an overflow by these words.
        problem = f"the prompt is too long ({size}): it must be under {self._ready.max_prompt_length + 1} tokens"
        return RequestError(field, f"{problem} (context_length_exceeded)")

    def _token_ids(self, field: str, ids: Any) -> array[int]:
        """`ids`, if all are inside the vocabulary. No Python runs per id."""
        problem = f"token ids must be whole numbers from 0 to {self._ready.vocab_size - 1}, the model's vocabulary"
        ids = _as_list(field, ids)
        try:
            unsigned = array("I", ids)  # refuses negative ids, and fills far faster than a signed array
        except (TypeError, OverflowError):
            raise RequestError(field, problem) from None
        if unsigned:
            view = np.frombuffer(unsigned, np.uintc)
            if view.max() >= self._ready.vocab_size or (view.min() <= 1 and bool in map(type, ids)):
                raise RequestError(field, problem)
        return array("i", unsigned.tobytes())

    def _sampling(self, params: SamplingParams) -> Sampling:
        try:
            bias = {int(token): value for token, value in params.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias", "keys must be token ids") from None
        self._token_ids("logit_bias", list(bias))
        seed = params.sampling_seed
        return Sampling(
            temperature=params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
            top_k=params.top_k if 0 < params.top_k < self._ready.vocab_size else 0,
            top_p=max(params.top_p, MIN_TOP_P),
            min_p=params.min_p,
            seed=self._seeds.getrandbits(SEED_BITS) if seed is None else seed % 2**SEED_BITS,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=tuple(bias.items()),
        )

    def _stopping(self, params: SamplingParams, num_prompt_tokens: int, *, explicit: bool) -> Stopping:
        """A token limit that the caller chose must fit the context. Any other is cut to the room that is left."""
        limit, context = params.max_new_tokens, self._ready.context_length
        if limit is not None and params.min_new_tokens > limit:
            raise RequestError("min_new_tokens", f"must not exceed the limit of {limit} new tokens")
        if (
            limit is not None
            and explicit
            and num_prompt_tokens + limit > context
            and not self._args.allow_auto_truncate
        ):
            problem = f"{num_prompt_tokens} prompt tokens and {limit} new ones do not fit the context of {context}"
            raise RequestError("max_new_tokens", f"{problem} (context_length_exceeded)")
        room = self._ready.max_length - num_prompt_tokens
        limit = room if limit is None else min(limit, room)

        token_ids = self._eos.union(self._token_ids("stop_token_ids", params.stop_token_ids))
        if params.min_new_tokens and len(token_ids) == self._ready.vocab_size:
            raise RequestError("stop_token_ids", "no token is left to generate before min_new_tokens")
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        strings = tuple(_unicode("stop", stop) for stop in stops if stop)
        if strings and self._tokenizer is None:
            raise RequestError("stop", "there is no tokenizer (--skip-tokenizer-init); use stop_token_ids")
        return Stopping(
            max_new_tokens=limit,
            min_new_tokens=min(params.min_new_tokens, limit),
            token_ids=frozenset() if params.ignore_eos else token_ids,
            strings=strings,
            keep_match=params.no_stop_trim,
        )

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        grammar = self.grammars.read({kind: getattr(params, kind) for kind in KINDS})
        if grammar and self._tokenizer is None:
            raise RequestError(grammar.field, "structured output needs the tokenizer (--skip-tokenizer-init)")
        return grammar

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

    def _query(
        self, num_prompt_tokens: int, stopping: Stopping, start: int | None, num_top: int | None, chosen: Any
    ) -> LogprobQuery:
        if start is None or start == -1 or (start == num_prompt_tokens and stopping.max_new_tokens == 0):
            start = None
        elif start >= num_prompt_tokens:
            raise RequestError("logprob_start_len", f"must be below the prompt's {num_prompt_tokens} tokens")
        if (num_top or 0) > self._ready.vocab_size:
            raise RequestError("top_logprobs_num", f"the vocabulary has only {self._ready.vocab_size} tokens")
        token_ids = self._token_ids("token_ids_logprob", [] if chosen is None else chosen)
        if len(token_ids) > MAX_CHOSEN_TOKENS:
            raise RequestError("token_ids_logprob", f"may name at most {MAX_CHOSEN_TOKENS} tokens")
        return LogprobQuery(start, num_top or 0, tuple(token_ids))


def _as_list(field: str, value: Any) -> list[Any] | tuple[Any, ...]:
    """A list as it is, and an array or a tensor as one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise RequestError(field, f"expected a list of token ids, got `{type(value).__name__}`")
    return value


def _as_ids(field: str, value: Any) -> list[int]:
    """Their range is checked later: a placeholder may lie outside the vocabulary."""
    ids = list(_as_list(field, value))
    if not all(isinstance(token, int | np.integer) for token in ids):
        raise RequestError(field, "token ids must be whole numbers")
    return ids


def _unicode(field: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds a lone surrogate, which is not text") from None
    return text


def _spread(field: str, value: Any, num_prompts: int) -> list[Any]:
    """One value for each prompt."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(field, f"expected one value, or one for each of {num_prompts} prompts; got {len(value)}")
    return value


def _identify(call: Call, num_prompts: int, is_batch: bool) -> tuple[str, list[str], list[str]]:
    """The call's id, and each prompt's id and cache salt."""
    call_id = call.rid if call.rid and isinstance(call.rid, str) else uuid.uuid4().hex
    names = call.rid if isinstance(call.rid, list) else _numbered(call_id, num_prompts, is_batch)
    keys = (_spread(name, getattr(call, name), num_prompts) for name in ("extra_key", "cache_salt"))
    salts = [repr(pair) if any(pair) else "" for pair in zip(*keys, strict=True)]
    return call_id, _spread("rid", names, num_prompts), salts


def _chosen_tokens(value: list[Any] | None, num_prompts: int) -> list[Any]:
    """`_spread` for `token_ids_logprob`, whose one value is itself a list."""
    if value and not isinstance(value[0], int):
        return _spread("token_ids_logprob", value, num_prompts)
    return [value] * num_prompts


def _embed(request: Request, embedded: Embedded) -> Request:
    """`request`, whose prompt holds placeholders, with the vectors that stand in for them."""
    if request.logprobs and request.logprobs.prompt_start is not None:
        raise RequestError("logprob_start_len", "input_embeds has no tokens to score; leave it out")
    values = embedded.values[: len(embedded.values) // embedded.num_tokens * len(request.prompt)]
    return replace(request, embeddings=values, cache_salt=request.cache_salt + embedded.digest)


def _numbered(name: str, count: int, several: bool) -> list[str]:
    return [f"{name}_{i}" for i in range(count)] if several else [name]


def _count_logprobs(request: Request) -> int:
    """The most values that a request can report, which must be few enough to hold and send."""
    if (query := request.logprobs) is None:
        return 0
    num_scored = 0 if query.prompt_start is None else len(request.prompt) - query.prompt_start
    count = (num_scored + request.stopping.max_new_tokens) * (1 + query.num_top + len(query.token_ids))
    if count > MAX_LOGPROBS:
        problem = (
            f"up to {count} logprobs are asked for, and the limit is {MAX_LOGPROBS}; ask for fewer, or fewer tokens"
        )
        raise RequestError("top_logprobs_num" if query.num_top else "token_ids_logprob", problem)
    return count


def _samples(request: Request, count: int) -> list[Request]:
    """`count` requests for one prompt. The first keeps the seed, and the others derive theirs from it."""
    if count == 1:
        return [request]
    samples = []
    for i, rid in enumerate(_numbered(request.rid, count, several=True)):
        digest = hashlib.blake2b(f"{request.sampling.seed}/{i}".encode(), digest_size=8).digest()
        seed = int.from_bytes(digest) % 2**SEED_BITS if i else request.sampling.seed
        bootstrap = request.bootstrap and replace(request.bootstrap, is_first=not i)
        samples.append(replace(request, rid=rid, sampling=replace(request.sampling, seed=seed), bootstrap=bootstrap))
    return samples
