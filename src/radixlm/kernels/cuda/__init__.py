"""The kernels for NVIDIA GPUs, in Triton."""

from radixlm.kernels.cuda.backend import CudaKernels

__all__ = ["CudaKernels"]
