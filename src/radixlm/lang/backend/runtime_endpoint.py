"""A server as a backend. Each call sends the whole text, and the prefix cache does the rest."""

from __future__ import annotations

import json
import ssl
import warnings
from collections.abc import Iterator
from http.client import HTTPResponse
from os import PathLike
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from radixlm.lang.backend.generate_api import Body, GenerateBackend
from radixlm.lang.chat_template import get_chat_template

if TYPE_CHECKING:
    from radixlm.lang.backend.runtime import Runtime as Runtime


class ServerError(RuntimeError):
    """The server refused or failed a request. The message is the body of its reply."""

    def __init__(self, body: str, status_code: int = 500) -> None:
        super().__init__(body)
        self.status_code = status_code


class RuntimeEndpoint(GenerateBackend):
    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | PathLike[str] | None = None,
        chat_template_name: str | None = None,
    ) -> None:
        """`verify` is a file of certificates to trust. A named chat template replaces the model's own."""
        super().__init__()
        if not base_url.lower().startswith(("http://", "https://")):
            raise ValueError(f"base_url must begin with http:// or https://; got {base_url!r}")
        self.base_url = base_url.rstrip("/")
        self.api_key = api_key
        trust = ssl.create_default_context(cafile=verify) if isinstance(verify, str | PathLike) else None
        is_local = urlsplit(base_url).hostname in ("localhost", "127.0.0.1", "::1")  # where no proxy could reach
        self._opener = build_opener(HTTPSHandler(context=trust), ProxyHandler({} if is_local else None))
        self.model_info = self.call("/get_model_info")
        self.chat_template = get_chat_template(chat_template_name) if chat_template_name else self._own_template()
        if not chat_template_name and self._tokenizer is None:
            warnings.warn(
                "this server does not show its chat template; for roles, give chat_template_name", stacklevel=2
            )

    def get_model_name(self) -> str:
        return str(self.model_info["model_path"])

    def call(self, path: str, body: Body | None = None) -> Any:
        """A route's JSON reply: to a POST of `body`, or else to a GET."""
        with self.open(path, body) as response:
            return json.load(response)

    def open(self, path: str, body: Body | None = None, method: str | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body, default=_plain).encode()
        headers = {"Content-Type": "application/json; charset=utf-8"}
        request = Request(self.base_url + path, data, headers, method=method)
        if self.api_key is not None:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        try:
            response: HTTPResponse = self._opener.open(request)
        except HTTPError as error:
            with error:
                raise ServerError(error.read().decode(errors="replace") or str(error), error.code) from None
        except URLError as error:
            raise ConnectionError(f"cannot reach {self.base_url} ({error.reason}); is the server running?") from None
        return response

    def request(self, body: Body) -> Any:
        return self.call("/generate", body)

    def events(self, body: Body) -> Iterator[Body]:
        with self.open("/generate", body) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise ServerError(data.decode())
                yield event
        raise ConnectionError(f"{self.base_url} closed the stream before its end")

    def flush_cache(self) -> bool:
        self.open("/flush_cache", method="POST").close()
        return True

    def get_server_info(self) -> dict[str, Any]:
        return dict(self.call("/get_server_info"))

    def start_profile(self) -> None:
        self.open("/start_profile").close()

    def stop_profile(self) -> None:
        self.open("/stop_profile").close()

    def _tokenizer_info(self) -> dict[str, Any] | None:
        try:
            return dict(self.call("/tokenizer_info"))
        except ServerError as error:
            if error.status_code not in (400, 404):  # it has no tokenizer, or no such route
                raise
            return None

    def _encode(self, text: str) -> list[int]:
        return list(self.call("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"])


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a setting cannot be a `{type(value).__name__}`")
    return value.tolist()


def __getattr__(name: str) -> Any:
    """SGLang's users also import `Runtime` from here."""
    if name != "Runtime":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from radixlm.lang.backend.runtime import Runtime

    return Runtime
