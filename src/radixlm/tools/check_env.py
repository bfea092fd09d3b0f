"""`radixlm check-env`: `Name: value` lines, then a line for each problem. Only `--kernels` compiles anything."""

import ctypes
import os
import platform
import resource
import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from radixlm.config.gpus import has_nvidia_gpu
from radixlm.errors import one_line
from radixlm.version import __version__

Line = tuple[str, object]

PROBLEM = "Problem"
SAFE_KERNELS = "serve models that need them with --attention-backend torch_native"
GIB = 1 << 30
MIN_OPEN_FILES = 4096
PACKAGES = (
    *("transformers", "tokenizers", "huggingface-hub", "safetensors", "numpy", "triton", "numba", "llvmlite"),
    *("llguidance", "msgspec", "fastapi", "uvicorn", "uvloop", "aiohttp", "pillow", "av", "matplotlib", "pyarrow"),
)


def add_flags(parser: ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if it finds a problem."
    parser.add_argument(
        "--kernels",
        action="store_true",
        help="Also compile and run each kernel on the default device, and compare it with plain PyTorch.",
    )


def run(options: Namespace) -> None:
    parts, problems = (_system, _packages, _devices, _limits, *[_kernels] * options.kernels), []
    for name, value in (line for part in parts for line in _attempt(part)):
        if name == PROBLEM:
            problems.append(f"{name}: {value}")
        else:
            print(f"{name}: {value}", flush=True)
    print("\n".join(problems) or "Problems: none")
    if problems:
        sys.exit(1)


def _attempt(part: Callable[[], Iterator[Line]]) -> Iterator[Line]:
    try:
        yield from part()
    except Exception as error:  # a broken installation fails in any way, and that is the finding
        yield PROBLEM, f"{part.__name__.strip('_').replace('_', ' ')} could not be checked: {one_line(error)}"


def _system() -> Iterator[Line]:
    yield "radixlm", __version__
    yield "Python", f"{platform.python_version()} ({sys.executable})"
    yield "System", platform.platform()


def _packages() -> Iterator[Line]:
    from packaging.requirements import Requirement

    for name in PACKAGES:
        yield name, _version(name) or "not installed"
    with suppress(metadata.PackageNotFoundError):  # run from its source
        for needed in map(Requirement, metadata.requires("radixlm") or ()):
            found = _version(needed.name)
            is_met = found is not None and needed.specifier.contains(found, prereleases=True)
            if not is_met and (needed.marker is None or needed.marker.evaluate({"extra": ""})):
                yield PROBLEM, f"{needed.name} is {found or 'missing'}; pip install '{needed.name}{needed.specifier}'"


def _devices() -> Iterator[Line]:
    import torch

    from radixlm.hardware import measure_host_memory

    free, total = measure_host_memory()
    yield "PyTorch", torch.__version__
    yield "Memory", f"{free / GIB:.1f} GiB free of {total / GIB:.1f}"
    yield "CUDA available", torch.cuda.is_available()
    yield "CUDA", torch.version.cuda or "not in this build of PyTorch"
    driver = _ask_nvidia("--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0]
    yield "Driver", driver or "none"
    yield "Default device", "cuda" if torch.cuda.is_available() or has_nvidia_gpu() else "cpu"
    if torch.cuda.is_available():
        yield from _attempt(_gpu_kernels)
    elif has_nvidia_gpu():
        repair = "update the driver, put its libcuda.so.1 on LD_LIBRARY_PATH, or check CUDA_VISIBLE_DEVICES"
        advice = repair if torch.version.cuda else "install a CUDA build of it"
        yield PROBLEM, f"there is an NVIDIA GPU, and PyTorch cannot use it; {advice}"
    yield from _attempt(_cpu_kernels)
    if torch.cuda.device_count() > 1:
        yield "NVIDIA topology", "\n" + _ask_nvidia("topo", "-m")


def _gpu_kernels() -> Iterator[Line]:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for index, card in enumerate(cards):
        yield f"GPU {index}", f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / GIB:.1f} GiB"
    torch.ones(1, device="cuda").add_(1).cpu()  # fails if this build of PyTorch has no code for the card
    ctypes.CDLL("libcuda.so.1")
    from radixlm.kernels.cuda.launcher import Gpu

    gpu = Gpu.of(torch.device("cuda", 0))
    extras = ", with Gluon for prompts" if gpu.has_hopper_attention else ""
    yield "GPU kernels", f"Triton and cuBLAS{extras}, in {'bfloat16' if gpu.capability >= 80 else 'float16'}"
    yield from _check_cache("GPU", Path(os.environ.get("TRITON_CACHE_DIR") or "~/.triton/cache"), "TRITON_CACHE_DIR")


def _cpu_kernels() -> Iterator[Line]:
    try:
        import numba  # noqa: F401  # which compiles them, in other processes

        from radixlm.kernels.cpu.cores import count_cores
        from radixlm.kernels.cpu.kernel_cache import cache_folder
        from radixlm.kernels.cpu.target import OVERRIDE, TARGET

        if not TARGET.runs_here:
            raise RuntimeError(f"{OVERRIDE} asks for {TARGET.name}, which this processor cannot run")
    except Exception as error:  # Numba, LLVM and the system each have their own ways to fail
        yield "CPU kernels", "none"
        cause = one_line(error)
        yield PROBLEM, f"the CPU kernels cannot be loaded, so only the slow torch_native backend works: {cause}"
        return
    yield "CPU kernels", f"tuned, for {TARGET.name} ({TARGET.cpu})"
    yield "CPU threads", count_cores()
    yield from _check_cache("CPU", cache_folder(), "XDG_CACHE_HOME")


def _kernels() -> Iterator[Line]:
    from radixlm.tools.kernel_check import SIZES, check_kernels, load_default_kernels

    kernels = load_default_kernels()
    yield "Checking kernels", f"on {kernels.device} in {str(kernels.dtype).removeprefix('torch.')}"
    for name, is_right, detail in check_kernels(kernels, SIZES[kernels.device.type]):
        yield f"Kernels for {name}", f"{'ok' if is_right else 'FAILED'} ({detail})"
        if not is_right:
            yield PROBLEM, f"the kernels for {name} fail here; please report this output, and until then {SAFE_KERNELS}"


def _check_cache(device: str, folder: Path, variable: str) -> Iterator[Line]:
    folder = folder.expanduser().absolute()
    is_filled = folder.is_dir() and any(folder.iterdir())
    yield f"{device} kernel cache", f"{folder}{'' if is_filled else ' (empty: the first start compiles them)'}"
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not is_filled and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield PROBLEM, f"{nearest} is not a writable folder, so every start compiles the kernels; set {variable}"


def _limits() -> Iterator[Line]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield "Open files", f"{soft}, which the server may raise to {'any' if hard == resource.RLIM_INFINITY else hard}"
    if 0 <= hard < MIN_OPEN_FILES:
        yield PROBLEM, f"fewer than {hard} clients can connect at once; raise the limit with `ulimit -Hn`"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _ask_nvidia(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30)
    return "" if done.returncode else done.stdout.rstrip()
