"""Routes that flush the prefix cache, abort requests, pause generation, and control the PyTorch profiler."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct

from radixlm.engine.frontend.admin import PauseOptions, StartProfile
from radixlm.server.auth.peers import require_trust
from radixlm.server.http_flow import find_model, frontend_of, read_fields, status_of, takes
from radixlm.server.serialization import Json
from radixlm.server.served_models import models_of
from radixlm.types import Flush

routes = APIRouter()


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


@routes.api_route("/flush_cache", methods=["GET", "POST"])
async def flush_cache(request: Request) -> Response:
    models, model = models_of(request), find_model(request)
    if models.only or models.is_serving(model):
        flushed = await asyncio.wrap_future(model.require_frontend().client.ask(Flush))
        if not flushed.success:
            return PlainTextResponse("The cache cannot be flushed while requests are running or waiting.\n", 400)
    return PlainTextResponse("Cache flushed.\n")


@routes.post("/abort_request")
@takes(AbortBody)
async def abort_request(request: Request) -> Response:
    model, body = find_model(request), await read_fields(request, AbortBody)
    if body.abort_all:
        require_trust(request.scope, "abort_all")
    if models_of(request).only or model.frontend:
        model.require_frontend().client.abort(None if body.abort_all else body.rid)
    return Response()


@routes.post("/pause_generation")
@takes(PauseOptions)
async def pause_generation(request: Request) -> Response:
    frontend = frontend_of(request)
    frontend.client.pause((await read_fields(request, PauseOptions)).mode)
    await status_of(frontend)  # commands are handled in order, so an answer means that the pause is in effect
    return Json({"message": "Generation is paused.", "status": "ok"})


@routes.post("/continue_generation")
async def continue_generation(request: Request) -> Response:
    frontend = frontend_of(request)
    frontend.client.resume()
    await status_of(frontend)
    return Json({"message": "Generation goes on.", "status": "ok"})


@routes.api_route("/start_profile", methods=["GET", "POST"])
@takes(StartProfile)
async def start_profile(request: Request) -> Response:
    await asyncio.to_thread(frontend_of(request).admin.profile, await read_fields(request, StartProfile))
    return PlainTextResponse("Profiling begins with the next step.\n")


@routes.api_route("/stop_profile", methods=["GET", "POST"])
async def stop_profile(request: Request) -> Response:
    traces = (await asyncio.to_thread(frontend_of(request).admin.profile, stop=True)).traces
    return PlainTextResponse("".join(f"Wrote {path}\n" for path in traces) or "No step ran, so there is no trace.\n")


@routes.get("/profile_status")
async def profile_status(request: Request) -> Response:
    state = await asyncio.to_thread(frontend_of(request).admin.profile)
    return Json(
        {"active": state.is_active, "num_steps": state.num_steps, "traces": state.traces, "error": state.failure}
    )
