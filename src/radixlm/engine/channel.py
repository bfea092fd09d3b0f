"""Typed messages over a socket: each frame is a length, then that many bytes of MessagePack."""

import socket
import struct
import threading
from array import array
from contextlib import suppress
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.types import Command, EngineInfo, Event, Media, Request

LENGTH = struct.Struct("<Q")
BEATS = 8  # empty frames from a core with several ranks, in each --rank-timeout


class Setup(Struct, frozen=True, tag=True):
    """The first message to the core's process."""

    args: ServerArgs
    tokenizer: str | None  # as the `tokenizers` library serialises it


class Failed(Struct, frozen=True, tag=True):
    """The last message from a core that could not start, or could not go on."""

    message: str
    num_missing_bytes: int = 0  # if more free memory would have let it start


ToCore = Setup | list[Command]
FromCore = EngineInfo | Failed | list[Event]


class Channel:
    """One end of a socket pair. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        """`incoming` is the type of what the other end sends."""
        self._connection, self._sending = connection, threading.Lock()
        self._reader = connection.makefile("rb", buffering=1 << 18)
        self._encoder = msgpack.Encoder(enc_hook=array.tobytes)  # prompts are the only values of a foreign type
        self._decoder = msgpack.Decoder(incoming, dec_hook=lambda _, data: array("i", data))

    def send(self, message: ToCore | FromCore) -> None:
        """Does nothing if the other end has gone; `receive` reports that."""
        frame = bytearray(LENGTH.size)
        self._encoder.encode_into(message, frame, LENGTH.size)
        LENGTH.pack_into(frame, 0, len(frame) - LENGTH.size)
        with self._sending, suppress(OSError):
            self._connection.sendall(frame)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def receive(self) -> Any:
        """The next message, or None once the other end has gone."""
        try:
            (length,) = LENGTH.unpack(self._reader.read(LENGTH.size))
            payload = self._reader.read(length)
        except (OSError, struct.error):
            return None
        return self._decoder.decode(payload) if len(payload) == length else None


def send_files_once(requests: list[Request]) -> list[Request]:
    """Drops a file's bytes from all but the first request that has it. The requests must be submitted together."""
    seen: set[bytes] = set()

    def slim(media: Media) -> Media:
        if media.digest in seen:
            return replace(media, data=b"")
        seen.add(media.digest)
        return media

    return [replace(r, media=tuple(replace(each, media=slim(each.media)) for each in r.media)) for r in requests]


def restore_files(commands: list[Command]) -> list[Command]:
    """Undoes `send_files_once`."""
    files: dict[bytes, Media] = {}

    def restored(request: Request) -> Request:
        media = tuple(replace(each, media=files.setdefault(each.media.digest, each.media)) for each in request.media)
        return replace(request, media=media)

    return [restored(command) if isinstance(command, Request) and command.media else command for command in commands]
