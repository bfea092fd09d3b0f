"""Builds llguidance's token trie from the model's tokenizer."""

from __future__ import annotations

import json
import re
import threading
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llguidance import LLTokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer

UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
# Matches a Lark string, comment, regex or <token name>. The first three are matched so that their contents are skipped.
LARK_PARTS = re.compile(r'"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/|<[^<>\s]+>')

# A repeated class of plain characters with a range of letters, which a large part of any vocabulary matches.
LETTER_RUN = re.compile(r"\[(?=[^\]]*a-z)[\w ,.'-]{3,40}\](?=[*+{])", re.ASCII)
RUN_LENGTHS = ("{1,4}", "{1,8}", "{1,16}", "+")
MAX_SLICED = 6  # never evicted; with a large vocabulary each takes 40 MB, and pauses the process for 0.25 s


class Vocabulary:
    """llguidance tokenizes forced text, and fails unless the tokens decode to exactly that text.

    So its copy of the tokenizer has no Unicode normalization. Special tokens are renamed with a NUL in them, so that
    no ordinary text is tokenized as one.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        """This takes most of a second for a large vocabulary."""
        description = json.loads(tokenizer.to_str())
        description["normalizer"] = _without_unicode_forms(description["normalizer"])
        description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < size]
        self._references: dict[str, str] = {}
        names = {}
        for token in description["added_tokens"]:
            if token["special"] or token["content"][0] + token["content"][-1] == "<>":  # llguidance's own rule
                self._references[token["content"]] = f"<[{token['id']}]>"
                names[token["content"]] = token["content"] = f"<\0{token['id']}>"
        _rename(description["model"], names)
        self.trie = LLTokenizer(json.dumps(description), size, list(eos_token_ids))
        self._sliced: dict[str, LLTokenizer] = {}
        self._slicing = threading.Lock()

    def choose_trie(self, lark: str) -> LLTokenizer:
        """A trie that gives the same masks as `self.trie`, but faster if `lark` repeats a class such as `[a-z ]+`.

        A slice is the precomputed set of tokens that match a regex. llguidance allows a whole slice at once where the
        grammar permits, and tests other tokens one by one. Its default slices only help with unconstrained strings.
        """
        runs = Counter(LETTER_RUN.findall(lark)).most_common(1)
        if not runs:
            return self.trie
        letters = runs[0][0]
        with self._slicing:
            if letters not in self._sliced and len(self._sliced) < MAX_SLICED:
                slices = [*(letters + length for length in RUN_LENGTHS), *LLTokenizer.general_slices()]
                try:
                    self._sliced[letters] = self.trie.with_slices(slices)
                except (ValueError, RuntimeError):  # it only looked like a class
                    return self.trie
            return self._sliced.get(letters, self.trie)

    def number_tokens(self, lark: str) -> str:
        """`lark`, with ids in place of the special tokens' names."""
        return LARK_PARTS.sub(lambda part: self._references.get(part[0], part[0]), lark)


def _rename(model: dict[str, Any], names: dict[str, str]) -> None:
    """An added token may be in the model's own vocabulary too, and keeps its id only if it has the same name there."""
    if isinstance(model["vocab"], list):  # Unigram's, with scores
        model["vocab"] = [[names.get(name, name), score] for name, score in model["vocab"]]
    elif renamed := names.keys() & model["vocab"].keys():
        model["vocab"] |= {names[name]: model["vocab"].pop(name) for name in renamed}
        model["merges"] = [pair for pair in model.get("merges", ()) if renamed.isdisjoint((*pair, "".join(pair)))]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]


def _without_unicode_forms(normalizer: dict[str, Any] | None) -> dict[str, Any] | None:
    if normalizer and normalizer["type"] == "Sequence":
        return normalizer | {"normalizers": list(filter(None, map(_without_unicode_forms, normalizer["normalizers"])))}
    return None if normalizer and normalizer["type"] in UNICODE_FORMS else normalizer
