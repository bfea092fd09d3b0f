"""Reads one value of a tool call, written in JSON, Python or Gemma's notation, as a type that its schema allows.

It forgives what models get wrong: quotes and commas that are missing or spare, raw line breaks, unknown escapes, and
brackets that are never closed.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from radixlm.text.parsers.scanner import Mismatch, Reading, Scanner, Sink
from radixlm.text.parsers.value_schema import ANY_TYPE, TYPES_OF, ValueSchema

GEMMA_QUOTE = '<|"|>'
QUOTES = (GEMMA_QUOTE, *(raw + quote for raw in ("", "r") for quote in ('"""', "'''", '"', "'")))
MAX_DEPTH = 64

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MARKUP = ("<", "`")  # which ends a value that is still open
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"} | {char: char for char in "\"'\\/"}
_CODE_POINT = re.compile(
    r"u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)|u(\w{4})|x(\w\w)|U(\w{8})".replace(r"\w", "[0-9a-fA-F]")
)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_value(scanner: Scanner, schema: ValueSchema, depth: int = 0) -> Reading[Any]:
    if depth > MAX_DEPTH:
        raise Mismatch
    yield from scanner.skip_space()
    opener = yield from scanner.take(*QUOTES, *_CLOSERS)
    if opener in QUOTES:
        return _convert((yield from read_string(scanner, opener)), schema, depth)
    if opener == "{":
        members: dict[str, Any] = {}

        def read_member(key: str) -> Reading[None]:
            value = yield from read_value(scanner, schema.member(key, members), depth + 1)
            if not is_absent(value, key, schema, members):
                members[key] = value

        yield from read_members(scanner, read_member)
        return _convert(members, schema, depth)
    if opener:
        items: list[Any] = []
        while (yield from _has_more(scanner, _CLOSERS[opener])):
            items.append((yield from read_value(scanner, schema.item(len(items)), depth + 1)))
        return _convert(items, schema, depth)
    word = yield from _read_word(scanner)
    return None if word in ("null", "None") else from_text(word, schema, depth)


def read_members(scanner: Scanner, read_member: Callable[[str], Reading[None]], closer: str = "}") -> Reading[None]:
    """Reads an object or keyword arguments, from after the opener. `read_member` takes a key, and reads its value."""
    while (yield from _has_more(scanner, closer)):
        quote = yield from scanner.take(*QUOTES)
        key = yield from read_string(scanner, quote, ":=") if quote else _read_word(scanner, ":", "=")
        if not ((yield from scanner.accept(":")) or (yield from scanner.accept("="))):
            raise Mismatch
        yield from read_member(key)


def is_absent(value: Any, key: str, parent: ValueSchema, given: dict[str, Any]) -> bool:
    """Models write a null for an optional property that they mean to leave out."""
    return value is None and key not in parent.required and "null" not in parent.member(key, given).types


def read_string(scanner: Scanner, quote: str, followers: str = "") -> Reading[str]:
    parts: list[str] = []
    yield from pass_string(scanner, parts.append, quote, followers)
    return "".join(parts)


def pass_string(scanner: Scanner, sink: Sink, opener: str, followers: str = "") -> Reading[None]:
    """Hands over a string's characters. A quote that is followed by ordinary text is one that lacks its backslash."""
    quote = opener.removeprefix("r")
    markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while marker := (yield from scanner.pass_until(sink, *markers)):
        if marker == "\\" and quote != opener:
            sink(marker + (yield from scanner.take(quote[0], "\\")))
        elif marker == "\\":
            sink((yield from _read_escape(scanner)))
        else:
            space, following = (yield from scanner.skip_space()), (yield from scanner.look(2))
            is_end = following[:1] in ",}])" + followers or following in ("</", "<|", "<\uff5c", "``")
            if len(quote) > 1 or is_end or "\n" in space or (space and following[0] == quote):
                return
            sink(quote + space)
    raise Mismatch


def from_text(text: str, schema: ValueSchema, depth: int = 0) -> Any:
    """The value of a text without quotes. It stays a string if it may be one, and fits no other type."""
    types, word = schema.types, text.strip()
    if types == {"string"} or text in schema.strings:
        return text
    value: Any = text
    if word.lower() in _CONSTANTS and (word != "none" or "string" not in types):
        value = _CONSTANTS[word.lower()]
    elif _NUMBER.fullmatch(word) and ("string" not in types or not re.match(r"\+|-?0\d", word)):
        with suppress(ValueError):  # Python reads no integer of thousands of digits
            value = int(word) if word.lstrip("+-").isdigit() else float(word) if math.isfinite(float(word)) else text
    elif word.startswith(("[", "{") if "string" in types else (*_CLOSERS, *QUOTES)):
        with suppress(Mismatch, ValueError, RecursionError):
            if "string" in types and "'" not in word:
                json.loads(word, strict=False)  # or it is only text in brackets
            value = Scanner.read_whole(word, lambda own: read_value(own, schema, depth + 1))
        return value if _fits(value, schema) else text
    if "string" in types and not _fits(value := _as_integer(value, schema), schema):
        return text
    return _wrap(_as_integer(value, schema), schema, depth)


def _convert(value: Any, schema: ValueSchema, depth: int) -> Any:
    """A value that cannot be converted is left for the tool to refuse."""
    if _fits(value, schema):
        return value
    if isinstance(value, str):
        return from_text(value, schema, depth + 1)
    return dump(value) if "string" in schema.types else _wrap(value, schema, depth)


def _wrap(value: Any, schema: ValueSchema, depth: int) -> Any:
    """A lone item becomes the array that the schema asks for."""
    if value in (None, "") or _fits(value, schema) or "array" not in schema.types or depth > MAX_DEPTH:
        return value
    item = schema.item(0)
    converted = _convert(value, item, depth + 1)
    return [converted] if _fits(converted, item) else value


def _as_integer(value: Any, schema: ValueSchema) -> Any:
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "number" not in schema.types and "integer" in schema.types else value


def _fits(value: Any, schema: ValueSchema) -> bool:
    types = schema.types
    return types is ANY_TYPE or bool(TYPES_OF[type(value)] & types) or (type(value) is int and "number" in types)


def _has_more(scanner: Scanner, closer: str) -> Reading[bool]:
    """Reads past a comma or the closer. A closer may be missing before another closer, markup or the reply's end."""
    yield from scanner.accept(",")
    yield from scanner.skip_space()
    if (yield from scanner.take(closer)):
        return False
    if not (following := (yield from scanner.look(1))) and not scanner.is_complete:
        raise Mismatch
    return following not in ("", *_CLOSERS.values(), *_MARKUP) or (yield from scanner.sees(GEMMA_QUOTE))


def _read_word(scanner: Scanner, *ends: str) -> Reading[str]:
    """A key or a value without quotes."""
    parts: list[str] = []
    marker = yield from scanner.pass_before(parts.append, *",\n\"'{}[]()", *_MARKUP, *ends)
    word = "".join(parts).strip()
    if not word or marker in ('"', "'", *_CLOSERS) or not (marker or scanner.is_complete):
        raise Mismatch
    return word


def _read_escape(scanner: Scanner) -> Reading[str]:
    """From after the backslash, which stays if it begins no escape. Half a surrogate pair becomes U+FFFD."""
    char = yield from scanner.look(1)
    if char in _ESCAPES:
        return _ESCAPES[(yield from scanner.take(char))]
    if char not in ("u", "x", "U") or not (match := _CODE_POINT.match((yield from scanner.look(11)))):
        return "\\"
    codes = [int(digits, 16) for digits in match.groups() if digits]
    if codes[0] > 0x10FFFF:
        return "\\"
    yield from scanner.take(match[0])
    return "".join(map(chr, codes)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
