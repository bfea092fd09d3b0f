"""The middleware that checks API keys, and the table of which routes are public, for users or for admins.

Any path that is not listed here is an admin route, so a new route starts out closed. Admin routes need the admin key.
On a server with no key, they need a client on the same machine.
"""

import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from radixlm.config import ServerArgs
from radixlm.server import ollama
from radixlm.server.access_log import ERROR
from radixlm.server.auth.origins import OriginPolicy
from radixlm.server.auth.peers import IS_TRUSTED, is_local, refuse_remote
from radixlm.server.error_replies import error_body_for
from radixlm.server.serialization import Json

PUBLIC_PATHS = frozenset({"/health", "/health_generate", "/ping", "/ready", "/metrics", "/"})
PUBLIC_PREFIX = "/page/"  # the live page's own files
USER_PREFIX = "/v1/"
SESSION_PATHS = frozenset({"/open_session", "/close_session"})  # the only user routes on which a GET has an effect
USER_PATHS = SESSION_PATHS | {
    *("/generate", "/parse_function_call", "/separate_reasoning"),
    *(
        "/encode",
        "/classify",
        "/rerank",
        "/v2/rerank",
        "/tokenize",
        "/detokenize",
        "/tokenizer_info",
        "/openapi.json",
        "/live",
    ),
    *("/model_info", "/get_model_info", "/server_info", "/get_server_info"),
    *(f"/api/{name}" for name in ("chat", "generate", "embed", "embeddings", "tags", "show", "ps", "version")),
    *("/get_load", "/weight_version", "/get_weight_version"),
}
# Admin routes that routers and benchmarks call from other machines, so only a key closes them.
ROUTER_PATHS = frozenset({"/flush_cache", "/abort_request"})


class AccessControl:
    """Checks a request's origin and host, answers CORS preflights, and then checks its key or its address.

    It is plain ASGI, because Starlette's BaseHTTPMiddleware would hide disconnects from the routes.
    """

    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._user_key = args.api_key
        self._admin_key = args.admin_api_key or args.api_key
        self._network_is_trusted = args.network_is_trusted
        self._policy = OriginPolicy(args)
        self._after_origin: ASGIApp = self._authorize
        if origins := self._policy.origins:
            self._after_origin = CORSMiddleware(self._authorize, origins, allow_methods=["*"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, respond = scope["path"], Headers(scope=scope), self._after_origin
        has_key = _has_key(headers, self._user_key) or _has_key(headers, self._admin_key)
        scope[IS_TRUSTED] = has_key or self._network_is_trusted or is_local(scope, headers)
        is_keyless = self._user_key is None if path in SESSION_PATHS else self._admin_key is None and _is_admin(path)
        try:
            self._policy.check(headers, has_key=has_key, is_public=_is_public(path), acts_without_key=is_keyless)
        except HTTPException as error:
            respond = _refusal(scope, error)
        await respond(scope, receive, send)

    async def _authorize(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_error(scope)
        await (self._app if error is None else _refusal(scope, error))(scope, receive, send)

    def _find_error(self, scope: Scope) -> HTTPException | None:
        path, headers = scope["path"], Headers(scope=scope)
        if _is_public(path) or _has_key(headers, self._admin_key):
            return None
        has_user_key = _has_key(headers, self._user_key)
        if not _is_admin(path):
            if has_user_key or self._user_key is None:
                return None
        elif self._admin_key is None:
            return None if scope[IS_TRUSTED] or path in ROUTER_PATHS else refuse_remote(path[:100])
        elif has_user_key:
            return HTTPException(403, "this route needs the server's --admin-api-key")
        advice = "the key is missing or wrong; send it as `Authorization: Bearer KEY`"
        return HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIX)


def _is_admin(path: str) -> bool:
    return not (path.startswith(USER_PREFIX) or path in USER_PATHS or _is_public(path))


def _refusal(scope: Scope, error: HTTPException) -> Response:
    path, scope[ERROR] = scope["path"], error
    body = error_body_for(path, error)
    if error.status_code == 401 and not path.startswith((USER_PREFIX, ollama.routes.prefix)):
        body["error"] = "Unauthorized"  # as SGLang words it
    return Json(body, error.status_code, error.headers)


def _has_key(headers: Headers, key: str | None) -> bool:
    if key is None:
        return False
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers)
