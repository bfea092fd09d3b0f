"""Routes requests to replicas and merges their replies, so that they look like one engine core.

A request goes to one replica, and any other command to all. While at least one replica serves, every request ends
exactly once and every query is answered exactly once. The dispatcher has no threads, sockets or clock: `ReplicaSet`
calls it from a single thread.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.engine.channel import restore_files, send_files_once
from radixlm.engine.frontend.engine_client import Sink
from radixlm.engine.replicas.admin_log import AdminLog, can_repeat
from radixlm.engine.replicas.load_balancer import LoadBalancer, ReplicaLoad
from radixlm.engine.replicas.merge_replies import merge
from radixlm.types import (
    Abort,
    AdminCommand,
    AdminResult,
    Command,
    DescribeTree,
    Event,
    Finish,
    Flushed,
    GetStatus,
    Output,
    Pause,
    PreprocessMedia,
    Profile,
    Query,
    Request,
    Resume,
    Shutdown,
)

logger = logging.getLogger(__name__)

MAX_RETRIES = 2  # in case the request itself crashes the replicas
CATCHING_UP = -1  # the ticket of a joining replica's admin commands


@dataclass(eq=False)
class Replica:
    """One process of a replica. A restart makes a new one."""

    load: ReplicaLoad
    send: Callable[[list[Command]], None]
    kill: Callable[[], None]  # ends its process
    backlog: deque[admin_tasks.Task] = field(default_factory=deque)  # what it must finish before it serves
    probes: dict[int, float] = field(default_factory=dict)  # unanswered health checks' send times, oldest first
    is_late: bool = False  # with a health check


@dataclass(slots=True)
class _InFlight:
    request: Request
    rank: int
    num_retries: int
    has_output: bool = False
    is_aborted: bool = False


@dataclass
class _PendingQuery:
    query: Query
    awaited: set[int]
    answers: dict[int, Any] = field(default_factory=dict)


class Dispatcher:
    def __init__(self, args: ServerArgs, admin_log: AdminLog, sink: Sink) -> None:
        self.serving: dict[int, Replica] = {}
        self._joining: dict[int, Replica] = {}
        self._args, self._admin_log, self._sink = args, admin_log, sink
        self._balancer = LoadBalancer(args)
        self._patience = min(args.health_check_timeout, args.watchdog_timeout) / 4
        self._pools: dict[int, int] = {}
        self._flights: dict[str, _InFlight] = {}
        self._pending: dict[int, _PendingQuery] = {}
        self._pause: Pause | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether `tick` may have something to do."""
        return any(replica.probes for replica in self.serving.values())

    def obey(self, commands: list[Command], now: float) -> None:
        requests = []
        for command in restore_files(commands):
            if isinstance(command, Request):
                requests.append((command, 0))
                continue
            self._place(requests)
            requests = []
            if isinstance(command, Abort):
                self._abort(command)
            elif isinstance(command, Pause | Resume | Shutdown):
                self._pause = command if isinstance(command, Pause) else None
                self._broadcast(command)
            else:
                self._ask(command, now)
        self._place(requests)

    def receive(self, rank: int, events: list[Event]) -> None:
        if rank in self._joining:
            self._catch_up(rank, events)
            return
        if (replica := self.serving.get(rank)) is None:
            return
        outputs: list[Event] = []
        answers = []
        for event in events:
            if not isinstance(event, Output):
                answers.append(event)
                continue
            outputs.append(event)
            if event.finish:
                replica.load.count(self._flights.pop(event.rid).request, -1)
            else:
                self._flights[event.rid].has_output = True
        if outputs:
            self._sink.dispatch(outputs)
        for answer in answers:
            if replica.probes.pop(answer.ticket, None) is not None:
                replica.is_late = False
            if isinstance(answer, Flushed) and answer.success:
                replica.load.blocks.clear()
            if pending := self._pending.get(answer.ticket):
                pending.awaited.discard(rank)
                pending.answers[rank] = answer
                self._settle(pending)

    def tick(self, now: float) -> None:
        """Stop routing to a replica that is late with a health check, and give up on one that is stuck."""
        timeout = self._args.watchdog_timeout
        for rank, replica in list(self.serving.items()):
            waited = now - next(iter(replica.probes.values()), now)
            if waited > timeout:
                self.lose(rank, f"it is stuck: a step took over {timeout:g} s (--watchdog-timeout)")
            elif waited > self._patience and not replica.is_late:
                replica.is_late = True
                self._settle_all()

    def join(self, replica: Replica) -> None:
        """Add a started replica. It gets requests once it has loaded the others' adapters and weights."""
        self._joining[replica.load.rank] = replica
        self._assign(replica, self._admin_log.list_tasks())
        self._admit()

    def lose(self, rank: int, reason: str) -> None:
        if (replica := self.serving.pop(rank, None) or self._joining.pop(rank, None)) is None:
            return
        replica.kill()
        if not self.serving:
            self._sink.stop(f"no replica is left; the last was {rank}: {reason}")
            return
        flights = [self._flights.pop(rid) for rid, flight in list(self._flights.items()) if flight.rank == rank]
        retries: list[tuple[Request, int]] = []
        endings: list[Event] = []
        for flight in flights:
            request = flight.request
            if flight.is_aborted:
                endings.append(_end(request, "the request was aborted", None))
            elif flight.has_output or flight.num_retries == MAX_RETRIES:
                endings.append(_end(request, f"replica {rank} failed during this request; send it again", 503))
            else:
                retries.append((request, flight.num_retries + 1))
        logger.error(
            "Replica %d is lost: %s. Requests retried: %d; ended: %d", rank, reason, len(retries), len(endings)
        )
        self._sink.dispatch(endings)
        self._place(retries)
        for pending in self._pending.values():
            pending.awaited.discard(rank)
            pending.answers.pop(rank, None)
        self._settle_all()

    def _place(self, requests: list[tuple[Request, int]]) -> None:
        """Route requests to replicas. Each comes with its number of retries so far."""
        if not requests:
            return
        replicas = self.serving.values()
        prompt = [each.load for each in replicas if not each.is_late] or [each.load for each in replicas]
        batches: dict[int, list[Request]] = {}
        for request, num_retries in requests:
            # Under data-parallel attention, `request.replica` names a group of ranks within a replica.
            chosen = request.replica if self._args.attention_dp_size == 1 else None
            loads = prompt if chosen is None else [each.load for each in replicas if each.load.rank == chosen]
            if not loads:
                problem = f"replica {chosen} is down; try again later, or leave out data_parallel_rank"
                self._sink.dispatch([_end(request, problem, 503)])
                continue
            rank = self._balancer.assign(request, loads).rank
            self._flights[request.rid] = _InFlight(request, rank, num_retries)
            batches.setdefault(rank, []).append(request)
        for rank, batch in batches.items():
            self.serving[rank].send(list(send_files_once(batch) if any(each.media for each in batch) else batch))

    def _abort(self, command: Abort) -> None:
        if command.rid is None:
            for each in self._flights.values():
                each.is_aborted = True
            self._broadcast(command)
        elif flight := self._flights.get(command.rid):
            flight.is_aborted = True
            if replica := self.serving.get(flight.rank):
                replica.send([command])

    def _broadcast(self, command: Command) -> None:
        for replica in self.serving.values():
            replica.send([command])

    def _ask(self, query: Query, now: float) -> None:
        if isinstance(query, AdminCommand) and (refusal := self._refuse(query.task)):
            self._sink.dispatch([AdminResult(query.ticket, refusal)])
            return
        for replica in self.serving.values() if isinstance(query, GetStatus | DescribeTree) else ():
            replica.probes[query.ticket] = now
        self._send_query(query)

    def _send_query(self, query: Query) -> None:
        self._pending[query.ticket] = _PendingQuery(query, set(self.serving))
        for rank, replica in self.serving.items():
            replica.send([self._address(query, rank)])

    def _address(self, query: Query, rank: int) -> Query:
        match query:
            case Profile():
                return replace(query, replica=rank)
            case AdminCommand(ticket, admin_tasks.Join() as task):
                return AdminCommand(ticket, replace(task, rank_offset=task.rank_offset + rank * self._args.num_ranks))
        return query

    def _refuse(self, task: admin_tasks.Task) -> str | None:
        """Why replicas cannot do this task, if so. A trainer's group needs them all, and an upload needs them local."""
        if (
            self._args.use_ray
            and isinstance(task, admin_tasks.Update)
            and isinstance(task.origin, admin_tasks.FromFile)
        ):
            return "tensors cannot be uploaded to a Ray cluster; update from a shared folder, or through a group"
        num_ranks = self._args.num_replicas * self._args.num_ranks
        if isinstance(task, admin_tasks.Join) and task.rank_offset + num_ranks > task.world_size:
            return f"the replicas take {num_ranks} ranks from rank_offset on; raise world_size"
        is_broadcast = isinstance(task, admin_tasks.Update) and isinstance(task.origin, admin_tasks.FromGroup)
        if (is_broadcast or isinstance(task, admin_tasks.Join)) and len(self.serving) < self._args.num_replicas:
            return "a replica is down; destroy the group, update the weights from disk, and let it come back"
        return None

    def _settle_all(self) -> None:
        for pending in list(self._pending.values()):
            self._settle(pending)

    def _settle(self, pending: _PendingQuery) -> None:
        """Answer a query, if enough replicas have replied."""
        query, awaited = pending.query, pending.awaited
        if query.ticket not in self._pending or not self.serving:
            return
        if isinstance(query, GetStatus | DescribeTree):
            awaited = {rank for rank in awaited if not self.serving[rank].is_late}
        elif isinstance(query, PreprocessMedia) and any(not answer.failure for answer in pending.answers.values()):
            awaited = set()  # all would say the same
        if not pending.answers and not pending.awaited:  # all who were asked are gone, and others have come
            self._send_query(query)
        elif pending.answers and not awaited:
            del self._pending[query.ticket]
            if isinstance(query, AdminCommand):
                self._conclude(query.task, pending.answers)
            self._sink.dispatch([merge(pending.answers, self._pools)])

    def _conclude(self, task: admin_tasks.Task, answers: dict[int, AdminResult]) -> None:
        """If an admin task succeeded on any replica, record it, and restart the replicas on which it failed."""
        if not isinstance(task, admin_tasks.ReadWeight) and not all(answer.error for answer in answers.values()):
            self._admin_log.record(task)
            for replica in self._joining.values() if can_repeat(task) else ():
                self._assign(replica, [task])
            for replica in self.serving.values() if isinstance(task, admin_tasks.Update | admin_tasks.Release) else ():
                replica.load.blocks.clear()
            for rank, answer in answers.items():
                if answer.error:
                    self.lose(rank, f"it could not follow the others ({answer.error})")
        self._admit()

    def _assign(self, replica: Replica, tasks: list[admin_tasks.Task]) -> None:
        replica.backlog += tasks
        if tasks:
            replica.send([AdminCommand(CATCHING_UP, task) for task in tasks])

    def _catch_up(self, rank: int, events: list[Event]) -> None:
        for event in events:
            assert isinstance(event, AdminResult)
            if event.error:
                self.lose(rank, f"it could not catch up with the others ({event.error})")
                return
            self._joining[rank].backlog.popleft()
        self._admit()

    def _admit(self) -> None:
        """Start routing to replicas that have caught up, unless an admin task is in progress."""
        if not self._joining or any(isinstance(pending.query, AdminCommand) for pending in self._pending.values()):
            return
        for rank, replica in list(self._joining.items()):
            if replica.backlog:
                continue
            if self.serving and (obstacle := self._admin_log.find_obstacle()):
                self.lose(rank, obstacle)
                continue
            self.serving[rank] = self._joining.pop(rank)
            self._pools[rank] = replica.load.num_pool_tokens
            if self._pause:
                replica.send([self._pause])
            logger.info("Replica %d is serving", rank)


def _end(request: Request, message: str, status_code: int | None) -> Output:
    return Output(request.rid, [], "", finish=Finish("abort", message=message, status_code=status_code))
