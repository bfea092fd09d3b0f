"""The families with multi-head latent attention, and DeepSeek V4."""

import json
import math

import torch
from families import generating, like_transformers
from safetensors.torch import load_file, save_file
from tiny import DEEPSEEK_V4, make_checkpoint

LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "rms_norm_eps": 1e-3,  # which the latents' norms must not use
}
DENSE = LATENT | {"first_k_dense_replace": 2}
MIXTURE = LATENT | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "factor": 16.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 32,
}


def with_one_mscale(folder):
    """transformers has to be told the factor that the published code derives from `mscale` alone."""
    told = YARN | {"attention_factor": 1 + 0.1 * 0.5 * math.log(16)}
    make_checkpoint(folder / "told", "deepseek_v3", **DENSE, rope_parameters=told, rope_interleave=False)
    for path in (folder / "told").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": YARN | {"mscale": 0.5}}))
    return generating(folder / "told")


def deepseek_v3(folder):
    """As published: with biases that steer the router, and a multi-token head."""
    make_checkpoint(folder, "deepseek_v3", **MIXTURE, rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.6})
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"].normal_(std=0.2)
    for module in ("eh_proj", "enorm", "embed_tokens", "shared_head.head", "self_attn.kv_b_proj"):
        tensors[f"model.layers.2.{module}.weight"] = torch.ones(4, 4)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return generating(folder)


def selecting_everything(folder):
    """A V3.2 whose k covers the context is V3."""
    make_checkpoint(folder, "deepseek_v32", **SPARSE | {"index_topk": 200})
    dense = make_checkpoint(folder / "dense", "deepseek_v3", **MIXTURE)
    tensors = {name: x for name, x in load_file(folder / "model.safetensors").items() if "indexer" not in name}
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    return generating(dense)


LITE = MIXTURE | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
MINICPM3 = LATENT | {"v_head_dim": None, "rope_parameters": LONGROPE, "dim_model_base": 24, "scale_emb": 3}
# The prompts are several times as long as the selection. With fewer heads, ReLU would leave scores tied at zero.
SPARSE = MIXTURE | {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 9}
GLM_5 = SPARSE | {"num_hidden_layers": 3, "first_k_dense_replace": 3, "indexer_types": ["full", "shared", "full"]}
CASES = {
    "deepseek-v2": like_transformers("deepseek_v2", **MIXTURE, topk_method="group_limited_greedy", attention_bias=True),
    "deepseek-v2-lite": like_transformers("deepseek_v2", **LITE),
    "deepseek-v2-lite-biased": like_transformers("deepseek_v2", **DENSE | {"q_lora_rank": None}, attention_bias=True),
    "deepseek-v3": deepseek_v3,
    "deepseek-v3-one-mscale": with_one_mscale,
    "deepseek-v3.2": like_transformers("deepseek_v32", **SPARSE, rope_parameters=LITE["rope_parameters"]),
    "deepseek-v3.2-dense": selecting_everything,
    "deepseek-v4": like_transformers("deepseek_v4", **DEEPSEEK_V4, rope_parameters=YARN),
    "glm-5": like_transformers("glm_moe_dsa", **GLM_5),
    "minicpm3": like_transformers("minicpm3", **MINICPM3),
}
