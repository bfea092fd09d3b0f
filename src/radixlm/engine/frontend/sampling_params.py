"""The sampling parameters that clients send, and their conversion to the scheduler's `Sampling` and `Stopping`.

A field added to `SamplingParams` is accepted by every route and by `Engine`, and appears in /openapi.json.
"""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.config.logit_processors import KEPT_TOKENS, parse_processors
from radixlm.engine.frontend.prompts import check_token_ids, check_unicode
from radixlm.engine.frontend.unsupported_fields import GENERATION, refuse_unsupported
from radixlm.engine.frontend.validation import Count, parse, renaming_errors
from radixlm.errors import RequestError, StartupError
from radixlm.grammar.builder import KINDS, GrammarBuilder
from radixlm.text.parsers import ReplySpec, ReplyStart
from radixlm.text.stop_patterns import compile_patterns
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import EngineInfo, Grammar, ReasoningLimit, Sampling, Stopping

GREEDY_BELOW = 1e-6
MIN_TOP_P = 1e-9  # keeps only the best token, as any smaller value would, and is not zero in float32
SEED_BITS = 63
MAX_BAD_TOKENS = 8192  # of all of a request's bad words, which are compared with its output at every step
MAX_ARGUMENT_BYTES = 1 << 14  # of one logit processor

# The names that OpenAI, Anthropic, vLLM and llama.cpp have for our parameters.
ALIASES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "stop_sequences": "stop",
    "include_stop_str_in_output": "no_stop_trim",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "ebnf",
    "grammar": "ebnf",
    **dict.fromkeys(
        ("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
        "max_thinking_tokens",
    ),
}

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=256)]
BadWord = Annotated[str, Meta(pattern=r"\S", max_length=256)]
# The largest bias, divided by the smallest temperature and repetition penalty, is still finite in float32.
Bias = Annotated[float, Meta(ge=-1e20, le=1e20)]


class Constraint(NamedTuple):
    """A request for structured output."""

    field: str  # as the client named it
    kind: str  # one of `KINDS`
    value: str | dict[str, Any]


class SamplingParams(Struct, frozen=True, forbid_unknown_fields=True):
    max_new_tokens: Count | None = 128  # None fills the context
    min_new_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=1024)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=2)] = 1.0
    logit_bias: Annotated[dict[int | str, Bias], Meta(max_length=4096)] = {}
    bad_words: Annotated[tuple[BadWord, ...], Meta(max_length=1024)] = ()
    max_thinking_tokens: Annotated[int, Meta(ge=-1)] = -1
    close_thinking_loops: bool = False
    sampling_seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = ""
    stop_regex: Stop | Annotated[list[Stop], Meta(max_length=16)] = ""
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as in transformers, it means nothing to a fast tokenizer
    stream_interval: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    custom_params: dict[str, Any] = {}  # by a logit processor's name, its arguments; and `KEPT_TOKENS`
    # Not sent by clients. It maps each parameter that the client set to the name under which it did.
    given_as: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.top_k == 0:
            raise RequestError("top_k", "must be at least 1, or -1 to keep every token")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], given_as: dict[str, str] | None = None) -> Self:
        """A null means the default, except that `max_new_tokens: null` fills the context."""
        refuse_unsupported(values, cls.__struct_fields__, GENERATION)
        values = {
            name: value for name, value in values.items() if name in cls.__struct_fields__ or name not in GENERATION
        }
        if given_as is None:
            given_as = {name: name for name, value in values.items() if value is not None or name == "max_new_tokens"}
        with renaming_errors(given_as):
            params = parse(values | {"given_as": given_as}, cls)
        return replace(params, max_new_tokens=None) if values.get("max_new_tokens", 0) is None else params

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def wants_kept_tokens(self) -> bool:
        return bool(self.custom_params.get(KEPT_TOKENS))

    @property
    def constraint(self) -> Constraint | None:
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        return only_constraint([Constraint(self.given_as.get(kind, kind), kind, getattr(self, kind)) for kind in kinds])

    def with_lenient_limit(self) -> Self:
        """Its token limit is lowered to the room that is left, as a default one is, instead of being refused."""
        return replace(self, given_as={ours: name for ours, name in self.given_as.items() if ours != "max_new_tokens"})

    def with_constraint(self, constraint: Constraint) -> Self:
        """Replaces any constraint that these parameters have."""
        values = dict.fromkeys(KINDS) | {constraint.kind: constraint.value}
        return replace(self, **values, given_as=self.given_as | {constraint.kind: constraint.field})


def only_constraint(constraints: list[Constraint]) -> Constraint | None:
    if len(constraints) > 1:
        raise RequestError(constraints[1].field, f"cannot be given together with {constraints[0].field}; choose one")
    return constraints[0] if constraints else None


def preferred_params(args: ServerArgs) -> dict[str, Any]:
    preferred: dict[str, Any] = json.loads(args.preferred_sampling_params or "{}")
    try:
        SamplingParams.from_dict(preferred)
    except RequestError as error:
        raise StartupError(f"--preferred-sampling-params has a bad {error}") from None
    return preferred


class SamplingResolver:
    """Applies the server's defaults to `SamplingParams`, and checks them against the model's vocabulary and context."""

    def __init__(self, args: ServerArgs, ready: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self._args = args
        self._ready = ready
        self._tokenizer = tokenizer
        self._preferred = preferred_params(args)
        self._tokenize_bad_words = lru_cache(8)(self._find_bad_sequences)  # a batch repeats them
        self._processors = list(parse_processors(args.logit_processors))
        self._seeds = random.Random(args.random_seed)
        eos = (*ready.eos_token_ids, tokenizer.eos_token_id if tokenizer else None)
        self._eos = frozenset(token for token in eos if token is not None and 0 <= token < ready.vocab_size)
        added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        self.grammars = GrammarBuilder(args, {token.content: index for index, token in added.items()}, self._eos)

    def with_defaults(self, params: SamplingParams, **route_defaults: Any) -> SamplingParams:
        """What the client did not set comes from --preferred-sampling-params, or else from `route_defaults`."""
        defaults = {**route_defaults, **self._preferred}
        unset = SamplingParams.from_dict({name: defaults[name] for name in defaults.keys() - params.given_as.keys()})
        return replace(params, **{name: getattr(unset, name) for name in unset.given_as})

    def sampling(self, params: SamplingParams) -> Sampling:
        try:
            bias = {int(token): value for token, value in params.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias", "keys must be token ids") from None
        check_token_ids("logit_bias", list(bias), self._ready.vocab_size)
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
            bad_words=self._tokenize_bad_words(params.bad_words) if params.bad_words else (),
            processors=self._choose_processors(params.custom_params) if params.custom_params else (),
        )

    def _choose_processors(self, custom_params: dict[str, Any]) -> tuple[tuple[str, bytes], ...]:
        """In the order in which they were registered."""
        chosen = {name: value for name, value in custom_params.items() if name != KEPT_TOKENS and value is not None}
        if unknown := chosen.keys() - self._processors:
            advice = f"choose from {', '.join(self._processors)}" if self._processors else "see --logit-processors"
            raise RequestError("custom_params", f"no logit processor is called {min(unknown)[:100]!r}; {advice}")
        try:
            encoded = tuple((name, json.dumps(chosen[name]).encode()) for name in self._processors if name in chosen)
        except (TypeError, ValueError, RecursionError):
            raise RequestError("custom_params", "may hold only what JSON can") from None
        for name, arguments in encoded:
            if not isinstance(chosen[name], dict) or len(arguments) > MAX_ARGUMENT_BYTES:
                raise RequestError("custom_params", f"{name} needs an object of arguments, of at most 16 KiB as JSON")
        return encoded

    def _find_bad_sequences(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """The tokens of each word, with and without a space before it."""
        texts = [space + check_unicode("bad_words", word).lstrip() for word in words for space in ("", " ")]
        encoded = self._require_tokenizer("bad_words").encode(texts, add_special_tokens=False)
        sequences = {tuple(ids) for ids in encoded if ids and max(ids) < self._ready.vocab_size}
        if sum(map(len, sequences)) > MAX_BAD_TOKENS:
            raise RequestError("bad_words", f"may have {MAX_BAD_TOKENS // 2} tokens in all; send fewer")
        return tuple(sorted(sequences))

    def reasoning(
        self, params: SamplingParams, prompt: Sequence[int], stopping: Stopping, spec: ReplySpec | None
    ) -> ReasoningLimit | None:
        """A chat has a `spec`. For any other prompt, its markers tell whether it leaves the reasoning open."""
        budget, room = params.max_thinking_tokens, stopping.max_new_tokens
        if not room or (budget < 0 and not params.close_thinking_loops):
            return None
        tokenizer = self._require_tokenizer("close_thinking_loops" if budget < 0 else "max_thinking_tokens")
        if spec is None:
            text, format = tokenizer.decode(prompt, skip_special_tokens=False), tokenizer.chat.format
            is_open = ReplyStart.after(text, format, text) is ReplyStart.REASONING
            spec = ReplySpec(format, ReplyStart.REASONING if is_open else ReplyStart.after(text, format))
        if not (markers := spec.reasoning_blocks):
            return None
        closings = tokenizer.encode([closing for _, closing in markers], add_special_tokens=False)
        blocks = tuple((opener, tuple(ids)) for (opener, _), ids in zip(markers, closings, strict=True))
        if max(max(ids) for _, ids in blocks) >= self._ready.vocab_size:
            raise RequestError(
                "max_thinking_tokens", "the token that closes reasoning is not in the model's vocabulary"
            )
        if budget + len(blocks[0][1]) >= room:  # no answer could follow
            budget = min(budget, room * 3 // 4)
        return ReasoningLimit(room if budget < 0 else budget, params.close_thinking_loops, blocks, spec.reasoning_ends)

    def _require_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(field, "needs the tokenizer; start without --skip-tokenizer-init")
        return self._tokenizer

    def stopping(self, params: SamplingParams, num_prompt_tokens: int) -> Stopping:
        """A token limit that the client set must fit the context. A default one is lowered to the room that is left."""
        limit, context, vocab_size = params.max_new_tokens, self._ready.context_length, self._ready.vocab_size
        if limit is not None and params.min_new_tokens > limit:
            raise RequestError("min_new_tokens", f"must not exceed the limit of {limit} new tokens")
        must_fit = "max_new_tokens" in params.given_as and not self._args.allow_auto_truncate
        if must_fit and limit is not None and num_prompt_tokens + limit > context:
            problem = f"{num_prompt_tokens} prompt tokens and {limit} new ones do not fit the context of {context}"
            raise RequestError("max_new_tokens", f"{problem} (context_length_exceeded)")
        room = self._ready.max_length - num_prompt_tokens
        limit = room if limit is None else min(limit, room)

        token_ids = self._eos.union(check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size))
        if params.min_new_tokens and len(token_ids) == vocab_size:
            raise RequestError("stop_token_ids", "no token is left to generate before min_new_tokens")
        strings = tuple(check_unicode("stop", stop) for stop in params.stop_strings if stop)
        patterns = _check_patterns(params.stop_regex) if params.stop_regex else ()
        if (strings or patterns) and self._tokenizer is None:
            field = "stop" if strings else "stop_regex"
            raise RequestError(field, "there is no tokenizer (--skip-tokenizer-init); use stop_token_ids")
        return Stopping(
            max_new_tokens=limit,
            min_new_tokens=min(params.min_new_tokens, limit),
            token_ids=frozenset() if params.ignore_eos else token_ids,
            strings=strings,
            keep_match=params.no_stop_trim,
            patterns=patterns,
        )

    def grammar(self, params: SamplingParams) -> Grammar | None:
        if (constraint := params.constraint) is None:
            return None
        grammar = self.grammars.read(constraint.kind, constraint.value)
        self._require_tokenizer(constraint.kind)
        return replace(grammar, field=constraint.field)  # named if it fails to compile later


def _check_patterns(given: str | list[str]) -> tuple[str, ...]:
    patterns = tuple(
        check_unicode("stop_regex", each) for each in ([given] if isinstance(given, str) else given) if each
    )
    try:
        compile_patterns(patterns)
    except ValueError as error:
        raise RequestError("stop_regex", str(error)) from None
    return patterns


def reseed(sampling: Sampling, sample: int) -> Sampling:
    """For one of a prompt's `n` samples. The first keeps the seed, and the others derive theirs from it."""
    digest = hashlib.blake2b(f"{sampling.seed}/{sample}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest) % 2**SEED_BITS) if sample else sampling
