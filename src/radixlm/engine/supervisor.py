"""Starts and watches the engine's child processes. Each lives only as long as its socket to its parent.

A rank that dies closes that socket. One that freezes, or runs on another machine, is found by the process group's
heartbeat. Either way the group ends, and the supervisor makes sure that the engine core ends with it.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Protocol

from radixlm.config import ServerArgs
from radixlm.config.ranks import SHUT_DOWN, describe_death, list_own_ranks
from radixlm.engine.channel import Channel, Failed, Setup
from radixlm.errors import EngineError

logger = logging.getLogger(__name__)
CORE_MODULE, RANK_MODULE = "radixlm.engine.core", "radixlm.engine.ranks"
GRACE = 3.0  # seconds in which the engine core may end by itself


class Child(Protocol):
    def kill(self) -> None: ...

    def wait(self) -> int:
        """Its exit code."""


def spawn(
    connection: socket.socket, environment: Mapping[str, str] | None = None, command: Sequence[str] = (CORE_MODULE,)
) -> Child:
    """Start an engine core, or another module with its arguments, and hand it `connection`."""
    with connection:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", *command, str(connection.fileno())],
            pass_fds=[connection.fileno()],
            stdin=subprocess.DEVNULL,
            env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(sys.path)},  # for the same imports
            start_new_session=True,  # Ctrl-C is for the server, which first lets its requests finish
        )


class Supervisor:
    """Owned by the thread or process that runs the engine core. It keeps no reference to the core."""

    def __init__(self, give_up: Callable[[str], None] = lambda reason: None) -> None:
        """If the core goes on after its group has ended, `give_up` is called with the reason, on another thread."""
        self._give_up = give_up
        self._children: list[Child] = []
        self._disconnect: Callable[[], None] | None = None
        self._closed = threading.Event()

    def start_ranks(self, args: ServerArgs, ranks: Iterable[int], on_end: Callable[[str], None]) -> None:
        """`on_end` gets the reason why each one ends."""
        for rank in ranks:
            connection, theirs = socket.socketpair()
            self._children.append(spawn(theirs, command=(RANK_MODULE, str(rank))))
            own = replace(args, base_gpu_id=args.base_gpu_id + (rank - list_own_ranks(args).start) * args.gpu_id_step)
            watched = (Channel(connection, Failed), Setup(own, None), rank, on_end)
            threading.Thread(target=_watch_rank, args=watched, name="radixlm-rank", daemon=True).start()

    def watch(self, wait_for_end: Callable[[], str], disconnect: Callable[[], None]) -> None:
        """Watch a process group, since NCCL or a long load may keep the core from noticing that it has ended."""

        def wait() -> None:
            reason = wait_for_end()
            if not self._closed.wait(GRACE):
                self.kill_ranks()
                self._give_up(reason)

        self._disconnect = disconnect
        threading.Thread(target=wait, name="radixlm-supervisor", daemon=True).start()

    def kill_ranks(self) -> None:
        """They hold nothing worth saving, and may be stuck."""
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()

    def close(self) -> None:
        """Call it once the core has stopped and its CUDA graphs have been freed."""
        self._closed.set()
        if self._disconnect:
            self._disconnect()
            self._disconnect = None


def host_ranks(args: ServerArgs) -> None:
    """On any machine but the first: run its ranks until the group ends. Raises unless it was shut down."""
    reasons: SimpleQueue[str] = SimpleQueue()
    ranks, supervisor = list_own_ranks(args), Supervisor()
    logger.info("Running ranks %d to %d, which meet the others at %s", ranks[0], ranks[-1], args.dist_init_addr)
    try:
        supervisor.start_ranks(args, ranks, reasons.put)
        if (reason := reasons.get()) != SHUT_DOWN:
            raise EngineError(reason, 503)
    finally:
        supervisor.kill_ranks()


def _watch_rank(channel: Channel, setup: Setup, rank: int, on_end: Callable[[str], None]) -> None:
    channel.send(setup)
    failed = channel.receive()
    channel.close()
    on_end(failed.message if failed else describe_death(rank))
