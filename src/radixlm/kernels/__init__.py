"""The operations that models are made of: one interface, `Kernels`, and an implementation for each device."""

from __future__ import annotations

import logging
from typing import Any, cast

import torch

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels.reference import Kernels

__all__ = ["Kernels", "choose_kernels"]

logger = logging.getLogger(__name__)


def choose_kernels(device: torch.device, dtype: torch.dtype, args: ServerArgs) -> Kernels:
    if device.type == "cpu" and args.attention_backend != "torch_native" and (tuned := _load_cpu_kernels(dtype, args)):
        return tuned
    if args.quantization:
        raise StartupError(f"--quantization {args.quantization} needs the tuned CPU kernels; leave it out")
    if device.type == "cuda" and args.attention_backend != "torch_native":
        from radixlm.kernels.cuda import CudaKernels

        if args.enable_deterministic_inference:
            from radixlm.kernels.cuda.deterministic import DeterministicKernels

            return DeterministicKernels(device, dtype)
        return CudaKernels(device, dtype)
    if args.enable_deterministic_inference:
        raise StartupError("--enable-deterministic-inference needs the tuned CPU or CUDA kernels; leave it out")
    return Kernels(device, dtype)


def _load_cpu_kernels(dtype: torch.dtype, args: ServerArgs) -> Kernels | None:
    try:
        from radixlm.kernels.cpu import CpuKernels

        return CpuKernels(dtype, cast(Any, args.quantization))
    except Exception as error:  # Numba, LLVM and the system each have their own ways to fail
        cause = str(error).strip().partition("\n")[0][:200]
        logger.warning("The tuned CPU kernels cannot be loaded (%s); using PyTorch's, which are much slower", cause)
        return None
