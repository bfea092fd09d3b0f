"""Builds the requests of /api/chat, /api/generate and /api/embed, and writes their replies."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import structs

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import PromptOptions
from radixlm.engine.frontend.prompts import PromptBatch, check_token_ids
from radixlm.engine.frontend.validation import renaming_errors
from radixlm.errors import OVERFLOW, EngineError, RequestError
from radixlm.server.chat import ChatPipeline, model_defaults
from radixlm.server.framing import JSON_LINES
from radixlm.server.generation import fill_in_middle
from radixlm.server.http_flow import ReplyWriter
from radixlm.server.ollama.body import OllamaBody, OllamaChatBody, OllamaEmbedBody, OllamaGenerateBody, as_data_uri
from radixlm.server.openai.token_report import describe_logprobs
from radixlm.server.serialization import describe, new_id
from radixlm.server.truncation import drop_oldest
from radixlm.text.parsers import Segment, joined, texts_of
from radixlm.types import LogprobQuery, Output

Object = dict[str, Any]


class Arrival(NamedTuple):
    """When a request came and when its model was ready, by `time.monotonic`."""

    received_at: float
    loaded_at: float

    def describe(self) -> dict[str, int]:
        total, load = time.monotonic() - self.received_at, self.loaded_at - self.received_at
        return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(load)}


def error_body(error: Exception) -> Object:
    return {"error": describe(error)["message"]}


def head(model: str) -> Object:
    return {"model": model, "created_at": datetime.now(UTC)}


class OllamaWriter(ReplyWriter):
    """A whole reply is the last event of a stream, with all the text in it."""

    framing = JSON_LINES

    def __init__(self, frontend: Frontend, body: OllamaBody, arrival: Arrival) -> None:
        self._name, self._arrival = body.model_name, arrival
        self._token_texts = frontend.require_tokenizer().token_texts
        self._query = LogprobQuery(num_top=body.top_logprobs) if body.logprobs else None
        self._chat: ChatPipeline | None = None  # None for a prompt that no template shaped
        self._token_ids: list[int] = []
        self._times = arrival.loaded_at, arrival.loaded_at

    @abstractmethod
    def _content(self, segments: list[Segment], is_last: bool) -> Object:
        """The fields that hold these parts of the reply."""

    def whole(self, outputs: list[IndexedOutput]) -> Object:
        ((_, output),) = outputs
        return self._read(output) | self._ending(output)

    def events(self, index: int, output: Output) -> Iterator[Object]:
        event = self._read(output)
        if event.get("logprobs") or _holds_anything(event):
            yield event
        if output.finish:
            yield head(self._name) | self._content([], False) | self._ending(output)

    def failure_events(self, error: Exception) -> Iterable[Object]:
        return [error_body(error)]

    def _read(self, output: Output) -> Object:
        self._token_ids += output.token_ids
        self._times = output.times or self._times
        segments = self._chat.parse(0, output) if self._chat else [Segment("content", output.text)]
        event = head(self._name) | self._content(segments, output.finish is not None) | {"done": False}
        if self._query and output.token_ids:
            event["logprobs"] = describe_logprobs(output, self._query, self._token_texts)
        return event

    def _ending(self, output: Output) -> Object:
        assert output.finish
        if output.finish.reason == "abort":  # the protocol has no such reason to stop
            raise EngineError("the request was aborted", 503)
        admitted_at, first_token_at = self._times
        return {
            "done": True,
            "done_reason": output.finish.reason,
            **self._arrival.describe(),
            "prompt_eval_count": self.group.num_prompt_tokens,
            "prompt_eval_duration": _nanoseconds(first_token_at - admitted_at),
            "eval_count": len(self._token_ids),
            "eval_duration": _nanoseconds(time.monotonic() - first_token_at),
        }


class OllamaChatWriter(OllamaWriter):
    def __init__(self, frontend: Frontend, body: OllamaChatBody, arrival: Arrival) -> None:
        super().__init__(frontend, body, arrival)
        conversation, length = body.conversation(), _find_context(frontend, body.options.num_ctx)
        if body.truncate:
            conversation = drop_oldest(frontend, body, conversation, length)
        self._chat = ChatPipeline(frontend, body, conversation)
        self.group = _check_length(self._chat.make_requests(self._query), body.options.num_ctx)
        self._calls: list[Segment] = []  # they go out whole, at the end

    def _content(self, segments: list[Segment], is_last: bool) -> Object:
        self._calls += [segment for segment in segments if segment.kind in ("call", "arguments")]
        message: Object = {"role": "assistant", **_texts(segments, "content")}
        if is_last and (calls := list(self._list_calls())):
            message["tool_calls"] = calls
        return {"message": message}

    def _list_calls(self) -> Iterator[Object]:
        """A call that the token limit has cut off is left out."""
        parts = joined(self._calls)
        for index, (name, text) in enumerate(zip(texts_of(parts, "call"), texts_of(parts, "arguments"), strict=False)):
            with suppress(msgspec.DecodeError):
                function = {"index": index, "name": name, "arguments": msgspec.json.decode(text)}
                yield {"id": new_id("call"), "function": function}


class OllamaGenerateWriter(OllamaWriter):
    def __init__(self, frontend: Frontend, body: OllamaGenerateBody, arrival: Arrival) -> None:
        super().__init__(frontend, body, arrival)
        tokenizer = frontend.require_tokenizer()
        self._gives_context = not (body.raw or body.suffix or body.images)
        if body.context and not self._gives_context:
            raise RequestError("context", "cannot be given with raw, suffix or images; use /api/chat for a history")
        if body.raw and body.suffix:
            raise RequestError("suffix", "cannot be given with raw; write the model's own markers, or leave raw out")
        context = check_token_ids("context", body.context, frontend.ready.vocab_size)
        history = tokenizer.decode(context, skip_special_tokens=False)
        if body.raw or body.suffix or not tokenizer.chat.source:
            self.group = self._continue_text(frontend, body, history)
        else:
            self._chat = ChatPipeline(frontend, body, body.conversation())
            if history:
                self._chat.prompt = history + self._chat.prompt.removeprefix(tokenizer.info["bos_token"] or "")
            self.group = self._chat.make_requests(self._query)
        _check_length(self.group, body.options.num_ctx)

    def _continue_text(self, frontend: Frontend, body: OllamaGenerateBody, history: str) -> RequestGroup:
        if body.system or body.think:
            problem = "needs a chat template, which raw and suffix leave out and some models lack; leave it out"
            raise RequestError("system" if body.system else "think", problem)
        params = body.sampling_params(frontend, max_new_tokens=None, **model_defaults(frontend)).with_lenient_limit()
        files: Any = {"image": list(map(as_data_uri, body.images)), "video": None} if body.images else None
        batch = PromptBatch.of("text", history + body.prompt, not history, files)
        if body.suffix:
            batch, params = fill_in_middle(frontend, batch, body.suffix, params)
        with renaming_errors({"text": "prompt", "image_data": "images"}):
            return body.make_requests(frontend, batch, PromptOptions(params, self._query))

    def _content(self, segments: list[Segment], is_last: bool) -> Object:
        return _texts(segments, "response")

    def _ending(self, output: Output) -> Object:
        context = {"context": [*self.group.requests[0].prompt, *self._token_ids]} if self._gives_context else {}
        return super()._ending(output) | context


class OllamaEmbedWriter(ReplyWriter):
    generates = False

    def __init__(self, frontend: Frontend, body: OllamaEmbedBody, arrival: Arrival) -> None:
        if frontend.pooler.model.labels:
            raise RequestError("model", "this model gives scores and not embeddings; use /v1/rerank or /v1/classify")
        self._name, self._arrival = body.model, arrival
        if body.truncate and body.truncate_prompt_tokens is None:
            body = structs.replace(body, truncate_prompt_tokens=_find_context(frontend, body.options.num_ctx))
        with renaming_errors({"text": "input"}):
            batch = PromptBatch.of("text", body.input or body.prompt)
            self._call = frontend.pooler.encode(batch, body, body.dimensions or None)
        self.group = _check_length(self._call.group, body.options.num_ctx)

    def whole(self, outputs: list[IndexedOutput]) -> Object:
        vectors = self._call.vectors(outputs)
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        counts = {"prompt_eval_count": self.group.num_prompt_tokens}
        return {"model": self._name, "embeddings": vectors.tolist(), **self._arrival.describe(), **counts}


class OllamaEmbeddingsWriter(OllamaEmbedWriter):
    """The older route, for one text. Its vector is as the model gives it."""

    def __init__(self, frontend: Frontend, body: OllamaEmbedBody, arrival: Arrival) -> None:
        if isinstance(body.input, list) and len(body.input) > 1:
            raise RequestError("input", "this route embeds one text; use /api/embed for several")
        super().__init__(frontend, body, arrival)

    def whole(self, outputs: list[IndexedOutput]) -> Object:
        return {"embedding": self._call.vectors(outputs)[0].tolist()}


def _texts(segments: list[Segment], field: str) -> Object:
    thinking = "".join(texts_of(segments, "reasoning"))
    return {field: "".join(texts_of(segments, "content"))} | ({"thinking": thinking} if thinking else {})


def _holds_anything(event: Object) -> bool:
    return any(map(event.get("message", event).get, ("content", "response", "thinking", "tool_calls")))


def _find_context(frontend: Frontend, num_ctx: int) -> int:
    return min(num_ctx, frontend.ready.max_length) if num_ctx > 0 else frontend.ready.max_length


def _check_length(group: RequestGroup, num_ctx: int) -> RequestGroup:
    if 0 < num_ctx < (length := max(len(request.prompt) for request in group.requests)):
        problem = f"the prompt is too long: {length} tokens > {num_ctx}; raise num_ctx, or leave it out"
        raise RequestError("options.num_ctx", f"{problem} ({OVERFLOW})")
    return group


def _nanoseconds(seconds: float) -> int:
    """At least 1, since clients divide by it."""
    return max(round(seconds * 1e9), 1)
