"""The processes of this machine's ranks other than rank 0. Each lives only as long as its socket to this one."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from queue import SimpleQueue

from radixlm.config import ServerArgs
from radixlm.config.ranks import SHUT_DOWN, describe_death, list_own_ranks
from radixlm.engine.channel import Channel, Failed, Setup
from radixlm.engine.core_process import spawn
from radixlm.errors import EngineError

logger = logging.getLogger(__name__)


class RankProcesses:
    def __init__(self, args: ServerArgs, ranks: Iterable[int], on_end: Callable[[str], None]) -> None:
        """`on_end` gets the reason why each one ends."""
        self._children = []
        for rank in ranks:
            connection, theirs = socket.socketpair()
            self._children.append(spawn(theirs, command=("radixlm.engine.ranks", str(rank))))
            own = replace(args, base_gpu_id=args.base_gpu_id + rank - list_own_ranks(args).start)
            watched = (Channel(connection, Failed), Setup(own, None), rank, on_end)
            threading.Thread(target=_watch, args=watched, name="radixlm-rank", daemon=True).start()

    def close(self) -> None:
        """They hold nothing worth saving, and may be stuck, so they are simply killed."""
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()


def host_ranks(args: ServerArgs) -> None:
    """On any machine but the first: run its ranks until the group ends. Raises unless it was shut down."""
    reasons: SimpleQueue[str] = SimpleQueue()
    ranks = list_own_ranks(args)
    logger.info("Running ranks %d to %d, which meet the others at %s", ranks[0], ranks[-1], args.dist_init_addr)
    processes = RankProcesses(args, ranks, reasons.put)
    try:
        if (reason := reasons.get()) != SHUT_DOWN:
            raise EngineError(reason, 503)
    finally:
        processes.close()


def _watch(channel: Channel, setup: Setup, rank: int, on_end: Callable[[str], None]) -> None:
    channel.send(setup)
    last_words = channel.receive()
    channel.close()
    on_end(last_words.message if last_words else describe_death(rank))
