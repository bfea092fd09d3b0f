"""Rewrites a conversation that the chat template has rejected, although it is valid in the client's protocol.

An agent sends its whole history with every turn, so a rejected one would end its work.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from radixlm.text.messages import Message, ToolCall
from radixlm.text.template_capabilities import TemplateMessage, turn

RESULT = "The tool returned: {}\nUse this to answer the question."
NO_RESULT = "This call has not returned a result."
NO_QUESTION = "Continue."
AFTER_RESULT = "The user adds: "
ZERO_WIDTH_SPACE = "\u200b"

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def join_replies(messages: Sequence[Message]) -> list[Message]:
    """Drops empty replies and joins consecutive ones. Every call then has a result, and every result a call."""
    kept = [each for each in messages if each.role != "assistant" or each.text or each.tool_calls]
    joined: list[Message] = []
    calls: list[ToolCall] = []
    for is_reply, group in groupby(kept, key=lambda each: each.role == "assistant"):
        run = list(group)
        if is_reply:
            calls = [call for each in run for call in each.tool_calls or ()]
            text = "\n\n".join(each.text for each in run if each.text)
            joined.append(replace(run[-1], content=text, tool_calls=calls))
            continue
        if all(each.role != "tool" for each in run):
            joined += [Message("tool", NO_RESULT, tool_call_id=call.id) for call in calls]
        names = {call.id: call.function.name for call in calls}
        for each in run:
            if each.role == "tool" and calls:
                each = replace(each, name=each.name or names.get(each.tool_call_id, "unknown"))
            elif each.role == "tool":
                each = Message("user", RESULT.format(each.text))
            joined.append(each)
    return joined


def alternate(turns: list[TemplateMessage]) -> list[TemplateMessage]:
    """Makes the user speak first, and never twice before the assistant has answered.

    What the user says after a tool's result joins that result. An invented reply in between would be imitated.
    """
    groups: list[tuple[TemplateMessage, list[str]]] = []
    for each in turns:
        last = groups[-1][0]["role"] if groups else None
        if each["role"] == "user" and last in ("user", "tool"):
            groups[-1][1].append(AFTER_RESULT * (last == "tool") + each["content"])
        else:
            groups.append((each, [each["content"]]))
    turns = [first | {"content": "\n\n".join(texts)} if texts[1:] else first for first, texts in groups]
    start = next((at for at, each in enumerate(turns) if each["role"] not in ("system", "developer")), len(turns))
    if start == len(turns) or turns[start]["role"] != "user":
        turns.insert(start, turn("user", NO_QUESTION))
    return turns


def quote_markers(messages: Sequence[Message], source: str) -> list[Message]:
    """Hides from a template the markers in the messages' text that its `source` might look for."""
    quote = make_quoter(_MARKER.findall(source))
    return [
        replace(
            each,
            **{name: quote(getattr(each, name)) for name in ("reasoning", "reasoning_content")},
            content=quote(each.text),
        )
        for each in messages
    ]


def make_quoter(markers: Iterable[str], border: str = "") -> Callable[[Any], Any]:
    """A function that makes plain text of the markers in a JSON value's strings, with a zero-width space in each.

    A marker counts even with `border` inside it.
    """
    gap = f"(?:{re.escape(border)})*" if border else ""
    starts = (f"{re.escape(marker[0])}(?={gap}{gap.join(map(re.escape, marker[1:]))})" for marker in set(markers))
    pattern = re.compile("|".join(starts) or "(?!)")

    def quote(value: Any) -> Any:
        if isinstance(value, dict):
            return {quote(key): quote(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(quote, value))
        return pattern.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", value) if isinstance(value, str) else value

    return quote


def simplify_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """For a template that cannot print a tool's schema: the schema moves into the description, and the names stay."""
    function, schema = tool["function"], tool["function"].get("parameters") or {}
    description = (
        f"{function.get('description') or ''}\nArguments, as JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
    )
    members = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    types = {name: member.get("type") if isinstance(member, dict) else None for name, member in members.items()}
    properties = {
        name: {"type": kind if isinstance(kind, str) else "any", "description": ""} for name, kind in types.items()
    }
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    parameters = {
        "type": "object",
        "properties": properties,
        "required": [name for name in properties if name in required],
    }
    return tool | {
        "function": {"name": function["name"], "description": description.lstrip(), "parameters": parameters}
    }
