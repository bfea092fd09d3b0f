"""An in-memory LRU store of responses, each with the whole conversation that led to it."""

import threading
from contextlib import suppress
from typing import Any

import msgspec
from cachetools import LRUCache

from radixlm.errors import RequestError
from radixlm.server.openai.responses.items import InputItem
from radixlm.server.serialization import encode

MAX_BYTES = 256 << 20
ENTRY_BYTES = 256  # what the cache spends on an entry, beside its JSON


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id holds that of its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class StoredOutput(msgspec.Struct):
    output: list[InputItem]


class ResponseStore:
    """Safe to call from any thread."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache[str, tuple[bytes, bytes]](max_bytes, lambda entry: ENTRY_BYTES + sum(map(len, entry)))

    def put(self, response: dict[str, Any], history: list[InputItem]) -> None:
        entry = encode(response), encode(history)
        with self._lock, suppress(ValueError):  # larger than the whole store
            self._entries[response["id"]] = entry

    def response(self, response_id: str) -> msgspec.Raw | None:
        with self._lock:
            entry = self._entries.get(response_id)
        return msgspec.Raw(entry[0]) if entry else None

    def history(self, response_id: str) -> list[InputItem] | None:
        with self._lock:
            entry = self._entries.get(response_id)
        return msgspec.json.decode(entry[1], type=list[InputItem]) if entry else None

    def resolve(self, items: list[InputItem]) -> list[InputItem]:
        """`items`, with each reference replaced by the output item that it names."""
        wanted = [item.id or "" for item in items if item.is_reference]
        if len(set(wanted)) < len(wanted):
            raise RequestError("input", "an item is referred to twice; remove one item_reference")
        found: dict[str | None, InputItem] = {}
        for response_id in {f"resp_{name.split('_')[1]}" for name in wanted if "_" in name}:
            if (response := self.response(response_id)) is not None:
                found |= {item.id: item for item in msgspec.json.decode(response, type=StoredOutput).output}
        if missing := [name for name in wanted if name not in found]:
            problem = f"there is no item {missing[0][:80]!r}: its response was not stored, or has been dropped"
            raise RequestError("input", f"{problem}; send the item itself")
        return [found[item.id] if item.is_reference else item for item in items]

    def delete(self, response_id: str) -> bool:
        with self._lock:
            return self._entries.pop(response_id, None) is not None
