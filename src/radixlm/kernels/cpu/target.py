"""The processor that kernels are compiled for.

Kernels compute on vectors of 16 floats, which LLVM spreads over one, two or four registers. The instruction set
decides how many rows a tile keeps in registers, and never the order of a sum.
"""

import os
import platform
from dataclasses import dataclass, replace

from llvmlite import binding as llvm

OVERRIDE = "RADIXLM_CPU_TARGET"
AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
X86_FLAGS = {"vnni": (*AVX512, "avx512vnni"), "avx512": AVX512, "avx2": ("avx2", "fma", "f16c", "bmi2")}


@dataclass(frozen=True)
class CpuTarget:
    name: str
    triple: str
    cpu: str
    features: str
    num_accumulators: int  # vectors that fit the registers, with room left for their operands
    runs_here: bool = False  # an x86-64 host can compile for any target

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction adds four products of bytes to a 32-bit sum."""
        return self.name == "avx512" and "+avx512vnni" in self.features.split(",")

    @property
    def tile_rows(self) -> int:
        return min(self.num_accumulators, 12)


def detect() -> CpuTarget:
    """This processor, or the baseline of the instruction set that the environment names."""
    triple, machine = llvm.get_process_triple(), platform.machine().lower()
    is_arm = machine in ("aarch64", "arm64")
    baselines = {
        "vnni": CpuTarget("avx512", triple, "x86-64-v4", "+avx512vnni", 24),
        "avx512": CpuTarget("avx512", triple, "x86-64-v4", "", 24),
        "avx2": CpuTarget("avx2", triple, "x86-64-v3", "", 6),
        "neon": CpuTarget("neon", triple if is_arm else "aarch64-unknown-linux-gnu", "generic", "+neon", 5),
    }
    if is_arm:
        usable, features = ["neon"], "+neon"
    else:
        found = llvm.get_host_cpu_features()
        usable, features = [name for name, flags in X86_FLAGS.items() if all(map(found.get, flags))], found.flatten()

    if name := os.environ.get(OVERRIDE):
        if name not in baselines:
            raise RuntimeError(f"{OVERRIDE} must be one of {', '.join(baselines)}, not {name!r}")
        return replace(baselines[name], runs_here=name in usable)
    if not usable:
        raise RuntimeError("this processor has neither AVX2 nor NEON")
    return replace(baselines[usable[0]], cpu=llvm.get_host_cpu_name(), features=features, runs_here=True)


TARGET = detect()
