"""Turns generated tokens into text, one at a time, and finds stop strings.

Streamed and whole replies both come from here. The text is a function of the tokens alone: no piece of it ends inside
a character, or inside what may become a stop string.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from radixlm.types import Request

REPLACEMENT = "\ufffd"  # what a decoder writes for bytes that are not, or not yet, a character
MAX_PARTIAL_BYTES = 3  # of an unfinished UTF-8 character, which therefore lies within this many tokens


class Pieces(dict[int, str]):
    """The text that each token adds in the middle of a document, decoded on first use.

    SentencePiece decoders drop the space that begins a document, so tokens are decoded behind an anchor.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor, skip_special_tokens))

    def __missing__(self, token_id: int) -> str:
        piece = self[token_id] = self.decode([token_id])
        return piece

    def decode(self, token_ids: list[int]) -> str:
        """The text that a run of tokens adds. Ids beyond the tokenizer's vocabulary add none."""
        text: str = self._tokenizer.decode(self._anchor + token_ids, self._skip_special_tokens)
        return text[self._anchor_length :]


class TextStream:
    """One request's text."""

    def __init__(self, pieces: Pieces, stops: tuple[str, ...], keep_match: bool) -> None:
        self.matched: str | None = None
        self._pieces = pieces
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._keep_match = keep_match
        self._partial: list[int] = []  # tokens whose bytes end inside a character
        self._held = ""  # text that may be the start of a stop string

    def push(self, token_id: int) -> str:
        """Take one token; return the text that is now safe to send. Not to be called once `matched` is set."""
        text = self._pieces[token_id]
        if self._partial or text.endswith(REPLACEMENT):
            text = self._complete(token_id)
        return self._scan(text) if self._stops else text

    def close(self) -> str:
        """Return whatever was held back."""
        if self.matched is not None:
            return ""
        text = self._held + (self._pieces.decode(self._partial) if self._partial else "")
        self._held, self._partial = "", []
        return text

    def _complete(self, token_id: int) -> str:
        """Add a token to an unfinished character."""
        self._partial.append(token_id)
        text = self._pieces.decode(self._partial)
        if not text.endswith(REPLACEMENT):
            self._partial = []
            return text
        # Let go of the older tokens where that splits no character, or a run of invalid bytes would pile up.
        older, newer = self._partial[:-MAX_PARTIAL_BYTES], self._partial[-MAX_PARTIAL_BYTES:]
        if older and (settled := self._pieces.decode(older)) + self._pieces.decode(newer) == text:
            self._partial = newer
            return settled
        return ""

    def _scan(self, text: str) -> str:
        """Cut at the earliest stop string, or hold back the longest ending that could grow into one."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        text = self._held + text
        if found := [stop for stop in self._stops if stop in text]:
            self.matched = min(found, key=text.index)
            return text[: text.index(self.matched) + (len(self.matched) if self._keep_match else 0)]
        cut = min(_overlap_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


class Detokenizer:
    """Opens a `TextStream` for each request. The streams share their decoded pieces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._pieces = {skip: Pieces(tokenizer, skip_special_tokens=skip) for skip in (False, True)}

    def open(self, request: Request) -> TextStream:
        stopping = request.stopping
        return TextStream(self._pieces[request.skip_special_tokens], stopping.strings, stopping.keep_match)


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; the length of `text` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
