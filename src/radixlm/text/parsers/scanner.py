"""A scanner over text that is still arriving, so that a streaming parser can be written as straight-line code.

Each method is a generator that yields whenever its answer depends on text that has not come yet, so no result depends
on how the text was chunked. Nothing is read twice, except for a lookahead of one marker.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar, cast

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

MAX_SPACE = 256  # characters of whitespace in and before a literal, which bounds the look ahead
END = "\uffff"  # stands for the end of the text in a literal


class Mismatch(Exception):
    """Text that began like a tool call turned out not to be one."""


def compact(literal: str) -> str:
    return "".join(literal.split())


class Scanner:
    def __init__(self) -> None:
        self.is_complete = False  # the text has ended, and by the model's own choice
        self._text = ""
        self._at = 0
        self._num_dropped = 0
        self._has_ended = False
        self._record: list[str] | None = None

    @classmethod
    def read_whole(cls, text: str, read: Callable[["Scanner"], Reading[T]]) -> T:
        """What `read` makes of a text, of which it must leave nothing over."""
        scanner = cls()
        scanner.add(text, is_last=True, is_complete=True)
        try:
            next(read(scanner))
        except StopIteration as stop:  # at once, since it never has to wait
            if not text[scanner.position :].strip():
                return cast(T, stop.value)
        raise Mismatch

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._num_dropped + self._at

    def add(self, text: str, *, is_last: bool, is_complete: bool = False) -> None:
        self._num_dropped += self._at
        self._text, self._at = self._text[self._at :] + text, 0
        self._has_ended, self.is_complete = is_last, is_complete

    def record(self, already_read: str = "") -> None:
        """Keep a copy of what is read from here on."""
        self._record = [already_read]

    def stop_recording(self) -> str:
        record, self._record = self._record, None
        return "".join(record or ())

    def sees(self, literal: str) -> Reading[bool]:
        """Is `literal` next? Whitespace counts on neither side."""
        return (yield from self.sees_any((compact(literal),)))

    def sees_any(self, literals: Sequence[str]) -> Reading[bool]:
        """The same for several, which are sorted and `compact`."""
        return (yield from self._measure(literals))[0] is not None

    def accept(self, literal: str) -> Reading[bool]:
        """Read past `literal`, if the scanner `sees` it."""
        return (yield from self.accept_longest((compact(literal),))) is not None

    def accept_longest(self, literals: Sequence[str]) -> Reading[str | None]:
        """Read past the longest that the scanner `sees` of these, which are sorted and `compact`."""
        literal, length = yield from self._measure(literals)
        self._take(length)
        return literal

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise Mismatch

    def look(self, length: int) -> Reading[str]:
        """The next characters, or fewer at the end."""
        yield from self._peek(length - 1)
        return self._text[self._at : self._at + length]

    def take(self, *literals: str) -> Reading[str]:
        """Read past the first of these that is next exactly as it is written. Returns it, or else ""."""
        for literal in literals:
            while not self._has_ended and len(rest := self._text[self._at : self._at + len(literal)]) < len(literal):
                if not literal.startswith(rest):
                    break
                yield
            if self._text.startswith(literal, self._at):
                return self._take(len(literal))
        return ""

    def skip_space(self) -> Reading[str]:
        space = []
        while (yield from self._peek(0)).isspace():
            space.append(self._take(1))
        return "".join(space)

    def pass_before(self, sink: Sink, *markers: str) -> Reading[str]:
        """Hand over the text before the first marker, as it comes. Returns the marker, or "" if the text ends."""
        finder = _finder(markers)
        while True:
            unsure = len(self._text) if self._has_ended else finder.unfinished(self._text, self._at)
            match = finder.pattern.search(self._text, self._at)
            if match and match.start() < unsure:
                sink(self._take(match.start() - self._at))
                return match[0]
            sink(self._take(unsure - self._at))
            if self._has_ended:
                return ""
            yield

    def pass_until(self, sink: Sink, *markers: str) -> Reading[str]:
        """The same, and read past the marker."""
        return self._take(len((yield from self.pass_before(sink, *markers))))

    def read_until(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text before the first marker, and that marker."""
        parts: list[str] = []
        marker = yield from self.pass_until(parts.append, *markers)
        return "".join(parts), marker

    def _measure(self, literals: Sequence[str]) -> Reading[tuple[str | None, int]]:
        """The longest literal that is next, and the length of the text up to its end."""
        found: tuple[str | None, int] = None, 0
        seen, length = "", 0
        while True:
            at = bisect_left(literals, seen)
            if at < len(literals) and literals[at] == seen:
                found, at = (seen, length), at + 1
            if at == len(literals) or not literals[at].startswith(seen):
                return found
            while (char := (yield from self._peek(length))).isspace() and length - len(seen) < MAX_SPACE:
                length += 1
            if not char:
                return (seen + END, length) if seen + END in literals else found
            seen, length = seen + char, length + 1

    def _peek(self, offset: int) -> Reading[str]:
        """A character ahead, or "" beyond the end."""
        while self._at + offset >= len(self._text) and not self._has_ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def _take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += length
        if self._record is not None:
            self._record.append(text)
        return text


class _Finder:
    """Finds any of a set of markers, which may be all of a tokenizer's special tokens."""

    def __init__(self, markers: tuple[str, ...]) -> None:
        self.pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        self._beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, self._beginnings), default=0)

    def unfinished(self, text: str, start: int) -> int:
        """Where the longest ending of `text` that could grow into a marker starts."""
        for at in range(max(start, len(text) - self._longest), len(text)):
            if text[at:] in self._beginnings:
                return at
        return len(text)


_finder = lru_cache(maxsize=128)(_Finder)
