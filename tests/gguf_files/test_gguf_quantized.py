"""Quantized tensors keep the values that the gguf package gives them, alone and with the engine's other features."""

import gguf
import pytest
import torch
from adapting import generate, make_adapter
from drafting import EXPERTS, HYBRID
from ggufs import FACTORS, convert, make_blocks
from harness import random_tokens
from tiny import make_checkpoint

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.model_loader.gguf_blocks import widen
from radixlm.model_loader.weight_files import open_weights

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
SETTINGS = {"device": "cpu", "max_total_tokens": 256, "max_running_requests": 2}
Q4_K_M = {"attn_v|ffn_down|^output": "Q6_K", "": "Q4_K"}
PROMPT = random_tokens(0, 40)
ROUNDED = 0.2  # the CPU kernels round inputs to 8 bits; doing so in PyTorch moves these logprobs by up to 0.11


@pytest.mark.parametrize("name", [*FACTORS, "MXFP4"])
def test_a_type_is_decoded_to_the_bit(name):
    blocks = make_blocks(name, (3, 768))
    expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))
    assert torch.equal(widen(name, torch.from_numpy(blocks)), expected)


def list_logprobs(result):
    return [value for value, *_ in result["meta_info"]["output_token_logprobs"]]


def answer_in_floats(folder, types, settings=None, **fields):
    path = convert(folder, folder / "floats.gguf", types=types, widened=True)
    with Engine(model_path=path, attention_backend="torch_native", **SETTINGS, **settings or {}) as engine:
        return generate(engine, PROMPT, 6, **fields)


def assert_same(result, expected, tolerance=5e-3):
    assert result["output_ids"] == expected["output_ids"]
    assert list_logprobs(result) == pytest.approx(list_logprobs(expected), abs=tolerance)


@pytest.mark.parametrize(
    ("family", "fields", "types"),
    [
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, {"_exps": "MXFP4", "": "Q4_K"}),
        (
            "qwen3_5_moe_text",
            HYBRID | EXPERTS | {"linear_value_head_dim": 64, "moe_intermediate_size": 256},
            {"down_shexp": "Q5_0", "attn_gate": "Q2_K", "attn_qkv": "Q6_K", "": "Q4_K"},
        ),
    ],
)
def test_experts_and_hybrids_stay_quantized(tmp_path, family, fields, types):
    path = convert(make_checkpoint(tmp_path, family, **WIDE, **fields), types=types)
    with Engine(model_path=path, attention_backend="torch_native", **SETTINGS) as engine:
        assert_same(generate(engine, PROMPT, 6), answer_in_floats(tmp_path, types))
    weights = open_weights(ServerArgs(model_path=path))
    for name, (_, shape, _) in weights.tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj", "out_proj.weight", "embed_tokens.weight")):
            is_transposed = family == "gpt_oss" and "experts" in name
            assert weights.read_quantized(name, (shape[0], *shape[:0:-1]) if is_transposed else shape, is_transposed)


@pytest.mark.slow
def test_the_prefix_cache_an_adapter_a_draft_model_and_two_ranks(tmp_path):
    path = convert(make_checkpoint(tmp_path, **WIDE), types=Q4_K_M)
    make_adapter(tmp_path, tmp_path / "lora")
    lora = {"lora_paths": [f"a={tmp_path / 'lora'}"]}
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": path}
    draft |= {"disable_adaptive_speculation": True}
    plain, adapted = answer_in_floats(tmp_path, Q4_K_M), answer_in_floats(tmp_path, Q4_K_M, lora, lora_path="a")
    assert plain["output_ids"] != adapted["output_ids"]
    with Engine(model_path=path, tp_size=2, **SETTINGS, **lora, **draft) as engine:
        assert_same(generate(engine, PROMPT, 6, lora_path="a"), adapted, ROUNDED)
        for _ in range(2):
            assert_same(result := generate(engine, PROMPT, 6, logprob_start_len=-1), plain, ROUNDED)
    assert result["meta_info"]["cached_tokens"] and result["meta_info"]["spec_verify_ct"] < 5


def test_experts_whose_halves_differ_in_type_are_widened_to_16_bits(tmp_path):
    make_checkpoint(tmp_path, "mixtral", num_local_experts=2, num_hidden_layers=1)
    types, name = {"gate_exps": "Q4_0", "up_exps": "Q8_0"}, "model.layers.0.block_sparse_moe.experts.gate_up_proj"
    paths = [convert(tmp_path, tmp_path / f"{wide}.gguf", types=types, widened=wide) for wide in (False, True)]
    found, exact = (open_weights(ServerArgs(model_path=path)).tensors[name].read() for path in paths)
    assert found.dtype == torch.float16 and torch.equal(found, exact.half())


def test_a_draft_model_may_be_a_gguf_file(tiny_llama, tmp_path):
    draft = {"speculative_algorithm": "STANDALONE", "disable_adaptive_speculation": True}
    draft["speculative_draft_model_path"] = convert(tiny_llama, tmp_path / "draft.gguf")
    with Engine(model_path=tiny_llama, attention_backend="torch_native", **SETTINGS, **draft) as engine:
        assert generate(engine, PROMPT, 6, logprob_start_len=-1)["meta_info"]["spec_verify_ct"] < 5


def test_weights_are_updated_from_another_file(tmp_path):
    make_checkpoint(tmp_path, **WIDE, num_hidden_layers=1)
    first, second = (convert(tmp_path, tmp_path / f"{seed}.gguf", types=Q4_K_M, seed=seed) for seed in (100, 0))
    with Engine(model_path=first, attention_backend="torch_native", **SETTINGS) as engine:
        assert engine.update_weights_from_disk(second)[0]
        assert_same(generate(engine, PROMPT, 6), answer_in_floats(tmp_path, Q4_K_M))
