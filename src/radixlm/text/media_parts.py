"""Carries pictures and video through message normalisation, which works on plain strings.

`mark` turns a message's parts into one string, in which random separators that no client can guess stand for the
files and the borders between parts. `restore` turns it back into parts, or placeholders, for the template.
"""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from radixlm.text.messages import ContentPart, Message
from radixlm.text.repairs import make_quoter
from radixlm.text.template_capabilities import TemplateCapabilities, TemplateMessage
from radixlm.types import MediaKind, MediaPlaceholder

BORDER = f"\0{secrets.token_hex(8)}\0"


class MediaParts:
    """The files of one conversation."""

    def __init__(self, capabilities: TemplateCapabilities, markers: Mapping[MediaKind, MediaPlaceholder]) -> None:
        self._capabilities, self._markers = capabilities, markers
        self._marked: dict[str, ContentPart] = {}
        self.files: list[ContentPart] = []  # in the prompt's order, which normalisation may have changed

    def mark(self, message: Message) -> Message:
        if not isinstance(message.content, list):
            return message
        if message.role == "assistant" and not any(part.kind for part in message.content):
            return message
        pieces = []
        for part in message.content:
            pieces.append(f"\0{secrets.token_hex(8)}" if part.kind else part.plain_text)
            if part.kind:
                self._marked[pieces[-1]] = part
        return replace(message, content="".join(BORDER + piece + BORDER for piece in pieces if piece))

    def quote(self, value: Any) -> Any:
        """Makes plain text of what only spells a placeholder, if there are files or its token is no ordinary one."""
        markers = [each for each in self._markers.values() if self._marked or each.feature_id != each.filler_id]
        spellings = [text for each in markers for text in (each.text, each.feature) if text]
        return make_quoter(spellings, BORDER)(value) if spellings else value

    def restore(self, turns: list[TemplateMessage]) -> list[TemplateMessage]:
        self.files = []
        return list(map(self._restore_turn, self.quote(turns)))

    def _restore_turn(self, turn: TemplateMessage) -> TemplateMessage:
        if not isinstance(content := turn["content"], str) or BORDER not in content:
            return turn
        shown = self._capabilities.find_shown_files(turn["role"])
        parts: list[dict[str, Any]] = []
        for piece in filter(None, content.split(BORDER)):
            if (file := self._marked.get(piece)) and (kind := file.kind):
                self.files.append(file)
                parts.append({"type": kind} if kind in shown else as_part(self._markers[kind].written))
            else:
                parts.append(as_part(piece))
        # Few templates accept parts in every role, so a single text part is passed as a string.
        is_plain = not shown or (len(parts) == 1 and "text" in parts[0])
        return turn | {"content": "".join(part["text"] for part in parts) if is_plain else parts}


def as_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
