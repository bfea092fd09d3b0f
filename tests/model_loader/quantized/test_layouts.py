"""Each layout against what its makers' own code wrote and read back (see freeze.py), and what is refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from radixlm.checkpoint import open_checkpoint
from radixlm.checkpoint.quantization import parse_scheme
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels.quantized import QuantConfig
from radixlm.layers.weights import View, read_matrix
from radixlm.model_loader.quantized_weights import QuantizedWeights
from radixlm.model_loader.weight_files import WeightFiles

EXAMPLES = Path(__file__).with_name("examples.safetensors")
with safe_open(EXAMPLES, "pt") as file:
    CONFIGS = {name: json.loads(text) for name, text in sorted(file.metadata().items()) if name != "makers"}


def open_example(name, path=EXAMPLES):
    files = WeightFiles([path])
    return files, QuantizedWeights(files, {}, parse_scheme(CONFIGS[name]), torch.device("cpu"))


@pytest.mark.parametrize("name", CONFIGS)
def test_weights_are_exactly_their_makers(name):
    files, source = open_example(name)
    expected = files.read(f"{name}.expected", (32, 96))
    matrix = read_matrix(source, name, 32, 96)
    assert matrix.codes.nbytes * 8 == expected.numel() * parse_scheme(CONFIGS[name]).bits
    if name == "nvfp4":  # its makers divide by the matrix's scale, and we multiply by the reciprocal
        torch.testing.assert_close(matrix.dequantize(), expected, atol=0, rtol=3e-7)
        expected = matrix.dequantize()
    assert torch.equal(matrix.dequantize(), expected) and torch.equal(source.read(f"{name}.weight", (32, 96)), expected)
    assert not any(tensor.startswith(f"{name}.") for tensor in files.unread)
    assert matrix.rounds_inputs == (name.startswith(("fp8", "w8a8")) and name != "fp8-ragged")

    for rows in range(3, 20, 2), [30, 1, 7]:
        assert torch.equal(read_matrix(source, View(name, rows, 32), len(rows), 96).dequantize(), expected[list(rows)])
    assert matrix.can_cut(32) == (name != "gptq-act-order")
    if matrix.can_cut(32):
        assert torch.equal(matrix.take_columns(32, 96).pad(40, 96).dequantize()[:32, :64], expected[:, 32:])


@pytest.mark.parametrize("name", [name for name in CONFIGS if CONFIGS[name]["quant_method"] != "mxfp4"])
def test_matrices_are_found_without_a_config(name, tmp_path):
    tensors = {key: x for key, x in load_file(EXAMPLES).items() if key.startswith(f"{name}.")}
    save_file(tensors, tmp_path / "model.safetensors")
    ((found, shape, matrix),) = open_example(name, tmp_path / "model.safetensors")[1].read_all()
    assert (found, shape) == (f"{name}.weight", (32, 96))
    assert torch.equal(matrix.dequantize(), read_matrix(open_example(name)[1], name, 32, 96).dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float8_e8m0fnu])
def test_ue8m0_scales_are_read_in_each_dtype(tmp_path, dtype):
    codes, scales = torch.randn(32, 96).to(torch.float8_e4m3fn), torch.randint(-9, 3, (4, 3)).exp2()
    stored = scales if dtype == torch.float32 else scales.to(torch.float8_e8m0fnu).view(dtype)
    save_file({"m.weight": codes, "m.weight_scale_inv": stored}, tmp_path / "x.safetensors")
    scheme = parse_scheme(CONFIGS["fp8-blocks"] | {"scale_fmt": "ue8m0"})
    source = QuantizedWeights(WeightFiles([tmp_path / "x.safetensors"]), {}, scheme, torch.device("cpu"))
    assert torch.equal(source.read("m.weight", (32, 96)), codes.float() * scales.kron(torch.ones(8, 32)))


@pytest.mark.parametrize(
    ("shape", "block", "has_blocks"),
    [((192, 256), 128, True), ((2, 128, 256), 128, True), ((2, 96, 256), 128, False), ((128, 256), 32, False)],
)
def test_only_aligned_blocks_count_as_block_fp8(tmp_path, shape, block, has_blocks):
    scales = torch.rand(*shape[:-2], -(-shape[-2] // block), 2)
    save_file({"w": torch.randn(shape).to(torch.float8_e4m3fn), "w_scale_inv": scales}, tmp_path / "x.safetensors")
    scheme = parse_scheme({"quant_method": "fp8", "weight_block_size": [block, 128]})
    source = QuantizedWeights(WeightFiles([tmp_path / "x.safetensors"]), {}, scheme, torch.device("cpu"))
    matrix = source.read_quantized("w", shape)
    runs = matrix.scales.view(-1, 64, 2)
    assert matrix.has_blocks == bool((runs == runs[:, :1]).all()) == has_blocks


def test_a_scheme_is_found_wherever_it_is_written(tmp_path, tiny_llama):
    def find(modelopt=None, **fields):
        config = json.loads((tiny_llama / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | fields))
        if modelopt:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
        return open_checkpoint(ServerArgs(model_path=str(tmp_path))).scheme

    assert find(compression_config=CONFIGS["w4a16"]) == find(quantization_config=CONFIGS["w4a16"]) is not None
    assert find(compression_config={"sparsity_config": {"format": "dense"}}) is None
    assert find({"quant_algo": "NVFP4", "group_size": 16}) == parse_scheme(CONFIGS["nvfp4-modelopt"])
    assert find({"quant_algo": None, "kv_cache_quant_algo": "FP8"}) is None
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}}
    mixed = find({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    assert (mixed.bits, mixed.rounds_inputs) == (4, True)


def group(**weights):
    return {"config_groups": {"g": {"weights": {"type": "int", "num_bits": 4, "strategy": "channel"} | weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("gptq", {"bits": 3}, "bits = 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("fp8-blocks", {"fmt": "e5m2"}, "^fp8 with fmt = 'e5m2'"),
        ("fp8-blocks", {"weight_block_size": [0, 128]}, "malformed"),
        ("w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("nvfp4-modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("nvfp4-modelopt", {"quant_algo": "MIXED_PRECISION"}, "malformed"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("w4a16", group(num_bits=2), "num_bits = 2"),
        ("w4a16", group(type="float", group_size=64), "FP4 with group_size = 64"),
        ("w4a16", {"config_groups": 5}, "malformed"),
    ],
)
def test_other_schemes_are_refused_by_name(name, changes, named):
    with pytest.raises(StartupError, match=named):
        parse_scheme(CONFIGS[name] | changes)


@pytest.mark.parametrize(
    ("name", "member", "change", "named"),
    [
        ("awq", "qzeros", None, "lacks the tensor awq.qzeros"),
        ("awq", "qweight", lambda x: x[:64], r"awq.qweight is torch.int32 \[64, 4\]"),
        ("awq", "scales", lambda x: x[0, 0], r"awq.scales is torch.float16 \[\]"),
        ("gptq-act-order", "g_idx", None, "lacks the tensor gptq-act-order.g_idx"),
        ("w4a16-zeros", "weight_zero_point", None, "lacks the tensor w4a16-zeros.weight_zero_point"),
        ("w8a8-zeros", "weight_zero_point", None, "lacks the tensor w8a8-zeros.weight_zero_point"),
        ("gptq", "g_idx", lambda x: x + 1, "groups that have no scales"),
        ("gptq", "g_idx", lambda x: x.roll(16).cummin(0).values, "groups of 16"),
        ("fp8-channel", "weight_scale", lambda x: x[:5], "weight_scale is"),
        ("nvfp4", "weight_global_scale", None, "lacks the tensor nvfp4.weight_global_scale"),
        ("nvfp4-modelopt", "weight_scale", lambda x: x[:, :3], r"weight_scale is torch.float8_e4m3fn \[32, 3\]"),
    ],
)
def test_damaged_tensors_are_named(tmp_path, name, member, change, named):
    tensors = load_file(EXAMPLES)
    tensor = tensors.pop(f"{name}.{member}")
    save_file(tensors | ({f"{name}.{member}": change(tensor).clone()} if change else {}), tmp_path / "x.safetensors")
    with pytest.raises(StartupError, match=named):
        read_matrix(open_example(name, tmp_path / "x.safetensors")[1], name, 32, 96)


@pytest.mark.parametrize(
    ("recipe", "error"),
    [
        (QuantConfig("int8"), 0.01),
        (QuantConfig("int4", 128), 0.1),
        (QuantConfig("fp8"), 0.03),
        (QuantConfig("fp8", None, True, True), 0.03),
    ],
)
def test_quantizing_at_load_is_close(recipe, error):
    weight = torch.randn(64, 960, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, weight[1].abs()
    matrix = recipe.apply(weight, weight.device)
    assert matrix.group_size == (64 if recipe.group_size else 960) and not matrix.dequantize()[0].any()
    assert (matrix.dequantize() - weight).norm() < error * weight.norm()
    assert (len(matrix.scales.unique()) == 1) == recipe.is_per_tensor
