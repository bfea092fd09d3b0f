"""Llama and its nearest relatives, and every RoPE scaling."""

import torch
from families import like_transformers


def rope(kind, longest=512, **parameters):
    return {
        "max_position_embeddings": longest,
        "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters},
    }


LONGROPE = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)], "factor": 16.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "llama": like_transformers("llama"),
    "llama-biased-tied": like_transformers("llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "llama-odd-shapes": like_transformers(
        "llama", hidden_size=60, num_attention_heads=6, head_dim=20, intermediate_size=70
    ),
    "llama-sharded-bf16": like_transformers("llama", max_shard_size="40KB", dtype=torch.bfloat16),
    "rope-linear": like_transformers("llama", **rope("linear", factor=4.0)),
    "rope-dynamic": like_transformers("llama", **rope("dynamic", 32, factor=4.0)),
    "rope-yarn": like_transformers("llama", **rope("yarn", factor=16.0, original_max_position_embeddings=32)),
    "rope-longrope": like_transformers("llama", **rope("longrope", original_max_position_embeddings=32, **LONGROPE)),
    "rope-llama3": like_transformers("llama", **rope("llama3", original_max_position_embeddings=32, **LLAMA3)),
    "mistral": like_transformers("mistral", sliding_window=11),
    "ministral": like_transformers("mistral", sliding_window=11, layer_types=["full_attention", "sliding_attention"]),
    "qwen2": like_transformers("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": like_transformers("qwen3", head_dim=32),
    "gemma2": like_transformers(
        "gemma2",
        num_hidden_layers=4,
        sliding_window=10,
        query_pre_attn_scalar=24,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
        tie_word_embeddings=False,
    ),
}
