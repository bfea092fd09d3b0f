"""gpt-oss: attention sinks, a short window on alternate layers, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from radixlm.kernels.moe import ClampedGate
from radixlm.layers import Block, Decoder
from radixlm.layers.attention import Sinks
from radixlm.layers.moe import Expert, FusedExperts
from radixlm.layers.weights import WeightSource, read_stack
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, heads, layer_window, rms
from radixlm.models.moe_blocks import mixture

NAMES = llama.NAMES | {
    "blocks.{}.mixer.sinks": ("model.layers.{}.self_attn.sinks",),
    "blocks.{}.ffn.router": ("model.layers.{}.mlp.router",),
    "blocks.{}.ffn.experts": ("model.layers.{}.mlp.experts",),
}


def read_experts(source: WeightSource, module: str, count: int, hidden: int, inner: int) -> list[Expert]:
    """The matrices are [expert, input, output], and the outputs of the gate's halves alternate."""
    both = read_stack(source, f"{module}.gate_up_proj", (count, 2 * inner, hidden), transposed=True)
    downs = read_stack(source, f"{module}.down_proj", (count, hidden, inner), transposed=True)
    biases = source.read(f"{module}.gate_up_proj_bias", (count, 2 * inner))
    three = zip(biases[:, ::2], biases[:, 1::2], source.read(f"{module}.down_proj_bias", (count, hidden)), strict=True)
    return list(map(Expert, (up[::2] for up in both), (up[1::2] for up in both), downs, three))


def gpt_oss(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        mixer = attention(c, heads(c, layer_window(c, layer)))
        clamped = ClampedGate(float(getattr(c, "swiglu_limit", 7)), float(getattr(c, "swiglu_alpha", 1.702)), 1.0)
        bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_local_experts, "silu", 0, read_experts, clamped)
        ffn = mixture(bank, c.num_experts_per_tok, normalized=True, bias=True)
        return Block(replace(mixer, sinks=Sinks(c.num_attention_heads)), ffn, rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {"GptOssForCausalLM": Family("gpt_oss", gpt_oss, NAMES)}
