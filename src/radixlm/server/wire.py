"""JSON in and out, and the shape of an error."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from radixlm.errors import EngineError, RequestError

MAX_BODY_BYTES = 32 << 20

encode = msgspec.json.Encoder().encode


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


async def read_body(request: Request) -> bytes:
    """The body, of which no more than the limit is ever held."""
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, f"the request body is over {MAX_BODY_BYTES >> 20} MiB")
            chunks.append(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "the request body is incomplete") from None
    return b"".join(chunks)


def decode_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise RequestError("body", f"expected a JSON object in UTF-8 ({error})") from None


def describe(error: Exception) -> dict[str, Any]:
    """An error as SGLang's OpenAI routes report it."""
    if isinstance(error, RequestError):
        status, message = 400, str(error)
    elif isinstance(error, EngineError):
        status, message = error.status_code, str(error)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 500, "the server failed on this request; its log has the cause"
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    param = error.field if isinstance(error, RequestError) else None
    return {"object": "error", "message": message, "type": kind, "param": param, "code": status}


async def error_response(request: Request, error: Exception) -> Response:
    """Clients of the native routes look for the message both at the top and under `error`."""
    flat = describe(error)
    return Json(flat if request.url.path.startswith("/v1/") else {**flat, "error": flat}, flat["code"])
