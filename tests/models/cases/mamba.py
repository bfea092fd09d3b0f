"""Families with Mamba-2 or short convolutions: Nemotron-H, Granite 4 and LFM2."""

import torch
from families import generating
from safetensors.torch import load_file, save_file
from tiny import make_checkpoint

NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 32, "chunk_size": 8}
NEMOTRON |= {"time_step_min": 1e-9}  # only for initialising, but transformers 5.17 also clamps to it
NEMOTRON_EXPERTS = {"n_routed_experts": 6, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2}
GRANITE |= {"shared_intermediate_size": 64, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8}
GRANITE_H = GRANITE | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM2_EXPERTS = {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def case(family, **overrides):
    """The states decay slowly enough to matter, and the routers' biases change which experts are picked."""

    def make(folder):
        path = make_checkpoint(folder, family, **overrides) / "model.safetensors"
        tensors = load_file(path)
        for name, tensor in tensors.items():
            if name.endswith(("A_log", "dt_bias")):
                tensors[name] = torch.linspace(-3, 0.5, len(tensor))
            elif name.endswith(("expert_bias", "e_score_correction_bias")):
                tensors[name] = 0.2 * torch.randn_like(tensor)
        save_file(tensors, path, {"format": "pt"})
        return generating(folder)

    return make


CASES = {
    "nemotron-h": case("nemotron_h", **NEMOTRON, hybrid_override_pattern="M-*M-", use_bias=True, mlp_bias=True),
    "nemotron-3": case(
        "nemotron_h", **NEMOTRON, **NEMOTRON_EXPERTS, hybrid_override_pattern="MEM*E", routed_scaling_factor=2.5
    ),
    "nemotron-3-super": case(
        "nemotron_h", **NEMOTRON, **NEMOTRON_EXPERTS, hybrid_override_pattern="ME*E", moe_latent_size=40
    ),
    "granite-4": case(
        "granitemoehybrid",
        **GRANITE,
        layer_types=["attention"] * 2,
        num_local_experts=0,
        position_embedding_type="rope",
    ),
    "granite-4-h": case("granitemoehybrid", **GRANITE_H, num_local_experts=5, intermediate_size=32),
    "lfm2": case("lfm2", **LFM2, conv_bias=True, block_multiple_of=32, block_ffn_dim_multiplier=1.2),
    "lfm2-moe": case("lfm2_moe", **LFM2, **LFM2_EXPERTS, routed_scaling_factor=1.5),
}
