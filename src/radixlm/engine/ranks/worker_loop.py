"""A rank other than 0: a runner, which does as it is told."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.distributed import Group, Shard
from radixlm.distributed.heartbeat import summarize
from radixlm.engine.ranks import messages
from radixlm.engine.ranks.messages import Keep, Prepare, Sample, Step
from radixlm.errors import EngineError, StartupError
from radixlm.models.registry import open_model
from radixlm.sampling import Masks
from radixlm.speculative.speculation import Speculation
from radixlm.worker import Setup, Stepper, start
from radixlm.worker.media_inputs import VisionRunner
from radixlm.worker.weight_sources import Origins

logger = logging.getLogger(__name__)


@torch.inference_mode()
def follow(args: ServerArgs, rank: int, on_end: Callable[[str], None]) -> None:
    """Be one of the other ranks. It ends with an error, whose reason `on_end` gets first."""
    group = Group(args, rank, on_end)
    try:
        group.join()
        _obey(args, group)
    except BaseException as error:
        if not isinstance(error, StartupError | EngineError):
            logger.exception("Rank %d failed", rank)
        group.close(error)
        raise


def _obey(args: ServerArgs, group: Group) -> None:
    checkpoint = open_model(args)
    speculation = Speculation(args, checkpoint) if args.speculative_algorithm else None
    runner, setup = start(args, checkpoint, speculation, Shard(group))
    steps: Stepper = speculation.wrap_runner(runner) if speculation else runner
    encoded = runner.encoded if isinstance(runner, VisionRunner) else {}
    group.begin()
    while True:
        match messages.decode(group.tell()):
            case Step(plan, features, forgotten):
                for digest in forgotten:
                    del encoded[digest]
                encoded.update({digest: messages.load_features(saved) for digest, saved in features.items()})
                launched = steps.forward(plan)
            case Sample(masked):
                steps.sample(launched, None if masked is None else Masks(masked, np.zeros((len(masked), 1), np.int32)))
                del launched
            case Prepare(task, names):
                _run_errand(group, task, names, setup, Origins(args, checkpoint.config, setup.device, setup.weights))
            case Keep(adapters) if setup.seats:
                setup.seats.keep(adapters)


def _run_errand(group: Group, task: admin_tasks.Task, names: list[str] | None, setup: Setup, origins: Origins) -> None:
    if names is not None:
        tensors = [(name, safetensors.torch.load(group.tell())[""]) for name in names]
        task = admin_tasks.Update(admin_tasks.FromMemory(tensors), None, aborts=False)
    try:
        finish = _prepare(task, setup, origins)
    except (StartupError, torch.OutOfMemoryError) as error:
        group.poll(summarize(error), str | None)
    else:
        if not any(group.poll(None, str | None)):
            finish()


def _prepare(task: admin_tasks.Task, setup: Setup, origins: Origins) -> Callable[[], object]:
    """What `Steward` does on rank 0, but for all that concerns requests."""
    seats, weights = setup.seats, setup.weights
    match task:
        case admin_tasks.LoadAdapter(number, folder, is_pinned) if seats:
            seats.check(adapter := seats.read(Path(folder), is_pinned))
            return partial(seats.adapters.update, {number: adapter})
        case admin_tasks.Update(origin) if weights:
            patches = weights.check(origins.fetch(origin), is_checkpoint=isinstance(origin, admin_tasks.FromDisk))
            return lambda: list(map(weights.apply, patches))
        case admin_tasks.Release(tags):
            is_due = "weights" in set(tags) - setup.residency.released
            return partial(setup.residency.release, tags, weights.list_tensors() if weights and is_due else [])
        case admin_tasks.Reclaim(tags):
            return partial(setup.residency.reclaim, tags)
    raise StartupError(f"{type(task).__name__} cannot be done")
