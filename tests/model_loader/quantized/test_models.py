"""Whole quantized checkpoints, against transformers on the same weights as floats."""

import json
import re

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from safetensors.torch import load_file, save_file
from tiny import load_oracle, make_checkpoint, oracle_logprobs

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.engine.core.startup import build_core
from radixlm.errors import StartupError
from radixlm.kernels.quantized import FP4_VALUES
from radixlm.models.transformers_backend import matrices

PROMPT = random_tokens(0, 24)
SMALL = {"device": "cpu", "max_total_tokens": 256}


def pack_words(codes):
    return (codes.int().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def gptq(name, weight):
    """With act-order, and the bias of zeros that AutoGPTQ wrote. Matrices of one input have one order."""
    (height, width), owner = weight.shape, name.rsplit(".", 2)[0]
    groups = torch.randperm(width, generator=torch.Generator().manual_seed(sum(owner.encode()) + width)) // 32
    scales, zeros = (0.04 + 0.02 * torch.rand(width // 32, height)).half(), torch.randint(6, 10, (width // 32, height))
    codes = ((weight / scales[groups].T).round() + zeros[groups].T).clamp(0, 15)
    stored = {"qweight": pack_words(codes).T, "qzeros": pack_words(zeros - 1), "scales": scales, "g_idx": groups.int()}
    stored = {name.replace("weight", member): x for member, x in (stored | {"bias": torch.zeros(height)}).items()}
    return stored, (codes - zeros[groups].T) * scales[groups].T


def fp8(name, weight, rows=16):
    """In blocks of `rows` by 32, and with a scale for the inputs."""
    scales = (1 + torch.rand(-(-len(weight) // rows), weight.shape[1] // 32)) / 448
    spread = scales.repeat_interleave(rows, 0)[: len(weight)].repeat_interleave(32, 1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    stored = {name.replace("weight", "input_scale"): torch.ones(()), name: codes, f"{name}_scale_inv": scales}
    return stored, codes.float() * spread


def transposed_fp8(name, weight):
    """Stacked experts, [expert, inputs, outputs], as Qwen3-VL's are published."""
    each, widened = zip(*(fp8(name, matrix, 32) for matrix in weight), strict=True)
    stored = {key: torch.stack([one[key] for one in each]) for key in (name, f"{name}_scale_inv")}
    return stored, torch.stack(widened)


def mxfp4(name, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    count, width, height = weight.shape
    blocks = torch.randint(256, (count, height, width // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def nvfp4(name, weight):
    """As ModelOpt writes it. Stacked experts are Llama 4's, [expert, inputs, outputs]."""
    rows = weight.mT if weight.ndim == 3 else weight
    codes, whole = torch.randint(16, rows.shape, dtype=torch.uint8), rows.std() / 500
    scales = (100 + 100 * torch.rand(*rows.shape[:-1], rows.shape[-1] // 16)).to(torch.float8_e4m3fn)
    widened = torch.tensor(FP4_VALUES)[codes.int()] * (scales.float() * whole).repeat_interleave(16, -1)
    codes = codes[..., ::2] | codes[..., 1::2] << 4
    if weight.ndim == 3:
        return {name: codes.mT, f"{name}_weight_scale": scales.mT, f"{name}_weight_scale_2": whole}, widened.mT
    return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": whole}, widened


def modelopt_mixed(name, weight):
    """As in NVIDIA's Qwen3.6: FP8 in attention and DeltaNet, and NVFP4 in the experts and the head."""
    if "attn" not in name:
        return nvfp4(name, weight)
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {
        name: codes,
        f"{name}_scale": scale,
        name.replace("weight", "input_scale"): scale + 1,
    }, codes.float() * scale


ALGORITHMS = {"attention": {"quant_algo": "FP8"}, "experts": {"quant_algo": "W4A16_NVFP4"}}
CONFIGS = {
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    modelopt_mixed: {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": ALGORITHMS},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    fp8: {"quant_method": "fp8", "weight_block_size": [16, 32]},
    transposed_fp8: {"quant_method": "fp8", "weight_block_size": [32, 32], "fmt": "float8_e4m3fn"},
    mxfp4: {"quant_method": "mxfp4"},
}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2}
LATENT |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4, "head_dim": 8}
INDEXER = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 8}
DELTA = QWEN | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
PROJECTIONS = r"_proj\w*\.weight"
CASES = {  # a family and its config, a layout, and the tensors that are in it
    "fused": ("phi3", {"vocab_size": 264}, gptq, PROJECTIONS + "|lm_head"),
    "experts": ("qwen2_moe", QWEN, gptq, PROJECTIONS),
    "shared-floats": ("qwen2_moe", QWEN, fp8, r"experts\.\d.*weight|[kv]_proj.weight"),
    "latent": ("deepseek_v3", LATENT, fp8, PROJECTIONS),
    "indexer": ("glm_moe_dsa", LATENT | INDEXER, fp8, r"(?<!weights)_proj\w*\.weight|indexer\.w[qk]"),
    "transposed": ("llama4_text", {"num_local_experts": 4}, transposed_fp8, r"\.experts\.\w+_proj$"),
    "modelopt": ("qwen3_next", DELTA, modelopt_mixed, r"_proj(_qkvz)?\.weight|lm_head"),
    "stacked-nvfp4": ("llama4_text", {"num_local_experts": 4}, nvfp4, r"\.experts\.\w+_proj$|embed_tokens"),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, mxfp4, r"experts\.\w+_proj$"),
}


def quantize_checkpoint(folder, case):
    """In place. Returns the logprobs of PROMPT under the widened weights."""
    family, overrides, layout, pattern = CASES[case]
    path = make_checkpoint(folder, family, **overrides) / "model.safetensors"
    floats, stored = load_file(path), {}
    for name in [name for name in floats if re.search(pattern, name)]:
        tensors, floats[name] = layout(name, floats[name])
        stored |= tensors
    floats = {name: x.clone(memory_format=torch.contiguous_format) for name, x in floats.items()}
    save_file(floats, path, {"format": "pt"})
    expected = oracle_logprobs(load_oracle(folder), PROMPT)[torch.arange(len(PROMPT) - 1), PROMPT[1:]]
    path.unlink()
    stored |= {name: x for name, x in floats.items() if not re.search(pattern, name)}
    save_file({name: x.contiguous() for name, x in stored.items()}, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[layout]}))
    return expected


def score(folder, **settings):
    """The logprobs of PROMPT, and the memory in use."""
    with Harness(folder, **(SMALL | settings)) as harness:
        (reply,) = harness.run(request(0, PROMPT, 3, logprobs=ALL_LOGPROBS))
        assert len(reply.token_ids) == 3
        return torch.tensor([entry.value for entry in reply.prompt_logprobs]), harness.core.ready.memory_bytes


@pytest.mark.parametrize("case", CASES)
def test_checkpoints_match_transformers(tmp_path, case):
    expected = quantize_checkpoint(tmp_path, case)
    found, _ = score(tmp_path, attention_backend="torch_native", dtype="float32")
    assert torch.allclose(found, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES if torch.cuda.is_available() else ["fused", "experts", "modelopt"])
def test_checkpoints_stay_small_on_the_tuned_kernels(tmp_path, case):
    expected = quantize_checkpoint(tmp_path, case)
    on_gpu = {"device": "cuda", "dtype": "float16", "max_running_requests": 2, "chunked_prefill_size": 32}
    found, memory = score(tmp_path, **(on_gpu if torch.cuda.is_available() else {"dtype": "float32"}))
    # Matrices as narrow as "latent" has get one scale a row, and so round their inputs to FP8: 0.024, against 0.001.
    on_gpu_error = 0.05 if case in ("latent", "modelopt") else 0.02
    assert (found - expected).abs().median() < (on_gpu_error if torch.cuda.is_available() else 1e-3)
    assert memory["weight"] < 2.2 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "case", ["experts", *(pytest.param(case, marks=pytest.mark.slow) for case in ("fused", "latent"))]
)
def test_the_transformers_backend_keeps_checkpoints_quantized(tmp_path, case, monkeypatch):
    expected, kinds, prepare_parts = quantize_checkpoint(tmp_path, case), [], matrices.prepare_parts

    def record(kernels, parts):
        kinds.extend(getattr(part, "kind", tuple(part.shape)) for part in parts)
        return prepare_parts(kernels, parts)

    monkeypatch.setattr(matrices, "prepare_parts", record)
    on_gpu = {"device": "cuda", "dtype": "float16", "max_running_requests": 2, "chunked_prefill_size": 32}
    found, _ = score(tmp_path, model_impl="transformers", **(on_gpu if torch.cuda.is_available() else {}))
    assert (found - expected).abs().median() < (0.05 if torch.cuda.is_available() else 1e-3)
    assert set(kinds) - {(1, 64)} == {"fp8" if case == "latent" else "int4"}  # Qwen's gate of the shared expert


@pytest.mark.slow
def test_the_transformers_backend_quantizes_at_load(tmp_path):
    device = {"device": "cuda", "dtype": "bfloat16", "max_running_requests": 2} if torch.cuda.is_available() else {}
    make_checkpoint(tmp_path, "granitemoe", num_local_experts=2, attention_multiplier=0.2)
    exact, before = score(tmp_path, **device)
    found, after = score(tmp_path, quantization="int8", **device)
    assert 0 < (found - exact).abs().mean() < 0.1 and after["weight"] < 0.8 * before["weight"]


@pytest.mark.slow
def test_quantizing_at_load(tiny_llama):
    device = {"device": "cuda", "dtype": "bfloat16", "max_running_requests": 2} if torch.cuda.is_available() else {}
    exact, before = score(tiny_llama, **device)
    for settings, error in ({"quantization": "fp8"}, 0.2), ({"torchao_config": "int4wo-32"}, 0.5):
        found, after = score(tiny_llama, **settings, **device)
        assert 0 < (found - exact).abs().mean() < error and after["weight"] < 0.8 * before["weight"]


@pytest.mark.slow
def test_updates_are_quantized_too(tmp_path, tiny_llama):
    def generate(engine):
        return engine.generate(None, {"temperature": 0, "max_new_tokens": 8}, PROMPT)["output_ids"]

    other, settings = make_checkpoint(tmp_path, use_cache=False), SMALL | {"torchao_config": "int4wo-32"}
    save_file({name: x.roll(1, 0) for name, x in load_file(other / "model.safetensors").items()}, other / "new")
    (other / "new").replace(other / "model.safetensors")
    with Engine(model_path=tiny_llama, **settings) as engine, Engine(model_path=other, **settings) as fresh:
        before = generate(engine)
        assert engine.update_weights_from_disk(other)[0]
        assert before != generate(engine) == generate(fresh)


@pytest.mark.parametrize(
    ("case", "settings", "named"),
    [
        (None, {"quantization": "awq"}, "--quantization awq needs a checkpoint in that format"),
        (None, {"torchao_config": "int8wo"}, "--torchao-config needs the tuned"),
        (None, {"torchao_config": "int8wo", "quantization": "fp8"}, "not both"),
        ("fused", {"quantization": "fp8"}, "already quantized, by gptq"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, tiny_llama, case, settings, named):
    if case:
        quantize_checkpoint(tmp_path, case)
    with pytest.raises(StartupError, match=named):
        path = str(tmp_path if case else tiny_llama)
        build_core(ServerArgs(model_path=path, attention_backend="torch_native", **SMALL, **settings), None)
