"""Reads a batch's input lines and formats its output lines. An invalid line gets its error result as it is read."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from radixlm.engine.frontend.validation import parse
from radixlm.errors import RequestError
from radixlm.server.batches.objects import new_id
from radixlm.server.bodies import MAX_BODY_BYTES
from radixlm.server.serialization import decode_object, encode, error_body

MAX_LINES = 50_000
RESULT_PREFIX = b'{"id":"batch_req_'  # how every line of an output or error file begins


class LineResult(NamedTuple):
    failed: bool
    text: bytes  # a line of the output file, or of the error file


class BatchLine(NamedTuple):
    number: int  # in the input file, from 1
    custom_id: str | None
    body: bytes

    def success(self, reply: Any) -> LineResult:
        return LineResult(False, self._text(200, reply, None))

    def failure(self, error: Exception) -> LineResult:
        body = error_body(error)
        summary = {"code": body["type"], "message": body["message"], "param": body["param"], "line": self.number}
        return LineResult(True, self._text(body["code"], body, summary))

    def expiry(self) -> LineResult:
        summary = {"code": "batch_expired", "message": "the batch expired before this line ran", "line": self.number}
        return LineResult(True, self._text(None, None, summary))

    def _text(self, status_code: int | None, body: Any, error: Any) -> bytes:
        name = new_id("batch_req_")
        response = status_code and {"status_code": status_code, "request_id": name, "body": body}
        return encode({"id": name, "custom_id": self.custom_id, "response": response, "error": error}) + b"\n"


class _Envelope(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)]
    body: dict[str, Any]
    method: str = "POST"
    url: str | None = None


def read_lines(
    path: Path, endpoint: str, max_lines: int | None = None
) -> Iterator[tuple[BatchLine, LineResult | None]]:
    """Yields each line, with an error result if it is invalid."""
    first_uses: dict[str, int] = {}
    count = 0
    for count, (number, text) in enumerate(split_lines(path), 1):
        if count > (max_lines or MAX_LINES):
            raise RequestError("input_file_id", f"a batch may hold {MAX_LINES} requests; split the file")
        fields: dict[str, Any] = {}
        try:
            fields = _decode(text)
            own = parse({name: fields.get(name) for name in _Envelope.__struct_fields__}, _Envelope)
            if (first := first_uses.setdefault(own.custom_id, number)) != number:
                raise RequestError("custom_id", f"line {first} has the same one; each must be unique")
            _check(own, endpoint)
            yield BatchLine(number, own.custom_id, encode(own.body)), None
        except RequestError as error:
            name = fields.get("custom_id")
            line = BatchLine(number, name if isinstance(name, str) else None, b"")
            yield line, line.failure(error)
    if not count:
        raise RequestError("input_file_id", "the file is empty; write one JSON request on each line")


def _decode(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_BODY_BYTES:
        raise RequestError("line", f"may be at most {MAX_BODY_BYTES >> 20} MiB")
    try:
        return decode_object(text)
    except RequestError as error:
        raise RequestError("line", f"{error.problem}; write one whole request on each line") from None


def _check(own: _Envelope, endpoint: str) -> None:
    if own.method.upper() != "POST":
        raise RequestError("method", "must be POST")
    if own.url not in (None, endpoint):
        raise RequestError("url", f"must be the batch's endpoint, {endpoint}")
    if own.body.get("stream"):
        raise RequestError("stream", "a batch cannot stream; remove it")
    if own.body.get("bootstrap_host") is not None:  # the line would connect there long after its client was checked
        raise RequestError("bootstrap_host", "a batch is not split between a prefill and a decode server; remove it")


def split_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the UTF-8 text of each line that is not blank. The file may also be UTF-16 or UTF-32."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        # Bytes that are not UTF-8 pass through, to fail their own line only.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        with path.open(encoding=encoding, errors=errors) as lines:
            for number, line in enumerate(lines, 1):
                if text := line.encode(errors=errors).removeprefix(codecs.BOM_UTF8).strip():
                    yield number, text
    except UnicodeError:
        raise RequestError("input_file_id", f"the file begins as {encoding} but is not; save it as UTF-8") from None
