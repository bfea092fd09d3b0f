"""Gemma 4's three forms."""

import torch
from families import generating, like_transformers
from safetensors.torch import load_file, save_file
from tiny import GEMMA4, GEMMA4_E, GEMMA4_EXPERTS, make_checkpoint


def with_unused_keys(folder):
    """The published E sizes have key and value weights in the layers that share a cache, too."""
    make_checkpoint(folder, "gemma4_text", **GEMMA4_E)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.5.self_attn.{name}.weight": torch.ones(4) for name in ("k_proj", "v_proj", "k_norm")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return generating(folder)


CASES = {
    # Scores are not scaled, so heads of the published size need smaller weights than the rest of the cases have.
    "gemma4": like_transformers("gemma4_text", **GEMMA4 | {"global_head_dim": 512, "initializer_range": 0.04}),
    "gemma4-experts": like_transformers("gemma4_text", **GEMMA4_EXPERTS),
    "gemma4-e": with_unused_keys,
}
