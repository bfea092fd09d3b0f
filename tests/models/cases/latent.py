"""The families with multi-head latent attention."""

import json
import math

from families import generating, like_transformers
from tiny import make_checkpoint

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
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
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


CASES = {
    "deepseek-v2-lite": like_transformers(
        "deepseek_v2", **DENSE | {"q_lora_rank": None}, rope_parameters=YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
    ),
    "deepseek-v2-biased": like_transformers("deepseek_v2", **DENSE | {"q_lora_rank": None}, attention_bias=True),
    "deepseek-v3": like_transformers(
        "deepseek_v3", **DENSE, rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.6}
    ),
    "deepseek-v3-one-mscale": with_one_mscale,
    "minicpm3": like_transformers(
        "minicpm3",
        **LATENT | {"v_head_dim": None},
        rope_parameters=LONGROPE,
        dim_model_base=24,
        scale_emb=3,
        attention_bias=True,
    ),
}
