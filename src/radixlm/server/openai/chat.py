"""POST /v1/chat/completions."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from radixlm.engine.call import NumTop, parse
from radixlm.engine.intake import Order
from radixlm.errors import RequestError
from radixlm.server.openai.base import LOWEST_LOGPROB, Choice, OpenAIReply, choice
from radixlm.text.chat import Conversation
from radixlm.text.stream import REPLACEMENT
from radixlm.types import Output


class ChatBody(Struct):
    messages: Conversation
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    functions: list[Any] | None = None
    modalities: list[str] | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _read(self, body: dict[str, Any]) -> Order:
        own = parse(body, ChatBody)
        if own.tool_choice not in ("auto", "none"):
            raise RequestError("tool_choice", 'forcing a tool call is not supported yet; use "auto" or "none"')
        if own.functions:
            raise RequestError("functions", "use tools instead")
        if set(own.modalities or ()) - {"text"}:
            raise RequestError("modalities", "only text can be generated")
        if own.top_logprobs and not own.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")

        variables = json.loads(self._frontend.args.default_chat_template_kwargs)
        if own.reasoning_effort is not None:
            variables["reasoning_effort"] = own.reasoning_effort
        prompt = self._tokenizer.chat.render(
            own.messages,
            own.tools if own.tools and own.tool_choice == "auto" else None,
            variables | (own.chat_template_kwargs or {}),
            continue_final_message=own.continue_final_message,
        )
        return self._order(
            body,
            {"text": prompt, "return_logprob": own.logprobs, "top_logprobs_num": own.top_logprobs},
            spellings={"text": "messages", "top_logprobs_num": "top_logprobs"},
            defaults={"max_new_tokens": None, **self._model_defaults()},
            add_special_tokens=False,
        )

    def _model_defaults(self) -> dict[str, float]:
        if self._frontend.args.sampling_defaults != "model":
            return {}
        defaults = dict(self._frontend.ready.sampling_defaults)
        if "top_k" in defaults:
            defaults["top_k"] = int(defaults["top_k"]) or -1  # transformers writes 0 for "no limit"
        return defaults

    def _choice(self, index: int, output: Output) -> Choice:
        message = {"role": "assistant", "content": output.text or None, "reasoning_content": None, "tool_calls": None}
        return choice(index, output.finish, message=message, logprobs=self._logprobs(index, output))

    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield choice(index, None, delta={"role": "assistant", "content": ""})
        if output.text or output.logprobs:
            yield choice(index, None, delta={"content": output.text}, logprobs=self._logprobs(index, output))
        if output.finish:
            yield choice(index, output.finish, delta={})

    def _logprobs(self, index: int, output: Output) -> dict[str, Any] | None:
        if self.order.requests[index].logprobs is None:
            return None
        positions = (output.logprobs or [])[: len(output.token_ids)]
        return {"content": [self._entry(at.value, at.token_id) | self._alternatives(at.top) for at in positions]}

    def _alternatives(self, top: Iterable[tuple[float, int]]) -> dict[str, Any]:
        return {"top_logprobs": [self._entry(*pair) for pair in top]}

    def _entry(self, logprob: float, token_id: int) -> dict[str, Any]:
        text = self._tokenizer.pieces[token_id]
        encoded = None if REPLACEMENT in text else list(text.encode())  # unknown for a part of a character
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": encoded}
