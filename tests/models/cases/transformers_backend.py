"""Architectures without a family, which run as transformers' own layers."""

from families import like_transformers

CASES = {
    "transformers-gpt-neox": like_transformers("gpt_neox"),
    "transformers-starcoder2": like_transformers("starcoder2", sliding_window=11),
    "transformers-phi": like_transformers("phi"),
    "transformers-cohere2": like_transformers(
        "cohere2", sliding_window=9, layer_types=["sliding_attention", "full_attention"], logit_scale=0.5
    ),
    "transformers-granite-moe": like_transformers("granitemoe", num_local_experts=4, attention_multiplier=0.2),
    "transformers-opt": like_transformers("opt", ffn_dim=96, word_embed_proj_dim=32, init_std=0.15),
}
