"""The commands' HTTP client. Every failure is an `EngineError` of one line that names the address and the cause."""

from __future__ import annotations

import asyncio
import os
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from radixlm.errors import EngineError
from radixlm.server.launch import allow_many_connections
from radixlm.tools.reports import printable

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")

DEFAULT_PORT = 30000
UNREACHABLE = 0  # the status code of a request that got no reply
CONNECT_SECONDS = 60
SILENT_SECONDS = 6 * 3600  # a reply that is not streamed may wait long in a queue


class Client:
    """A context manager with an event loop of its own. `get` and `post` block; give coroutines to `run`."""

    def __init__(self, url: str, api_key: str | None = None, headers: Mapping[str, str] | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        key = api_key or os.environ.get("OPENAI_API_KEY")
        authorization = f"Bearer {key}" if key else os.environ.get("API_KEY")
        self._headers = {"content-type": "application/json"}
        if authorization:
            self._headers["authorization"] = authorization
        self._headers |= {name.lower(): value for name, value in (headers or {}).items()}

    @classmethod
    def of(cls, options: Namespace, default_port: int = DEFAULT_PORT) -> Self:
        """From the flags of `add_address_flags`."""
        host = f"[{options.host}]" if options.host.count(":") > 1 and "[" not in options.host else options.host
        url = options.base_url or f"{host}:{options.port or default_port}"
        return cls(url, options.api_key, dict(options.header or ()))

    def __enter__(self) -> Self:
        import aiohttp

        async def open_session() -> aiohttp.ClientSession:
            # A connection for each request: one that is kept may be closed by the server just as it is used again.
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS),
                headers=self._headers,
            )

        allow_many_connections()
        self._faults = (aiohttp.ClientError, OSError, ValueError)
        self._runner = asyncio.Runner()
        self._session = self.run(open_session())
        return self

    def __exit__(self, *exception: object) -> None:
        self.run(self._session.close())
        self._runner.close()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(work)

    def get(self, path: str) -> Any:
        return self.run(self.fetch(path))

    def post(self, path: str, body: Any = None) -> Any:
        return self.run(self.fetch(path, body or {}))

    def describe(self, path: str) -> dict[str, Any]:
        """GET one of SGLang's information routes. Returns {} if the server has no such route."""
        try:
            found = self.get(path)
        except EngineError as error:
            if error.status_code not in (400, 404, 405):
                raise
            return {}
        return found if isinstance(found, dict) else {}

    def find_model(self) -> str:
        try:
            return str(self.describe("/v1/models")["data"][0]["id"])
        except (LookupError, TypeError):
            raise EngineError(f"{self.url}/v1/models lists no model; check the address, or give --model") from None

    async def fetch(self, path: str, body: Any = None) -> Any:
        """POST a body, or GET without one. Returns the reply's JSON, or its text if it is not JSON."""
        async with self._open(path, body) as response:
            content = await response.read()
            return msgspec.json.decode(content) if "json" in response.content_type else content.decode()

    async def stream(self, path: str, body: Any, take: Callable[[bytes], None]) -> None:
        """Give `take` each server-sent event's data as it arrives. A reply that is plain JSON is one event."""
        async with self._open(path, body) as response:
            if response.content_type == "application/json" and not body.get("stream"):
                return take(await response.read())
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    _take_line(line, take)
            _take_line(rest, take)

    @asynccontextmanager
    async def _open(self, path: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + path
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(method, url, data=data) as response:
                if response.status != 200:
                    advice = "; give --api-key or set OPENAI_API_KEY" if response.status == 401 else ""
                    cause = explain(await response.read()) or response.reason
                    raise EngineError(f"{url} answered {response.status}: {cause}{advice}", response.status)
                yield response
        except msgspec.DecodeError as error:
            raise EngineError(f"{url} gave a reply of another form ({error}); check the address") from None
        except self._faults as error:
            cause = explain(str(error)) or type(error).__name__
            raise EngineError(f"no reply from {url} ({cause}); check that the server runs there", UNREACHABLE) from None


def user_message(text: str, images: Sequence[str] = ()) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def explain(error: Any) -> str:
    """The message in an error's body, in any of the shapes that servers use."""
    if isinstance(error, bytes):
        try:
            error = msgspec.json.decode(error)
        except ValueError:
            error = error.decode(errors="replace")
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return printable(" ".join(str(error).split())[:300])


def _take_line(line: bytes, take: Callable[[bytes], None]) -> None:
    line = line.removeprefix(b"data:").strip()
    if line.startswith(b"{"):  # not a comment, a name, or [DONE]
        take(line)
