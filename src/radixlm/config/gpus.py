"""Whether this machine has an NVIDIA GPU, found without a driver library or PyTorch."""

import os
from glob import glob

# A container gets the device files of its own GPUs only, whereas /proc shows the host's. WSL has a library instead.
SIGNS = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so.1")


def has_nvidia_gpu() -> bool:
    """False if CUDA_VISIBLE_DEVICES hides them all on purpose."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(map(glob, SIGNS))
