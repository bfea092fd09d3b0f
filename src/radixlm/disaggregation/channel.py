"""A decode server's channel to a prefill server: a gloo group of two, which meets in the prefill server's store.

    decode    Identity    PollRooms ...    PullPages
    prefill      Identity    RoomStatus       PullReply, then its pages

Messages are MessagePack in tensors of bytes. Every exchange has a timeout, and after any error the channel is dead.
"""

import logging
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore
from torch.distributed import DistStoreError

from radixlm.errors import StartupError, first_line
from radixlm.types import Logprob

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 1 << 28
PREFILL, DECODE = 0, 1  # the ranks

Identity = dict[str, str]  # what must be equal on both servers


class PollRooms(Struct, tag=True):
    """Keeps the channel and these rooms alive. It is answered as soon as one of `rooms` is ready, or after a moment."""

    rooms: list[int]
    later: list[int]  # that are known to be ready


class RoomStatus(Struct):
    known: list[int]
    ready: dict[int, int]  # by room: the length of the prefix whose pages can be pulled


class PullPages(Struct, tag=True):
    room: int
    digest: bytes
    indices: list[list[int]]  # by cache group, which of the prompt's pages


class PullReply(Struct):
    failure: str | None = None
    has_pages: bool = False  # all that were wanted follow, or none
    prompt_logprobs: list[Logprob] = []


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


def _open_channel(store: Store, number: int, rank: int, own_host: str, seconds: float) -> PeerChannel:
    gloo: Any = ProcessGroupGloo
    options = gloo._Options()  # the only way to choose the address to listen on, for this group alone
    options._devices, options._threads = [gloo.create_device(hostname=own_host)], 1
    options._timeout = timeout = timedelta(seconds=seconds)
    return PeerChannel(gloo(PrefixStore(f"channel/{number}", store), rank, 2, options), timeout)


def connect(host: str, port: int, own_host: str, seconds: float) -> PeerChannel:
    socket.create_connection((host, port), seconds).close()  # the store would keep trying a port that is closed
    store = TCPStore(host, port, timeout=timedelta(seconds=seconds))
    number = store.add("calls", 1)
    store.set("bell", "")
    return _open_channel(store, number, DECODE, own_host, seconds)


def bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        advice = "choose another --disaggregation-host" + " or --disaggregation-bootstrap-port" * bool(port)
        raise StartupError(f"cannot listen on {host}:{port} ({error.strerror}); {advice}") from None


class BootstrapServer:
    """The prefill server's store. Each decode server that calls is served on a thread of its own."""

    def __init__(self, host: str, port: int, seconds: float, serve: Callable[[PeerChannel], None]) -> None:
        self._host, self._port, self._seconds, self._serve = host, port, seconds, serve
        self._is_open = True
        # Left to itself, the store would listen on every interface.
        descriptor, timeout = bind(host, port).detach(), timedelta(seconds=seconds)
        self._store: Store | None = TCPStore(
            host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=descriptor
        )
        self._callers: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._accept, args=(self._connect(),), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """`serve` must be about to return."""
        assert self._store is not None
        self._is_open = False
        self._store.set("bell", "")
        for thread in self._thread, *self._callers:
            thread.join(2)
        self._store = None

    def _connect(self) -> Store:
        """A client of its own for each thread, since one that waits holds up the others."""
        return TCPStore(self._host, self._port, timeout=timedelta(seconds=self._seconds))

    def _accept(self, store: Store) -> None:
        num_calls = 0
        while self._is_open:
            try:
                store.wait(["bell"], timedelta(days=1))
            except DistStoreError:
                continue
            store.delete_key("bell")
            self._callers = [thread for thread in self._callers if thread.is_alive()]
            while num_calls < store.add("calls", 0):
                num_calls += 1
                self._callers.append(threading.Thread(target=self._answer, args=(num_calls,), daemon=True))
                self._callers[-1].start()

    def _answer(self, number: int) -> None:
        try:
            self._serve(_open_channel(self._connect(), number, PREFILL, self._host, self._seconds))
        except Exception as error:  # which is also how a decode server hangs up
            logger.info("A decode server has gone: %s", first_line(error))
