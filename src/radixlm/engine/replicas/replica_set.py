"""The transport over several replicas. It starts them, restarts those that are lost, and drives the `Dispatcher`.

Each rank has a thread that keeps it alive. Whatever happens is posted to one more thread, the dispatcher's.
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
from radixlm.types import Command, Event, Ready

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from radixlm.engine.frontend import Transport

logger = logging.getLogger(__name__)

TICK = 0.1  # seconds, like the next two
FIRST_DELAY = 0.5  # before a restart; it doubles each time that the replica does not last for the longest delay
LONGEST_DELAY = 60.0

Action = Callable[[Dispatcher], None]


class _ProcessSink:
    """The sink of one process of a rank. What it says after its end is dropped."""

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
        """`launch` begins the process of a rank. All of them begin at once."""
        self._args, self._launch = args, launch
        self._journal = AdminLog(args)
        self._inbox: SimpleQueue[Action | None] = SimpleQueue()
        self._closed = threading.Event()
        self._lock = threading.RLock()  # so that nothing is launched after `close`
        self._max_length = 0  # that callers have been promised
        self._lives: dict[int, _ProcessSink] = {}
        self._links: dict[int, Transport] = {}
        try:
            for rank in range(args.num_replicas):
                self._links[rank] = launch(rank)
        except BaseException:
            self.close()
            raise

    def start(self, tokenizer: Tokenizer | None, router: Sink) -> Ready:
        """Every replica must start the first time."""
        firsts: list[Future[Ready]] = [Future() for _ in self._links]
        for rank, first in enumerate(firsts):
            arguments = rank, tokenizer, first
            threading.Thread(target=self._keep, args=arguments, name=f"radixlm-replica-{rank}", daemon=True).start()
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
            for life in self._lives.values():
                life.ended.set()
            for link in self._links.values():
                link.close()

    def _run(self, router: Sink) -> None:
        dispatcher = Dispatcher(self._args, self._journal, router)
        try:
            while not self._closed.is_set():
                with suppress(Empty):
                    if action := self._inbox.get(timeout=TICK if dispatcher.is_waiting else None):
                        action(dispatcher)
                dispatcher.tick(time.monotonic())
        except Exception as error:
            logger.exception("The replicas' dispatcher failed")
            router.stop(f"the engine failed: {error}")

    def _keep(self, rank: int, tokenizer: Tokenizer | None, first: Future[Ready]) -> None:
        delay = FIRST_DELAY
        while not (first.done() and self._closed.is_set()):
            try:
                delay = FIRST_DELAY if self._live(rank, tokenizer, first) > LONGEST_DELAY else delay
            except Exception as error:
                if not first.done():
                    is_ours = isinstance(error, StartupError)
                    first.set_exception(StartupError(f"replica {rank}: {error}") if is_ours else error)
                    return
                if not self._closed.is_set():
                    logger.error("Replica %d could not restart: %s", rank, error)
            self._links[rank].close()
            self._wait(rank, delay)
            delay = min(2 * delay, LONGEST_DELAY)

    def _live(self, rank: int, tokenizer: Tokenizer | None, first: Future[Ready]) -> float:
        """See one process through. Returns the seconds from its being ready to its end."""
        with self._lock:
            if self._closed.is_set():
                raise StartupError("the engine has been shut down")
            if first.done():
                self._links[rank] = self._launch(rank)
            link, life = self._links[rank], _ProcessSink(rank, self._inbox.put)
            self._lives[rank] = life
        ready = link.start(tokenizer, life)
        if ready.max_length < self._max_length:
            raise StartupError(f"it has room for {ready.max_length} tokens, not {self._max_length}; free some memory")
        life.join(Replica(ReplicaLoad(rank, ready.num_pool_tokens), link.send, life.ended.set))
        if not first.done():
            first.set_result(ready)
        began = time.monotonic()
        life.ended.wait()
        return time.monotonic() - began

    def _wait(self, rank: int, delay: float) -> None:
        """Until the delay is over, and a new replica could become like the others."""
        reported = None
        while not self._closed.wait(FIRST_DELAY if reported else delay) and (obstacle := self._journal.find_obstacle()):
            if obstacle != reported:
                logger.error("Replica %d stays down: %s", rank, obstacle)
            reported = obstacle
