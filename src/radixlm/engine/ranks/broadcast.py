"""Rank 0's connection to the workers of the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import safetensors.torch
from msgspec import structs

from radixlm.admin_tasks import FromMemory, Rename, Task, UnloadAdapter, Update, uses_trainers_group
from radixlm.config import ServerArgs
from radixlm.config.ranks import list_own_ranks
from radixlm.distributed import ProcessGroup
from radixlm.distributed.rendezvous import listen
from radixlm.engine.ranks import messages
from radixlm.engine.ranks.messages import BeginTask, ExecutePlan, KeepAdapters, PrepareTask, RankMessage, SampleTokens
from radixlm.engine.supervisor import Supervisor
from radixlm.errors import StartupError
from radixlm.model_loader.reload import Tensors
from radixlm.plan import Plan
from radixlm.sampling import Masks
from radixlm.worker.admin import TaskOutcome
from radixlm.worker.media_features import MediaFeatures


class RankBroadcaster:
    def __init__(self, args: ServerArgs, wake: Callable[[], None], supervisor: Supervisor) -> None:
        """Starts this machine's other ranks. `wake` is called when the group ends."""
        if args.node_rank:
            raise StartupError("only --node-rank 0 can hold an engine; start the other machines with `radixlm serve`")
        self._listener = listener = listen(args.dist_init_addr)
        if listener and not args.dist_init_addr:
            args = replace(args, dist_init_addr="{}:{}".format(*listener.getsockname()))
        self._group, self._supervisor = ProcessGroup(args, 0, lambda _: wake()), supervisor
        self._sent: set[bytes] = set()  # the digests of the files whose features the others have
        supervisor.start_ranks(args, list_own_ranks(args)[1:], self._group.heartbeat.end)
        supervisor.watch(self._group.heartbeat.wait, self._group.disconnect)

    def join(self) -> ProcessGroup:
        """Wait for the other ranks to connect."""
        self._group.join(self._listener)
        return self._group

    def send_plan(self, plan: Plan | None, media: MediaFeatures | None) -> None:
        encoded, admissions = media.encoded if media else {}, plan.admissions if plan else []
        new = {placed.media.digest for admission in admissions for placed in admission.request.media} - self._sent
        forgotten = self._sent - encoded.keys() if new else set()
        self._sent = self._sent - forgotten | new if new else self._sent
        self._send(ExecutePlan(plan, {key: messages.save_features(encoded[key]) for key in new}, list(forgotten)))

    def send_masks(self, masks: Masks | None) -> None:
        self._send(SampleTokens(masks.slots if masks else None))

    def keep_adapters(self, numbers: list[int]) -> None:
        self._send(KeepAdapters(numbers))

    def begin_task(self, task: Task) -> None:
        """Call it as rank 0 starts to prepare a task."""
        if uses_trainers_group(task):
            self._send(BeginTask(task))

    def run_together(self, task: Task, tensors: Tensors | None, run: Callable[[], TaskOutcome]) -> list[TaskOutcome]:
        """Run an admin task on all ranks; `run` is rank 0's part. Raises first if a rank cannot prepare it."""
        if isinstance(task, UnloadAdapter | Rename):
            return [run()]
        if tensors is not None and isinstance(task, Update):
            task = structs.replace(task, origin=FromMemory([]))
        self._send(PrepareTask(task, None if tensors is None else list(tensors)))
        for stored in (tensors or {}).values():
            self._group.broadcast_bytes(safetensors.torch.save({"": stored.read().to("cpu", copy=True).contiguous()}))
        for rank, problem in enumerate(self._group.all_gather_values(None, str | None)):
            if problem:
                raise StartupError(f"on rank {rank}, {problem}")
        try:
            return self._group.all_gather_values(run(), TaskOutcome)
        except Exception as error:
            self._group.close(error)
            raise

    def check(self) -> None:
        """Raises if the group has ended. Whatever the device has computed since then is invalid."""
        self._group.heartbeat.check()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        self._group.close(error)
        self._supervisor.kill_ranks()
        if self._listener:
            self._listener.close()

    def _send(self, message: RankMessage) -> None:
        self._group.broadcast_bytes(messages.encode(message))
