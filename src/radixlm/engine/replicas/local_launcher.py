"""Starts replicas on this machine, each with its GPUs and its share of the cores and the memory."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import psutil

from radixlm import cgroups
from radixlm.config import ServerArgs
from radixlm.config.kv_events import for_replica
from radixlm.engine.core_process import CoreProcess
from radixlm.engine.supervisor import spawn
from radixlm.errors import StartupError

SIZES = ("max_running_requests", "max_mamba_cache_size")  # that a replica chooses by its share of the memory


class LocalLauncher:
    def __init__(self, args: ServerArgs) -> None:
        if (args.device or "").startswith("cuda:") and args.max_total_tokens is None:
            raise StartupError(
                f"--device {args.device} puts every replica on that GPU, and each would take all its memory; "
                "give --max-total-tokens, or use --base-gpu-id instead"
            )
        self._args = args
        self._num_cores = count_cores()
        self._firsts: dict[int, CoreProcess] = {}  # by rank

    def launch(self, rank: int) -> CoreProcess:
        args = self._args
        num_threads = len(range(rank, self._num_cores, args.dp_size))
        own = replace(args, dp_size=1, base_gpu_id=args.base_gpu_id + rank * args.num_ranks * args.gpu_id_step)
        own = replace(own, kv_events_config=for_replica(args.kv_events_config, rank))
        share, first = 1 / args.dp_size, self._firsts.get(rank)
        if first and (ready := first.ready) and ready.chosen["device"] == "cpu":
            # On a restart the others hold their memory, so a share of what is free would be too small. Reuse the sizes.
            sizes: dict[str, Any] = {name: ready.chosen.get(name) for name in SIZES}
            share, own = 1.0, replace(own, max_total_tokens=ready.num_pool_tokens, **sizes)
        process = CoreProcess(own, partial(spawn, environment=describe_share(num_threads, share)))
        self._firsts.setdefault(rank, process)
        return process


def describe_share(num_threads: int, memory_share: float) -> dict[str, str]:
    """The environment that keeps a process to its part of a machine."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(num_threads, 1)))
    return threads | {cgroups.SHARE_VARIABLE: str(memory_share * cgroups.memory_share())}


def count_cores() -> int:
    """The number of cores that a single engine core would use, found without importing PyTorch."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return cgroups.limit_cores(int(asked) if asked.isdecimal() else psutil.cpu_count(logical=False) or 1)
