"""An in-memory LRU store of responses, each with the whole conversation that led to it."""

import threading
from contextlib import suppress
from typing import Any

import msgspec
from cachetools import LRUCache

from radixlm.server.serialization import encode
from radixlm.text.messages import Message

MAX_BYTES = 256 << 20
ENTRY_BYTES = 256  # what the cache spends on an entry, beside its JSON


class ResponseStore:
    """Safe to call from any thread."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache[str, tuple[bytes, bytes]](max_bytes, lambda entry: ENTRY_BYTES + sum(map(len, entry)))

    def put(self, response: dict[str, Any], history: list[Message]) -> None:
        entry = encode(response), encode(history)
        with self._lock, suppress(ValueError):  # larger than the whole store
            self._entries[response["id"]] = entry

    def response(self, response_id: str) -> msgspec.Raw | None:
        with self._lock:
            entry = self._entries.get(response_id)
        return msgspec.Raw(entry[0]) if entry else None

    def history(self, response_id: str) -> list[Message] | None:
        with self._lock:
            entry = self._entries.get(response_id)
        return msgspec.json.decode(entry[1], type=list[Message]) if entry else None

    def delete(self, response_id: str) -> bool:
        with self._lock:
            return self._entries.pop(response_id, None) is not None
