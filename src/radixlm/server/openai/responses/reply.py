"""Writes a chat reply as a response: a list of output items, and the events that build it up."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.errors import RequestError
from radixlm.server.chat import ChatPipeline
from radixlm.server.framing import NAMED_SSE
from radixlm.server.http_flow import ReplyWriter
from radixlm.server.openai.responses.body import ResponsesBody, TextOptions
from radixlm.server.openai.responses.items import InputItem
from radixlm.server.openai.responses.output_item import Object, OutputItem
from radixlm.server.openai.responses.store import ResponseStore
from radixlm.server.openai.responses.tools import OfferedTool
from radixlm.server.serialization import describe, new_id
from radixlm.server.truncation import drop_oldest
from radixlm.types import Output

STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}
ECHOED = "instructions tools tool_choice parallel_tool_calls max_output_tokens previous_response_id store background"
ECHOED += " metadata reasoning truncation"


class ResponseWriter(ReplyWriter):
    framing = NAMED_SSE

    def __init__(self, store: ResponseStore, frontend: Frontend, body: ResponsesBody) -> None:
        self.body = body
        self.id = new_id("resp")
        self._store = store
        self._history = _history(store, body)
        self._tools = body.offered_tools(self._history)
        self._chat = _pipeline(frontend, body, self._history, self._tools)
        self.group = self._chat.make_requests()
        given, text = body.sampling.given_as, body.text or TextOptions()
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model_name,
            **{name: getattr(body, name) for name in ECHOED.split()},
            **{name: getattr(body.sampling, name) if name in given else None for name in ("temperature", "top_p")},
            "text": {"format": text.format or {"type": "text"}, "verbosity": text.verbosity or "medium"},
        }
        self._items: list[Object] = []
        self._open: OutputItem | None = None
        self._num_new_tokens = 0
        self._has_begun = False
        self._numbers = itertools.count()

    def snapshot(self, status: str, **fields: Any) -> Object:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(self._items), **unknown, **fields}

    def whole(self, outputs: list[IndexedOutput]) -> Object:
        *_, last = self.events(*outputs[0])
        return dict(last["response"])

    def events(self, index: int, output: Output) -> Iterable[Object]:
        return self._numbered(self._advance(output))

    def ping_events(self) -> Iterable[Object]:
        """Codex counts only events as signs of life."""
        return self._numbered(self._progress())

    def failure_events(self, error: Exception) -> Iterable[Object]:
        details = describe(error)
        flat = {"code": "invalid_prompt" if details["code"] == 400 else "server_error", "message": details["message"]}
        failed = self._keep(self.snapshot("failed", error=flat))
        # OpenAI's client raises only for an event that has a nested error.
        notice = {"type": "error", **flat, "param": details["param"], "error": details}
        return self._numbered([notice, {"type": "response.failed", "response": failed}])

    def _progress(self) -> list[Object]:
        names, self._has_begun = ["in_progress"] if self._has_begun else ["created", "in_progress"], True
        return [{"type": f"response.{name}", "response": self.snapshot("in_progress")} for name in names]

    def _advance(self, output: Output) -> Iterator[Object]:
        if not self._has_begun:
            yield from self._progress()
        self._num_new_tokens += len(output.token_ids)
        for segment in self._chat.parse(0, output):
            if segment.kind == "call" or self._open is None or segment.kind != self._open.kind:
                yield from self._close("completed")
                self._open = OutputItem(self.id, len(self._items), segment, self._tools)
                yield from self._open.begin()
            if segment.kind != "call":
                yield from self._open.extend(segment.text)
        if output.finish:
            status = STATUSES[output.finish.reason]
            yield from self._close("completed" if status == "completed" else "incomplete")
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            ending = {"completed_at": int(time.time()) if status == "completed" else None, "usage": self._usage(output)}
            response = self._keep(self.snapshot(status, incomplete_details=details, **ending))
            yield {
                "type": "response.completed" if status == "completed" else "response.incomplete",
                "response": response,
            }

    def _close(self, status: str) -> Iterator[Object]:
        if self._open is not None:
            *events, done = self._open.end(status)
            self._items.append(done["item"])
            yield from (*events, done)

    def _keep(self, response: Object) -> Object:
        if self.body.store:
            self._store.put(response, self._history + msgspec.convert(self._items, list[InputItem]))
        return response

    def _usage(self, last: Output) -> Object:
        num_prompt = len(self.group.requests[0].prompt)
        return {
            "input_tokens": num_prompt,
            "input_tokens_details": {"cached_tokens": last.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._num_new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._chat.num_reasoning_tokens},
            "total_tokens": num_prompt + self._num_new_tokens,
        }

    def _numbered(self, events: Iterable[Object]) -> list[Object]:
        return [{**event, "sequence_number": next(self._numbers)} for event in events]


def count_input(store: ResponseStore, frontend: Frontend, body: ResponsesBody) -> Object:
    history = _history(store, body)
    chat = _pipeline(frontend, body, history, body.offered_tools(history))
    return {"object": "response.input_tokens", "input_tokens": len(chat.tokenize())}


def _pipeline(
    frontend: Frontend, body: ResponsesBody, history: list[InputItem], tools: dict[str, OfferedTool]
) -> ChatPipeline:
    conversation = body.conversation(history, tools)
    if body.truncation == "auto":
        conversation = drop_oldest(frontend, body, conversation, frontend.ready.max_length)
    return ChatPipeline(frontend, body, conversation)


def _history(store: ResponseStore, body: ResponsesBody) -> list[InputItem]:
    """The items of the previous response, followed by this request's input."""
    earlier = [] if body.previous_response_id is None else store.history(body.previous_response_id)
    if earlier is None:
        problem = "there is no such response: it is still running, was not stored, or has been dropped"
        raise RequestError("previous_response_id", f"{problem}; send the whole conversation as input")
    given = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    return earlier + store.resolve(given)
