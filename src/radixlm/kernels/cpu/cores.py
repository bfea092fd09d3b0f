"""How many of the machine's cores this process should use."""

from pathlib import Path

import torch

from radixlm import cgroups


def count_cores(root: Path = Path("/")) -> int:
    """The physical ones, or OMP_NUM_THREADS, within this process's affinity and its container's quota."""
    return cgroups.limit_cores(torch.get_num_threads(), root)
