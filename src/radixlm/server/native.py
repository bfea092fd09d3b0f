"""SGLang's own routes: generation, health, information and control."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct

from radixlm.engine.call import Call, parse
from radixlm.engine.frontend import Frontend
from radixlm.engine.intake import preferred_params
from radixlm.engine.results import WEIGHT_VERSION
from radixlm.errors import EngineError
from radixlm.server.exchange import frontend_of, respond
from radixlm.server.wire import Json, decode_object, read_body
from radixlm.types import Flush, Output, Probe, Status

routes = APIRouter()


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


class GenerateReply:
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        self._results = frontend.results(parse(body, Call))
        self.order = self._results.order
        self.whole = self._results.whole

    def events(self, index: int, output: Output) -> Iterable[Any]:
        return (self._results.event(index, output),)

    def last_events(self) -> Iterable[Any]:
        return ()


@routes.api_route("/generate", methods=["POST", "PUT"])
async def generate(request: Request) -> Response:
    return await respond(request, GenerateReply)


@routes.get("/health")
@routes.get("/health_generate")
async def health(request: Request) -> Response:
    await _status(frontend_of(request))
    return Response()


@routes.get("/model_info")
@routes.get("/get_model_info")
async def model_info(request: Request) -> Response:
    frontend = frontend_of(request)
    args = frontend.args
    return Json(
        {
            "model_path": args.model_path,
            "tokenizer_path": args.tokenizer_path or args.model_path,
            "served_model_name": frontend.model_name,
            "model_type": frontend.ready.model_type,
            "architectures": frontend.ready.architectures,
            "is_generation": True,
            "has_image_understanding": False,
            "has_audio_understanding": False,
            "preferred_sampling_params": preferred_params(args) or None,
            "weight_version": WEIGHT_VERSION,
        }
    )


@routes.get("/server_info")
@routes.get("/get_server_info")
async def server_info(request: Request) -> Response:
    frontend = frontend_of(request)
    return Json(frontend.server_info(await _status(frontend)))


@routes.get("/get_load")
async def load(request: Request) -> Response:
    status = await _status(frontend_of(request))
    counts = {"num_reqs": status.num_running + status.num_waiting, "num_waiting_reqs": status.num_waiting}
    return Json([{"dp_rank": 0, **counts, "num_tokens": status.num_used_tokens}])


@routes.api_route("/flush_cache", methods=["GET", "POST"])
async def flush_cache(request: Request) -> Response:
    flushed = await asyncio.wrap_future(frontend_of(request).router.ask(Flush))
    if flushed.success:
        return PlainTextResponse("Cache flushed.\n")
    return PlainTextResponse("The cache cannot be flushed while requests are running or waiting.\n", 400)


@routes.post("/abort_request")
async def abort_request(request: Request) -> Response:
    body = parse(decode_object(await read_body(request)), AbortBody)
    frontend_of(request).router.abort(None if body.abort_all else body.rid)
    return Response()


async def _status(frontend: Frontend) -> Status:
    """The loop answers between two steps, so an answer proves that it is making progress."""
    timeout = frontend.args.health_check_timeout
    try:
        status: Status = await asyncio.wait_for(asyncio.wrap_future(frontend.router.ask(Probe)), timeout)
    except TimeoutError:
        raise EngineError(f"the engine has not answered for {timeout:g} s", 503) from None
    return status
