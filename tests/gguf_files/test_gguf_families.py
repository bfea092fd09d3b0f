"""Each architecture of GGUF file gives the answers that transformers gives for the checkpoint that it was made from."""

import pytest
import torch
from adapting import assert_matches, generate
from drafting import EXPERTS, HYBRID
from ggufs import convert
from harness import random_tokens
from pooled import classifier, embedder, embedding_gemma, write_modules
from safetensors.torch import load_file, save_file
from tiny import GEMMA4_E, GEMMA4_EXPERTS, YARN, load_oracle, make_checkpoint

from radixlm import Engine

SETTINGS = {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 128, "max_running_requests": 1}
SETTINGS |= {"skip_tokenizer_init": True}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"sliding_window": 10, "query_pre_attn_scalar": 16}
GEMMA3_ROPES = {"full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0}}
GEMMA3_ROPES |= {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 10}
DECODERS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPES}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
}
MORE_DECODERS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen2-moe": ("qwen2_moe", EXPERTS),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", HYBRID | EXPERTS),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"linear_num_value_heads": 6}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4-e": ("gemma4_text", GEMMA4_E),
}


def qwen3_embedding(folder):
    oracle = embedder("qwen3")(folder)
    write_modules(folder, "Normalize", pooling_mode_lasttoken=True)
    return oracle


POOLERS = {"bert": embedder("bert", 0)}
MORE_POOLERS = {"xlm-roberta": embedder("xlm-roberta", 0, type_vocab_size=1), "qwen3": qwen3_embedding}
MORE_POOLERS |= {"reranker": classifier("xlm-roberta", num_labels=1, type_vocab_size=1), "gemma": embedding_gemma}


def each(quick, more):
    return [
        pytest.param(case, id=name, marks=[pytest.mark.slow] * (name in more)) for name, case in (quick | more).items()
    ]


@pytest.mark.parametrize("case", each(DECODERS, MORE_DECODERS))
def test_a_decoder_agrees_with_transformers(tmp_path, case):
    tensors = load_file(path := make_checkpoint(tmp_path, case[0], **case[1]) / "model.safetensors")
    slow_decay = {name: torch.linspace(-5, 0, len(x)) for name, x in tensors.items() if name.endswith("A_log")}
    save_file(tensors | slow_decay, path, {"format": "pt"})
    with Engine(model_path=convert(tmp_path), **SETTINGS) as engine:
        result = generate(engine, prompt := random_tokens(0, 40), 2)
    assert_matches(result, prompt, load_oracle(tmp_path))


@pytest.mark.parametrize("case", each(POOLERS, MORE_POOLERS))
def test_a_model_that_pools_agrees_with_transformers(tmp_path, case):
    oracle, prompt = case(tmp_path), [2 + token for token in random_tokens(0, 30, 200)]
    pattern = {"gemma-embedding.attention.sliding_window_pattern": 2}
    with Engine(model_path=convert(tmp_path, edits=pattern), **SETTINGS) as engine:
        found = engine.encode(input_ids=prompt)["embedding"]
    torch.testing.assert_close(torch.tensor(found), oracle(prompt), atol=1e-4, rtol=0)
