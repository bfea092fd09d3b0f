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
from radixlm.server.http_flow import ReplyWriter
from radixlm.server.openai.responses.body import InputItem, ResponsesBody, to_messages
from radixlm.server.openai.responses.store import ResponseStore
from radixlm.server.serialization import describe, new_id
from radixlm.text.messages import Message
from radixlm.text.parsers import Segment
from radixlm.types import Output

Object = dict[str, Any]

STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}
ECHOED = "instructions tools tool_choice parallel_tool_calls max_output_tokens previous_response_id store background"
ECHOED += " metadata reasoning"


class ResponseWriter(ReplyWriter):
    names_events = True

    def __init__(self, store: ResponseStore, frontend: Frontend, body: ResponsesBody) -> None:
        self.body = body
        self.id = new_id("resp")
        self._store = store
        self._frontend = frontend
        self._history = _history(store, body)
        self._chat = ChatPipeline(frontend, body, body.conversation(self._history))
        self.group = self._chat.make_requests()
        given = body.sampling.given_as
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model_name,
            **{name: getattr(body, name) for name in ECHOED.split()},
            **{name: getattr(body.sampling, name) if name in given else None for name in ("temperature", "top_p")},
            "truncation": "disabled",
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
        }
        self._items: list[Object] = []
        self._open: _OpenItem | None = None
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

    def failure_events(self, error: Exception) -> Iterable[Object]:
        details = describe(error)
        flat = {"code": "invalid_prompt" if details["code"] == 400 else "server_error", "message": details["message"]}
        failed = self._keep(self.snapshot("failed", error=flat))
        # OpenAI's client raises only for an event that has a nested error.
        notice = {"type": "error", **flat, "param": details["param"], "error": details}
        return self._numbered([notice, {"type": "response.failed", "response": failed}])

    def _advance(self, output: Output) -> Iterator[Object]:
        if not self._has_begun:
            self._has_begun = True
            for name in "created", "in_progress":
                yield {"type": f"response.{name}", "response": self.snapshot("in_progress")}
        self._num_new_tokens += len(output.token_ids)
        for segment in self._chat.parse(0, output):
            if segment.kind == "call" or self._open is None or segment.kind != self._open.kind:
                yield from self._close("completed")
                self._open = _OpenItem(len(self._items), segment)
                yield from self._open.begin()
            if segment.kind != "call":
                yield self._open.extend(segment.text)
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
            self._store.put(response, self._history + to_messages(msgspec.convert(self._items, list[InputItem])))
        return response

    def _usage(self, last: Output) -> Object:
        thoughts = [item["content"][0]["text"] for item in self._items if item["type"] == "reasoning"]
        num_reasoning = sum(map(len, self._frontend.require_tokenizer().encode(thoughts, add_special_tokens=False)))
        num_cached = last.num_cached_tokens if self._frontend.args.enable_cache_report else 0
        num_prompt = len(self.group.requests[0].prompt)
        return {
            "input_tokens": num_prompt,
            "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
            "output_tokens": self._num_new_tokens,
            "output_tokens_details": {"reasoning_tokens": min(num_reasoning, self._num_new_tokens)},
            "total_tokens": num_prompt + self._num_new_tokens,
        }

    def _numbered(self, events: Iterable[Object]) -> list[Object]:
        return [{**event, "sequence_number": next(self._numbers)} for event in events]


def count_input(store: ResponseStore, frontend: Frontend, body: ResponsesBody) -> Object:
    chat = ChatPipeline(frontend, body, body.conversation(_history(store, body)))
    return {"object": "response.input_tokens", "input_tokens": len(chat.tokenize())}


def _history(store: ResponseStore, body: ResponsesBody) -> list[Message]:
    """The messages of the previous response, followed by this request's input."""
    earlier = [] if body.previous_response_id is None else store.history(body.previous_response_id)
    if earlier is None:
        problem = "there is no such response: it is still running, was not stored, or has been dropped"
        raise RequestError("previous_response_id", f"{problem}; send the whole conversation as input")
    return earlier + body.input_messages()


class _OpenItem:
    """The output item that is being streamed. Reasoning and messages hold their text in one content part."""

    def __init__(self, index: int, first: Segment) -> None:
        self.kind = "arguments" if first.kind == "call" else first.kind
        self._index = index
        self._texts: list[str] = []
        self._item: Object
        self._part: Object | None = None
        if first.kind == "call":
            self._item = {"id": new_id("fc"), "type": "function_call", "call_id": new_id("call"), "name": first.text}
        elif first.kind == "reasoning":
            self._item = {"id": new_id("rs"), "type": "reasoning", "summary": []}
            self._part = {"type": "reasoning_text"}
        else:
            self._item = {"id": new_id("msg"), "type": "message", "role": "assistant"}
            self._part = {"type": "output_text", "annotations": [], "logprobs": []}
        self._subject = self._part["type"] if self._part else "function_call_arguments"

    def begin(self) -> Iterator[Object]:
        empty: Object = {"content": []} if self._part else {"arguments": ""}
        yield self._item_event("added", "in_progress", **empty)
        if self._part:
            yield self._event("content_part.added", part={**self._part, "text": ""})

    def extend(self, text: str) -> Object:
        self._texts.append(text)
        return self._event(f"{self._subject}.delta", delta=text)

    def end(self, status: str) -> Iterator[Object]:
        text = "".join(self._texts)
        if self._part:
            part = {**self._part, "text": text}
            yield self._event(f"{self._subject}.done", text=text)
            yield self._event("content_part.done", part=part)
            yield self._item_event("done", status, content=[part])
        else:
            yield self._event(f"{self._subject}.done", name=self._item["name"], arguments=text)
            yield self._item_event("done", status, arguments=text)

    def _event(self, name: str, /, **fields: Any) -> Object:
        if self._part:
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return {"type": f"response.{name}", "item_id": self._item["id"], "output_index": self._index, **fields}

    def _item_event(self, name: str, status: str, **fields: Any) -> Object:
        item = {**self._item, "status": status, **fields}
        return {"type": f"response.output_item.{name}", "output_index": self._index, "item": item}
