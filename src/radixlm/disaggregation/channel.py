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

from msgspec import Struct
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore
from torch.distributed import DistStoreError

from radixlm.distributed.peer_channel import PeerChannel
from radixlm.errors import StartupError, first_line
from radixlm.types import Logprob

logger = logging.getLogger(__name__)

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
    weights: str  # their hash, which `digest` covers too; only to explain a mismatch
    indices: list[list[int]]  # by cache group, which of the prompt's pages


class PullReply(Struct):
    failure: str | None = None
    has_pages: bool = False  # all that were wanted follow, or none
    prompt_logprobs: list[Logprob] = []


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
