"""Assembles the application: routes, authentication, CORS and error replies."""

from __future__ import annotations

import hmac

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from radixlm.errors import EngineError, RequestError
from radixlm.server import control, native, openai, status, tokens
from radixlm.server.wire import Json, error_response

# A request is tried against them in this order, so the busiest come first.
ROUTERS = (
    openai.routes,
    native.routes,
    status.routes,
    tokens.routes,
    control.routes,
)
PUBLIC_PATHS = frozenset({"/health", "/health_generate", "/ping", "/ready"})


def create_app(api_key: str | None) -> FastAPI:
    """An application that answers 503 until `state.frontend` is set."""
    app = FastAPI(openapi_url=None)
    app.state.frontend = None
    for routes in ROUTERS:
        app.include_router(routes)
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    if api_key is not None:
        app.add_middleware(RequireKey, key=api_key)
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    return app


class RequireKey:
    """Denies every path that is not listed as public. Plain ASGI, so that disconnects reach the routes."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope["path"] in PUBLIC_PATHS or scope.get("method") == "OPTIONS" or self._has_key(scope)
        await (self._app if allowed else Json({"error": "Unauthorized"}, 401))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(offer.encode("latin-1"), self._key) for offer in offers)
