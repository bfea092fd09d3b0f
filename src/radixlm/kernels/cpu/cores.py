"""How many of the machine's cores this process should use."""

from __future__ import annotations

import math
import os
from pathlib import Path

import torch

from radixlm import cgroups


def count_cores(root: Path = Path("/")) -> int:
    """The physical ones, or OMP_NUM_THREADS, within this process's affinity and its container's quota."""
    limits = [torch.get_num_threads(), cgroups.cpu_quota(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(math.floor(min(limits)), 1)
