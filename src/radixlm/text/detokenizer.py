"""Incremental detokenisation, and the matching of stop strings.

Streamed and whole replies both come from here. The text is a function of the tokens alone: no piece of it ends inside
a character, or inside what may become a stop string.
"""

from __future__ import annotations

import codecs
import re
from typing import TYPE_CHECKING

from radixlm.text.stop_patterns import StopPatterns

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from radixlm.types import Request

REPLACEMENT = "\ufffd"  # what a decoder writes for bytes that are not, or not yet, a character

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's fallback
# A byte-level vocabulary spells a printable byte as its Latin-1 character, and the others, in order, from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = dict(enumerate(_UNPRINTABLE, 0x100))
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TokenTexts(dict[int, str]):
    """The text that each token adds in the middle of a document, decoded on first use.

    SentencePiece decoders drop the space that begins a document, so tokens are decoded behind an anchor.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor, skip_special_tokens))

    def __missing__(self, token_id: int) -> str:
        """Ids beyond the tokenizer's vocabulary add no text."""
        text: str = self._tokenizer.decode([*self._anchor, token_id], self._skip_special_tokens)
        piece = self[token_id] = text[self._anchor_length :]
        return piece

    def as_bytes(self, token_id: int) -> bytes:
        """The same in UTF-8, which is exact even for a part of a character."""
        piece = self[token_id]
        if REPLACEMENT in piece:
            name = self._tokenizer.id_to_token(token_id) or ""
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            spelled = name.translate(_BYTE_OF_LETTER).encode("latin-1", "ignore")
            if spelled.decode(errors="replace") == piece:  # or the token holds U+FFFD itself
                return spelled
        return piece.encode()


class TextStream:
    """One request's text. It holds back at most three bytes, and less than its longest stop string."""

    def __init__(
        self, pieces: TokenTexts, stops: tuple[str, ...], keep_match: bool, patterns: tuple[str, ...] = ()
    ) -> None:
        self.patterns = StopPatterns(patterns) if patterns else None
        self.matched: str | None = None
        self._pieces = pieces
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._keep_match = keep_match
        self._decoder = _Utf8Decoder("replace")
        self.is_partial = False  # the decoder holds the first bytes of a character
        self._held = ""  # text that may be the start of a stop string

    def push(self, token_id: int) -> str:
        """Take one token; return the text that is now safe to send. Not to be called once `matched` is set."""
        text = self._pieces[token_id]
        if self.is_partial or REPLACEMENT in text:
            text = self._decoder.decode(self._pieces.as_bytes(token_id))
            self.is_partial = bool(self._decoder.getstate()[0])
        safe = self._scan(text) if self._stops else text
        if self.patterns and text and self.matched is None and (pattern := self.patterns.search(text)):
            self.matched = pattern
            return safe + self._held
        return safe

    def close(self) -> str:
        """Return whatever was held back."""
        held, self._held = self._held, ""
        return held + self._decoder.decode(b"", final=True) if self.matched is None else ""

    def _scan(self, text: str) -> str:
        """Cut at the stop string that is complete first, or hold back the longest ending that could grow into one."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        text = self._held + text
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(found)
            self.matched = text[start:end]
            return text[: end if self._keep_match else start]
        cut = next((at for at, char in enumerate(text) if char in self._initials and self._may_stop(text[at:])), None)
        self._held = "" if cut is None else text[cut:]
        return text[:cut]

    def _may_stop(self, beginning: str) -> bool:
        return any(stop.startswith(beginning) for stop in self._stops)


class Detokenizer:
    """Opens a `TextStream` for each request. The streams share their decoded pieces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._pieces = {skip: TokenTexts(tokenizer, skip_special_tokens=skip) for skip in (False, True)}

    def open_unfiltered(self) -> TextStream:
        """With special tokens, and without stop strings."""
        return TextStream(self._pieces[False], (), keep_match=False)

    def open(self, request: Request) -> TextStream:
        stopping, pieces = request.stopping, self._pieces[request.skip_special_tokens]
        return TextStream(pieces, stopping.strings, stopping.keep_match, stopping.patterns)
