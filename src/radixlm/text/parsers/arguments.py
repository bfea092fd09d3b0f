"""Readers that convert a tool call's arguments from a model's notation (JSON, tags, Python, Gemma's) to streamed JSON.

Every reader also takes JSON itself, which is what a grammar makes a model write. A string streams as it is written, and
any other value is sent when it is whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from radixlm.text.parsers.scanner import END, Mismatch, Reading, Scanner, Sink, compact
from radixlm.text.parsers.value_schema import ValueSchema
from radixlm.text.parsers.values import QUOTES, dump, from_text, is_absent, pass_string, read_members, read_value

MALFORMED_KEY = "INVALID_JSON"
STRING_MARKS = ('string="false"', 'string="true"')
MAX_NAMES = 256  # with more parameters than this, a tag with any name ends a value that is left open


class ArgumentWriter:
    """Writes one call's JSON. It sends nothing before the first string, so until then the call can be abandoned."""

    def __init__(self, schema: ValueSchema, sink: Sink) -> None:
        self.schema = schema
        self.given: dict[str, Any] = {}
        self.has_begun = False  # something has been sent
        self.has_key = False
        self._sink = sink
        self._unsent = ["{"]
        self._is_in_string = False

    def expect(self, key: str) -> ValueSchema:
        self.has_key = True
        return self.schema.member(key, self.given)

    def add(self, key: str, value: Any) -> None:
        if not is_absent(value, key, self.schema, self.given):
            self._add_key(key, value, dump(value))
        if self.has_begun:
            self.flush()

    def stream(self, key: str, read: Callable[[Sink], Reading[None]]) -> Reading[None]:
        parts: list[str] = []

        def write(text: str) -> None:
            parts.append(text)
            self._sink(dump(text)[1:-1])

        self._add_key(key, "", '"')
        self.flush()
        self._is_in_string = True
        yield from read(write)
        self._is_in_string, self.given[key] = False, "".join(parts)
        self._sink('"')

    def close(self, malformed: str | None = None) -> None:
        """`malformed` is the rest of a call that has begun, and cannot be read any further."""
        self._unsent.append('"' * self._is_in_string)
        if malformed is not None:
            self._add_key(MALFORMED_KEY, malformed, dump(malformed))
        self._unsent.append("}")
        self.flush()

    def flush(self) -> None:
        self._sink("".join(self._unsent))
        self._unsent, self.has_begun = [], True

    def _add_key(self, key: str, value: Any, written: str) -> None:
        self._unsent.append(f"{', ' * bool(self.given)}{dump(key)}: {written}")
        self.given[key] = value


# It is also given the markup that may follow a call's arguments, without whitespace.
Reader = Callable[[Scanner, ArgumentWriter, tuple[str, ...]], Reading[None]]


def read_object(scanner: Scanner, writer: ArgumentWriter, followers: tuple[str, ...] = ()) -> Reading[None]:
    """JSON, or Gemma's object with bare keys and its own quotes."""
    yield from scanner.expect("{")
    yield from read_members(scanner, partial(_read_argument, scanner, writer))


def read_keywords(scanner: Scanner, writer: ArgumentWriter, followers: tuple[str, ...]) -> Reading[None]:
    """Python's `city="Bern", days=2)`."""
    if (yield from scanner.sees("{")):
        return (yield from read_object(scanner, writer))
    yield from read_members(scanner, partial(_read_argument, scanner, writer), ")")


def _read_argument(scanner: Scanner, writer: ArgumentWriter, key: str) -> Reading[None]:
    schema = writer.expect(key)
    yield from scanner.skip_space()
    if "string" in schema.types and (quote := (yield from scanner.take(*QUOTES))):
        yield from writer.stream(key, lambda sink: pass_string(scanner, sink, quote))
    else:
        writer.add(key, (yield from read_value(scanner, schema)))


@dataclass(frozen=True)
class Tagged:
    """Each key and value between tags. Strings have no quotes, so only the schema tells `7` from `"7"`."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    end: str  # what follows the last argument
    padding: str = ""  # a character on either side of a value that is not part of it
    marks_strings: bool = False  # whether `string="true"` or `string="false"` follows a key

    def __call__(self, scanner: Scanner, writer: ArgumentWriter, followers: tuple[str, ...]) -> Reading[None]:
        if (yield from scanner.sees("{")):
            return (yield from read_object(scanner, writer))
        while (yield from scanner.accept(self.before_key)):
            key, marker = yield from scanner.read_until(self.after_key, self.before_value or ">", "\n")
            if not marker or not (key := key.strip().strip("\"'")):
                raise Mismatch
            is_string = self.marks_strings and (yield from scanner.accept_longest(STRING_MARKS)) == STRING_MARKS[1]
            if marker != "\n":
                yield from scanner.accept(self.before_value)
                yield from scanner.take(self.padding)
            schema, read = writer.expect(key), partial(self._pass_value, scanner, writer, key, followers)
            if schema.types == {"string"} or (is_string and "string" in schema.types):
                yield from writer.stream(key, read)
            else:
                parts: list[str] = []
                yield from read(parts.append)
                writer.add(key, from_text("".join(parts), schema))
        if (yield from scanner.sees(END)):  # once there are arguments, the tags that close the call may be missing
            is_whole = writer.has_key and scanner.is_complete
        else:
            is_whole = yield from scanner.sees_any(sorted({self.end, *followers[: None if writer.has_key else 1]}))
        if not is_whole:
            raise Mismatch

    def _pass_value(
        self, scanner: Scanner, writer: ArgumentWriter, key: str, followers: tuple[str, ...], sink: Sink
    ) -> Reading[None]:
        """A value may quote these very tags, so a tag ends it only if what follows fits the rest of a call."""
        names = writer.schema.names if len(writer.schema.names) <= MAX_NAMES else set()
        closers = (self.end, *followers[:1])
        endings = [self.after_value + tag for tag in (self.before_key, self.after_value, self.end, *followers, END)]
        endings += [closer + tag for closer in closers for tag in (*followers, END)]
        endings += [self.before_key + name + self.after_key for name in names - writer.given.keys() - {key}]
        endings = sorted(map(compact, endings if names else [*endings, self.before_key]))
        tags = (self.after_value, self.before_key, *closers)
        has_passed_tag = False
        while tag := (yield from scanner.pass_before(sink, *tags, *(self.padding + tag for tag in tags))):
            if (yield from scanner.sees_any(endings)):
                while (yield from scanner.accept(self.after_value)):
                    pass
                return
            sink((yield from scanner.take(tag)))
            has_passed_tag = True
        if has_passed_tag or not scanner.is_complete:
            raise Mismatch
