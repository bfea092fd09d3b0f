"""Sets up the prefix cache's host tier: what it goes with, and how large it is."""

from __future__ import annotations

import logging
import time

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hardware import GIB, measure_host_memory
from radixlm.worker import Setup
from radixlm.worker.host_pools import Copier

logger = logging.getLogger(__name__)

GB = 10**9
DEFAULT_RATIO = 2.0
TRANSIT_BYTES = 16 * GB


def create_copier(args: ServerArgs, setup: Setup) -> Copier:
    feature = "--enable-hierarchical-cache" if args.disaggregation_mode == "null" else "--disaggregation-mode"
    if setup.pooling and args.disaggregation_mode != "null":
        raise StartupError(f"{feature} needs a model that generates; leave it out")
    if setup.sizes.num_states:
        raise StartupError(f"{feature} does not move the states of recurrent layers; leave it out for this model")
    if setup.pooling and not setup.pooling.reuses_prefixes:
        raise StartupError(f"{feature} has nothing to keep for a model that pools whole prompts; leave it out")

    began, device_bytes = time.monotonic(), sum(pool.nbytes for pool in setup.pages)
    default = DEFAULT_RATIO
    if not args.enable_hierarchical_cache:  # it only holds the prompts that are on their way
        longest = setup.sizes.context_length / setup.sizes.page_size / max(map(len, setup.pages))
        default = min(default, max(TRANSIT_BYTES / device_bytes, longest))
    ratio = _choose_ratio(args, device_bytes, default, is_shared=setup.device.type == "cpu")
    num_pages = [int(len(pool) * ratio) for pool in setup.pages]
    if not min(num_pages):
        raise StartupError("the host tier would not hold one page; raise --hicache-size or --hicache-ratio")
    try:
        copier = Copier(setup.pages, num_pages)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise StartupError(f"the host tier could not be allocated ({cause}); lower --hicache-size") from error
    logger.info(
        "The host tier holds %d tokens in %.2f GiB, and took %.1f s to allocate",
        *(max(num_pages) * setup.sizes.page_size, ratio * device_bytes / GIB, time.monotonic() - began),
    )
    return copier


def _choose_ratio(args: ServerArgs, device_bytes: int, default: float, *, is_shared: bool) -> float:
    """The host's pools over the device's. If the device is the host, its untouched pools still count as free."""
    free = max(measure_host_memory()[0] - device_bytes * is_shared, 0)
    asked = args.hicache_size * GB / device_bytes or args.hicache_ratio
    if asked is None:
        return min(default, free / 2 / device_bytes)
    if asked * device_bytes > 0.9 * free:
        raise StartupError(
            f"the host tier needs {asked * device_bytes / GB:.1f} GB and the host has {free / GB:.1f} GB free; "
            f"lower {'--hicache-size' if args.hicache_size else '--hicache-ratio'}"
        )
    return asked
