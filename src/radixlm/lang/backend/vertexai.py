"""Gemini on Vertex AI, through Google's Gen AI SDK, which has replaced `vertexai.generative_models`."""

import base64
import mimetypes
import os
import warnings
from collections.abc import Iterator
from typing import Any

from radixlm.lang.backend import provider
from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.ir import GenParams
from radixlm.lang.media import unpack
from radixlm.lang.transcript import Transcript

NAMES = {
    "max_new_tokens": "max_output_tokens",
    "stop": "stop_sequences",
    "n": "candidate_count",
    "json_schema": "response_json_schema",
    **{name: name for name in ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")},
}
NORMAL_ENDS = ("STOP", "MAX_TOKENS")


class VertexAI(BaseBackend):
    is_chat_model = True

    def __init__(self, model_name: str, safety_settings: Any = None, **options: Any) -> None:
        """`options` are the client's, such as `credentials`. GCP_PROJECT_ID and GCP_LOCATION give two of them."""
        options = {"project": os.environ.get("GCP_PROJECT_ID"), "location": os.environ.get("GCP_LOCATION"), **options}
        if not options["project"]:
            raise ValueError("Vertex AI needs a project: set GCP_PROJECT_ID, or pass project=")
        self.model_name = model_name
        self.client = provider.load_sdk("google.genai", "vertexai").Client(vertexai=True, **options)
        if isinstance(safety_settings, dict):  # as the older SDK took them
            pairs = ([getattr(each, "name", each) for each in pair] for pair in safety_settings.items())
            safety_settings = [{"category": category, "threshold": threshold} for category, threshold in pairs]
        self.safety_settings = safety_settings

    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply:
        return _read(self.client.models.generate_content(**self._request(transcript, sampling)))

    def stream(self, transcript: Transcript, sampling: GenParams) -> Iterator[BackendReply]:
        yield from map(_read, self.client.models.generate_content_stream(**self._request(transcript, sampling)))

    def _request(self, transcript: Transcript, sampling: GenParams) -> dict[str, Any]:
        config = provider.translate(sampling, NAMES, "Vertex AI") | {"safety_settings": self.safety_settings}
        if "response_json_schema" in config:
            config["response_mime_type"] = "application/json"
        messages = transcript.conversation()
        if messages and messages[0]["role"] == "system":
            config["system_instruction"] = {"parts": _parts(messages.pop(0)["content"])}
        contents = [
            {"role": "model" if each["role"] == "assistant" else "user", "parts": _parts(each["content"])}
            for each in messages
        ]
        return {"model": self.model_name, "contents": contents, "config": config}


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"text": content}]
    text, *media = content
    parts = [{"text": text["text"]}] if text["text"] else []
    for url in (part[part["type"]]["url"] for part in media):
        if ";num_frames=" in url.partition(",")[0]:
            warnings.warn("Vertex AI does not support num_frames; it chooses a video's frames itself", stacklevel=1)
        if data := unpack(url):
            parts.append({"inline_data": {"mime_type": data[0], "data": base64.b64decode(data[1])}})
        else:
            parts.append({"file_data": {"mime_type": mimetypes.guess_type(url)[0], "file_uri": url}})
    return parts


def _read(response: Any) -> BackendReply:
    """A whole response, or a chunk of one."""
    if reason := response.prompt_feedback and response.prompt_feedback.block_reason:
        raise RuntimeError(f"Vertex AI refused the prompt: {reason.name}")
    texts, end = [], None
    for candidate in response.candidates or ():
        if candidate.finish_reason and (end := candidate.finish_reason.name) not in NORMAL_ENDS:
            raise RuntimeError(f"Vertex AI stopped the reply: {end}")
        parts = (candidate.content and candidate.content.parts) or ()
        texts.append("".join(part.text or "" for part in parts if not part.thought))
    usage = response.usage_metadata
    counts = (usage.prompt_token_count, usage.candidates_token_count) if usage else (None, None)
    return BackendReply(texts or [""], provider.meta_info(end == "MAX_TOKENS", *counts) if end else {})
