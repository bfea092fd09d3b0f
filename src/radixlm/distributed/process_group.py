"""The ranks that serve one model, and what they send each other. Nothing here touches PyTorch's default group."""

from __future__ import annotations

import socket
import struct
import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from msgspec import msgpack
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, BroadcastOptions

from radixlm.config import ServerArgs
from radixlm.config.ranks import SHUT_DOWN
from radixlm.distributed.heartbeat import Pulse, abandon, summarize, wait_briefly
from radixlm.distributed.rendezvous import Meeting, meet
from radixlm.errors import EngineError, StartupError

T = TypeVar("T")
LENGTH = struct.Struct("<Q")
SMALL_BYTES = 1 << 16  # up to which gloo gathers sooner than it adds up, which takes it more round trips
ABORT_SECONDS = 5.0
HEAD_BYTES = 4096  # of a message's first broadcast, which for most steps is the only one


class Circle:
    """Ranks that compute something together. With NCCL nothing waits for the device, so all of it fits in a graph."""

    def __init__(self, backend: Any, pulse: Pulse, *, is_nccl: bool = False) -> None:
        self.rank, self.size = int(backend.rank()), int(backend.size())
        self.backend, self.is_nccl, self._pulse = backend, is_nccl, pulse

    def add_up(self, x: Tensor) -> None:
        """In place."""
        if not self.is_nccl and x.nbytes <= SMALL_BYTES:
            x.copy_(reduce(torch.add, self.gather(x)))
        elif x.numel():
            self._run(self.backend.allreduce, AllreduceOptions(), [x])

    def broadcast(self, x: Tensor, sender: int = 0) -> None:
        if x.numel():
            options = BroadcastOptions()
            options.rootRank = sender
            self._run(self.backend.broadcast, options, [x])

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, which have one shape."""
        with torch.inference_mode(False):  # gloo fills them on a thread of its own
            parts = list(torch.empty(self.size, *x.shape, dtype=x.dtype, device=x.device))
        if x.numel():
            self._run(self.backend.allgather, AllgatherOptions(), [parts], [x])
        return parts

    def _run(self, collective: Callable[..., Any], options: Any, *tensors: object) -> None:
        self._pulse.check()
        options.asyncOp = not self.is_nccl  # NCCL then works on the current stream
        try:
            work = collective(*tensors, options)
            while work is not None and not (work.wait() if self.is_nccl else wait_briefly(work)):
                if self._pulse.reason is not None:
                    abandon(self.backend)
                    self._pulse.check()
        except EngineError:
            raise
        except RuntimeError as error:
            raise self._pulse.explain(error) from None


class Group:
    """But for those that end it, its methods are for one thread, and every rank calls them in the same order."""

    def __init__(self, args: ServerArgs, rank: int, on_end: Callable[[str], None]) -> None:
        """`on_end` is called once, on any thread, with the reason why the group has ended."""
        self.args, self.rank, self.size = args, rank, args.num_ranks
        self.pulse = Pulse(rank, args.rank_timeout, self._end)
        self._on_end = on_end
        self._circles: list[Circle] = []
        self._aborting: list[threading.Thread] = []
        self._meeting: Meeting
        self._hosts: Circle

    def join(self, listener: socket.socket | None = None) -> None:
        """Wait for the other ranks. Rank 0 brings the socket that they connect to."""
        try:
            self._meeting = meeting = meet(self.args, self.rank, listener, self.pulse.check)
            for other in [0] if self.rank else range(1, self.size):
                self.pulse.watch(other, meeting.open_gloo(f"pulse/{self.rank or other}", int(self.rank > 0), 2))
            self._hosts = Circle(meeting.open_gloo("hosts", self.rank, self.size), self.pulse)
        except RuntimeError as error:
            self.pulse.check()
            raise StartupError(
                f"the ranks cannot reach each other ({summarize(error)}); check their logs, and the network"
            ) from error

    def form(self, ranks: Sequence[int], device: torch.device, *, uses_nccl: bool) -> Circle:
        """The circle of `ranks`, this one among them."""
        name = f"circle/{len(self._circles)}/{ranks[0]}"
        open_backend = self._meeting.open_nccl if uses_nccl else self._meeting.open_gloo
        circle = Circle(open_backend(name, ranks.index(self.rank), len(ranks)), self.pulse, is_nccl=uses_nccl)
        self._circles.append(circle)
        circle.add_up(torch.zeros(1, device=device))  # NCCL connects, and takes its memory, on first use
        return circle

    def begin(self) -> None:
        """Wait until every rank has started."""
        self.poll(None, None)
        self.pulse.is_starting = False

    def tell(self, payload: bytes = b"", sender: int = 0) -> bytes:
        """What `sender` has to say, on every rank."""
        head = bytearray((LENGTH.pack(len(payload)) + payload[: HEAD_BYTES - LENGTH.size]).ljust(HEAD_BYTES, b"\0"))
        self._hosts.broadcast(torch.frombuffer(head, dtype=torch.uint8), sender)
        (length,) = LENGTH.unpack_from(head)
        if (num_left := LENGTH.size + length - HEAD_BYTES) > 0:
            rest = bytearray(payload[-num_left:] if self.rank == sender else num_left)
            self._hosts.broadcast(torch.frombuffer(rest, dtype=torch.uint8), sender)
            head = head + rest
        return payload if self.rank == sender else bytes(head[LENGTH.size : LENGTH.size + length])

    def poll(self, answer: T, kind: Any) -> list[T]:
        """Every rank's answer, each of the type `kind`."""
        own = msgpack.encode(answer)
        return [msgpack.decode(self.tell(own, sender), type=kind) for sender in range(self.size)]

    def close(self, error: BaseException | None = None) -> None:
        """Any error leaves this rank out of step with the others, and so must end the group."""
        cause = str(error) if isinstance(error, StartupError | EngineError) else f"{error!r:.300}"
        self.pulse.end(f"rank {self.rank} failed: {cause}" if error else SHUT_DOWN)
        self.pulse.flush()

    def disconnect(self) -> None:
        """After `close`. NCCL lets go of a connection only once every CUDA graph that uses it has been freed."""
        for thread in self._aborting:
            thread.join(ABORT_SECONDS)
        for circle in self._circles:
            if circle.is_nccl and not self._aborting:
                circle.backend.abort()

    def _end(self, reason: str) -> None:
        self._on_end(reason)
        for circle in self._circles:
            if circle.is_nccl and reason != SHUT_DOWN:  # its kernels would wait for the lost rank for ever
                thread = threading.Thread(target=circle.backend.abort, name="radixlm-abort", daemon=True)
                thread.start()
                self._aborting.append(thread)
