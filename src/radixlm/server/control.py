"""The routes that act on everyone's requests, and so are the administrator's."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct

from radixlm.server.exchange import frontend_of, read_fields
from radixlm.types import Flush

routes = APIRouter()


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


@routes.api_route("/flush_cache", methods=["GET", "POST"])
async def flush_cache(request: Request) -> Response:
    flushed = await asyncio.wrap_future(frontend_of(request).router.ask(Flush))
    if flushed.success:
        return PlainTextResponse("Cache flushed.\n")
    return PlainTextResponse("The cache cannot be flushed while requests are running or waiting.\n", 400)


@routes.post("/abort_request")
async def abort_request(request: Request) -> Response:
    body = await read_fields(request, AbortBody)
    frontend_of(request).router.abort(None if body.abort_all else body.rid)
    return Response()
