"""Matches `stop_regex` against a request's text as it grows.

Clients' patterns run on the engine's thread, so they are RE2's: it never backtracks, and its memory has a limit.
"""

import time
from typing import Any

import re2

WINDOW_BYTES = 4096  # a match lies within so much of the end of the text
CONTEXT_BYTES = 4  # one character before the window, so that ^ and \b do not take its edge for the text's start
MAX_PROGRAM_SIZE = 1000  # RE2's measure of cost, for all of a request's patterns
SECONDS_PER_SEARCH, SPARE_SECONDS = 0.0005, 0.1  # of processor time; a usual search takes 10 microseconds


def compile_patterns(patterns: tuple[str, ...]) -> list[Any]:
    """Raises `ValueError` with a message for the client. RE2 caches what it has compiled."""
    options, compiled = re2.Options(), []
    options.max_mem, options.log_errors, options.never_capture = 1 << 18, False, True
    for pattern in patterns:
        try:
            compiled.append(re2.compile(pattern.encode(), options))
        except re2.error as error:
            raise ValueError(f"is not in RE2's syntax ({error.args[0].decode(errors='replace')})") from None
        if sum(each.programsize for each in compiled) > MAX_PROGRAM_SIZE:
            raise ValueError("is too large; use fewer patterns, or + and * in place of long counted repeats")
    return compiled


class StopPatterns:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._patterns = dict(zip(patterns, compile_patterns(patterns), strict=True))
        self._tail, self._seconds_left = b"", SPARE_SECONDS

    @property
    def is_too_slow(self) -> bool:
        return self._seconds_left < 0

    def search(self, new_text: str) -> str | None:
        """The first pattern that matches, now that the text has grown."""
        began, new = time.thread_time(), new_text.encode()
        tail = self._tail = (self._tail + new)[-WINDOW_BYTES - CONTEXT_BYTES :]
        start = max(len(tail) - WINDOW_BYTES, 0)
        found = next((pattern for pattern, compiled in self._patterns.items() if compiled.search(tail, start)), None)
        self._seconds_left += SECONDS_PER_SEARCH - (time.thread_time() - began)
        return found
