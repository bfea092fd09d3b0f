"""Rank 0's side of a group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import safetensors.torch

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.config.ranks import list_own_ranks
from radixlm.distributed import Group, Shard
from radixlm.distributed.rendezvous import listen
from radixlm.engine.ranks import messages
from radixlm.engine.ranks.messages import Order, Prepare, Sample, Step
from radixlm.engine.ranks.processes import RankProcesses
from radixlm.engine.supervisor import Overseer
from radixlm.errors import StartupError
from radixlm.model_loader.reload import Tensors
from radixlm.models.vision.tower import EncodedMedia
from radixlm.plan import Plan
from radixlm.sampling import Masks
from radixlm.worker import Launched, Pending, Runner, Stepper
from radixlm.worker.media_inputs import VisionRunner


class Leader:
    """It starts this machine's other ranks, and is a `Stepper` once it has been given one to `lead`."""

    def __init__(self, args: ServerArgs, wake: Callable[[], None], overseer: Overseer | None) -> None:
        """`wake` is called when the group ends."""
        if args.node_rank:
            raise StartupError("only --node-rank 0 can hold an engine; start the other machines with `radixlm serve`")
        listener = listen(args.dist_init_addr)
        if listener and not args.dist_init_addr:
            args = replace(args, dist_init_addr="{}:{}".format(*listener.getsockname()))
        self.group = Group(args, 0, lambda _: wake())
        self._listener = listener
        self._processes = RankProcesses(args, list_own_ranks(args)[1:], self.group.pulse.end)
        if overseer:
            overseer.watch(self.group, self._processes)
        self._encoded: dict[bytes, EncodedMedia] = {}
        self._sent: set[bytes] = set()
        self._steps: Stepper

    def join(self) -> Shard:
        """Wait for the others."""
        self.group.join(self._listener)
        return Shard(self.group)

    def lead(self, steps: Stepper, runner: Runner) -> Stepper:
        self._steps = steps
        self._encoded = runner.encoded if isinstance(runner, VisionRunner) else {}
        self.group.begin()
        return self

    def forward(self, plan: Plan) -> Launched:
        new = {placed.media.digest for _, request, _ in plan.admissions for placed in request.media} - self._sent
        forgotten = self._sent - self._encoded.keys() if new else set()
        self._sent = self._sent - forgotten | new if new else self._sent
        self.order(
            Step(plan, {digest: messages.save_features(self._encoded[digest]) for digest in new}, list(forgotten))
        )
        return self._steps.forward(plan)

    def sample(self, launched: Launched, masks: Masks | None = None) -> Pending:
        self.order(Sample(masks.slots if masks else None))
        return self._steps.sample(launched, masks)

    @contextmanager
    def together(self, task: admin_tasks.Task, tensors: Tensors | None = None) -> Iterator[None]:
        """The block is rank 0's part of an errand, and the others do theirs. Raises before it if one of them cannot."""
        if not isinstance(
            task, admin_tasks.LoadAdapter | admin_tasks.Update | admin_tasks.Release | admin_tasks.Reclaim
        ):
            yield
            return
        if tensors is not None and isinstance(task, admin_tasks.Update):
            task = admin_tasks.Update(admin_tasks.FromMemory([]), None, aborts=False)
        self.order(Prepare(task, None if tensors is None else list(tensors)))
        for stored in (tensors or {}).values():
            self.group.tell(safetensors.torch.save({"": stored.read().to("cpu", copy=True).contiguous()}))
        for rank, objection in enumerate(self.group.poll(None, str | None)):
            if objection:
                raise StartupError(f"on rank {rank}, {objection}")
        try:
            yield
        except Exception as error:
            if not isinstance(task, admin_tasks.LoadAdapter):  # a spare adapter does the others no harm
                self.group.close(error)
            raise

    def order(self, order: Order) -> None:
        self.group.tell(messages.encode(order))

    def check(self) -> None:
        """Raises if the group has ended. What the device has computed since then means nothing."""
        self.group.pulse.check()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error within ends the group."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        self.group.close(error)
        self._processes.close()
        if self._listener:
            self._listener.close()
