"""Compiles kernels in child processes. They work in parallel, and Numba's memory goes back to the system with them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from radixlm.errors import StartupError
from radixlm.kernels.cpu.arguments import KernelVariant
from radixlm.kernels.cpu.target import TARGET

MAX_CHILDREN = 3  # with more, all would still wait for the one that compiles attention


def build(variants: Sequence[KernelVariant], num_cores: int) -> dict[KernelVariant, bytes]:
    """Compile each variant to an object file."""
    count = min(num_cores, len(variants), MAX_CHILDREN)
    with ThreadPoolExecutor(count) as threads:
        shares = threads.map(_run_child, (variants[index::count] for index in range(count)))
    return {variant: code for share in shares for variant, code in share.items()}


def _run_child(variants: Sequence[KernelVariant]) -> dict[KernelVariant, bytes]:
    names = [f"{variant.arguments.__name__}:{variant.stored}" for variant in variants]
    command = [sys.executable, "-P", "-m", "radixlm.kernels.cpu.jit", *names]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}  # it imports what this process would
    if not TARGET.runs_here and TARGET.name != "neon":
        # Numba also emits code of its own, which is never run, and aborts at x86 instructions that its processor lacks.
        env |= {"NUMBA_CPU_NAME": TARGET.cpu, "NUMBA_CPU_FEATURES": TARGET.features}
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {child.returncode}"
        raise StartupError(f"Numba could not compile the CPU kernels: {cause}; reinstall it")
    return dict(zip(variants, msgspec.msgpack.decode(child.stdout, type=list[bytes]), strict=True))
