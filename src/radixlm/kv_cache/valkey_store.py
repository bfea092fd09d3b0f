"""A `PageStore` in a Valkey server, which machines without a common file system can share.

The server bounds its size and chooses what to evict. After it has failed to answer, it is left alone for a while, so
that requests do not each wait for a timeout.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from radixlm.errors import StartupError, first_line
from radixlm.kv_cache.page_store import HEADER_BYTES, Bytes, find_payload, make_header

logger = logging.getLogger(__name__)

PREFIX = b"radixlm-kv:"
TIMEOUT_SECONDS = 2.0
RETRY_SECONDS = 10.0
EXPIRY_SECONDS = 7 * 24 * 3600  # after an entry's last use. It also lets the volatile-* policies evict it
URL_ADVICE = "give --hicache-storage-url one such as valkey://USER:PASSWORD@HOST:6379"


class ValkeyStore:
    def __init__(self, url: str) -> None:
        try:
            import valkey
        except ImportError:
            raise StartupError("--hicache-storage-backend valkey needs pip install 'radixlm[valkey]'") from None
        self._errors, self._retry_at = valkey.exceptions, 0.0
        try:
            parts = urlsplit(url)
            self._client = valkey.Valkey.from_url(
                url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
            )
        except ValueError:  # whose message may quote the password
            raise StartupError(f"Valkey's address is not valid; {URL_ADVICE}") from None
        self.location = f"Valkey at {parts.netloc.rpartition('@')[2] or parts.path}"
        try:
            memory = self._measure()
        except (OSError, TypeError) as error:  # the latter for an unknown option in the address
            raise StartupError(f"{self.location} cannot be used ({first_line(error)}); {URL_ADVICE}") from None
        if not self.max_bytes or memory.get("maxmemory_policy") == "noeviction":
            raise StartupError(f"{self.location} never evicts; set its maxmemory, and maxmemory-policy allkeys-lru")

    def __contains__(self, key: bytes) -> bool:
        return bool(self._call("EXISTS", PREFIX + key))

    def read(self, key: bytes, num_bytes: int) -> Bytes | None:
        if (entry := self._call("GET", PREFIX + key)) is None:
            return None
        payload = find_payload(key, np.frombuffer(entry, np.uint8)) if len(entry) == HEADER_BYTES + num_bytes else None
        if payload is None:
            logger.warning("An entry in %s is damaged; its tokens will be computed again", self.location)
            self.delete(key)
        return None if payload is None else payload.copy()  # PyTorch sends only memory that it could write

    def write(self, key: bytes, pieces: Sequence[Bytes], used_ns: int) -> None:
        entry = b"".join([make_header(key, pieces), *(piece.data for piece in pieces)])
        self._call("SET", PREFIX + key, entry, "EX", EXPIRY_SECONDS)
        if time.monotonic() > self._measured_at + 1:
            self._measure()

    def touch(self, key: bytes, used_ns: int) -> bool:
        return bool(self._call("EXPIRE", PREFIX + key, EXPIRY_SECONDS))

    def delete(self, key: bytes) -> None:
        self._call("DEL", PREFIX + key)

    def _measure(self) -> dict[str, Any]:
        memory: dict[str, Any] = self._call("INFO", "memory")
        self.num_bytes, self.max_bytes = int(memory.get("used_memory", 0)), int(memory.get("maxmemory", 0))
        self._measured_at = time.monotonic()
        return memory

    def _call(self, *command: object) -> Any:
        if time.monotonic() < self._retry_at:
            raise OSError("it is not answering")
        try:
            return self._client.execute_command(*command)
        except self._errors.ValkeyError as error:
            if not isinstance(error, self._errors.ResponseError):
                self._retry_at = time.monotonic() + RETRY_SECONDS
            raise OSError(first_line(error)) from error
