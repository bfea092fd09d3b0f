"""Builds the FastAPI application: routes, access control and error replies."""

import difflib
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, RequestError
from radixlm.server import (
    anthropic,
    batches,
    generate,
    live_page,
    metrics,
    openai,
    openapi,
    parsing,
    pooling,
    status,
    tokenization,
)
from radixlm.server.admin import control, weights
from radixlm.server.auth.middleware import AccessControl
from radixlm.server.openai import responses
from radixlm.server.serialization import error_response

# Starlette matches routes in this order, so the busiest come first.
ROUTERS = (
    openai.routes,
    generate.routes,
    pooling.routes,
    responses.routes,
    anthropic.routes,
    status.routes,
    metrics.routes,
    tokenization.routes,
    parsing.routes,
    batches.routes,
    control.routes,
    weights.routes,
    live_page.routes,
    openapi.routes,
)


def create_app(args: ServerArgs) -> FastAPI:
    """The app answers 503 until the caller sets `state.frontend`. The caller must also set `state.storage`."""
    app = FastAPI(openapi_url=None)
    app.state.frontend = None
    app.state.responses = responses.Responses()
    app.state.live_stats = live_page.LiveStats()
    app.state.routers = ROUTERS
    for routes in ROUTERS:
        app.include_router(routes)
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(AccessControl, args=args)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        error = HTTPException(error.status_code, _explain_routing(request, error), error.headers)
    is_anthropic = request.url.path.startswith(anthropic.routes.prefix)
    return await (anthropic.error_response if is_anthropic else error_response)(request, error)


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
