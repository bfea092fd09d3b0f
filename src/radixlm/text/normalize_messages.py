"""Rewrites a conversation into the form that the model's chat template can render.

Only what the template would reject, drop or garble is changed. If it has no support for tools, they and their calls and
results are written into the text of the messages.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any

import msgspec

from radixlm.text.messages import Message, ToolCall
from radixlm.text.parsers.formats import CallFormat
from radixlm.text.repairs import NO_RESULT, RESULT, alternate
from radixlm.text.template_capabilities import SHORT_ID, TemplateCapabilities, TemplateMessage, call, turn

# The example comes last, so that the model sees a turn end after a call.
TOOLS_PROMPT = """You can use these tools, each given with a JSON Schema of its arguments:

{tools}

If no tool is needed, just answer. A tool's result comes back to you in the next turn. Use a tool by writing:

{example}"""

Tools = list[dict[str, Any]]


class MessageNormalizer:
    def __init__(self, template: TemplateCapabilities, format: CallFormat) -> None:
        self._capabilities = template
        self._format = format

    def normalize(
        self, messages: Sequence[Message], tools: Tools | None, *, alternates: bool = False
    ) -> tuple[list[TemplateMessage], Tools | None]:
        """The turns and the tools to hand to the template."""
        template, call_ids = self._capabilities, dict[str, str]()
        turns = [self._convert(message, call_ids) for message in _results_in_call_order(messages)]
        if any("tool_calls" in each for each in turns) and not template.shows_parallel_calls:
            turns = list(_one_call_a_turn(turns))
        if tools and not template.shows_tools:
            turns, tools = self._add_tools_prompt(turns, tools), None
        elif tools and template.needs_descriptions:
            tools = [_with_description(tool) for tool in tools]
        turns = self._move_unsupported_roles(turns)
        is_unasked = tools and all(each["role"] != "user" for each in turns) and not template.shows_tools_without_user
        return self._move_unsupported_roles(alternate(turns)) if alternates or is_unasked else turns, tools

    def _convert(self, message: Message, call_ids: dict[str, str]) -> TemplateMessage:
        """`call_ids` maps the ids so far to those that the template is shown."""
        template = self._capabilities
        role = "system" if message.role == "developer" and not template.knows_developer else message.role
        converted = turn(role, message.text)
        if message.name is not None:
            converted["name"] = message.name
        if message.tool_call_id is not None or (role == "tool" and template.wants_short_call_ids):
            given_id = message.tool_call_id or ""
            converted["tool_call_id"] = call_ids.get(given_id) or self._call_id(given_id)
        if message.tool_calls and template.shows_calls:
            converted["tool_calls"] = [self._call(each, call_ids) for each in message.tool_calls]
        elif message.tool_calls:
            calls = [(each.function.name, _as_text(each.function.arguments)) for each in message.tool_calls]
            converted["content"] = f"{message.text}\n{self._format.write(calls)}".lstrip()
        reasoning = message.reasoning if message.reasoning_content is None else message.reasoning_content
        if reasoning is not None and role == "assistant":
            self._add_reasoning(converted, reasoning)
        if (
            "tool_calls" in converted
            and role == "assistant"
            and not converted["content"]
            and template.wants_null_content
        ):
            converted["content"] = None
        return converted

    def _add_reasoning(self, converted: TemplateMessage, reasoning: str) -> None:
        key, text = self._capabilities.reasoning_key, converted["content"]
        if key is None:
            thoughts = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
            converted["content"] = [*thoughts, {"type": "text", "text": text}]
        elif text and "tool_calls" in converted and not self._capabilities.shows_content_with_reasoning:
            converted |= {"content": "", key: f"{reasoning}\n{text}"}
        else:
            converted[key] = reasoning

    def _call(self, given: ToolCall, call_ids: dict[str, str]) -> dict[str, Any]:
        name, arguments, given_id = given.function.name, given.function.arguments or {}, given.id or ""
        if self._capabilities.wants_string_arguments:
            arguments = _as_text(arguments)
        elif isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments, type=dict[str, Any] | None) or {}
            except (msgspec.DecodeError, RecursionError):  # a call that was cut short must not end the conversation
                arguments = arguments if self._capabilities.shows_any_arguments else {"INVALID_JSON": arguments}
        # Kimi's template shows the id in place of the name.
        numbered = f"functions.{name}:{len(call_ids)}"
        call_ids[given_id] = numbered if self._format.is_numbered else self._call_id(given_id)
        return call(call_ids[given_id], name, arguments)

    def _call_id(self, call_id: str) -> str:
        if self._capabilities.wants_short_call_ids and not (len(call_id) == len(SHORT_ID) and call_id.isalnum()):
            return hashlib.sha256(call_id.encode()).hexdigest()[: len(SHORT_ID)]
        return call_id

    def _add_tools_prompt(self, turns: list[TemplateMessage], tools: Tools) -> list[TemplateMessage]:
        listed = [{key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools]
        example = self._format.write([("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        prompt = TOOLS_PROMPT.format(tools="\n".join(map(_as_text, listed)), example=example)
        if turns and turns[0]["role"] == "system":
            return [turn("system", f"{turns[0]['content']}\n\n{prompt}"), *turns[1:]]
        return [turn("system", prompt), *turns]

    def _move_unsupported_roles(self, turns: list[TemplateMessage]) -> list[TemplateMessage]:
        """Merges a message whose role cannot be rendered at its place into the first system message, or a user's."""
        template, placed, follows_moved = self._capabilities, list[TemplateMessage](), False
        texts: list[list[str]] = []  # of each placed turn
        is_question_last = bool(turns) and turns[-1]["role"] == "user"
        shows_system = template.shows_system and (is_question_last or template.shows_system_to_the_end)
        for each in turns:
            is_moved = True
            has_call = bool(placed) and (placed[-1]["role"] == "tool" or "tool_calls" in placed[-1])
            if each["role"] == "tool" and not (template.shows_results if has_call else template.shows_lone_results):
                each = turn("user", RESULT.format(each["content"]))
            elif each["role"] != "system":
                is_moved = False
            elif len(placed) == 1 and placed[0]["role"] == "system":
                is_moved = not template.shows_second_system
            elif template.shows_late_system if placed else shows_system:
                is_moved = False
            else:
                each = each | {"role": "user"}
            if placed and (is_moved or follows_moved) and each["role"] == placed[-1]["role"]:
                texts[-1].append(each["content"])  # or the roles would not alternate
            else:
                placed.append(each)
                texts.append([each["content"]])
            follows_moved = is_moved
        return [
            each | {"content": "\n\n".join(own)} if own[1:] else each for each, own in zip(placed, texts, strict=True)
        ]


def _results_in_call_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates show no call ids, so the model pairs the n-th result with the n-th call."""
    calls: list[ToolCall] = []
    for is_assistant, group in groupby(messages, key=lambda message: message.role == "assistant"):
        run = list(group)
        if is_assistant:
            calls = [each for message in run for each in message.tool_calls or ()]
        elif calls:
            results = [message for message in run if message.role == "tool"]
            run = _sort_results(results, calls) + [message for message in run if message.role != "tool"]
        yield from run


def _sort_results(results: list[Message], calls: list[ToolCall]) -> list[Message]:
    """A result is matched by its id, or else by its tool's name, or else takes the first call that has no result."""
    by_id, by_name = _unique([each.id for each in calls]), _unique([each.function.name for each in calls])
    matches = [by_id.get(result.tool_call_id, by_name.get(result.name)) for result in results]
    unanswered = iter(sorted(set(range(len(calls))).difference(matches)))
    placed = [
        (next(unanswered, len(calls)) if at is None else at, result)
        for at, result in zip(matches, results, strict=True)
    ]
    last = max((at for at, _ in placed), default=0)
    placed += [(at, Message("tool", NO_RESULT, tool_call_id=calls[at].id)) for at in unanswered if at < last]
    return [result for _, result in sorted(placed, key=itemgetter(0))]


def _unique(keys: list[str | None]) -> dict[str | None, int]:
    """The index of each key that occurs once."""
    counts = Counter(keys)
    return {key: at for at, key in enumerate(keys) if key and counts[key] == 1}


def _one_call_a_turn(turns: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Rewrites parallel tool calls as a series of single calls, each followed by its result."""
    at = 0
    while at < len(turns):
        asking, at = turns[at], at + 1
        if len(calls := asking.get("tool_calls", ())) < 2:
            yield asking
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", turns[at:]))
        at += len(results)
        for number, each in enumerate(calls):
            yield (turn("assistant", "") if number else asking) | {"tool_calls": [each]}
            yield from results[number : number + 1]
        yield from results[len(calls) :]


def _with_description(tool: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"description": tool["function"].get("description") or ""}}


def _as_text(value: str | dict[str, Any] | None) -> str:
    return value if value and isinstance(value, str) else json.dumps(value or {}, ensure_ascii=False)
