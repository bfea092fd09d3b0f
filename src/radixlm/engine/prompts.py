"""Turns what a call gives as its prompts (texts, ids or vectors, and files) into token ids that the model can take."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from radixlm.engine.attachments import Attachments
from radixlm.engine.call import Call
from radixlm.engine.embeddings import check_embeddings, split_embeddings
from radixlm.errors import RequestError
from radixlm.text.tokenizer import CHARS_PER_CALL, Tokenizer
from radixlm.types import Placed, Ready

MAX_CHARS_PER_TOKEN = 32  # a longer text is not tokenised just to be found too long
USUAL_CHARS_PER_TOKEN = 4  # a longer text is first counted a part at a time, and only until it proves too long
PART_CHARS = 1 << 14
TOKENS_PER_CUT = 256  # more than cutting a text in two can add


class Prompt(NamedTuple):
    tokens: array[int]  # all inside the vocabulary, and few enough
    media: tuple[Placed, ...] = ()
    embeddings: bytes | None = None  # that stand in for the tokens
    digest: str = ""  # of those, for the prefix cache's key


class Prompts:
    def __init__(
        self, ready: Ready, tokenizer: Tokenizer | None, attachments: Attachments | None, *, truncates: bool
    ) -> None:
        self._ready = ready
        self._tokenizer = tokenizer
        self._attachments = attachments
        self._truncates = truncates

    def read(self, call: Call, field: str, inputs: list[Any], is_batch: bool) -> Iterator[Prompt]:
        """`inputs` come from `split_prompts`."""
        for value, placed in self.expand(call, field, inputs, is_batch):
            if field == "input_embeds":
                embedded = check_embeddings(value, self._ready.hidden_size)
                tokens = self.check(field, [0] * embedded.num_tokens)
                num_bytes = len(embedded.values) // embedded.num_tokens * len(tokens)
                yield Prompt(tokens, (), embedded.values[:num_bytes], embedded.digest)
                continue
            tokens = self.check(field, value)
            if placed and placed[-1].runs[-1][1] > len(tokens):  # truncation may cut only text
                raise self._too_long(field, f"{len(value)} tokens")
            yield Prompt(tokens, placed)

    def expand(
        self, call: Call, field: str, inputs: list[Any], is_batch: bool
    ) -> Iterator[tuple[Any, tuple[Placed, ...]]]:
        """Each prompt with its text tokenised, and with its files in it."""
        add_special_tokens = call.add_special_tokens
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

    def encode(self, texts: list[str], add_special_tokens: bool) -> Iterable[list[int]]:
        texts = self.check_texts(texts)
        assert self._tokenizer is not None
        if (suspect := self.find_suspect(list(map(len, texts)))) is not None:
            self.check("text", next(self._tokenizer.encode([texts[suspect]], add_special_tokens=add_special_tokens)))
        return self._tokenizer.encode(texts, add_special_tokens=add_special_tokens)

    def find_suspect(self, lengths: list[int]) -> int | None:
        """Which text of a large batch to check first, so that its refusal does not wait for all the others."""
        if self._truncates or len(lengths) < 2 or sum(lengths) <= CHARS_PER_CALL:
            return None
        return lengths.index(max(lengths))

    def check_texts(self, texts: list[str]) -> list[str]:
        """`texts`, fit to be tokenised."""
        if self._tokenizer is None:
            raise RequestError("text", "there is no tokenizer (--skip-tokenizer-init); send input_ids")
        limit = self._ready.max_length * MAX_CHARS_PER_TOKEN
        for text in () if self._truncates else texts:
            if len(text) > limit or self._overflows(text):
                raise self._too_long("text", f"{len(text)} characters")
        return [check_unicode("text", text[:limit]) for text in texts]

    def check(self, field: str, ids: Any) -> array[int]:
        ids = _as_list(field, ids)
        if len(ids) > self._ready.max_prompt_length and not self._truncates:
            raise self._too_long(field, f"{len(ids)} tokens")
        prompt = check_token_ids(field, ids, self._ready.vocab_size)
        if not prompt:
            raise RequestError(field, "must not be empty")
        del prompt[self._ready.max_prompt_length :]
        return prompt

    def _overflows(self, text: str) -> bool:
        """True only if it is certain."""
        assert self._tokenizer is not None
        room = self._ready.max_length
        if len(text) <= max(USUAL_CHARS_PER_TOKEN * room, PART_CHARS):
            return False
        for start in range(0, len(text), PART_CHARS):
            (ids,) = self._tokenizer.encode([check_unicode("text", text[start : start + PART_CHARS])])
            room -= len(ids) - TOKENS_PER_CUT
            if room < 0:
                return True
        return False

    def _too_long(self, field: str, size: str) -> RequestError:
        # Clients recognise an overflow by these words.
        problem = f"the prompt is too long ({size}): it must be under {self._ready.max_prompt_length + 1} tokens"
        return RequestError(field, f"{problem} (context_length_exceeded)")


def split_prompts(field: str, value: Any) -> tuple[list[Any], bool]:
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
