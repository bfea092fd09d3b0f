"""Content in parts, for models that take pictures.

While a conversation is reshaped, each turn's content is one string. The parts' borders and the files are kept in it as
marks that no client can guess, and become parts again, or plain placeholders, just before the template sees them.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from radixlm.text.habits import Turn
from radixlm.text.messages import Message
from radixlm.types import Marker, MediaKind

BORDER = f"\0{secrets.token_hex(8)}\0"
FILES: dict[MediaKind, str] = {"image": f"\0{secrets.token_hex(8)}\0", "video": f"\0{secrets.token_hex(8)}\0"}
KINDS = {mark: kind for kind, mark in FILES.items()}


def with_marks(message: Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    pieces = (FILES[part.kind] if part.kind else part.words for part in message.content)
    return "".join(f"{BORDER}{piece}{BORDER}" for piece in pieces if piece)


def as_parts(turn: Turn, shown: set[MediaKind], markers: Mapping[MediaKind, Marker], *, always: bool) -> Turn:
    """`shown` are the kinds of file for which the template writes a placeholder. It takes only parts if `always`."""
    content = turn["content"]
    if not isinstance(content, str) or not (always or BORDER in content):
        return turn
    parts: list[dict[str, Any]] = []
    for piece in filter(None, content.split(BORDER)):
        kind = KINDS.get(piece)
        parts.append({"type": kind} if kind in shown else _text(markers[kind].written if kind else piece))
    # Templates that take both seldom expect parts in every role, so text in one part is given as it is.
    if not always and (not shown or (len(parts) < 2 and all("text" in part for part in parts))):
        return turn | {"content": "".join(part["text"] for part in parts)}
    return turn | {"content": parts or [_text("")]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
