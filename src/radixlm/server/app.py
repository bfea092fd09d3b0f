"""Builds the FastAPI application: routes, access control and error replies."""

import difflib
from collections import defaultdict
from http import HTTPStatus

from fastapi import Depends, FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, RequestError
from radixlm.server import (
    anthropic,
    batches,
    generate,
    live_page,
    ollama,
    openai,
    openapi,
    parsing,
    pooling,
    status,
    tokenization,
)
from radixlm.server.access_log import ERROR, AccessLog, ResponseCounts
from radixlm.server.admin import control, unloading, weights
from radixlm.server.auth.middleware import ROUTER_PATHS, AccessControl
from radixlm.server.error_replies import error_body_for
from radixlm.server.failure_pacing import FailurePacing
from radixlm.server.http_flow import hold_model
from radixlm.server.openai import responses, transcriptions
from radixlm.server.serialization import Json, describe
from radixlm.server.served_models import ServedModels

ADMIN_ROUTERS = (control.routes, weights.routes)  # their routes act on the model that ?model= names
# Starlette matches routes in this order, so the busiest come first.
ROUTERS = (
    openai.routes,
    generate.routes,
    pooling.routes,
    responses.routes,
    anthropic.routes,
    ollama.routes,
    transcriptions.routes,
    status.routes,
    tokenization.routes,
    parsing.routes,
    batches.routes,
    *ADMIN_ROUTERS,
    unloading.routes,
    live_page.routes,
    openapi.routes,
)


def create_app(args: ServerArgs, models: ServedModels | None = None) -> FastAPI:
    """By default it serves the model of `args`, once that is attached. The caller must set `state.storage`."""
    app = FastAPI(openapi_url=None)
    app.state.models = models or ServedModels(args)
    app.state.responses = responses.Responses()
    app.state.live_stats = defaultdict(live_page.LiveStats)  # by model
    app.state.response_counts = ResponseCounts()
    app.state.routers = ROUTERS
    for routes in ROUTERS:
        app.include_router(routes, dependencies=[Depends(_hold_for_admin)] * (routes in ADMIN_ROUTERS))
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(AccessControl, args=args)
    return app


def add_outer_middleware(app: FastAPI, args: ServerArgs) -> ASGIApp:
    """These also see the 500 with which Starlette, outside its own middleware, answers an unexpected exception."""
    outer = _with_trace_context(app) if args.enable_trace else app
    if args.disaggregation_mode == "decode":
        outer = FailurePacing(outer, args.disaggregation_timeout)
    return AccessLog(outer, app.state.response_counts, logs_successes=args.log_requests)


def _with_trace_context(app: ASGIApp) -> ASGIApp:
    from radixlm.engine.frontend.tracing import continue_trace

    async def traced(scope: Scope, receive: Receive, send: Send) -> None:
        with continue_trace(Headers(scope=scope)):
            await app(scope, receive, send)

    return traced


async def _hold_for_admin(request: Request) -> None:
    if request.scope["path"] not in ROUTER_PATHS:  # which have nothing to do for a model that is not loaded
        await hold_model(request, pins=True)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        error = HTTPException(error.status_code, _explain_routing(request, error), error.headers)
    request.scope[ERROR] = error
    return Json(error_body_for(request.url.path, error), describe(error)["code"], getattr(error, "headers", None))


def _explain_routing(request: Request, error: HTTPException) -> str:
    """A helpful message to replace Starlette's bare "Not Found" and "Method Not Allowed"."""
    path = request.scope["path"][:100]
    if error.status_code == 405:
        return f"{path} does not take {request.method}; /openapi.json lists each route's methods"
    if error.status_code != 404:
        return error.detail
    paths = [getattr(route, "path", "") for routes in ROUTERS for route in routes.routes]
    similar = difflib.get_close_matches(path, paths, n=1, cutoff=0.8)
    return f"there is no route {path}; " + (f"did you mean {similar[0]}?" if similar else "/openapi.json lists them")
