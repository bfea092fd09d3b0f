"""Writes examples.safetensors: one small matrix in each layout, packed and then widened by that layout's makers.

    pip install --no-deps --target /tmp/makers compressed-tensors loguru autoawq gptqmodel nvidia-modelopt
    pip install --target /tmp/makers omegaconf 'pulp<4' nvidia-ml-py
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
MAKERS = ("autoawq", "gptqmodel", "compressed-tensors", "transformers", "nvidia-modelopt")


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


def compressed_floats(preset, packing):
    """NVFP4, MXFP4 and MXFP8, with the library's own scales. It widens to bfloat16, so NVFP4 is redone in float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), torch.randn(OUTPUTS, INPUTS)
    whole = {"global_scale": generate_gparam(*weight.aminmax())} if preset == "NVFP4" else {}
    extremes = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state = {"weight": weight, "weight_scale": calculate_qparams(*extremes, scheme.weights, **whole)[0]}
    compressor = BaseCompressor.get_value_from_registry(packing)
    state = compressor.compress(state | {f"weight_{name}": x for name, x in whole.items()}, scheme)
    widened = compressor.decompress(state, scheme)["weight"]
    if whole:
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(state["weight_packed"], OUTPUTS, INPUTS).float()
        rounded, widened = widened, dequantize(values, state["weight_scale"].float(), args=scheme.weights, **whole)
        assert torch.equal(widened.bfloat16(), rounded)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=packing, ignore=["lm_head"])
    return config.model_dump(mode="json"), state, widened.float()


def modelopt(algorithm):
    """Its functions for export, and the classes that read their results back."""
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import to_quantized_weight
    from modelopt.torch.quantization import qtensor

    weight = torch.randn(OUTPUTS, INPUTS)
    if algorithm == "NVFP4":
        scale, whole = qtensor.NVFP4QTensor.get_weights_scaling_factor(weight, 16)
        state = {"weight_scale": scale, "weight_scale_2": whole}
        kind, options = qtensor.NVFP4QTensor, {"double_scale": whole, "block_sizes": {-1: 16}}
        codes = to_quantized_weight(weight, scale, "nvfp4", whole, 16)
    elif algorithm == "MXFP8":
        state, kind, options = (
            {"weight_scale": qtensor.MXFP8QTensor.get_weights_scaling_factor(weight)},
            qtensor.MXFP8QTensor,
            {},
        )
        codes = to_quantized_weight(weight, state["weight_scale"], "mxfp8")
    else:
        state, kind, options = {"weight_scale": weight.abs().max() / 448}, qtensor.FP8QTensor, {}
        codes = to_quantized_weight(weight, state["weight_scale"], "fp8")
    widened = kind(weight.shape, torch.float32, codes).dequantize(scale=state["weight_scale"], **options)
    return (
        convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm}}),
        state | {"weight": codes},
        widened,
    )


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
        "nvfp4": compressed_floats("NVFP4", "nvfp4-pack-quantized"),
        "mxfp4-packed": compressed_floats("MXFP4", "mxfp4-pack-quantized"),
        "fp8-exponents": compressed_floats("MXFP8", "mxfp8-quantized"),
        "nvfp4-modelopt": modelopt("NVFP4"),
        "fp8-modelopt": modelopt("FP8"),
        "mxfp8-modelopt": modelopt("MXFP8"),
    }
    tensors, metadata = {}, {name: json.dumps(example[0]) for name, example in examples.items()}
    for name, (_, stored, weight) in examples.items():
        tensors |= {f"{name}.{member}": x.contiguous() for member, x in (stored | {"expected": weight}).items()}
    makers = {name: version(name) for name in MAKERS}
    save_file(tensors, Path(__file__).with_name("examples.safetensors"), metadata | {"makers": json.dumps(makers)})


if __name__ == "__main__":
    main()
