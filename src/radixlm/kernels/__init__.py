"""The operations that models are made of: one interface, `Kernels`, and an implementation for each device."""

from __future__ import annotations

import torch

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels.reference import Kernels

__all__ = ["Kernels", "choose_kernels"]


def choose_kernels(device: torch.device, dtype: torch.dtype, args: ServerArgs) -> Kernels:
    if args.quantization:
        raise StartupError(f"--quantization {args.quantization} is not supported on {device.type}; leave it out")
    if args.enable_deterministic_inference:
        raise StartupError(f"--enable-deterministic-inference is not supported on {device.type}; leave it out")
    if device.type == "cuda" and args.attention_backend != "torch_native":
        from radixlm.kernels.cuda import CudaKernels

        return CudaKernels(device, dtype)
    return Kernels(device, dtype)
