"""Renders a model's own Jinja chat template on the client, as transformers does.

The prompt for a reply is the template's rendering of the whole conversation. A state's text must only grow, so it uses
role prefixes and suffixes instead. These are found by rendering sample messages that contain marker strings.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn, get_args

import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from radixlm.lang.chat_template import ChatTemplate, Message
from radixlm.lang.ir import MediaKind

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# Private-use characters, which no template holds or changes.
BEFORE, HERE, AFTER = "\ue000radixlm\ue000", "\ue001radixlm\ue001", "\ue002radixlm\ue002"


class ModelTemplate(ChatTemplate):
    def __init__(self, source: str, info: Mapping[str, Any]) -> None:
        """`info` is the server's `/tokenizer_info`."""
        super().__init__("model", None, {}, info.get("stop") or ())
        self.source = source
        tokens = {name: info[name] for name in SPECIAL_TOKENS if info.get(name) is not None}
        self._variables = {"tools": None, "documents": None, **tokens, **(info.get("chat_template_kwargs") or {})}
        self._implicit: str = info.get("prompt_prefix") or ""  # the tokenizer adds it to a text, so texts omit it
        self._bos: str = info.get("bos_token") or ""
        self._server_placeholders: Mapping[str, str] = info.get("placeholders") or {}
        self._affixes = lru_cache(maxsize=1024)(self._find_affixes)

    def get_prefix_and_suffix(self, role: str, hist_messages: Sequence[Message]) -> tuple[str, str]:
        roles = tuple(each["role"] for each in hist_messages)
        before, suffix = self._affixes((*roles, role))
        return before.removeprefix(self._affixes(roles)[1] if roles else ""), suffix

    def placeholder(self, kind: MediaKind) -> str:
        if found := self._own_placeholders.get(kind) or self._server_placeholders.get(kind):
            return found
        raise ValueError(f"the model's chat template has no place for {kind}s; serve a model that takes them")

    @cached_property
    def opening(self) -> str | None:
        roles, shape = ["system"] * self._shows_system + ["user"], _as_parts if self._needs_parts else str
        whole = self._apply([_turn(role, shape(HERE)) for role in roles])
        if self._server_placeholders and not whole.startswith(self._bos):
            return None  # a processor's template may leave the BOS to the tokenizer, as on the chat routes
        return self._implicit if whole.startswith(self._implicit) else ""

    def reply_prompt(self, messages: Sequence[Message], begun: str, *, may_reason: bool) -> str | None:
        if not may_reason:  # as transformers continues a final message, which passes over any reasoning
            head, found, _ = self._render([*messages, _turn("assistant", begun + HERE)]).partition(HERE)
            if found:
                return head
        return self._render(messages, add_generation_prompt=True) + begun

    def _find_affixes(self, roles: tuple[str, ...]) -> tuple[str, str]:
        """For a conversation with these roles: the text between its last two messages, and the last one's suffix."""
        marks = [*"." * len(roles), BEFORE, HERE][-len(roles) :]
        sample = [_turn(role, mark) for role, mark in zip(roles, marks, strict=True)]
        # Some templates write the last message in its own way, or show a system prompt only beside the last question.
        follower = _turn("assistant" if roles[-1] == "user" else "user", AFTER)
        head, _, rest = self._render([*sample, follower]).partition(HERE)
        if roles == ("system", "user") and BEFORE not in head:
            head = self._render(sample).partition(HERE)[0]
        elif len(roles) > 1 and BEFORE not in head:
            raise ValueError(f"the model's chat template cannot show a {roles[-1]} message after a {roles[-2]} message")
        try:
            ending = self._render(sample).partition(HERE)[2]
        except ValueError:  # a conversation may not end here
            ending = ""
        return head.rpartition(BEFORE)[2], _shared_start(ending, rest.partition(AFTER)[0])

    def _render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        messages = [_turn(each["role"], self._showable(each["content"])) for each in messages]
        if not self._shows_system:
            messages = _without_system(messages)
        if self._needs_parts:
            messages = [_turn(each["role"], _as_parts(each["content"])) for each in messages]
        return self._apply(messages, add_generation_prompt).removeprefix(self._implicit)

    def _showable(self, content: Any) -> Any:
        """Replace each image or video that the template cannot render with the server's placeholder text."""
        if isinstance(content, str):
            return content
        shown = {"text", *self._own_placeholders}
        parts = [part if part["type"] in shown else _as_parts(self.placeholder(part["type"]))[0] for part in content]
        return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts

    @cached_property
    def _own_placeholders(self) -> dict[str, str]:
        """The placeholder that the template writes for each kind of media that it supports."""
        found, text = {}, _as_parts(HERE)
        for kind in get_args(MediaKind):
            with suppress(ValueError):
                bare, shown = (self._apply([_turn("user", parts)]) for parts in (text, [{"type": kind}, *text]))
                if HERE in bare and HERE in shown:  # and not escaped, as in a list that was printed whole
                    bare, shown = bare.partition(HERE)[0], shown.partition(HERE)[0]
                    if shown != bare:
                        found[kind] = shown[len(_shared_start(bare, shown)) :]
        return found

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images cannot show a plain string."""
        return not self._shows([_turn("user", HERE)]) and self._shows([_turn("user", _as_parts(HERE))])

    @cached_property
    def _shows_system(self) -> bool:
        shape = _as_parts if self._needs_parts else str
        return self._shows([_turn("system", shape(HERE)), _turn("user", shape("?"))])

    def _shows(self, messages: Sequence[Message]) -> bool:
        with suppress(ValueError):
            return HERE in self._apply(messages)
        return False

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        try:
            template = _compile(self.source)
            return template.render(self._variables, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template failed: {str(error)[:500]}") from error


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without_system(messages: Sequence[Message]) -> list[Message]:
    """Move the system prompt to the start of the first user message, as the server does."""
    if not messages or messages[0]["role"] != "system":
        return list(messages)
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [_turn("user", system["content"]), *rest]
    contents = [system["content"], "\n\n", rest[0]["content"]]
    if all(isinstance(each, str) for each in contents):
        return [_turn("user", "".join(contents)), *rest[1:]]
    return [_turn("user", [part for each in contents for part in _as_parts(each)]), *rest[1:]]


def _shared_start(one: str, other: str) -> str:
    """The common prefix of two texts, cut so that it does not end inside a special token."""
    length = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    return re.sub(r"[<\[][^<>\[\]]*\Z", "", one[:length])


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    """The template comes from a server or a checkpoint, so it runs in the sandbox."""
    extensions = [_Generation, jinja2.ext.loopcontrols]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
    return sandbox.from_string(source)
