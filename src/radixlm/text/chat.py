"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox.

A conversation that the template can show reaches it as it is. Templates differ in what they can show, so each is
tried once on small samples, and only what it would reject, drop or garble is reshaped.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import jinja2
import msgspec
from msgspec import Meta, Struct

from radixlm.errors import RequestError, StartupError

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Turn = dict[str, Any]  # a message as a template sees it


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: Function
    id: str | None = None


class Part(Struct):
    type: str
    text: str = ""


class Message(Struct):
    """A message as OpenAI's clients send it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


Conversation = Annotated[list[Message], Meta(min_length=1, max_length=16384)]


def read_template(name: str) -> str:
    """The template that `--chat-template` names."""
    if name == "chatml":
        return CHATML
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig")
        return str(json.loads(text)["chat_template"]) if name.endswith(".json") else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"--chat-template takes chatml, a Jinja file, or a JSON file with a chat_template key; "
            f"{name!r} is none of these ({type(error).__name__}: {error})"
        ) from error


class ChatTemplate:
    def __init__(self, tokenizer: Any, override: str | None = None) -> None:
        """`tokenizer` is transformers'; `override` is Jinja source to use in place of its own."""
        self._tokenizer = tokenizer
        self._override = override
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        try:
            self._apply([_turn("user", "?")])  # compiles it before the first request
        except RequestError as error:
            if override is not None and isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                raise StartupError(f"--chat-template is not valid Jinja: {error.__cause__.message}") from error

    def render(
        self,
        messages: Sequence[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt, special tokens included: encode it without adding any."""
        variables = variables or {}
        if reserved := self._reserved.intersection(variables):
            raise RequestError("chat_template_kwargs", f"{min(reserved)!r} is not a template variable")
        turns = self._place_system_turns([self._convert(message) for message in messages])
        continuing = continue_final_message and turns[-1]["role"] == "assistant"
        return self._apply(turns, tools=tools, continue_final_message=continuing, **variables)

    def _apply(self, turns: list[Turn], *, continue_final_message: bool = False, **variables: Any) -> str:
        if not (self._override or self._tokenizer.chat_template):
            raise RequestError("messages", "the model has no chat template; start the server with --chat-template")
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                turns,
                chat_template=self._override,
                tokenize=False,
                add_generation_prompt=not continue_final_message,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError("messages", f"the chat template failed: {str(error)[:500]}") from error
        return prompt

    def _convert(self, message: Message) -> Turn:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        turn = _turn(role, _text_of(message.content))
        if message.name is not None:
            turn["name"] = message.name
        if message.reasoning_content is not None:
            turn["reasoning_content"] = message.reasoning_content
        if message.tool_call_id is not None:
            turn["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.tool_calls:
            turn["tool_calls"] = [
                _call(self._call_id(call.id or ""), call.function.name, self._arguments(call.function.arguments))
                for call in message.tool_calls
            ]
        return turn

    def _place_system_turns(self, turns: list[Turn]) -> list[Turn]:
        """A system turn that the template cannot show joins the first one, or else becomes part of a user's turn."""
        placed = turns[:1]
        follows_moved = False
        for turn in turns[1:]:
            last = placed[-1]
            is_leading = len(placed) == 1 and last["role"] == "system"
            is_moved = turn["role"] == "system" and not (
                self._shows_second_system if is_leading else self._shows_late_system
            )
            if is_moved and not is_leading:
                turn["role"] = "user"
            if (is_moved or follows_moved) and turn["role"] == last["role"]:
                last["content"] += "\n\n" + turn["content"]  # or the roles would not alternate
            else:
                placed.append(turn)
            follows_moved = is_moved
        return placed

    def _arguments(self, arguments: str | dict[str, Any] | None) -> str | dict[str, Any]:
        arguments = arguments or {}
        if self._wants_string_arguments:
            return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        try:
            return msgspec.json.decode(arguments, type=dict[str, Any]) if isinstance(arguments, str) else arguments
        except (msgspec.DecodeError, RecursionError):
            return arguments  # the model once wrote this; the template decides what to make of it

    def _call_id(self, call_id: str) -> str:
        if self._wants_short_call_ids and not (len(call_id) == 9 and call_id.isalnum()):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id

    def _sample(self, *turns: Turn) -> str:
        """What the template makes of a sample conversation; nothing if it fails."""
        try:
            return self._apply(list(turns))
        except RequestError:
            return ""

    def _sample_call(self, call_id: str, arguments: str | dict[str, Any]) -> str:
        asking = {**_turn("assistant", ""), "tool_calls": [_call(call_id, "f", arguments)]}
        return self._sample(_turn("user", "?"), asking, {**_turn("tool", "!"), "tool_call_id": call_id})

    @cached_property
    def _wants_string_arguments(self) -> bool:
        shown = self._sample_call("a" * 9, {"key": "MARK"})
        if "MARK" in shown and "'MARK'" not in shown:  # neither dropped nor printed as Python
            return False
        return '{"key": "MARK"}' in self._sample_call("a" * 9, '{"key": "MARK"}')

    @cached_property
    def _wants_short_call_ids(self) -> bool:
        """Mistral's templates insist on nine letters or digits."""
        return bool(self._sample_call("a" * 9, {})) and not self._sample_call("call_" + "a" * 24, {})

    @cached_property
    def _knows_developer(self) -> bool:
        """Many templates print any role they are given, so only one that names this role counts."""
        return "developer" in str(self._override or self._tokenizer.chat_template)

    @cached_property
    def _shows_second_system(self) -> bool:
        return self._sample(_turn("system", "MARK"), _turn("system", "MARK"), _turn("user", "?")).count("MARK") == 2

    @cached_property
    def _shows_late_system(self) -> bool:
        exchange = _turn("system", "MARK"), _turn("user", "?"), _turn("assistant", "!")
        return self._sample(*exchange, _turn("system", "MARK"), _turn("user", "?")).count("MARK") == 2


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _text_of(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type != "text":
            raise RequestError("messages", f"content of type {part.type[:40]!r} is not supported yet; send text")
    return "".join(part.text for part in content)
