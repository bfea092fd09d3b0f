"""Reads MiniMax-M3's arguments, which are nested XML elements with a namespace token before every tag."""

from functools import partial
from typing import Any

from radixlm.text.parsers.arguments import ArgumentWriter, read_object
from radixlm.text.parsers.scanner import END, Mismatch, Reading, Scanner, Sink
from radixlm.text.parsers.value_schema import ValueSchema
from radixlm.text.parsers.values import MAX_DEPTH, from_text

NAMESPACE = "]<]minimax[>["


def read_elements(scanner: Scanner, writer: ArgumentWriter, followers: tuple[str, ...]) -> Reading[None]:
    if (yield from scanner.sees("{")):
        return (yield from read_object(scanner, writer))
    while key := (yield from _read_opening_tag(scanner)):
        if (schema := writer.expect(key)).types == {"string"}:
            yield from writer.stream(key, partial(_pass_text, scanner))
        else:
            writer.add(key, (yield from _read_element(scanner, schema, 0)))
        yield from scanner.accept(f"{NAMESPACE}</{key}>")
    ends = (f"{NAMESPACE}</invoke>", f"{NAMESPACE}</tool_call>")
    if not (yield from scanner.sees_any(ends)) and not (
        (yield from scanner.sees(END)) and writer.has_key and scanner.is_complete
    ):
        raise Mismatch


def _read_element(scanner: Scanner, schema: ValueSchema, depth: int) -> Reading[Any]:
    parts: list[str] = []
    yield from _pass_text(scanner, parts.append)
    text, types = "".join(parts), schema.types
    if text.strip() or types.isdisjoint(("array", "object")):
        return from_text(text, schema)
    if depth > MAX_DEPTH:
        raise Mismatch
    items: list[Any] = []
    members: dict[str, Any] = {}
    while key := (yield from _read_opening_tag(scanner)):
        if key == "item" and "array" in types and key not in schema.names and not members:
            items.append((yield from _read_element(scanner, schema.item(len(items)), depth + 1)))
        elif items:
            raise Mismatch
        else:
            members[key] = yield from _read_element(scanner, schema.member(key, members), depth + 1)
        yield from scanner.accept(f"{NAMESPACE}</{key}>")
    return items or members or (text if "string" in types else [] if "array" in types else {})


def _read_opening_tag(scanner: Scanner) -> Reading[str]:
    """Its name, or "" if something else is next."""
    if (yield from scanner.sees(f"{NAMESPACE}</")) or not (yield from scanner.accept(f"{NAMESPACE}<")):
        return ""
    key, marker = yield from scanner.read_until(">", "\n", '"')
    if marker != ">" or not key:
        raise Mismatch
    return key


def _pass_text(scanner: Scanner, sink: Sink) -> Reading[None]:
    if not (yield from scanner.pass_before(sink, NAMESPACE)) and not scanner.is_complete:
        raise Mismatch
