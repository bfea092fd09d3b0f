"""Who may call what. A path is the administrator's unless it is listed here, so a new route starts out closed."""

from __future__ import annotations

import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from radixlm.server import anthropic
from radixlm.server.wire import Json, error_body

PUBLIC_PATHS = frozenset({"/health", "/health_generate", "/ping", "/ready", "/metrics", "/"})
PUBLIC_PREFIX = "/page/"  # the live page's own files
USER_PREFIX = "/v1/"
USER_PATHS = frozenset(
    {
        *("/generate", "/open_session", "/close_session", "/parse_function_call", "/separate_reasoning"),
        *("/encode", "/classify", "/tokenize", "/detokenize", "/tokenizer_info", "/openapi.json", "/live"),
        *("/model_info", "/get_model_info", "/server_info", "/get_server_info"),
        *("/get_load", "/weight_version", "/get_weight_version"),
    }
)


class RequireKey:
    """Plain ASGI, so that disconnects reach the routes. At least one of the keys is set."""

    def __init__(self, app: ASGIApp, user_key: str | None, admin_key: str | None) -> None:
        self._app = app
        self._user_key = user_key
        self._admin_key = admin_key or user_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, headers = scope["path"], Headers(scope=scope)
        if path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIX) or _offers(headers, self._admin_key):
            return None
        has_user_key = _offers(headers, self._user_key)
        if path in USER_PATHS or path.startswith(USER_PREFIX):
            if has_user_key or self._user_key is None:
                return None
        elif has_user_key:
            return Json(error_body(HTTPException(403, "this route needs the server's --admin-api-key")), 403)
        error = HTTPException(401, "the key is missing or wrong; send it as `Authorization: Bearer KEY`")
        body = (anthropic.reply.error_body if path.startswith(anthropic.routes.prefix) else error_body)(error)
        if not path.startswith(USER_PREFIX):
            body["error"] = "Unauthorized"  # as SGLang words it
        return Json(body, 401, {"WWW-Authenticate": "Bearer"})


def _offers(headers: Headers, key: str | None) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return key is not None and any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers)
