"""How each protocol writes the events of a stream as bytes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from radixlm.server.serialization import encode, encode_in_slices

# Python's `splitlines`, with which httpx reads lines, also breaks at these. JSON need not escape them.
LINE_BREAKS = {character.encode(): rb"\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class Framing(NamedTuple):
    content_type: bytes
    before: bytes  # each event's JSON
    after: bytes
    ping: bytes  # keeps a silent stream open, unless the protocol has an event for that
    end: bytes = b""
    names_events: bool = False  # each event has an `event:` line with its type
    escapes_line_breaks: bool = False

    def frame(self, event: Any) -> bytes:
        return self._begin(event) + self._escape(encode(event)) + self.after

    def frame_in_slices(self, event: Any) -> Iterator[bytes]:
        yield self._begin(event)
        yield from map(self._escape, encode_in_slices(event))
        yield self.after

    def _begin(self, event: Any) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), self.before) if self.names_events else self.before

    def _escape(self, text: bytes) -> bytes:
        if self.escapes_line_breaks and not text.isascii():
            for character, escape in LINE_BREAKS.items():
                text = text.replace(character, escape)
        return text


# The ping is an empty event, as SGLang's benchmark client fails on the comment that server-sent events have for this.
SSE = Framing(b"text/event-stream; charset=utf-8", b"data: ", b"\n\n", ping=b"\n\n", end=b"data: [DONE]\n\n")
NAMED_SSE = SSE._replace(end=b"", names_events=True)
# The ping becomes white space before the next object, as Ollama's client fails on an empty line.
JSON_LINES = Framing(b"application/x-ndjson", b"", b"\n", ping=b" ", escapes_line_breaks=True)
