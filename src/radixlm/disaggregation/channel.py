"""A decode server's connection to a prefill server: a gloo group of two, which meets in the prefill server's store.

    decode    Identity    Poll ...    Pull
    prefill      Identity    Answer      Cargo, then its pages

Messages are MessagePack in tensors of bytes. Every exchange has a timeout, and after any error the channel is dead.
"""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore
from torch.distributed import DistStoreError

from radixlm.errors import StartupError
from radixlm.types import Logprob
from radixlm.worker.host_pools import HostPool

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 1 << 28
PIECE_BYTES = 1 << 25  # pages are sent so many at a time, since their runs differ from side to side
PREFILL, DECODE = 0, 1  # the ranks

Identity = dict[str, str]  # what must be equal on both servers


class Poll(Struct, tag=True):
    """Keeps the channel and these rooms alive. It is answered as soon as one of `rooms` is ready, or after a moment."""

    rooms: list[int]
    later: list[int]  # for which there is no space yet


class Answer(Struct):
    known: list[int]
    ready: list[int]


class Pull(Struct, tag=True):
    room: int
    digest: bytes
    firsts: list[int]  # by cache group, the first page that is wanted
    end: int


class Cargo(Struct):
    failure: str | None = None
    has_pages: bool = False  # all that were wanted follow, or none
    prompt_logprobs: list[Logprob] = []


class Channel:
    def __init__(self, store: Store, number: int, rank: int, own_host: str, seconds: float) -> None:
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()  # the only way to choose the address to listen on, for this group alone
        options._devices, options._threads = [gloo.create_device(hostname=own_host)], 1
        options._timeout = self._timeout = timedelta(seconds=seconds)
        self._group = gloo(PrefixStore(f"channel/{number}", store), rank, 2, options)
        self._peer = 1 - rank

    def send(self, message: object) -> None:
        data = np.frombuffer(bytearray(msgspec.msgpack.encode(message)), np.uint8)
        self._move(self._group.send, np.array([len(data)], np.int64))
        self._move(self._group.send, data)

    def receive(self, kind: Any) -> Any:
        (size,) = self._move(self._group.recv, np.zeros(1, np.int64))
        if not 0 < size <= MAX_MESSAGE_BYTES:
            raise ValueError(f"a message of {size} bytes")
        return msgspec.msgpack.decode(self._move(self._group.recv, np.empty(size, np.uint8)).data, type=kind)

    def send_pages(self, pool: HostPool, pages: list[int]) -> None:
        for runs, piece in _cut(pool, pages):
            self._move(self._group.send, np.concatenate(runs, out=piece))

    def receive_pages(self, pool: HostPool, pages: list[int]) -> None:
        for runs, piece in _cut(pool, pages):
            rest = self._move(self._group.recv, piece)
            for run in runs:
                run[:], rest = rest[: len(run)], rest[len(run) :]

    def _move(self, operation: Callable[..., Any], values: NDArray[Any]) -> NDArray[Any]:
        operation([torch.from_numpy(values)], self._peer, 0).wait(self._timeout)
        return values


def _cut(pool: HostPool, pages: list[int]) -> Iterator[tuple[list[NDArray[Any]], NDArray[Any]]]:
    """Some of the pages' memory at a time, and a buffer of that size."""
    step = max(PIECE_BYTES // pool.page_bytes, 1)
    buffer = np.empty((min(step, len(pages)), pool.page_bytes), np.uint8)
    for first in range(0, len(pages), step):
        some = pages[first : first + step]
        yield [run.numpy() for run in pool.find_runs(some)], buffer[: len(some)]


def dial(host: str, port: int, own_host: str, seconds: float) -> Channel:
    socket.create_connection((host, port), seconds).close()  # the store would keep trying a port that is closed
    store = TCPStore(host, port, timeout=timedelta(seconds=seconds))
    number = store.add("calls", 1)
    store.set("bell", "")
    return Channel(store, number, DECODE, own_host, seconds)


def bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        advice = "choose another --disaggregation-host" + " or --disaggregation-bootstrap-port" * bool(port)
        raise StartupError(f"cannot listen on {host}:{port} ({error.strerror}); {advice}") from None


class Listener:
    """The prefill server's store. Each decode server that calls is served on a thread of its own."""

    def __init__(self, host: str, port: int, seconds: float, serve: Callable[[Channel], None]) -> None:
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
            self._serve(Channel(self._connect(), number, PREFILL, self._host, self._seconds))
        except Exception as error:  # which is also how a decode server hangs up
            logger.info("A decode server has gone: %s", summarize(error))


def summarize(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
