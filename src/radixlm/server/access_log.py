"""The access log: gives each request an id, logs those that are refused or fail, and counts all of them by status."""

import logging
import re
import time
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from http import HTTPStatus

from prometheus_client.core import CounterMetricFamily, Metric
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from radixlm.server.serialization import describe, new_id

logger = logging.getLogger(__name__)

ERROR = "radixlm.error"  # the key of the ASGI scope under which a route leaves the error that it reports
# And the one under which it finds the server's own `send`. No middleware reads a body, so a stream may skip them.
DIRECT_SEND = "radixlm.send"
PROBES = frozenset({"/health", "/health_generate", "/ping", "/ready"})  # whose 503 is an answer, and not a failure
VALID_ID = re.compile(r"[!-~]{1,128}")
# A message quotes what the client sent, or another library's error after a colon or in brackets. Its advice follows.
QUOTED = re.compile(r"""(?<!\w)(['"`]).*(\1(?!\w)|$)""")
DETAILS = re.compile(r": | \(|; |\n")


class ResponseCounts(Counter[tuple[str, str, str]]):
    """A Prometheus collector."""

    def collect(self) -> Iterator[Metric]:
        labels = "endpoint", "method", "status_code"
        family = CounterMetricFamily("sglang:http_responses", "HTTP requests that have ended.", labels=labels)
        for values, count in self.items():
            family.add_metric(values, count)
        yield family


class AccessLog:
    def __init__(self, app: ASGIApp, counts: ResponseCounts, *, logs_successes: bool) -> None:
        self._app, self._counts, self._logs_successes = app, counts, logs_successes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, began, status = Headers(scope=scope).get("x-request-id", ""), time.monotonic(), 0
        request_id = given if VALID_ID.fullmatch(given) else new_id("req")
        scope[DIRECT_SEND] = send

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if status and scope["path"] not in PROBES:
                self._record(scope, request_id, status, time.monotonic() - began)

    def _record(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        """A stream that fails has sent a 200 already, and is recorded under its error's status."""
        cause = ""
        if error := scope.get(ERROR):
            status, cause = describe(error)["code"], find_cause(error)
        method, path = scope["method"], scope["path"][:100]
        self._counts[getattr(scope.get("route"), "path", "other"), method, str(status)] += 1
        if status >= 400 or (self._logs_successes and method == "POST"):
            with suppress(ValueError):
                cause = cause or HTTPStatus(status).phrase
            fields = {"request_id": request_id, "method": method, "path": path, "status": status, "cause": cause}
            level = logging.WARNING if status >= 500 else logging.INFO
            extra = {"fields": fields | {"seconds": round(seconds, 3)}}
            logger.log(level, "%s %r %d for %s: %r", method, path, status, request_id, cause, extra=extra)


def find_cause(error: Exception) -> str:
    """The start of an error's message, without anything that it quotes of the request."""
    described = describe(error)
    prefix = f"{described['param']}: " if described["param"] else ""
    problem = QUOTED.sub("...", described["message"].removeprefix(prefix)[:300])
    return prefix[:100] + DETAILS.split(problem)[0]
