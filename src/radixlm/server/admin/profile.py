"""Routes that start and stop the PyTorch profiler, which writes its traces on the server's machine."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from radixlm.engine.frontend.profiling import ask_to_start, ask_to_stop, check_answer
from radixlm.server.bodies import read_body
from radixlm.server.http_flow import frontend_of, off_loop, takes
from radixlm.server.serialization import Json, decode_object
from radixlm.types import Profile, Profiled, Tracing

routes = APIRouter()


@routes.api_route("/start_profile", methods=["GET", "POST"])
@takes(Tracing)
async def start_profile(request: Request) -> Response:
    client, body = frontend_of(request).client, await read_body(request)
    asked = await off_loop(lambda: ask_to_start(client, decode_object(body or b"{}")))
    check_answer(await asyncio.wrap_future(asked))
    return PlainTextResponse("Profiling begins with the next step.\n")


@routes.api_route("/stop_profile", methods=["GET", "POST"])
async def stop_profile(request: Request) -> Response:
    traces = check_answer(await asyncio.wrap_future(ask_to_stop(frontend_of(request).client)))
    return PlainTextResponse("".join(f"Wrote {path}\n" for path in traces) or "No step ran, so there is no trace.\n")


@routes.get("/profile_status")
async def profile_status(request: Request) -> Response:
    found: Profiled = await asyncio.wrap_future(frontend_of(request).client.ask(Profile))
    return Json(
        {"active": found.is_active, "num_steps": found.num_steps, "traces": found.traces, "error": found.failure}
    )
