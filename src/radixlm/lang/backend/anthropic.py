"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Any

from radixlm.lang.backend import provider
from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.chat_template import get_chat_template
from radixlm.lang.ir import GenParams
from radixlm.lang.media import unpack
from radixlm.lang.transcript import Transcript

SAMPLERS = ("temperature", "top_p", "top_k")  # only some models take them, and the SDK has no arguments for them
NAMES = {"max_new_tokens": "max_tokens", "stop": "stop_sequences", "json_schema": "schema", **{n: n for n in SAMPLERS}}


class Anthropic(BaseBackend):
    chat_template = get_chat_template("claude")
    is_chat_model = True

    def __init__(self, model_name: str, **options: Any) -> None:
        """`options` are the client's, such as `api_key` or `base_url`."""
        self.model_name = model_name
        self.client = provider.load_sdk("anthropic", "anthropic").Anthropic(**options)

    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply:
        message = self.client.messages.create(**self._request(transcript, sampling))
        text = "".join(block.text for block in message.content if block.type == "text")
        return BackendReply([text], _meta_of(message))

    def stream(self, transcript: Transcript, sampling: GenParams) -> Iterator[BackendReply]:
        with self.client.messages.stream(**self._request(transcript, sampling)) as stream:
            for text in stream.text_stream:
                yield BackendReply([text], {})
            yield BackendReply([""], _meta_of(stream.get_final_message()))

    def shutdown(self) -> None:
        self.client.close()

    def _request(self, transcript: Transcript, sampling: GenParams) -> dict[str, Any]:
        request = provider.translate(sampling, NAMES, "Anthropic")
        request["extra_body"] = {name: request.pop(name) for name in SAMPLERS if name in request}
        if "schema" in request:
            request["output_config"] = {"format": {"type": "json_schema", "schema": request.pop("schema")}}
        messages = [each | {"content": _content(each["content"])} for each in transcript.conversation()]
        if messages and messages[0]["role"] == "system":
            request["system"] = messages.pop(0)["content"]
        if transcript.begun.strip():  # the API refuses a begun reply that ends in whitespace
            messages[-1]["content"] = transcript.begun.strip()
        return {"model": self.model_name, "messages": messages, **request}


def _content(content: str | list[dict[str, Any]]) -> Any:
    if isinstance(content, str):
        return content
    text, *media = content
    blocks = [text] if text["text"] else []
    for part in media:
        if part["type"] != "image_url":
            raise ValueError("Anthropic's models take no videos; send frames with image()")
        url = part["image_url"]["url"]
        data = unpack(url)
        source = {"type": "base64", "media_type": data[0], "data": data[1]} if data else {"type": "url", "url": url}
        blocks.append({"type": "image", "source": source})
    return blocks


def _meta_of(message: Any) -> dict[str, Any]:
    if message.stop_reason is None:
        raise ConnectionError("the provider closed the stream before its end")
    usage = message.usage
    is_cut_short = message.stop_reason in ("max_tokens", "model_context_window_exceeded")
    num_prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
    return provider.meta_info(is_cut_short, num_prompt_tokens, usage.output_tokens)
