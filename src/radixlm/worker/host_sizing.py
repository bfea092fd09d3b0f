"""Sizes and allocates this rank's share of the host tier."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from radixlm.config import ServerArgs
from radixlm.config.ranks import list_own_ranks
from radixlm.errors import StartupError, first_line
from radixlm.hardware import GIB, measure_host_memory
from radixlm.kv_cache.groups import CacheGroup
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.worker.host_pools import HostPools
from radixlm.worker.model_spec import ModelSpec
from radixlm.worker.worker import Worker

logger = logging.getLogger(__name__)

GB = 10**9
DEFAULT_RATIO = 2.0
TRANSIT_BYTES = 16 * GB


def create_host_pools(
    args: ServerArgs,
    spec: ModelSpec,
    worker: Worker,
    groups: list[CacheGroup],
    dp_rank: int,
    minimum: Callable[..., list[int]],
) -> HostPools:
    """`minimum` makes the ranks agree on some numbers."""
    feature = args.tier_flag if args.disaggregation_mode == "null" else "--disaggregation-mode"
    if spec.pooling and args.disaggregation_mode != "null":
        raise StartupError(f"{feature} needs a model that generates; leave it out")
    if spec.pooling and not spec.pooling.reuses_prefixes:
        raise StartupError(f"{feature} has nothing to keep for a model that pools whole prompts; leave it out")
    if not groups[-1].num_pages:
        raise StartupError(f"{feature} needs snapshots of the recurrent layers; raise --max-mamba-cache-size")

    began, sizes, views = time.monotonic(), worker.sizes, _view_groups(worker, groups)
    device_bytes, default = sum(view.nbytes for own in views for view in own), DEFAULT_RATIO
    if not args.tier_flag:  # it only holds the prompts that are on their way
        longest = sizes.context_length / sizes.page_size / max(group.num_pages for group in groups)
        default = min(default, max(TRANSIT_BYTES / device_bytes, longest))
    ratio = _choose_ratio(args, device_bytes, default, is_shared=worker.runner.kernels.device.type == "cpu")
    num_pages = minimum(*(max(int(group.num_pages * ratio), group.is_recurrent) for group in groups))
    if not min(num_pages):
        raise StartupError("the host tier would not hold one page; raise --hicache-size or --hicache-ratio")
    host_groups = [replace(group, num_pages=count) for group, count in zip(groups, num_pages, strict=True)]
    try:
        pools = HostPools(views, groups, host_groups, dp_rank)
    except RuntimeError as error:
        cause = first_line(error)
        raise StartupError(f"the host tier could not be allocated ({cause}); lower --hicache-size") from error
    logger.info(
        "The host tier holds %d tokens in %.2f GiB, and took %.1f s to allocate",
        *(num_pages[0] * sizes.page_size, ratio * device_bytes / GIB, time.monotonic() - began),
    )
    return pools


def _view_groups(worker: Worker, groups: list[CacheGroup]) -> list[list[Tensor]]:
    """By cache group, the device's tensors that hold its pages, each as [page, ...]."""
    runner, draft_runner = worker.runner, worker.verifier.drafter.runner if worker.verifier else None
    views = [[view] for view in _view_pools(runner)]
    views += [[worker.routed_experts.pool]] if worker.routed_experts else []
    views += [_view_pools(draft_runner)] if draft_runner and draft_runner.pools else []
    if groups[-1].is_recurrent and runner.states is not None:
        views.append([runner.states[:, worker.sizes.num_slots : worker.sizes.num_states].movedim(1, 0)])
    return [[view for view in own if view.numel()] for own in views]  # a pipeline stage may lack a group's layers


def _view_pools(runner: ModelRunner) -> list[Tensor]:
    return [pool.movedim(group.cache.page_dim, 0) for group, pool in zip(runner.groups, runner.pools, strict=True)]


def _choose_ratio(args: ServerArgs, device_bytes: int, default: float, *, is_shared: bool) -> float:
    """The host's pools over the device's. If the device is the host, its untouched pools still count as free."""
    free = max(measure_host_memory()[0] // len(list_own_ranks(args)) - device_bytes * is_shared, 0)
    asked = args.hicache_size * GB / device_bytes or args.hicache_ratio
    if asked is None:
        return min(default, free / 2 / device_bytes)
    if asked * device_bytes > 0.9 * free:
        raise StartupError(
            f"the host tier needs {asked * device_bytes / GB:.1f} GB and the host has {free / GB:.1f} GB free for each "
            f"rank; lower {'--hicache-size' if args.hicache_size else '--hicache-ratio'}"
        )
    return asked
