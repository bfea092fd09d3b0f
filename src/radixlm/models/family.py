"""The `Family` type, and helpers that build layers from the config fields that most models share.

A family is a function from a transformers config, `c`, to a `Decoder`, with a table of its weights' names.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from radixlm.errors import StartupError
from radixlm.kernels.operands import Activation, Heads
from radixlm.layers import Attention, Block, Decoder, GatedMLP, GroupNorm, NoRope, RMSNorm, Rope, VocabEmbedding
from radixlm.layers.blocks import Layer
from radixlm.layers.caches import Recurrent
from radixlm.layers.norms import Normalization
from radixlm.model_loader.weight_names import Names

GATES: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "relu2": "relu2",
}


class Family(NamedTuple):
    model_type: str
    build: Callable[[Any], Decoder]
    names: Names | Callable[[Any], Names]  # a function of the config if the names depend on sizes
    varies_by_layer: bool = False  # whether `build` reads the config's `per_layer_config`

    def find_names(self, config: Any) -> Names:
        return self.names(config) if callable(self.names) else self.names

    def check_layers(self, text: Any) -> None:
        if (varying := text.per_layer_attributes) and not self.varies_by_layer:
            raise StartupError(f"this model needs one {min(varying)} for all layers; remove it from per_layer_config")


def head_dim(c: Any) -> int:
    return int(getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads)


def heads(c: Any, window: int | None = None, **rest: Any) -> Heads:
    if c.num_attention_heads % c.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads; fix config.json")
    return Heads(c.num_attention_heads, c.num_key_value_heads, head_dim(c), head_dim(c) ** -0.5, window, **rest)


def attention(c: Any, geometry: Heads, qk_norm_eps: float | None = None) -> Attention:
    """Attention whose four projections all have a bias if the config's `attention_bias` says so."""
    bias = c.attention_bias
    return Attention.of(c.hidden_size, geometry, bias=bias, out_bias=bias, qk_norm_eps=qk_norm_eps)


def layer_window(c: Any, layer: int) -> int | None:
    return int(c.sliding_window) if c.layer_types[layer] == "sliding_attention" else None


def rms(c: Any, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(c.hidden_size, c.rms_norm_eps, offset)


def find_activation(name: str) -> Activation:
    if name not in GATES:
        raise StartupError(f"the activation {name!r} is not supported; use a model with one of {', '.join(GATES)}")
    return GATES[name]


def mlp(c: Any, activation: str, *, bias: bool = False) -> GatedMLP:
    return GatedMLP.of(c.hidden_size, c.intermediate_size, find_activation(activation), bias=bias)


def with_projection_norms(mixer: Attention, eps: float) -> Attention:
    """Add one RMS norm over all of a token's queries, and one over all its keys."""
    q, k, _ = mixer.qkv.num_outputs
    return replace(mixer, query_norm=GroupNorm(q, eps), key_norm=GroupNorm(k, eps))


def with_head_norms(mixer: Attention, eps: float) -> Attention:
    """Add a separate LayerNorm for each query head and each key head."""
    h = mixer.heads
    query, key = (GroupNorm(h.dim, eps, count, centered=True) for count in (h.num_query, h.num_kv))
    return replace(mixer, query_norm=query, key_norm=key)


def find_two_way_option(c: Any) -> str | None:
    """The name of the config field that asks for bidirectional attention, if one does."""
    asking = {"is_causal": False, "use_bidirectional_attention": True}
    return next((name for name, value in asking.items() if getattr(c, name, None) is value), None)


def require(c: Any, **supported: object) -> None:
    """Refuse a config that sets any of these options to something else."""
    for name, value in supported.items():
        if (given := getattr(c, name, None)) is not None and given != value:
            raise StartupError(f"{name} = {given!r} is not supported; use a model whose config.json has {value!r}")


def decoder(c: Any, block: Callable[[int], Layer], norm: Normalization, rope: Rope | NoRope | None = None) -> Decoder:
    blocks = [block(layer) for layer in range(c.num_hidden_layers)]
    if blocks and all(isinstance(each.mixer.cache, Recurrent | None) for each in blocks):
        raise StartupError("a model with only recurrent layers is not supported; keep a full_attention layer")
    return Decoder(
        embedding=VocabEmbedding(c.hidden_size, (c.vocab_size,)),
        rope=rope or Rope(c, head_dim(c)),
        blocks=blocks,
        norm=norm,
        head=None if c.tie_word_embeddings else VocabEmbedding(c.hidden_size, (c.vocab_size,)),
    )


def scale_branches(model: Decoder, scale: float) -> Decoder:
    """Multiply each sublayer's output by `scale`, at no cost. Call it after setting the embedding scales.

    The residual stream is kept divided by `scale` instead. Only norms read it, and their eps is adjusted to match.
    """
    if scale <= 0:
        raise StartupError("the multiplier of the residual branches must be positive; fix config.json")
    model.norm.eps /= scale**2
    for block in model.blocks:
        assert isinstance(block, Block)
        block.mixer_norm.eps /= scale**2
        block.ffn_norm.eps /= scale**2
    return replace(model, embedding_scale=model.embedding_scale / scale, input_scale=model.input_scale / scale)
