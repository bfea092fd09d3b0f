"""The operations that models are made of: one interface, `Kernels`, and an implementation for each device."""

import logging
from typing import Literal

import torch

from radixlm.checkpoint.quantization import Scheme
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, first_line
from radixlm.kernels.quant_config import CACHE_TYPES, choose_quant_config
from radixlm.kernels.reference import Kernels

__all__ = ["Kernels", "choose_kernels"]

logger = logging.getLogger(__name__)

OwnQuantization = Literal["int8", "int4"]  # the CPU kernels have their own formats for these, with smaller groups
CPU_QUANTIZATIONS: tuple[OwnQuantization, ...] = ("int8", "int4")
SLOW_ALTERNATIVE = "use --attention-backend torch_native, which is much slower"


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    args: ServerArgs,
    scheme: Scheme | None = None,
    stored: torch.dtype | None = None,
) -> Kernels:
    """Create the backend for `device`, or stop the start if the settings cannot work on it.

    `scheme` is the checkpoint's quantization, and `stored` the dtype that its config gives for the weights.
    """
    quant_config, cache_dtype = choose_quant_config(args, scheme), CACHE_TYPES.get(args.kv_cache_dtype, dtype)
    is_tuned, kernels = args.attention_backend != "torch_native", None
    if device.type == "cuda" and (overrides := getattr(torch.backends, "python_native", None)):
        # Newer PyTorch sends some operations of transformers' layers, such as outer products, through Triton's own
        # launcher. That needs a C compiler, and compiles during requests.
        overrides.triton.enabled = False
    if device.type == "cpu" and is_tuned:
        own = next((kind for kind in CPU_QUANTIZATIONS if kind == args.quantization), None)
        is_narrow = scheme or quant_config or stored in (torch.bfloat16, torch.float16)
        if is_narrow and args.dtype == args.kv_cache_dtype == "auto":  # it rounds less than the weights were rounded
            cache_dtype = torch.float16
        kernels = _load_cpu_kernels(dtype, own, cache_dtype)
        if own:
            return kernels
    elif device.type == "cuda" and is_tuned:
        kernels = _load_cuda_kernels(device, dtype, args)
    if kernels is None:
        if quant_config and not scheme:
            given = f"--quantization {args.quantization}" if args.quantization else "--torchao-config"
            raise StartupError(f"{given} needs the tuned CPU or CUDA kernels; leave it out")
        if args.enable_deterministic_inference:
            raise StartupError("--enable-deterministic-inference needs the tuned CPU or CUDA kernels; leave it out")
        if scheme:
            logger.warning("PyTorch's kernels hold a quantized checkpoint's weights as %s", dtype)
        kernels = Kernels(device, dtype)
    elif scheme:
        kernels.bytes_per_weight = scheme.bits / 8
    elif quant_config:
        kernels.bytes_per_weight = quant_config.bytes_per_weight
    elif dtype == stored == torch.float32:  # a CPU keeps the checkpoint's type, which is otherwise of 16 bits
        kernels.bytes_per_weight = dtype.itemsize
    kernels.quant_config, kernels.cache_dtype = quant_config, cache_dtype
    return kernels


def _load_cuda_kernels(device: torch.device, dtype: torch.dtype, args: ServerArgs) -> Kernels:
    if torch.version.hip:
        raise StartupError(f"the GPU kernels are for NVIDIA's cards; {SLOW_ALTERNATIVE}")
    try:
        from radixlm.kernels.cuda import CudaKernels
    except ImportError as error:
        raise StartupError(
            f"the GPU kernels need Triton ({error}); install the one that PyTorch asks for, or {SLOW_ALTERNATIVE}"
        ) from error

    if not args.enable_deterministic_inference:
        return CudaKernels(device, dtype)
    from radixlm.kernels.cuda.deterministic import DeterministicKernels

    return DeterministicKernels(device, dtype)


def _load_cpu_kernels(dtype: torch.dtype, quantization: OwnQuantization | None, cache_dtype: torch.dtype) -> Kernels:
    try:
        from radixlm.kernels.cpu import CpuKernels

        return CpuKernels(dtype, quantization, cache_dtype=cache_dtype)
    except Exception as error:  # Numba, LLVM and the system each have their own ways to fail
        cause = first_line(error)
        raise StartupError(f"the CPU kernels cannot be loaded ({cause}); repair that, or {SLOW_ALTERNATIVE}") from error
