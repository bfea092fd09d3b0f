"""A rank's part in an admin command: loading a LoRA adapter, updating weights, or releasing memory."""

import hashlib
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.model_loader.readback import read_back
from radixlm.model_loader.reload import LayerUpdate, Tensors, WeightUpdater
from radixlm.worker.sleep import Sleeper
from radixlm.worker.startup import WorkerSetup
from radixlm.worker.weight_sources import WeightFetcher


class PreparedTask(NamedTuple):
    run: Callable[[], Any] = lambda: None  # between two steps; returns the command's value
    tensors: Tensors | None = None  # of an update, if other ranks cannot fetch them


class TaskOutcome(NamedTuple):
    """Of one rank."""

    value: Any
    staleness: str  # see `WorkerAdmin.describe_stale`


class WorkerAdmin:
    def __init__(self, args: ServerArgs, config: Any, setup: WorkerSetup, rank: int = 0) -> None:
        self.sleeper = Sleeper(setup.worker)
        self.stale_tensors: set[str] = set()  # until updates bring these, the weights are not those of one version
        self._given: Collection[str] = ()  # the names in the latest update from tensors
        self._snapshot: list[bytes] | None = None
        self._args, self._setup, self._lora = args, setup, setup.worker.runner.lora
        self._fetcher = WeightFetcher(args, config, setup.device, setup.weights, rank)

    def describe_stale(self) -> str:
        """Empty if the weights are whole."""
        if not self.stale_tensors:
            return ""
        count, first = len(self.stale_tensors), min(self.stale_tensors)
        return f"a weight update broke off or is unfinished; send the {count} missing tensors, such as {first}"

    def list_given(self) -> set[str]:
        """The model's tensors among those of the latest update, whether or not it succeeded."""
        return self._setup.weights.find_known(self._given) if self._setup.weights else set()

    def begin(self, task: admin_tasks.Task) -> Future[PreparedTask]:
        """Prepare the task on a thread of its own."""
        prepared: Future[PreparedTask] = Future()

        def work() -> None:
            try:
                prepared.set_result(self.prepare(task))
            except Exception as error:
                prepared.set_exception(error)

        threading.Thread(target=work, name="radixlm-admin", daemon=True).start()
        return prepared

    def prepare(self, task: admin_tasks.Task) -> PreparedTask:
        """Read and check all that the task needs, which may take long. Steps may run meanwhile, on another thread."""
        if self._setup.device.type == "cuda":
            torch.cuda.set_device(self._setup.device)  # each thread has its own
        match task:
            case admin_tasks.LoadAdapter(number, folder, is_pinned) if self._lora:
                self._lora.check(adapter := self._lora.read(number, Path(folder), is_pinned))
                return PreparedTask(partial(self._lora.add, number, adapter))
            case admin_tasks.Update():
                return self._prepare_update(task)
            case admin_tasks.CheckWeights(action):
                return PreparedTask(self._prepare_check(action))
            case admin_tasks.Join():
                self._fetcher.join(task)
            case admin_tasks.Leave(name):
                self._fetcher.leave(name)
            case admin_tasks.ReadWeight() if self._args.num_ranks > 1:
                raise StartupError("weights that are divided among ranks cannot be read back; read the checkpoint")
            case admin_tasks.ReadWeight(name, count):
                return PreparedTask(lambda: read_back(self._find_weights(), name, count).tolist())
            case admin_tasks.Release(tags):
                weights = self._find_weights() if "weights" in set(tags) - self.sleeper.released else None
                return PreparedTask(lambda: self.sleeper.release(tags, weights.list_tensors() if weights else []))
            case admin_tasks.Reclaim(tags):
                return PreparedTask(partial(self.sleeper.reclaim, tags))
        return PreparedTask()

    def run(self, prepared: PreparedTask) -> TaskOutcome:
        return TaskOutcome(prepared.run(), self.describe_stale())

    def end(self) -> None:
        """Call it once a task has run or failed, before answering: the sender may then free its tensors."""
        self._fetcher.unmap()

    def _prepare_update(self, task: admin_tasks.Update) -> PreparedTask:
        origin = task.origin
        self._given = admin_tasks.list_announced(origin)
        tensors = self._fetcher.fetch(origin)
        if isinstance(origin, admin_tasks.FromDisk):
            return PreparedTask(partial(self._update, self._find_weights().check(tensors, is_checkpoint=True), None))
        self._given, weights = list(tensors), self._find_weights()
        patches = weights.check(weights.unpack_some(tensors), is_checkpoint=False, may_hold=task.may_hold)
        is_everywhere = isinstance(origin, admin_tasks.FromGroup | admin_tasks.FromGpus)
        return PreparedTask(partial(self._update, patches, self._given), None if is_everywhere else tensors)

    def _prepare_check(self, action: str) -> Callable[[], str | None]:
        """Hashing is slow, and is done now. No weight changes meanwhile, since admin commands run one at a time."""
        if action == "complete":
            return self.describe_stale
        weights = self._find_weights()
        if action == "reset_tensors":
            return lambda: self.stale_tensors.update(weights.erase())
        hashes = weights.hash_layers()
        if action == "checksum":
            return hashlib.sha256(b"".join(hashes)).hexdigest
        if action == "snapshot":
            return partial(setattr, self, "_snapshot", hashes)
        if self._snapshot is None:
            return lambda: "there is no snapshot; take one first"
        compared = zip(weights.layers, hashes, self._snapshot, strict=True)
        changed = [min(loaded.reads.tensors) for loaded, now, before in compared if now != before]
        finding = f"{len(changed)} layers differ from the snapshot, such as that of {changed[0]}" if changed else ""
        return lambda: finding

    def _find_weights(self) -> WeightUpdater:
        if self._args.cpu_offload_gb:
            raise StartupError("weights cannot be read, updated or released with --cpu-offload-gb; restart instead")
        if self._setup.weights is None:
            raise StartupError("an embedding model and transformers' layers have fixed weights; restart instead")
        if "weights" in self.sleeper.released:
            raise StartupError("the weights are released; call resume_memory_occupation first")
        return self._setup.weights

    def _update(self, patches: list[LayerUpdate], given: Collection[str] | None) -> None:
        """`given` are the names that the sender used, or None for a whole checkpoint."""
        weights, names = self._find_weights(), {name for patch in patches for name in patch.tensors}
        self.stale_tensors |= names
        for patch in patches:
            weights.apply(patch)
        self._setup.worker.synchronize()  # the sender may change its tensors as soon as it has the answer
        if digest := self._setup.weight_digest:
            digest.update([patch.loaded.layer for patch in patches])
        stale = set() if given is None else self.stale_tensors - names - weights.find_known(given)
        self.stale_tensors = stale.union(*(patch.missing for patch in patches if patch.is_held))
