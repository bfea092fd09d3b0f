"""Assembles the application: routes, authentication, CORS and error replies."""

from __future__ import annotations

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, RequestError
from radixlm.server import batches, control, metrics, native, openai, status, tokens
from radixlm.server.keys import RequireKey
from radixlm.server.wire import error_response

# A request is tried against them in this order, so the busiest come first.
ROUTERS = (
    openai.routes,
    native.routes,
    status.routes,
    metrics.routes,
    tokens.routes,
    batches.routes,
    control.routes,
)


def create_app(args: ServerArgs) -> FastAPI:
    """An application that answers 503 until `state.frontend` is set. Its owner also sets `state.storage`."""
    app = FastAPI(openapi_url=None)
    app.state.frontend = None
    for routes in ROUTERS:
        app.include_router(routes)
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    if args.api_key or args.admin_api_key:
        app.add_middleware(RequireKey, user_key=args.api_key, admin_key=args.admin_api_key)
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    return app
