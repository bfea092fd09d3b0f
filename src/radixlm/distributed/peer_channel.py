"""Messages and bytes between two processes, as tensors over gloo. After any error a channel is dead."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

MAX_MESSAGE_BYTES = 1 << 28


class PeerChannel:
    """One end of a gloo group of two."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._group, self._peer, self._timeout = group, 1 - group.rank(), timeout

    def send(self, message: object) -> None:
        self.send_bytes(np.frombuffer(bytearray(msgspec.msgpack.encode(message)), np.uint8))

    def receive(self, kind: Any) -> Any:
        return msgspec.msgpack.decode(self.receive_bytes(MAX_MESSAGE_BYTES).data, type=kind)

    def send_bytes(self, data: NDArray[np.uint8]) -> None:
        self._move(self._group.send, np.array([len(data)], np.int64))
        self._move(self._group.send, data)

    def receive_bytes(self, limit: int) -> NDArray[np.uint8]:
        (size,) = self._move(self._group.recv, np.zeros(1, np.int64))
        if not 0 <= size <= limit:
            raise ValueError(f"a message of {size} bytes")
        return self._move(self._group.recv, np.empty(size, np.uint8))

    def _move(self, operation: Callable[..., Any], values: NDArray[Any]) -> NDArray[Any]:
        if len(values):
            operation([torch.from_numpy(values)], self._peer, 0).wait(self._timeout)
        return values
