"""One output item of a response, and the events that stream it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from radixlm.errors import RequestError
from radixlm.server.openai.responses.store import item_id
from radixlm.server.openai.responses.tools import BUILT_IN, OfferedTool
from radixlm.server.serialization import decode_object, new_id
from radixlm.text.parsers import Segment

Object = dict[str, Any]


class OutputItem:
    """Reasoning and messages hold their text in one content part.

    Only a function's arguments are the model's own JSON, so the other calls are decoded and sent when they end.
    """

    def __init__(self, response_id: str, index: int, first: Segment, tools: dict[str, OfferedTool]) -> None:
        self.kind = "arguments" if first.kind == "call" else first.kind
        self._index = index
        self._texts: list[str] = []
        self._part: Object | None = None
        self._tool_type = tools[first.text].type if first.kind == "call" else None
        if first.kind == "call":
            prefix, item = _call(tools[first.text])
        elif first.kind == "reasoning":
            prefix, item = "rs", {"type": "reasoning", "summary": []}
            self._part = {"type": "reasoning_text"}
        else:
            prefix, item = "msg", {"type": "message", "role": "assistant"}
            self._part = {"type": "output_text", "annotations": [], "logprobs": []}
        self._item: Object = {"id": item_id(prefix, response_id, index), **item}

    def begin(self) -> Iterator[Object]:
        if self._part:
            yield self._item_event("added", "in_progress", content=[])
            yield self._event("content_part.added", part={**self._part, "text": ""})
        elif self._tool_type in ("function", "custom"):
            field = "input" if self._tool_type == "custom" else "arguments"
            yield self._item_event("added", "in_progress", **{field: ""})

    def extend(self, text: str) -> Iterator[Object]:
        self._texts.append(text)
        if self._part or self._tool_type == "function":
            yield self._event(f"{self._part['type'] if self._part else 'function_call_arguments'}.delta", delta=text)

    def end(self, status: str) -> Iterator[Object]:
        text = "".join(self._texts)
        if self._part:
            part = {**self._part, "text": text}
            yield self._event(f"{part['type']}.done", text=text)
            yield self._event("content_part.done", part=part)
            yield self._item_event("done", status, content=[part])
        elif self._tool_type == "custom":
            given = _custom_input(text)
            yield self._event("custom_tool_call_input.delta", delta=given)
            yield self._event("custom_tool_call_input.done", input=given)
            yield self._item_event("done", status, input=given)
        elif self._tool_type in BUILT_IN:
            fields = {BUILT_IN[self._tool_type][0]: _decode(text)}
            yield self._item_event("added", "in_progress", **fields)
            yield self._item_event("done", status, **fields)
        else:
            yield self._event("function_call_arguments.done", name=self._item["name"], arguments=text)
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


def _call(tool: OfferedTool) -> tuple[str, Object]:
    """The prefix of a call's item id, and the fields that it has from the start."""
    fields: Object = {"type": "custom_tool_call" if tool.type == "custom" else f"{tool.type}_call"}
    fields["call_id"] = new_id("call")
    if tool.type == "tool_search":
        fields["execution"] = "client"
    if tool.type not in BUILT_IN:
        fields |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    return "ctc" if tool.type == "custom" else "fc", fields


def _decode(arguments: str) -> Object:
    """Arguments that were cut short inside a string are closed. Others that are not JSON give an empty object."""
    for ending in "", '"}':
        with suppress(RequestError):
            return decode_object((arguments + ending).encode())
    return {}


def _custom_input(arguments: str) -> str:
    """The one string argument, whatever the model called it. Anything else reaches the tool as it was written."""
    values = list(_decode(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
