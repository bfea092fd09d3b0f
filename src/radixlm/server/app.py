"""Assembles the application: routes, authentication, CORS and error replies."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, RequestError
from radixlm.server import (
    anthropic,
    batches,
    control,
    metrics,
    native,
    openai,
    page,
    parsing,
    pooling,
    profile,
    schema,
    status,
    tokens,
    weights,
)
from radixlm.server.keys import RequireKey
from radixlm.server.openai import responses
from radixlm.server.wire import error_response

# A request is tried against them in this order, so the busiest come first.
ROUTERS = (
    openai.routes,
    native.routes,
    pooling.routes,
    responses.routes,
    anthropic.routes,
    status.routes,
    metrics.routes,
    tokens.routes,
    parsing.routes,
    batches.routes,
    control.routes,
    weights.routes,
    profile.routes,
    page.routes,
    schema.routes,
)


def create_app(args: ServerArgs) -> FastAPI:
    """An application that answers 503 until `state.frontend` is set. Its owner also sets `state.storage`."""
    app = FastAPI(openapi_url=None)
    app.state.frontend = None
    app.state.responses = responses.Responses()
    app.state.lookout = page.Lookout()
    app.state.routers = ROUTERS
    for routes in ROUTERS:
        app.include_router(routes)
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if args.api_key or args.admin_api_key:
        app.add_middleware(RequireKey, user_key=args.api_key, admin_key=args.admin_api_key)
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    is_anthropic = request.url.path.startswith(anthropic.routes.prefix)
    return await (anthropic.error_response if is_anthropic else error_response)(request, error)
