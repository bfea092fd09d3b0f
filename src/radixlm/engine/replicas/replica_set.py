"""The `Transport` over several replicas. It starts them, restarts any that fail, and drives the `Dispatcher`.

Each replica has a supervising thread. All events go through one queue to the dispatcher's thread.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from msgspec.structs import replace

from radixlm.config import ServerArgs
from radixlm.engine.frontend.engine_client import Sink
from radixlm.engine.replicas.admin_log import AdminLog
from radixlm.engine.replicas.dispatcher import Dispatcher, Replica
from radixlm.engine.replicas.load_balancer import ReplicaLoad
from radixlm.errors import StartupError
from radixlm.types import Command, EngineInfo, Event

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from radixlm.engine.frontend import Transport

logger = logging.getLogger(__name__)

TICK = 0.1  # seconds, like the next two
FIRST_DELAY = 0.5  # before a restart; it doubles each time that the replica does not last for the longest delay
LONGEST_DELAY = 60.0

Action = Callable[[Dispatcher], None]


class _ProcessSink:
    """Receives the events of one replica process. Events that arrive after it was declared lost are dropped."""

    def __init__(self, rank: int, post: Callable[[Action], None]) -> None:
        self.ended = threading.Event()
        self._rank, self._post = rank, post
        self._has_joined = False

    def join(self, replica: Replica) -> None:
        def act(dispatcher: Dispatcher) -> None:
            self._has_joined = True
            dispatcher.join(replica)

        self._while_alive(act)

    def dispatch(self, events: list[Event]) -> None:
        self._while_alive(lambda dispatcher: dispatcher.receive(self._rank, events))

    def stop(self, reason: str) -> None:
        self._while_alive(
            lambda dispatcher: dispatcher.lose(self._rank, reason) if self._has_joined else self.ended.set()
        )

    def _while_alive(self, action: Action) -> None:
        self._post(lambda dispatcher: None if self.ended.is_set() else action(dispatcher))


class ReplicaSet:
    def __init__(self, args: ServerArgs, launch: Callable[[int], Transport]) -> None:
        """`launch` starts the process of one replica. All are started at once."""
        self._args, self._launch = args, launch
        self._admin_log = AdminLog(args)
        self._inbox: SimpleQueue[Action | None] = SimpleQueue()
        self._closed = threading.Event()
        self._lock = threading.RLock()  # so that nothing is launched after `close`
        self._max_length = 0  # of a request; a restarted replica must have room for it too
        self._sinks: dict[int, _ProcessSink] = {}
        self._transports: dict[int, Transport] = {}
        try:
            for rank in range(args.num_replicas):
                self._transports[rank] = launch(rank)
        except BaseException:
            self.close()
            raise

    def start(self, tokenizer: Tokenizer | None, router: Sink) -> EngineInfo:
        """Wait for all replicas. If any fails its first start, the server does not start."""
        firsts: list[Future[EngineInfo]] = [Future() for _ in self._transports]
        for rank, first in enumerate(firsts):
            arguments = rank, tokenizer, first
            threading.Thread(
                target=self._supervise, args=arguments, name=f"radixlm-replica-{rank}", daemon=True
            ).start()
        try:
            every = [first.result() for first in as_completed(firsts)]
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._run, args=(router,), name="radixlm-dispatcher", daemon=True).start()
        self._max_length = min(ready.max_length for ready in every)
        num_pool_tokens = sum(ready.num_pool_tokens for ready in every)
        return replace(firsts[0].result(), max_length=self._max_length, num_pool_tokens=num_pool_tokens)

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(lambda dispatcher: dispatcher.obey(commands, time.monotonic()))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._inbox.put(None)
            for sink in self._sinks.values():
                sink.ended.set()
            for transport in self._transports.values():
                transport.close()

    def _run(self, router: Sink) -> None:
        dispatcher = Dispatcher(self._args, self._admin_log, router)
        try:
            while not self._closed.is_set():
                with suppress(Empty):
                    if action := self._inbox.get(timeout=TICK if dispatcher.is_waiting else None):
                        action(dispatcher)
                dispatcher.tick(time.monotonic())
        except Exception as error:
            logger.exception("The replicas' dispatcher failed")
            router.stop(f"the engine failed: {error}")

    def _supervise(self, rank: int, tokenizer: Tokenizer | None, first: Future[EngineInfo]) -> None:
        delay = FIRST_DELAY
        while not (first.done() and self._closed.is_set()):
            try:
                delay = FIRST_DELAY if self._run_replica(rank, tokenizer, first) > LONGEST_DELAY else delay
            except Exception as error:
                if not first.done():
                    if isinstance(error, StartupError):
                        error.args = (f"replica {rank}: {error}",)
                    first.set_exception(error)
                    return
                if not self._closed.is_set():
                    logger.error("Replica %d could not restart: %s", rank, error)
            self._transports[rank].close()
            self._wait(rank, delay)
            delay = min(2 * delay, LONGEST_DELAY)

    def _run_replica(self, rank: int, tokenizer: Tokenizer | None, first: Future[EngineInfo]) -> float:
        """Start one process of a replica and wait until it is lost. Returns the seconds for which it served."""
        with self._lock:
            if self._closed.is_set():
                raise StartupError("the engine has been shut down")
            if first.done():
                self._transports[rank] = self._launch(rank)
            transport, sink = self._transports[rank], _ProcessSink(rank, self._inbox.put)
            self._sinks[rank] = sink
        ready = transport.start(tokenizer, sink)
        if ready.max_length < self._max_length:
            raise StartupError(f"it has room for {ready.max_length} tokens, not {self._max_length}; free some memory")
        sink.join(Replica(ReplicaLoad(rank, ready.num_pool_tokens), transport.send, sink.ended.set))
        if not first.done():
            first.set_result(ready)
        began = time.monotonic()
        sink.ended.wait()
        return time.monotonic() - began

    def _wait(self, rank: int, delay: float) -> None:
        """Wait out the restart delay, and then until a new replica could catch up with the others."""
        reported = None
        while not self._closed.wait(FIRST_DELAY if reported else delay) and (
            obstacle := self._admin_log.find_obstacle()
        ):
            if obstacle != reported:
                logger.error("Replica %d stays down: %s", rank, obstacle)
            reported = obstacle
