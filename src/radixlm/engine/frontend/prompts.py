"""Turns the prompts of a call (texts, token ids or embeddings, with any files) into checked token ids."""

from __future__ import annotations

import random
from array import array
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from heapq import nlargest
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from radixlm.engine.frontend.input_embeds import check_embeddings, split_embeddings
from radixlm.engine.frontend.media_inputs import MediaInputs
from radixlm.errors import OVERFLOW, RequestError
from radixlm.text.tokenizer import BYTES_PER_CALL, Tokenizer, count_bytes
from radixlm.types import EngineInfo, MediaKind, PlacedMedia

MAX_CHARS_PER_TOKEN = 32  # a longer text is not tokenised just to be found too long
USUAL_BYTES_PER_TOKEN = 4  # a longer text is first counted a part at a time, and only until it proves too long
MAX_COUNTED_BYTES = 8 << 20
PART_CHARS = 1 << 14
TOKENS_PER_CUT = 256  # more than cutting a text in two can add
# A large batch's tokens are estimated from one snippet in each stride of its texts.
SNIPPET_CHARS = 128
STRIDE_CHARS = 32 * SNIPPET_CHARS
MIN_ESTIMATED_CHARS = 1 << 21  # of a batch; a smaller one is soon counted exactly
ESTIMATE_MARGIN = 0.75
MAX_SUSPECTS = 4

Sliced = TypeVar("Sliced", str, "array[int]")


class PromptBatch(NamedTuple):
    """The prompts of a call, as the client gave them."""

    field: str  # "text", "input_ids" or "input_embeds"
    values: list[Any]  # one for each prompt
    is_batch: bool  # they came as a list, even if of one
    add_special_tokens: bool  # to a text: those that the tokenizer adds, such as BOS
    files: Mapping[MediaKind, Any]  # in the form of `image_data` and `video_data`; empty if there are none

    @classmethod
    def of(
        cls, field: str, value: Any, add_special_tokens: bool = True, files: Mapping[MediaKind, Any] | None = None
    ) -> PromptBatch:
        return cls(field, *_split(field, value), add_special_tokens, files or {})

    @classmethod
    def detect(cls, value: Any, add_special_tokens: bool = True) -> PromptBatch:
        """For a field such as OpenAI's `prompt`, which holds a text or token ids, or a list of either."""
        items = value if isinstance(value, list) and value else [value]
        if isinstance(items[0], str) and set(map(type, items)) != {str}:
            raise RequestError("text", "a list must hold only texts, or only token ids")
        return cls.of("text" if isinstance(items[0], str) else "input_ids", value, add_special_tokens)


class TokenizedPrompt(NamedTuple):
    tokens: array[int]  # all inside the vocabulary, and few enough
    media: tuple[PlacedMedia, ...] = ()
    embeddings: bytes | None = None  # used in place of the tokens
    digest: str = ""  # of the embeddings, for the prefix cache's key


class PromptProcessor:
    def __init__(
        self, ready: EngineInfo, tokenizer: Tokenizer | None, media: MediaInputs | None, *, truncates: bool
    ) -> None:
        self._ready = ready
        self._tokenizer = tokenizer
        self._media = media
        self.truncates = truncates
        self.max_tokens = ready.max_prompt_length
        self.keeps_end = False  # of a prompt that is truncated

    def truncating(self, num_tokens: int | None, keeps_end: bool, num_reserved: int = 0) -> PromptProcessor:
        """For a call with `truncate_prompt_tokens`. Its -1 leaves room for `num_reserved` new tokens."""
        if num_tokens is None:
            return self
        if num_tokens == -1:
            num_tokens = self._ready.max_length - num_reserved
        if num_tokens < 1:
            raise RequestError(
                "truncate_prompt_tokens", "leaves no token of the prompt; raise it, or ask for fewer new tokens"
            )
        other = copy(self)
        other.truncates, other.keeps_end, other.max_tokens = True, keeps_end, min(num_tokens, self.max_tokens)
        return other

    def read(self, batch: PromptBatch) -> Iterator[TokenizedPrompt]:
        field = batch.field
        for value, placed in self.expand(batch):
            if field == "input_embeds":
                if self._ready.needs_token_ids:
                    raise RequestError(field, "this model has per-layer embeddings, which need tokens; send input_ids")
                embedded = check_embeddings(value, self._ready.hidden_size)
                tokens = self.check(field, [0] * embedded.num_tokens)
                num_bytes = len(embedded.values) // embedded.num_tokens * len(tokens)
                if self.keeps_end and len(tokens) < embedded.num_tokens:
                    yield TokenizedPrompt(tokens, (), embedded.values[-num_bytes:], f"{embedded.digest}[-{num_bytes}:]")
                else:
                    yield TokenizedPrompt(tokens, (), embedded.values[:num_bytes], embedded.digest)
                continue
            tokens = self.check(field, value)
            if shift := self.keeps_end * (len(value) - len(tokens)):
                placed = tuple(replace(p, runs=tuple((a - shift, b - shift) for a, b in p.runs)) for p in placed)
            if placed and (placed[0].runs[0][0] < 0 or placed[-1].runs[-1][1] > len(tokens)):
                raise self._too_long(field, f"{len(value)} tokens, and truncation may cut only text")
            yield TokenizedPrompt(tokens, placed)

    def expand(self, batch: PromptBatch) -> Iterator[tuple[Any, tuple[PlacedMedia, ...]]]:
        """Each prompt with its text tokenised and its files' positions inserted. Its length is not checked yet."""
        field, inputs, is_batch, add_special_tokens, files = batch
        if not files:
            yield from ((each, ()) for each in (self.encode(inputs, add_special_tokens) if field == "text" else inputs))
            return
        if field == "input_embeds":
            raise RequestError(field, "cannot be given with pictures or video; send text or input_ids")
        assert self._media is not None
        inputs = self.check_texts(inputs) if field == "text" else [_as_ids(field, each) for each in inputs]

        def check_length(num_tokens: int) -> None:
            if num_tokens >= self._ready.max_length:
                raise self._too_long(field, f"at this detail its files alone take at least {num_tokens} tokens")

        for value, items in zip(inputs, self._media.gather(files, len(inputs), is_batch, check_length), strict=True):
            if not items:
                yield next(iter(self.encode([value], add_special_tokens))) if field == "text" else value, ()
                continue
            yield self._media.expand(value, items, add_special_tokens)

    def encode(self, texts: list[str], add_special_tokens: bool) -> Iterable[list[int]]:
        texts = self.check_texts(texts)
        assert self._tokenizer is not None
        for index in self.find_suspects(texts):
            self.check("text", next(self._tokenizer.encode([texts[index]], add_special_tokens=add_special_tokens)))
        return self._tokenizer.encode(texts, add_special_tokens=add_special_tokens)

    def find_suspects(self, *columns: list[str]) -> list[int]:
        """The rows of a large batch that are likeliest to have too many tokens, likeliest first.

        They are checked ahead of the rest, so that their refusal does not wait for all the rows before them.
        """
        if self.truncates or len(columns[0]) < 2 or sum(map(count_bytes, chain(*columns))) <= BYTES_PER_CALL:
            return []
        room = self._ready.max_prompt_length * ESTIMATE_MARGIN
        rows = {index: row for index, row in enumerate(zip(*columns, strict=True)) if sum(map(count_bytes, row)) > room}
        estimates = dict(zip(rows, self._estimate_tokens(list(map("".join, rows.values()))), strict=True))
        return [index for index in nlargest(MAX_SUSPECTS, rows, estimates.__getitem__) if estimates[index] > room]

    def estimate_least_tokens(self, field: str, inputs: list[Any]) -> int:
        """Well under the tokens of a huge batch of texts, found without tokenising it all. For other inputs, 0."""
        if field != "text" or self._tokenizer is None or sum(map(len, inputs)) < MIN_ESTIMATED_CHARS:
            return 0
        return int(ESTIMATE_MARGIN * sum(min(count, self.max_tokens) for count in self._estimate_tokens(inputs)))

    def check_texts(self, texts: list[str]) -> list[str]:
        """`texts`, fit to be tokenised. Under truncation, each is cut a little past the tokens that can be used."""
        if self._tokenizer is None:
            raise RequestError("text", "there is no tokenizer (--skip-tokenizer-init); send input_ids")
        limit = self._ready.max_length * MAX_CHARS_PER_TOKEN
        if not self.truncates and (longest := max(map(len, texts), default=0)) > limit:
            raise self._too_long("text", f"{longest} characters")
        texts = [check_unicode("text", self._keep(text, limit)) for text in texts]
        if self.truncates:
            return [self._keep(text, self._find_overflow(text) or limit) for text in texts]
        long = [text for text in texts if self._is_long(text)]
        for text in [*(long[index] for index in self.find_suspects(long)), *long]:
            if self._find_overflow(text):
                raise self._too_long("text", f"{len(text)} characters")
        return texts

    def check(self, field: str, ids: Any) -> array[int]:
        ids = _as_list(field, ids)
        if len(ids) > self._ready.max_prompt_length and not self.truncates:
            raise self._too_long(field, f"{len(ids)} tokens")
        prompt = check_token_ids(field, ids, self._ready.vocab_size)
        if not prompt:
            raise RequestError(field, "must not be empty")
        return self._keep(prompt, self.max_tokens)

    def _keep(self, items: Sliced, count: int) -> Sliced:
        """The part that truncation keeps."""
        return items if len(items) <= count else items[-count:] if self.keeps_end else items[:count]

    def _is_long(self, text: str) -> bool:
        return count_bytes(text) > max(USUAL_BYTES_PER_TOKEN * self._ready.max_length, PART_CHARS)

    def _find_overflow(self, text: str) -> int | None:
        """How much of a long text, from the side that is kept, is certain to pass the context, if that is found."""
        assert self._tokenizer is not None
        room = self._ready.max_length
        for start in range(0, len(text), PART_CHARS) if self._is_long(text) else ():
            first = max(len(text) - start - PART_CHARS, 0) if self.keeps_end else start
            (ids,) = self._tokenizer.encode([text[first : first + PART_CHARS]])
            room -= len(ids) - TOKENS_PER_CUT
            if room < 0:
                return start + PART_CHARS
        return None

    def _estimate_tokens(self, texts: list[str]) -> list[float]:
        assert self._tokenizer is not None
        rng = random.Random(0)  # evenly spaced snippets could fall in step with a text that repeats

        def sample(text: str) -> str:
            strides = (text[at : at + STRIDE_CHARS] for at in range(0, len(text), STRIDE_CHARS))
            starts = ((stride, rng.randint(0, max(len(stride) - SNIPPET_CHARS, 0))) for stride in strides)
            return "".join(stride[start : start + SNIPPET_CHARS] for stride, start in starts)

        samples = [check_unicode("text", sample(text)) for text in texts]
        counts = map(len, self._tokenizer.encode(samples, add_special_tokens=False))
        return [count * len(text) / (len(part) or 1) for count, text, part in zip(counts, texts, samples, strict=True)]

    def _too_long(self, field: str, size: str) -> RequestError:
        # Agents shorten their history when they see these words. Claude Code also reads "N tokens > M".
        limit = self.max_tokens
        problem = f"the prompt is too long: {size} > {limit} tokens; this model's maximum context length is {limit + 1}"
        return RequestError(field, f"{problem} tokens, with the reply ({OVERFLOW})")


def _split(field: str, value: Any) -> tuple[list[Any], bool]:
    """The prompts in a field, and whether they came as a batch."""
    if value is None:
        raise RequestError("text", "give either text or input_ids")
    if field == "input_embeds":
        return split_embeddings(value)
    if isinstance(value, str) and field == "text":
        return [value], False
    value = _as_list(field, value)
    if not value:
        raise RequestError(field, "must not be empty")
    if field == "input_ids" and np.isscalar(value[0]):
        return [value], False
    return list(value), True


def check_token_ids(field: str, ids: Any, vocab_size: int) -> array[int]:
    """`ids`, if all are inside the vocabulary. No Python runs per id."""
    problem = f"token ids must be whole numbers from 0 to {vocab_size - 1}, the model's vocabulary"
    ids = _as_list(field, ids)
    try:
        unsigned = array("I", ids)  # refuses negative ids, and fills far faster than a signed array
    except (TypeError, OverflowError):
        raise RequestError(field, problem) from None
    if unsigned:
        view = np.frombuffer(unsigned, np.uintc)
        if view.max() >= vocab_size or (view.min() <= 1 and bool in map(type, ids)):
            raise RequestError(field, problem)
    return array("i", unsigned.tobytes())


def check_countable(field: str, text: str) -> None:
    """For a text that is tokenised whole, however far past the context it runs."""
    if count_bytes(text) > MAX_COUNTED_BYTES:
        problem = f"the prompt is too long to count: a text may have {MAX_COUNTED_BYTES >> 20} MiB in UTF-8; split it"
        raise RequestError(field, problem)


def check_unicode(field: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds a lone surrogate, which is not text") from None
    return text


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
