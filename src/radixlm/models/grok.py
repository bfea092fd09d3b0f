"""Grok-1, in HPC-AI Tech's conversion: norms on both sides of each branch, capped scores, and GELU experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Norm
from radixlm.layers import Attention, Block, Decoder
from radixlm.layers.moe import FusedExperts, read_per_expert
from radixlm.layers.norms import Normalization
from radixlm.layers.weights import Part, WeightSource, read_part
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads
from radixlm.models.moe_blocks import mixture

DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
NAMES = llama.NAMES | {
    "blocks.{}.mixer_norm": ("model.layers.{}.pre_attn_norm",),
    "blocks.{}.mixer.qkv": tuple(f"model.layers.{{}}.attn.{part}_proj" for part in "qkv"),
    "blocks.{}.mixer.out": ("model.layers.{}.attn.o_proj",),
    "blocks.{}.mixer_post_norm": ("model.layers.{}.post_attn_norm",),
    "blocks.{}.ffn_norm": ("model.layers.{}.pre_moe_norm",),
    "blocks.{}.ffn.router": ("model.layers.{}.moe_block.gate",),
    "blocks.{}.ffn.experts": ("model.layers.{}.moe_block.experts",),
    "blocks.{}.ffn_post_norm": ("model.layers.{}.post_moe_norm",),
}


class ScaleNorm(Normalization):
    """An RMS norm whose weight is called `scale`."""

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        self.norm = Norm(read_part(source, parts[0], "scale", (self.size,)).float().to(kernels.device), self.eps)


def grok(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        geometry = replace(heads(c), scale=c.attn_output_multiplier, logit_cap=c.max_attn_value)
        read = read_per_expert(("linear", "linear_v", "linear_1"))
        bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_experts, "gelu", read=read)
        norms = (ScaleNorm(c.hidden_size, c.rms_norm_eps) for _ in range(4))
        ffn = mixture(bank, c.num_experts_per_tok, normalized=False)
        return Block(Attention.of(c.hidden_size, geometry), ffn, *norms)

    model = decoder(c, block, ScaleNorm(c.hidden_size, c.rms_norm_eps))
    return replace(model, embedding_scale=c.embedding_multiplier_scale, logit_scale=c.output_multiplier_scale)


CUSTOM_CONFIGS = [CustomConfig("grok-1", DEFAULTS)]
FAMILIES = {"Grok1ModelForCausalLM": Family("grok-1", grok, NAMES)}
