"""The limits that Linux control groups, and so containers, put on this process."""

import math
import os
from pathlib import Path

SHARE_VARIABLE = "RADIXLM_MEMORY_SHARE"  # set for each of several engine cores on one machine


def find_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """The folders of this process's group and of those above it. Version 2 has one controller, named ""."""
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = {name: path for _, names, path in (line.split(":", 2) for line in lines) for name in names.split(",")}
    group = Path(own.get(controller, "").lstrip("/"))
    return [root / "sys/fs/cgroup" / controller / path for path in (group, *group.parents)]


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time this process may use; infinite if there is no limit."""
    cores = math.inf
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for folder in find_folders(controller, root):
            try:
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            except (OSError, ValueError):  # no such group, or its quota is "max"
                continue
            if quota > 0:
                cores = min(cores, quota / period)
    return cores


def limit_cores(count: int, root: Path = Path("/")) -> int:
    """`count`, within this process's affinity and its container's quota."""
    limits = [count, cpu_quota(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(math.floor(min(limits)), 1)


def memory_share() -> float:
    """How much of the host's memory is this process's to plan with."""
    return float(os.environ.get(SHARE_VARIABLE, 1))
