"""Writes a chat reply as an Anthropic message: a list of content blocks, or the events that build it up."""

from collections.abc import Iterable, Iterator
from typing import Any

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.errors import EngineError, RequestError
from radixlm.server.anthropic.body import MessagesBody
from radixlm.server.chat import ChatPipeline
from radixlm.server.framing import NAMED_SSE
from radixlm.server.http_flow import ReplyWriter
from radixlm.server.serialization import decode_object, describe, new_id
from radixlm.text.parsers import Segment
from radixlm.types import Finish, Output

Object = dict[str, Any]

DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class MessageWriter(ReplyWriter):
    framing = NAMED_SSE

    def __init__(self, frontend: Frontend, body: MessagesBody) -> None:
        self._chat = ChatPipeline(frontend, body, body.conversation())
        self.group = self._chat.make_requests()
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": body.model_name}
        self._stop_sequences = body.sampling.stop_strings  # without those that a named template adds
        self._max_tokens = body.sampling.max_new_tokens or 0
        self._has_begun = False
        self._num_new_tokens = 0
        self._index = -1  # of the open block
        self._kind = ""  # of the segments that go into it

    def whole(self, outputs: list[IndexedOutput]) -> Object:
        ((_, output),) = outputs
        assert output.finish
        self._num_new_tokens = len(output.token_ids)
        blocks: list[Object] = []
        for segment in self._chat.parse(0, output):
            if segment.kind == "arguments":
                blocks[-1]["input"] = _input(segment.text)
            else:
                blocks.append(_block(segment))
        return {**self._head, "content": blocks, **self._ending(output.finish), "usage": self._usage(output)}

    def events(self, index: int, output: Output) -> Iterator[Object]:
        if not self._has_begun:
            self._has_begun = True
            empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(output)}
            yield {"type": "message_start", "message": self._head | empty}
        self._num_new_tokens += len(output.token_ids)
        for segment in self._chat.parse(0, output):
            if segment.kind != self._kind:
                yield from self._close()
                self._index += 1
                self._kind = "arguments" if segment.kind == "call" else segment.kind
                block = _block(segment if segment.kind == "call" else segment._replace(text=""))
                yield {"type": "content_block_start", "index": self._index, "content_block": block}
            if segment.kind != "call":
                name, field = DELTAS[segment.kind]
                yield {
                    "type": "content_block_delta",
                    "index": self._index,
                    "delta": {"type": name, field: segment.text},
                }
        if output.finish:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(output.finish), "usage": self._usage(output)}

    def ping_events(self) -> Iterable[Object]:
        return [{"type": "ping"}]

    def last_events(self) -> Iterable[Object]:
        return [{"type": "message_stop"}]

    def failure_events(self, error: Exception) -> Iterable[Object]:
        return [error_body(error)]

    def _close(self) -> Iterator[Object]:
        if self._kind:
            yield {"type": "content_block_stop", "index": self._index}

    def _ending(self, finish: Finish) -> Object:
        if finish.reason == "abort":  # the protocol has no such reason to stop
            raise EngineError("the request was aborted", 503)
        if finish.reason == "length":
            reason = "max_tokens" if self._num_new_tokens >= self._max_tokens else "model_context_window_exceeded"
            return {"stop_reason": reason, "stop_sequence": None}
        if self._chat.has_tool_calls(0):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        sequence = finish.matched if finish.matched in self._stop_sequences else None
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def _usage(self, output: Output) -> Object:
        return {
            "input_tokens": len(self.group.requests[0].prompt) - output.num_cached_tokens,
            "cache_read_input_tokens": output.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_new_tokens,
            "output_tokens_details": {"thinking_tokens": self._chat.num_reasoning_tokens},
        }


def error_body(error: Exception) -> Object:
    flat = describe(error)
    details = {"type": ERROR_TYPES.get(flat["code"], "invalid_request_error"), "message": flat["message"]}
    if flat["param"] in ("thread", "previous_message_id"):  # the SDK then resends the whole history
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details}


def _block(segment: Segment) -> Object:
    if segment.kind == "call":
        return {"type": "tool_use", "id": new_id("toolu"), "name": segment.text, "input": {}}
    if segment.kind == "reasoning":
        return {"type": "thinking", "thinking": segment.text, "signature": ""}
    return {"type": "text", "text": segment.text}


def _input(arguments: str) -> Object:
    """`input` must be an object, so arguments that are not a JSON object are wrapped in one."""
    try:
        return decode_object(arguments.encode())
    except RequestError:
        return {"INVALID_JSON": arguments}
