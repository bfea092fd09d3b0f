"""The settings that ask for less precision, as the kernels take them."""

from __future__ import annotations

import torch

from radixlm.checkpoint.quantization import SPELLINGS, Scheme
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels.quantized import Recipe

# By --quantization or --torchao-config. Integer activations are never used, so int8dq is int8wo.
RECIPES = {
    **dict.fromkeys(("fp8", "w8a8_fp8", "fp8dq-per_row"), Recipe("fp8", rounds_inputs=True)),
    "fp8dq-per_tensor": Recipe("fp8", rounds_inputs=True, is_per_tensor=True),
    "fp8wo": Recipe("fp8"),
    **dict.fromkeys(("int8", "int8wo", "int8dq"), Recipe("int8")),
    "int4": Recipe("int4", 128),
    **{f"int4wo-{size}": Recipe("int4", size) for size in (32, 64, 128, 256)},
}
CACHE_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def choose_recipe(args: ServerArgs, scheme: Scheme | None) -> Recipe | None:
    """A quantized checkpoint needs none, unless its weights are made up."""
    name = args.quantization or args.torchao_config
    if scheme:
        if name and name not in SPELLINGS[scheme.method]:
            given = "--quantization" if args.quantization else "--torchao-config"
            raise StartupError(f"the checkpoint is already quantized, by {scheme.method}; leave out {given} {name}")
        alike = "int4" if scheme.bits == 4 else "int8" if not scheme.is_float else "fp8wo"
        alike = "fp8" if alike == "fp8wo" and scheme.rounds_inputs and not scheme.blocks else alike
        return RECIPES[alike] if args.load_format == "dummy" else None
    if name and name not in RECIPES:
        raise StartupError(
            f"--quantization {name} needs a checkpoint in that format, and this one's config.json names none; "
            "leave it out, or use fp8, int8 or int4"
        )
    return RECIPES[name] if name else None
