"""Command-R: parallel branches, interleaved RoPE and scaled logits. Command-R+ adds a norm for each head."""

from dataclasses import replace
from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.layers import Decoder, LayerNorm, ParallelBlock
from radixlm.models import qwen
from radixlm.models.family import Family, attention, decoder, heads, mlp, with_head_norms


def cohere(c: Any) -> Decoder:
    def norm() -> LayerNorm:
        return LayerNorm(c.hidden_size, c.layer_norm_eps, bias=False)

    def block(layer: int) -> ParallelBlock:
        mixer = attention(c, heads(c, interleaved=True))
        if c.use_qk_norm:
            mixer = with_head_norms(mixer, c.layer_norm_eps)
        return ParallelBlock(mixer, mlp(c, c.hidden_act), norm())

    return replace(decoder(c, block, norm()), logit_scale=c.logit_scale)


# The first releases give their context as `model_max_length`, and 8,192 as `max_position_embeddings`.
CUSTOM_CONFIGS = [CustomConfig("cohere", renames={"model_max_length": "longest_context"}, like="cohere")]
FAMILIES = {"CohereForCausalLM": Family("cohere", cohere, qwen.NAMES)}
