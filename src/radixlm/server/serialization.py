"""Decodes and encodes JSON bodies within their limits, and formats errors."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from http import HTTPStatus
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import Response

from radixlm.errors import OVERFLOW, EngineError, RequestError, UnknownModel

MAX_DEPTH = 128  # of arrays and objects, so that code which recurses into a body has stack to spare
MAX_STRUCTURES = 1 << 20  # arrays, objects and strings: no other thread runs while they are built
UNSTRUCTURED = bytes(set(range(256)) - set(b'"[]{}'))
ITEMS_PER_SLICE = 64
# The escape of a high surrogate with no low one after it, or of a low one with no high one before it.
HALF_PAIR = re.compile(rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})")

encode = msgspec.json.Encoder(enc_hook=list).encode  # an iterator is written as an array


def encode_in_slices(content: Any) -> Iterator[bytes]:
    """The same JSON as `encode`, in pieces. The items of an iterator in `content` are never all in memory at once."""
    iterators: list[Iterator[Any]] = []

    def postpone(items: Iterator[Any]) -> msgspec.Raw:
        iterators.append(items)
        return msgspec.Raw(b"[\0]")  # JSON never holds this byte

    first, *rest = msgspec.json.encode(content, enc_hook=postpone).split(b"\0")
    yield first
    for items, after in zip(iterators, rest, strict=True):
        separator = b""
        while some := list(islice(items, ITEMS_PER_SLICE)):
            yield separator + encode(some)[1:-1]
            separator = b","
        yield after


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def decode_object(body: bytes) -> dict[str, Any]:
    _check_structure(body)
    try:
        return msgspec.json.decode(_replace_half_pairs(body.removeprefix(b"\xef\xbb\xbf")), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError("body", f"expected a JSON object in UTF-8 ({error})") from None


def _replace_half_pairs(body: bytes) -> bytes | bytearray:
    """JavaScript writes half a surrogate pair when it cuts a string inside an emoji. It becomes U+FFFD."""
    if b"\\ud" not in body and b"\\uD" not in body:
        return body
    replaced = bytearray(body)
    for half in HALF_PAIR.finditer(body.replace(b"\\\\", b"  ")):  # an escaped backslash begins no escape
        replaced[half.start() : half.end()] = rb"\ufffd"
    return replaced


def _check_structure(body: bytes) -> None:
    """Checks the limits from the punctuation outside strings, before any value is built."""
    punctuation = body.translate(None, UNSTRUCTURED)
    if len(punctuation) <= MAX_DEPTH:
        return
    if b'\\"' in body:
        punctuation = body.replace(b"\\\\", b"  ").replace(b'\\"', b"  ").translate(None, UNSTRUCTURED)
    marks = np.frombuffer(punctuation, np.uint8)
    is_quote = marks == ord('"')
    num_strings = np.count_nonzero(is_quote) // 2
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (marks == ord("[")) | (marks == ord("{"))
    if num_strings + max(int(np.count_nonzero(opens)), len(marks) // 2) > MAX_STRUCTURES:
        raise RequestError("body", f"may hold at most {MAX_STRUCTURES} arrays, objects and strings; split it")
    if np.cumsum(np.where(opens, 1, -1)).max(initial=0) > MAX_DEPTH:
        raise RequestError("body", f"arrays and objects may be nested at most {MAX_DEPTH} deep")


def describe(error: Exception) -> dict[str, Any]:
    """An error as SGLang's OpenAI routes report it."""
    if isinstance(error, RequestError):
        status, message = 404 if isinstance(error, UnknownModel) else 400, str(error)
    elif isinstance(error, EngineError):
        status, message = error.status_code, str(error)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 500, "the server failed on this request; its log has the cause"
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    param = error.field if isinstance(error, RequestError) else None
    return {"object": "error", "message": message, "type": kind, "param": param, "code": status}


def error_body(error: Exception) -> dict[str, Any]:
    """OpenAI's clients look under `error`, and SGLang's at the top."""
    flat = describe(error)
    if isinstance(error, UnknownModel):
        return {**flat, "error": flat | {"type": "invalid_request_error", "code": "model_not_found"}}
    is_overflow = isinstance(error, RequestError) and error.is_overflow
    return {**flat, "error": flat | {"code": OVERFLOW} if is_overflow else flat}
