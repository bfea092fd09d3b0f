"""Qwen3-Next, 3.5 and 4, with the tensors that their published checkpoints have besides the text model's."""

import torch
from families import generating
from safetensors.torch import load_file, save_file
from tiny import NGRAMS, QWEN4, SHAPE, make_checkpoint
from transformers import AutoConfig, AutoModelForImageTextToText

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
MROPE = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
LONG_NGRAMS = {"ngram_size": 4, "ple_embed_dim": 192, "seed": 7}
OTHER_SIZES = {"hc_count": 3, "indexer_compress_ratio": 3, "indexer_budget": 9, "output_gate_type": None}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}


def finish(folder):
    """Slow the states' decay, without which they would forget within a token or two, and add a multi-token head."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("A_log")]:
        tensors[name] = torch.linspace(-5, 0, len(tensors[name]))
    save_file(tensors | {"mtp.layers.0.input_layernorm.weight": torch.zeros(64)}, path, {"format": "pt"})
    return generating(folder)


def text_only(family, **overrides):
    return lambda folder: finish(make_checkpoint(folder, family, **HYBRID | overrides))


def with_tower(family, **overrides):
    def case(folder):
        text = HYBRID | MROPE | overrides
        make_checkpoint(folder, f"{family}_text", **text)  # for its tokenizer
        tied = text.get("tie_word_embeddings", False)
        config = AutoConfig.for_model(family, text_config=SHAPE | text, vision_config=TOWER, tie_word_embeddings=tied)
        model = AutoModelForImageTextToText.from_config(config)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_((0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter))
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        # In memory, the names are the published ones, and the experts are stacked as they are there.
        tensors = {name: tensor.clone() for name, tensor in model.named_parameters()}
        assert "model.language_model.embed_tokens.weight" in tensors
        save_file({name: tensor.detach() for name, tensor in tensors.items()}, folder / "model.safetensors")
        return finish(folder)

    return case


CASES = {
    "qwen3-next": text_only("qwen3_next", mlp_only_layers=[1], rope_parameters=ROPE, **EXPERTS),
    "qwen3.5-moe": with_tower("qwen3_5_moe", **EXPERTS),
    "qwen3.5": with_tower("qwen3_5", tie_word_embeddings=True),
    "qwen3.5-text": text_only("qwen3_5_text", attention_bias=True, linear_conv_kernel_dim=3, **MROPE),
    # An EOS that the prompts have, since n-grams end there.
    "qwen4-exp": text_only("qwen4_exp_text", **QWEN4 | EXPERTS | NGRAMS | MROPE, eos_token_id=[132, 257]),
    # Two tables, each stored whole, and convolutions whose state is larger than the delta rule's.
    "qwen4-moe": with_tower("qwen4_moe", **QWEN4 | EXPERTS | NGRAMS | {"ple_layer_ids": [1, 3]} | LONG_NGRAMS),
    "qwen4": with_tower("qwen4", tie_word_embeddings=True, **QWEN4 | OTHER_SIZES),
}
