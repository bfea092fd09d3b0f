"""Reads the tool calls of a reply. Text that turns out not to be a call is handed back, to become content."""

import re
from collections.abc import Callable

from radixlm.text.parsers.arguments import ArgumentWriter, Reader, read_object
from radixlm.text.parsers.scanner import END, Mismatch, Reading, Scanner, compact
from radixlm.text.parsers.segments import Segment
from radixlm.text.parsers.spec import ReplySpec
from radixlm.text.parsers.value_schema import ValueSchema
from radixlm.text.parsers.values import dump, read_members, read_value


class CallReader:
    """The scanner records whatever has not been sent yet, since that may still be content."""

    def __init__(self, spec: ReplySpec, scanner: Scanner, emit: Callable[[Segment], None]) -> None:
        self.recoverable = spec.unchecked_tools
        self._spec, self._format, self._scanner, self._emit = spec, spec.format.calls, scanner, emit
        after_name = ":" if self._format.is_numbered else self._format.middle
        self._names = {compact(name + after_name): name for name in spec.tools}  # by how a call spells them
        self._spellings = sorted(self._names)
        self._schemas: dict[str, ValueSchema] = {}
        self._held: list[Segment] | None = None  # of a near miss, until it is certain
        self.num_calls = 0

    def read_run(self) -> Reading[str]:
        """Reads a run of calls, from its trigger if it has one."""
        scanner, format = self._scanner, self._format
        scanner.record()
        try:
            has_trigger = yield from scanner.accept(format.trigger)
            if not (yield from scanner.accept(format.first)) and not has_trigger:
                raise Mismatch
            while True:
                yield from self._read_call()
                scanner.record()
                if not (yield from scanner.accept(format.again)):
                    break
        except Mismatch:
            return scanner.stop_recording()
        yield from self._accept_closing()
        scanner.stop_recording()
        return ""

    def recover_run(self) -> Reading[str]:
        """Reads calls that lack their trigger. They count only if a closing tag or the end of the reply follows."""
        scanner, format = self._scanner, self._format
        scanner.record()
        self._held = held = list[Segment]()
        try:
            yield from scanner.expect(format.first)
            is_closed = yield from self._read_call()
            while not is_closed and (yield from scanner.accept(format.again)):
                is_closed = yield from self._read_call()
            is_closed |= yield from self._accept_closing()
            if not is_closed and not ((yield from scanner.sees(END)) and scanner.is_complete):
                raise Mismatch
        except Mismatch:
            return scanner.stop_recording()
        finally:
            self._held = None
        for segment in held:
            self.send(segment)
        scanner.stop_recording()
        return ""

    def read_message(self, name: str, ends: tuple[str, ...]) -> Reading[str]:
        """gpt-oss: reads a message to a tool, from after its header."""
        scanner, text = self._scanner, ""
        scanner.record()
        try:
            yield from self._read_arguments(name, read_object, ends)
        except Mismatch:
            text = scanner.stop_recording()
        scanner.stop_recording()
        return text + (yield from scanner.read_until(*ends))[0]

    def _read_call(self) -> Reading[bool]:
        """Says whether a tag closed the call."""
        scanner, format = self._scanner, self._format
        is_object = format.key or (yield from scanner.sees('{"'))  # models fall back on Hermes's JSON
        yield from self._read_json_call() if is_object else self._read_named_call()
        closers = []
        for part in format.tail_parts:
            if (yield from scanner.accept(part)) or (yield from scanner.accept("}" + part)):
                closers.append(part)
        return any(part.startswith("<") for part in closers)

    def _accept_closing(self) -> Reading[bool]:
        """Says whether that was a tag."""
        has_tag = False
        for part in filter(None, (self._format.closing, self._format.sign_off)):
            has_tag |= (yield from self._scanner.accept(part)) and "<" in part
        return has_tag

    def _read_named_call(self) -> Reading[None]:
        scanner, format = self._scanner, self._format
        if (spelling := (yield from scanner.accept_longest(self._spellings))) is None:
            raise Mismatch
        if format.is_numbered:
            number, marker = yield from scanner.read_until(format.middle, format.tail)
            if marker != format.middle or not re.fullmatch(r"\w*", number.strip(), re.ASCII):
                raise Mismatch
        yield from self._read_arguments(self._names[spelling], format.read, format.followers)

    def _read_json_call(self) -> Reading[None]:
        """A call as a JSON object. Its arguments stream if its name comes first."""
        scanner, fields, has_streamed = self._scanner, dict[str, object](), False

        def read_field(key: str) -> Reading[None]:
            nonlocal has_streamed
            key = "arguments" if key == "parameters" else key
            if not has_streamed and (key in fields or key not in ("name", "arguments", "type", "id")):
                raise Mismatch
            if key == "arguments" and "name" in fields and not has_streamed and (yield from scanner.sees("{")):
                yield from self._read_arguments(str(fields["name"]), read_object, self._format.followers)
                has_streamed = True
                return
            fields[key] = value = yield from read_value(scanner, ValueSchema())
            if key == "name" and not has_streamed and not (isinstance(value, str) and value in self._spec.tools):
                raise Mismatch

        yield from scanner.expect("{")
        yield from read_members(scanner, read_field)
        if has_streamed:
            return
        if "name" not in fields or (self._held == [] and "arguments" not in fields):
            raise Mismatch
        arguments, parts = fields.get("arguments") or {}, list[str]()
        writer = ArgumentWriter(self._find_schema(name := str(fields["name"])), parts.append)
        text = arguments if isinstance(arguments, str) else dump(arguments)  # some write JSON in a string
        Scanner.read_whole(text, lambda own: read_object(own, writer))
        writer.close()
        self._add(Segment("call", name))
        self._add(Segment("arguments", "".join(parts)))

    def _read_arguments(self, name: str, read: Reader, followers: tuple[str, ...]) -> Reading[None]:
        """Raises only if nothing has been sent."""
        scanner = self._scanner

        def write(text: str) -> None:
            if not writer.has_begun:
                self._add(Segment("call", name))
            if text:
                self._add(Segment("arguments", text))

        writer = ArgumentWriter(self._find_schema(name), write)
        try:
            yield from read(scanner, writer, followers)
        except Mismatch:
            if self._held is not None or not writer.has_key:
                raise
            if not writer.has_begun and ((yield from scanner.look(1)) or scanner.is_complete):
                raise
            yield from scanner.pass_before(lambda _: None, *followers)
            if (yield from scanner.look(1)) or scanner.is_complete:
                writer.close(malformed=scanner.stop_recording().strip(", \n"))
            else:  # it was cut short
                writer.flush()
                scanner.record()
        else:
            writer.close()

    def _find_schema(self, name: str) -> ValueSchema:
        """Raises if the tool may not be called here. A grammar does not count the calls that were near misses."""
        if (self._held is not None and name not in self.recoverable) or (
            self._spec.one_call and (self.num_calls or self._held)
        ):
            raise Mismatch
        if name not in self._schemas:
            self._schemas[name] = ValueSchema(self._spec.tools[name].parameters)
        return self._schemas[name]

    def _add(self, segment: Segment) -> None:
        if self._held is None:
            self.send(segment)
        else:
            self._held.append(segment)

    def send(self, segment: Segment) -> None:
        self.num_calls += segment.kind == "call"
        self._emit(segment)
        self._scanner.record()
