"""The tuned CPU backend. The modules here run on the host; those in `jit` are the kernels, which Numba compiles."""

from radixlm.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
