"""The dense families that transformers has, other than Llama's nearest relatives."""

import json

import torch
from families import generating, like_transformers
from safetensors.torch import load_file, save_file
from tiny import make_checkpoint


def edited(family, tensors=dict, config=dict, **overrides):
    """A checkpoint as transformers saves it, with its tensors and its config then passed through functions."""

    def case(folder):
        make_checkpoint(folder, family, **overrides)
        weights, fields = folder / "model.safetensors", folder / "config.json"
        save_file(tensors({name: x.clone() for name, x in load_file(weights).items()}), weights, {"format": "pt"})
        fields.write_text(json.dumps(config(json.loads(fields.read_text()))))
        return generating(folder)

    return case


def respelled(*dropped, **added):
    return lambda fields: {name: value for name, value in fields.items() if name not in dropped} | added


def as_published_gpt2(tensors):
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}
    return {name.removeprefix("transformer."): x for name, x in tensors.items()} | masks


def with_random_norms(tensors):
    """Command-R+ keeps those of its heads in matrices, which start as ones."""
    return {name: x + 0.2 * torch.randn_like(x) if "_norm" in name else x for name, x in tensors.items()}


GEMMA3 = respelled(
    *("rope_parameters", "layer_types", "_sliding_window_pattern"),
    rope_theta=900.0,
    rope_local_base_freq=50.0,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
    sliding_window_pattern=2,
)
PHI4_MINI = respelled(
    "rope_parameters",
    rope_theta=500.0,
    partial_rotary_factor=0.75,
    original_max_position_embeddings=44,  # between the two prompts' ends
    rope_scaling={"type": "longrope", "short_factor": [1.0, 1.2] * 3, "long_factor": [2.0 + i for i in range(6)]},
    sliding_window=1024,
)
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1, "logits_scaling": 2.5}
UNTIED = {"tie_word_embeddings": False}  # a tied model with scaled embeddings only repeats its last token
CASES = {
    "gpt2": edited("gpt2", as_published_gpt2, vocab_size=259),
    "bigcode": like_transformers("gpt_bigcode", num_key_value_heads=1),
    "bigcode-all-heads": like_transformers(
        "gpt_bigcode", multi_query=False, num_key_value_heads=4, activation_function="gelu", n_inner=70
    ),
    "gemma": like_transformers("gemma", head_dim=32, **UNTIED),
    "gemma3": edited("gemma3_text", config=GEMMA3, sliding_window=10, query_pre_attn_scalar=24, **UNTIED),
    "phi3": like_transformers("phi3", sliding_window=11),
    "phi4-mini": edited("phi3", config=PHI4_MINI),
    "olmo": like_transformers("olmo", clip_qkv=1.5),
    "olmo2": like_transformers("olmo2"),
    "stablelm": like_transformers("stablelm", use_qkv_bias=True),
    "stablelm-12b": like_transformers("stablelm", qk_layernorm=True, use_parallel_residual=True),
    "command-r-plus": edited("cohere", with_random_norms, use_qk_norm=True, logit_scale=0.6),
    "granite": like_transformers("granite", rms_norm_eps=0.01, **GRANITE),
    "smollm3": like_transformers("smollm3", no_rope_layer_interval=2),
    "glm": like_transformers("glm"),
    "glm4": like_transformers("glm4"),
    "exaone4": like_transformers("exaone4", sliding_window=10, sliding_window_pattern=2),
}
