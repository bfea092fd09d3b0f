"""Writes examples.safetensors: one small matrix in each layout, packed and then widened by that layout's makers.

    pip install --no-deps --target /tmp/makers compressed-tensors loguru autoawq gptqmodel
    PYTHONPATH=/tmp/makers python tests/model_loader/quantized/freeze.py

The file's metadata has each example's `quantization_config`, and the versions of the packages.
"""

import ast
import json
import math
from importlib.metadata import distribution, version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 96, 32


def extract(package, path, name, **scope):
    """One function, from a package that cannot be imported without its CUDA extensions."""
    tree = ast.parse(Path(distribution(package).locate_file(path)).read_text())
    function = next(node for node in ast.walk(tree) if getattr(node, "name", None) == name)
    function.decorator_list = []
    exec("from __future__ import annotations\n" + ast.unparse(function), scope)
    return scope[name]


def draw_integers(bits, groups):
    """A layer whose weights are on a grid, that grid's scales and zeros, and each input's group."""
    shape = (OUTPUTS, int(groups.max()) + 1)
    scales, zeros = (0.01 + torch.rand(shape) / 50).half().float(), torch.randint(2**bits, shape).float()
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    layer.weight.copy_((torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def awq():
    layer, scales, zeros = draw_integers(4, torch.arange(INPUTS) // GROUP)
    pack = extract("autoawq", "awq/modules/linear/gemm.py", "from_linear", torch=torch, get_best_device=lambda: "cpu")
    blank = SimpleNamespace(w_bit=4, in_features=INPUTS)
    packed = pack(lambda *sizes: blank, layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return config, {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales")}, layer.weight


def gptq(bits, size, is_ordered, stored_format):
    groups = (torch.randperm(INPUTS) if is_ordered else torch.arange(INPUTS)).int() // size
    layer, scales, zeros = draw_integers(bits, groups)
    scope = {"t": torch, "nn": torch.nn, "np": np, "math": math, "transformers": transformers, "log": MagicMock()}
    scope |= {"_ConvNd": torch.nn.Conv1d, "THREADPOOLCTL": MagicMock(), "BaseQuantLinear": torch.nn.Module}
    packed = torch.nn.Module()
    vars(packed).update(bits=bits, maxq=2**bits - 1, pack_factor=32 // bits, pack_dtype_bits=32, planar=False)
    vars(packed).update(pack_np_math_dtype=np.uint32, pack_np_dtype=np.int32, pack_dtype=torch.int32)
    vars(packed).update(in_features=INPUTS, out_features=OUTPUTS, qzero_format=lambda format: None)
    extract("gptqmodel", "gptqmodel/nn_modules/qlinear/__init__.py", "pack_original", **scope)(
        packed, layer, scales, zeros, groups
    )
    if stored_format == "gptq":
        lower = extract("gptqmodel", "gptqmodel/utils/model.py", "convert_gptq_v2_to_v1_format_module", **scope)
        lower(packed, packed)
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": is_ordered, "sym": False}
    return config | {"checkpoint_format": stored_format}, packed.state_dict(), layer.weight


def compressed(packing, inputs=None, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=inputs)
    shapes = {"tensor": (1,), "channel": (OUTPUTS, 1), "group": (OUTPUTS, INPUTS // GROUP), "block": (3, 2)}
    shape = shapes[args.strategy]
    state = {"weight": torch.randn(OUTPUTS, INPUTS), "weight_scale": (2 + torch.rand(shape)) / 2 ** (args.num_bits - 1)}
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(packing)
    state = compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=packing, ignore=["lm_head"])
    return config.model_dump(mode="json"), state, compressor.decompress(state, scheme)["weight"]


def fp8(block):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = SimpleNamespace(weight_block_size=block, scale_fmt="float")
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"m.weight": torch.randn(OUTPUTS, INPUTS)}).values()
    weight = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    fields = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return fields, {"weight": codes, "weight_scale_inv": scales}, weight


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (1, OUTPUTS, INPUTS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, blocks.shape[:3], dtype=torch.uint8)
    weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
    return {"quant_method": "mxfp4"}, {"weight_blocks": blocks[0], "weight_scales": scales[0]}, weight


def main():
    torch.manual_seed(0)
    by_token, groups = {"num_bits": 8, "strategy": "token", "dynamic": True}, {"strategy": "group", "group_size": GROUP}
    fp8_inputs = by_token | {"type": "float"}
    examples = {
        "awq": awq(),
        "gptq": gptq(4, 64, False, "gptq"),
        "gptq-act-order": gptq(4, GROUP, True, "gptq"),
        "gptq-8": gptq(8, INPUTS, False, "gptq"),
        "gptq-v2": gptq(4, GROUP, False, "gptq_v2"),
        "w4a16": compressed("pack-quantized", num_bits=4, **groups),
        "w4a16-zeros": compressed("pack-quantized", num_bits=4, symmetric=False, **groups),
        "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel"),
        "w8a8": compressed("int-quantized", by_token, strategy="channel"),
        "w8a8-zeros": compressed("int-quantized", by_token, strategy="channel", symmetric=False),
        "fp8-tensor": compressed("float-quantized", fp8_inputs, type="float", strategy="tensor"),
        "fp8-channel": compressed("float-quantized", fp8_inputs, type="float", strategy="channel"),
        "fp8-ragged": compressed("naive-quantized", type="float", strategy="block", block_structure=[12, 64]),
        "fp8-blocks": fp8([8, GROUP]),
        "fp8-whole": fp8(None),
        "mxfp4": mxfp4(),
    }
    tensors, metadata = {}, {name: json.dumps(example[0]) for name, example in examples.items()}
    for name, (_, stored, weight) in examples.items():
        tensors |= {f"{name}.{member}": x.contiguous() for member, x in (stored | {"expected": weight}).items()}
    makers = {name: version(name) for name in ("autoawq", "gptqmodel", "compressed-tensors", "transformers")}
    save_file(tensors, Path(__file__).with_name("examples.safetensors"), metadata | {"makers": json.dumps(makers)})


if __name__ == "__main__":
    main()
