"""The loop of a rank other than 0: it builds the same worker as rank 0, and makes the calls that rank 0 broadcasts."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import safetensors.torch
import torch
from msgspec import structs

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.distributed import ProcessGroup
from radixlm.engine.ranks import messages
from radixlm.engine.ranks.messages import BeginTask, ExecutePlan, KeepAdapters, PrepareTask, SampleTokens
from radixlm.errors import EngineError, StartupError, first_line
from radixlm.models.registry import open_model
from radixlm.sampling import Masks
from radixlm.worker.admin import PreparedTask, TaskOutcome, WorkerAdmin
from radixlm.worker.host_shards import serve_shard
from radixlm.worker.startup import build_worker

logger = logging.getLogger(__name__)


@torch.inference_mode()
def run_rank(args: ServerArgs, rank: int, on_end: Callable[[str], None]) -> None:
    """Serve until the process group ends, and then raise. `on_end` is called with the reason first."""
    group = ProcessGroup(args, rank, on_end)
    try:
        group.join()
        _serve(args, group)
    except BaseException as error:
        if not isinstance(error, StartupError | EngineError):
            logger.exception("Rank %d failed", rank)
        group.close(error)
        raise


def _serve(args: ServerArgs, group: ProcessGroup) -> None:
    checkpoint = open_model(args)
    setup = build_worker(args, checkpoint, group)
    worker, admin = setup.worker, WorkerAdmin(args, checkpoint.config, setup, group.rank)
    encoded = worker.media.encoded if worker.media else {}
    if worker.host_pools and args.exports_pages:
        serve_shard(args, worker.host_pools, group)
    group.begin()
    while True:
        match messages.decode(group.broadcast_bytes()):
            case ExecutePlan(plan, features, forgotten):
                for digest in forgotten:
                    del encoded[digest]
                encoded.update({digest: messages.load_features(saved) for digest, saved in features.items()})
                launched = worker.advance(plan)
            case SampleTokens(masked):
                assert launched is not None
                masks = None if masked is None else Masks(masked, np.zeros((len(masked), 1), np.int32))
                worker.sample(launched[1], masks)
                del launched
            case BeginTask(task):
                begun = admin.begin(task)
            case PrepareTask(task, _) if admin_tasks.uses_trainers_group(task):
                _run_task(group, admin, begun.result)
                del begun
            case PrepareTask(task, names):
                _run_task(group, admin, partial(admin.prepare, _receive_tensors(group, task, names)))
            case KeepAdapters(adapters) if worker.runner.lora:
                worker.runner.lora.keep(adapters)


def _receive_tensors(group: ProcessGroup, task: admin_tasks.Task, names: list[str] | None) -> admin_tasks.Task:
    if names is None or not isinstance(task, admin_tasks.Update):
        return task
    tensors = [(name, safetensors.torch.load(group.broadcast_bytes())[""]) for name in names]
    return structs.replace(task, origin=admin_tasks.FromMemory(tensors))


def _run_task(group: ProcessGroup, admin: WorkerAdmin, prepare: Callable[[], PreparedTask]) -> None:
    try:
        prepared = prepare()
    except (StartupError, torch.OutOfMemoryError) as error:
        admin.end()
        group.all_gather_values(first_line(error), str | None)
    else:
        outcome = None if any(group.all_gather_values(None, str | None)) else admin.run(prepared)
        admin.end()
        if outcome:
            group.all_gather_values(outcome, TaskOutcome)
