"""Turns --quantization, --torchao-config and --kv-cache-dtype into what the kernels need."""

import torch

from radixlm.checkpoint.quantization import SPELLINGS, Scheme
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels.quantized import QuantConfig

# By --quantization or --torchao-config. Only a W8A8 checkpoint gets integer activations, so int8dq is int8wo.
QUANT_CONFIGS = {
    **dict.fromkeys(("fp8", "w8a8_fp8", "fp8dq-per_row"), QuantConfig("fp8", rounds_inputs=True)),
    "fp8dq-per_tensor": QuantConfig("fp8", rounds_inputs=True, is_per_tensor=True),
    "fp8wo": QuantConfig("fp8"),
    **dict.fromkeys(("int8", "int8wo", "int8dq"), QuantConfig("int8")),
    "int4": QuantConfig("int4", 128),
    **{f"int4wo-{size}": QuantConfig("int4", size) for size in (32, 64, 128, 256)},
}
CACHE_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def choose_quant_config(args: ServerArgs, scheme: Scheme | None) -> QuantConfig | None:
    """How to quantize weights at load. None for a quantized checkpoint, unless --load-format is dummy."""
    name = args.quantization or args.torchao_config
    if scheme:
        if name and name not in SPELLINGS.get(scheme.method, (scheme.method,)):
            given = "--quantization" if args.quantization else "--torchao-config"
            raise StartupError(f"the checkpoint is already quantized, by {scheme.method}; leave out {given} {name}")
        if args.load_format != "dummy":
            return None
        if scheme.bits == 4:
            return QUANT_CONFIGS["int4"]
        group_size = 128 if scheme.blocks else None
        return QuantConfig("fp8" if scheme.is_float else "int8", group_size, scheme.rounds_inputs)
    if name and name not in QUANT_CONFIGS:
        raise StartupError(
            f"--quantization {name} needs a checkpoint in that format, and this one's config.json names none; "
            "leave it out, or use fp8, int8 or int4"
        )
    return QUANT_CONFIGS[name] if name else None
