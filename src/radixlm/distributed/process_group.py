"""The process group of the ranks that serve one model, and its communicators. PyTorch's default group is not used."""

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
from radixlm.distributed.heartbeat import Heartbeat, abandon, free_abandoned, wait_briefly
from radixlm.distributed.rendezvous import Rendezvous, meet
from radixlm.errors import EngineError, StartupError, first_line

T = TypeVar("T")
LENGTH = struct.Struct("<Q")
SMALL_BYTES = 1 << 16  # up to this size gloo's all-gather is faster than its all-reduce, which has more round trips
ABORT_SECONDS = 5.0
HEAD_BYTES = 4096  # of a message's first broadcast, which for most steps is the only one


class Communicator:
    """Collectives among some ranks. With NCCL nothing waits for the device, so they can be captured in a CUDA graph."""

    def __init__(self, backend: Any, heartbeat: Heartbeat, *, is_nccl: bool = False) -> None:
        self.rank, self.size = int(backend.rank()), int(backend.size())
        self.backend, self.is_nccl, self._heartbeat = backend, is_nccl, heartbeat

    def all_reduce(self, x: Tensor) -> None:
        """In place."""
        if not self.is_nccl and x.nbytes <= SMALL_BYTES:
            x.copy_(reduce(torch.add, self.all_gather(x)))
        elif x.numel():
            self._run(self.backend.allreduce, AllreduceOptions(), [x])

    def broadcast(self, x: Tensor, sender: int = 0) -> None:
        if x.numel():
            options = BroadcastOptions()
            options.rootRank = sender
            self._run(self.backend.broadcast, options, [x])

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, which have one shape."""
        with torch.inference_mode(False):  # gloo fills them on a thread of its own
            parts = list(torch.empty(self.size, *x.shape, dtype=x.dtype, device=x.device))
        if x.numel():
            self._run(self.backend.allgather, AllgatherOptions(), [parts], [x])
        return parts

    def _run(self, collective: Callable[..., Any], options: Any, *tensors: object) -> None:
        self._heartbeat.check()
        options.asyncOp = not self.is_nccl  # NCCL then works on the current stream
        try:
            work = collective(*tensors, options)
            while work is not None and not (work.wait() if self.is_nccl else wait_briefly(work)):
                if self._heartbeat.reason is not None:
                    abandon(self.backend, work)
                    self._heartbeat.check()
        except EngineError:
            raise
        except RuntimeError as error:
            raise self._heartbeat.explain(error) from None


class ProcessGroup:
    """Except for those that end the group, its methods are for one thread, and every rank calls them in one order."""

    def __init__(self, args: ServerArgs, rank: int, on_end: Callable[[str], None]) -> None:
        """`on_end` is called once, on any thread, with the reason why the group has ended."""
        self.args, self.rank, self.size = args, rank, args.num_ranks
        self.heartbeat = Heartbeat(rank, args.rank_timeout, self._end)
        self._on_end = on_end
        self._communicators: list[Communicator] = []
        self._aborting: list[threading.Thread] = []
        self._rendezvous: Rendezvous
        self._hosts: Communicator

    def join(self, listener: socket.socket | None = None) -> None:
        """Wait for the other ranks. Rank 0 brings the socket that they connect to."""
        free_abandoned()
        try:
            self._rendezvous = rendezvous = meet(self.args, self.rank, listener, self.heartbeat.check)
            for other, pair in self.open_pairs("heartbeat").items():
                self.heartbeat.watch(other, pair)
            self._hosts = Communicator(rendezvous.open_gloo("hosts", self.rank, self.size), self.heartbeat)
        except RuntimeError as error:
            self.heartbeat.check()
            raise StartupError(
                f"the ranks cannot reach each other ({first_line(error)}); check their logs, and the network"
            ) from error

    def open_pairs(self, name: str) -> dict[int, Any]:
        """Gloo groups of two, by the other rank: rank 0 gets one with each rank, and is rank 0 in it."""
        others, open_gloo = [0] if self.rank else range(1, self.size), self._rendezvous.open_gloo
        return {other: open_gloo(f"{name}/{self.rank or other}", int(self.rank > 0), 2) for other in others}

    def create_communicator(self, ranks: Sequence[int], device: torch.device, *, uses_nccl: bool) -> Communicator:
        """Create a communicator among `ranks`, which must include this rank."""
        name = f"communicator/{len(self._communicators)}/{ranks[0]}"
        open_backend = self._rendezvous.open_nccl if uses_nccl else self._rendezvous.open_gloo
        backend = open_backend(name, ranks.index(self.rank), len(ranks))
        communicator = Communicator(backend, self.heartbeat, is_nccl=uses_nccl)
        self._communicators.append(communicator)
        communicator.all_reduce(torch.zeros(1, device=device))  # NCCL connects, and takes its memory, on first use
        return communicator

    def begin(self) -> None:
        """Wait until every rank has started."""
        self.all_gather_values(None, None)
        self.heartbeat.is_starting = False

    def broadcast_bytes(self, payload: bytes = b"", sender: int = 0) -> bytes:
        """Returns the payload of `sender` on every rank."""
        head = bytearray((LENGTH.pack(len(payload)) + payload[: HEAD_BYTES - LENGTH.size]).ljust(HEAD_BYTES, b"\0"))
        self._hosts.broadcast(torch.frombuffer(head, dtype=torch.uint8), sender)
        (length,) = LENGTH.unpack_from(head)
        if (num_left := LENGTH.size + length - HEAD_BYTES) > 0:
            rest = bytearray(payload[-num_left:] if self.rank == sender else num_left)
            self._hosts.broadcast(torch.frombuffer(rest, dtype=torch.uint8), sender)
            head = head + rest
        return payload if self.rank == sender else bytes(head[LENGTH.size : LENGTH.size + length])

    def all_gather_values(self, value: T, kind: Any) -> list[T]:
        """Every rank's value, each of the type `kind`."""
        own = msgpack.encode(value)
        return [msgpack.decode(self.broadcast_bytes(own, sender), type=kind) for sender in range(self.size)]

    def minimum(self, *numbers: int) -> list[int]:
        """The minimum of each number over all ranks. The ranks must agree on every size that shapes a step."""
        return [min(column) for column in zip(*self.all_gather_values(list(map(int, numbers)), list[int]), strict=True)]

    def close(self, error: BaseException | None = None) -> None:
        """Any error leaves this rank out of step with the others, and so must end the group."""
        cause = str(error) if isinstance(error, StartupError | EngineError) else f"{error!r:.300}"
        self.heartbeat.end(f"rank {self.rank} failed: {cause}" if error else SHUT_DOWN)
        self.heartbeat.flush()

    def disconnect(self) -> None:
        """After `close`. NCCL lets go of a connection only once every CUDA graph that uses it has been freed."""
        for thread in self._aborting:
            thread.join(ABORT_SECONDS)
        for communicator in self._communicators:
            if communicator.is_nccl and not self._aborting:
                communicator.backend.abort()

    def _end(self, reason: str) -> None:
        self._on_end(reason)
        for communicator in self._communicators:
            if communicator.is_nccl and reason != SHUT_DOWN:  # its kernels would wait for the lost rank for ever
                thread = threading.Thread(target=communicator.backend.abort, name="radixlm-abort", daemon=True)
                thread.start()
                self._aborting.append(thread)
