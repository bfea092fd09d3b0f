"""A state's content so far, available as one text, as chat messages, or as the prompt of the next model call.

It has one writer. `text` only grows, except when reasoning is removed from it, so other threads may stream it.
"""

from copy import copy
from itertools import groupby
from typing import Any, Self

from radixlm.lang.chat_template import ChatTemplate, Message
from radixlm.lang.ir import LoadedMedia, MediaKind, RoleBegin, RoleEnd, Text

Entry = Text | LoadedMedia | RoleBegin | RoleEnd


class Transcript:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.text = ""
        self.entries: list[Entry] = []
        self.role: str | None = None  # the one that is open
        self.is_conversation = True  # nothing lies outside a role
        self._turns: list[tuple[str, list[Text | LoadedMedia]]] = []  # those that are closed
        self._first_entry = 0  # of the open role's content
        self._first_character = 0  # likewise
        self._suffix = ""
        self._may_reason = False  # the model itself began the open role, with no constraint

    def copy(self) -> Self:
        twin = copy(self)
        twin.entries, twin._turns = list(self.entries), list(self._turns)
        return twin

    def add(self, entry: Entry, *, is_free: bool = False) -> None:
        """Append an entry. `is_free` says that the model wrote this text without a regex or schema."""
        if isinstance(entry, RoleBegin):
            self._begin(entry)
        elif isinstance(entry, RoleEnd):
            self._turns.append((entry.role, self._content()))
            self.entries.append(entry)
            self.role = None
            self.text += self._suffix
        elif shown := entry.text if isinstance(entry, Text) else self.template.placeholder(entry.kind):
            if not self.begun:
                self._may_reason = is_free
            self.entries.append(entry)
            self.is_conversation &= self.role is not None
            self.text += shown

    def rewrite_role(self, text: str) -> None:
        """Replace the content of the open role."""
        self.entries[self._first_entry :] = [Text(text)]
        self.text = self.text[: self._first_character] + text
        self._may_reason = False

    @property
    def begun(self) -> str:
        """The open role's text so far."""
        return self.text[self._first_character :] if self.role else ""

    @property
    def opening(self) -> str | None:
        """The special tokens before a prompt, if the template decides them and not the tokenizer."""
        return self.template.opening if self.entries and isinstance(self.entries[0], RoleBegin) else None

    def media(self, kind: MediaKind) -> list[str]:
        return [entry.url for entry in self.entries if isinstance(entry, LoadedMedia) and entry.kind == kind]

    def prompt(self, *, is_free: bool = False) -> str:
        """The prompt of the next model call. `is_free` says that the call will have no regex or schema."""
        if self.role != "assistant" or not self.is_conversation or not self._turns:
            return self.text
        history = [{"role": role, "content": _for_template(content)} for role, content in self._turns]
        may_reason = self._may_reason if self.begun else is_free
        return self.template.reply_prompt(history, self.begun, may_reason=may_reason) or self.text

    def messages(self) -> list[Message]:
        """The closed roles, in OpenAI's shape."""
        return [_message(role, content) for role, content in self._turns]

    def conversation(self) -> list[Message]:
        """`messages` plus any partial reply, for a chat API. Text without roles becomes one user message."""
        if not self._turns and self.role is None:
            return [_message("user", [entry for entry in self.entries if isinstance(entry, Text | LoadedMedia)])]
        if self.role != "assistant" or not self.is_conversation:
            raise ValueError("a chat model can only write an assistant's reply, and sees no text outside the roles")
        return self.messages() + ([_message("assistant", self._content())] if self.begun.strip() else [])

    def _begin(self, entry: RoleBegin) -> None:
        default = self.template.default_system_prompt
        if default and not self._turns and entry.role != "system":
            for each in RoleBegin("system"), Text(default), RoleEnd("system"):
                self.add(each)
        prefix, self._suffix = self.template.get_prefix_and_suffix(entry.role, self.messages())
        self.entries.append(entry)
        self.text += prefix
        self.role, self._first_entry, self._first_character = entry.role, len(self.entries), len(self.text)

    def _content(self) -> list[Text | LoadedMedia]:
        """The open role's content, with adjacent texts joined."""
        content: list[Any] = []
        for is_text, run in groupby(self.entries[self._first_entry :], key=lambda entry: isinstance(entry, Text)):
            entries = list(run)
            content += [Text(_text_of(entries))] if is_text else entries
        return content


def _text_of(content: list[Any]) -> str:
    return "".join(each.text for each in content if isinstance(each, Text))


def _for_template(content: list[Text | LoadedMedia]) -> str | list[dict[str, str]]:
    if all(isinstance(each, Text) for each in content):
        return _text_of(content)
    return [{"type": "text", "text": each.text} if isinstance(each, Text) else {"type": each.kind} for each in content]


def _message(role: str, content: list[Text | LoadedMedia]) -> Message:
    text = _text_of(content).lstrip()
    parts = [{"type": f"{m.kind}_url", f"{m.kind}_url": {"url": m.url}} for m in content if isinstance(m, LoadedMedia)]
    return {"role": role, "content": [{"type": "text", "text": text}, *parts] if parts else text}
