"""Which device and precision to use, and how much memory there is."""

import ctypes
import logging
from pathlib import Path
from typing import Any

import psutil
import torch

from radixlm import cgroups
from radixlm.config import ServerArgs
from radixlm.config.gpus import has_nvidia_gpu
from radixlm.errors import StartupError, first_line

logger = logging.getLogger(__name__)
GIB = 1 << 30
DTYPES = {
    "half": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "float32": torch.float32,
}
# The beginnings of the model types whose activations exceed 65,504. A config may set `overflows_float16` instead.
FLOAT16_OVERFLOWS = ("gemma2", "gemma3", "gemma4", "glm", "plamo2")
# A control group's files in versions 2 and 1: limit, usage, and the line of memory.stat that counts reclaimable cache.
CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def choose_device(args: ServerArgs) -> torch.device:
    """A machine with a GPU serves from its CPU only when told to."""
    name = args.device or ("cuda" if torch.cuda.is_available() or has_nvidia_gpu() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", args.base_gpu_id if device.index is None else device.index)
            if not (count := torch.cuda.device_count()):
                torch.cuda.init()  # which raises with the cause
            if count <= device.index:
                raise StartupError(
                    f"GPU {device.index} is needed, counting from 0, and only {count} can be seen; lower --tp-size, "
                    "--pp-size, --dp-size or --base-gpu-id, or check --device and CUDA_VISIBLE_DEVICES"
                )
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).cpu()
    except StartupError:
        raise
    except Exception as error:  # each backend has its own way of being absent
        cause = first_line(error)
        raise StartupError(
            f"the device {name!r} cannot be used ({cause}); `radixlm check-env` says how to repair it, "
            "and --device cpu serves without it"
        ) from error
    return device


def choose_dtype(args: ServerArgs, config: Any, device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    if args.dtype == "bfloat16" and not has_bfloat16:
        raise StartupError("this GPU has no bfloat16; leave out --dtype")
    if args.dtype != "auto":
        dtype = DTYPES[args.dtype]
    elif device.type == "cpu":
        dtype = torch.float32
    else:
        dtype = torch.bfloat16 if has_bfloat16 and config.dtype != torch.float16 else torch.float16
    if dtype == torch.float16 and _overflows_float16(config.get_text_config()):
        dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        logger.warning("This model overflows in float16, so it runs in %s", str(dtype).removeprefix("torch."))
    return dtype


def _overflows_float16(text_config: Any) -> bool:
    return bool(getattr(text_config, "overflows_float16", text_config.model_type.startswith(FLOAT16_OVERFLOWS)))


def measure_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    return measure_host_memory()


def trim_heap() -> None:
    """Give freed host memory back to the system. glibc keeps the temporaries of a load otherwise."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def measure_host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """This process's share of the free and total bytes, within the limits of its control groups."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for controller, limit_file, usage_file, cache_line in CGROUP_FILES:
        for folder in cgroups.find_folders(controller, root):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group, or its limit is "max"
                continue
            free, total = min(free, limit - usage + int(statistics.get(cache_line, 0))), min(total, limit)
    share = cgroups.memory_share()
    return int(free * share), int(total * share)
