"""Runs the engine core in a child process, so that HTTP and tokenising never compete with it for the interpreter."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Self

from radixlm.config import ServerArgs
from radixlm.config.ranks import describe_silence
from radixlm.engine.channel import BEATS, Channel, Failed, FromCore, Setup
from radixlm.engine.supervisor import Child, spawn
from radixlm.errors import MemoryShortage, StartupError
from radixlm.types import Command, EngineInfo, Shutdown

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from radixlm.engine.frontend.engine_client import Sink

FAREWELL_TIMEOUT = 3.0  # seconds for the core to tell other machines that it was shut down


class CoreProcess:
    def __init__(self, args: ServerArgs, launch: Callable[[socket.socket], Child] = spawn) -> None:
        """Start the child at once: it imports PyTorch while this process loads the tokenizer."""
        self.ready: EngineInfo | None = None
        self._args = args
        self._outbox: SimpleQueue[list[Command] | None] = SimpleQueue()
        ours, theirs = socket.socketpair()
        self._child = launch(theirs)
        self._channel = Channel(ours, FromCore)
        self._reader: threading.Thread | None = None
        self._num_missed = 0  # beats since the last frame

    def configure(self, args: ServerArgs) -> Self:
        """Replace its settings, which the child gets only in `start`."""
        self._args = args
        return self

    def start(self, tokenizer: Tokenizer | None, router: Sink) -> EngineInfo:
        self._channel.send(Setup(self._args, None if tokenizer is None else tokenizer.to_str()))
        message = self._channel.receive()
        if isinstance(message, Failed) and message.num_missing_bytes:
            raise MemoryShortage(message.message, message.num_missing_bytes)
        if not isinstance(message, EngineInfo):
            raise StartupError(self._last_words(message))
        self.ready = message
        threading.Thread(target=self._write, name="radixlm-writer", daemon=True).start()
        self._reader = threading.Thread(target=self._read, args=(router,), name="radixlm-reader", daemon=True)
        self._reader.start()
        if self._args.num_ranks > 1:
            threading.Thread(target=self._count_beats, args=(router,), name="radixlm-beat", daemon=True).start()
        return message

    def send(self, commands: list[Command]) -> None:
        self._outbox.put(commands)

    def close(self) -> None:
        """The child holds nothing worth saving, and may be stuck, so it is simply killed."""
        if self._args.nnodes > 1 and self._reader:
            self.send([Shutdown()])
            self._reader.join(FAREWELL_TIMEOUT)
        self._outbox.put(None)
        self._child.kill()
        self._child.wait()

    def _write(self) -> None:
        while (commands := self._outbox.get()) is not None:
            self._channel.send(commands)

    def _read(self, router: Sink) -> None:
        while isinstance(message := self._channel.receive(), list):
            self._num_missed = 0
            if message:
                router.dispatch(message)
        router.stop(self._last_words(message))

    def _count_beats(self, router: Sink) -> None:
        """Counted, not timed, so that this process's own pauses are not held against the child."""
        timeout = self._args.rank_timeout
        while self._reader and self._reader.is_alive():
            time.sleep(timeout / BEATS)
            self._num_missed += 1
            if self._num_missed > BEATS:
                router.stop(describe_silence(0, timeout))
                return

    def _last_words(self, message: Failed | None) -> str:
        if message is not None:
            return message.message
        code = self._child.wait()
        if code == -9:
            return "the engine's process was killed; if memory ran out, lower --mem-fraction-static"
        return f"the engine's process ended unexpectedly with code {code}"
