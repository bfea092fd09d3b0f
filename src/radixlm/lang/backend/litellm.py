"""The providers that LiteLLM reaches, through its chat completions."""

from collections.abc import Iterator, Mapping
from typing import Any

from radixlm.lang.backend import provider
from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.chat_template import ChatTemplate
from radixlm.lang.ir import GenParams
from radixlm.lang.transcript import Transcript


class LiteLLM(BaseBackend):
    is_chat_model = True

    def __init__(
        self,
        model_name: str,
        chat_template: ChatTemplate | None = None,
        api_key: str | None = None,
        organization: str | None = None,
        base_url: str | None = None,
        timeout: float | None = 600,
        max_retries: int | None = None,
        default_headers: Mapping[str, str] | None = None,
    ) -> None:
        self._sdk = provider.load_sdk("litellm", "litellm")
        self.model_name = model_name
        self.chat_template = chat_template or self.chat_template
        options = {"api_key": api_key, "organization": organization, "base_url": base_url, "timeout": timeout}
        options |= {"max_retries": max_retries}
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._headers = default_headers

    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply:
        return provider.read_completion(self._complete(transcript, sampling))

    def stream(self, transcript: Transcript, sampling: GenParams) -> Iterator[BackendReply]:
        chunks = self._complete(transcript, sampling, stream=True, stream_options={"include_usage": True})
        return provider.read_chunks(chunks)

    def _complete(self, transcript: Transcript, sampling: GenParams, **extras: Any) -> Any:
        messages = transcript.conversation()
        if transcript.begun.strip():
            messages[-1]["prefix"] = True  # LiteLLM's way to ask that a reply be continued
        if self._headers:
            extras["extra_headers"] = dict(self._headers)
        settings = provider.chat_settings(sampling, "LiteLLM")
        return self._sdk.completion(model=self.model_name, messages=messages, **settings, **self._options, **extras)
