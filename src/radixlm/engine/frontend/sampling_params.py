"""Turns a call's sampling parameters into a request's: how to sample, when to stop, and what to match and report."""

from __future__ import annotations

import hashlib
import json
import random
from array import array
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.engine.frontend.inputs import SamplingParams, parse
from radixlm.engine.frontend.prompts import check_token_ids, check_unicode
from radixlm.errors import RequestError, StartupError
from radixlm.grammar.builder import KINDS, GrammarBuilder
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import Grammar, LogprobQuery, Ready, Sampling, Stopping

GREEDY_BELOW = 1e-6
MIN_TOP_P = 1e-9  # keeps only the best token, as any smaller value would, and is not zero in float32
SEED_BITS = 63
MAX_CHOSEN_TOKENS = 1024  # in `token_ids_logprob`


def preferred_params(args: ServerArgs) -> dict[str, Any]:
    preferred: dict[str, Any] = json.loads(args.preferred_sampling_params or "{}")
    try:
        parse(preferred, SamplingParams)
    except RequestError as error:
        raise StartupError(f"--preferred-sampling-params has a bad {error}") from None
    return preferred


class Params:
    def __init__(self, args: ServerArgs, ready: Ready, tokenizer: Tokenizer | None) -> None:
        self._args = args
        self._ready = ready
        self._tokenizer = tokenizer
        self._preferred = preferred_params(args)
        self._seeds = random.Random(args.random_seed)
        eos = (*ready.eos_token_ids, tokenizer.eos_token_id if tokenizer else None)
        self._eos = frozenset(token for token in eos if token is not None and 0 <= token < ready.vocab_size)
        added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        self.grammars = GrammarBuilder(args, {token.content: index for index, token in added.items()}, self._eos)

    def merge(self, given: dict[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
        """The caller's, over the operator's preferred ones, over a protocol's `defaults`."""
        merged = {**defaults, **self._preferred}
        merged |= {name: value for name, value in given.items() if value is not None or name == "max_new_tokens"}
        params = parse(merged, SamplingParams)
        return replace(params, max_new_tokens=None) if merged.get("max_new_tokens", 0) is None else params

    def sampling(self, params: SamplingParams) -> Sampling:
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

    def stopping(self, params: SamplingParams, num_prompt_tokens: int, *, explicit: bool) -> Stopping:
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
        strings = tuple(check_unicode("stop", stop) for stop in stops if stop)
        if strings and self._tokenizer is None:
            raise RequestError("stop", "there is no tokenizer (--skip-tokenizer-init); use stop_token_ids")
        return Stopping(
            max_new_tokens=limit,
            min_new_tokens=min(params.min_new_tokens, limit),
            token_ids=frozenset() if params.ignore_eos else token_ids,
            strings=strings,
            keep_match=params.no_stop_trim,
        )

    def grammar(self, params: SamplingParams) -> Grammar | None:
        grammar = self.grammars.read({kind: getattr(params, kind) for kind in KINDS})
        if grammar and self._tokenizer is None:
            raise RequestError(grammar.field, "structured output needs the tokenizer (--skip-tokenizer-init)")
        return grammar

    def query(
        self, num_prompt_tokens: int, stopping: Stopping, start: int | None, num_top: int | None, chosen: Any
    ) -> LogprobQuery:
        if start is None or start == -1 or (start == num_prompt_tokens and stopping.max_new_tokens == 0):
            start = None
        elif start >= num_prompt_tokens:
            raise RequestError("logprob_start_len", f"must be below the prompt's {num_prompt_tokens} tokens")
        if (num_top or 0) > self._ready.vocab_size:
            raise RequestError("top_logprobs_num", f"the vocabulary has only {self._ready.vocab_size} tokens")
        if isinstance(chosen, list) and len(chosen) > MAX_CHOSEN_TOKENS:
            raise RequestError("token_ids_logprob", f"may name at most {MAX_CHOSEN_TOKENS} tokens")
        token_ids = self._token_ids("token_ids_logprob", [] if chosen is None else chosen)
        return LogprobQuery(start, num_top or 0, tuple(token_ids))

    def _token_ids(self, field: str, ids: Any) -> array[int]:
        return check_token_ids(field, ids, self._ready.vocab_size)


def reseed(sampling: Sampling, sample: int) -> Sampling:
    """For one of a prompt's samples. The first keeps the seed, and the others derive theirs from it."""
    digest = hashlib.blake2b(f"{sampling.seed}/{sample}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest) % 2**SEED_BITS) if sample else sampling
