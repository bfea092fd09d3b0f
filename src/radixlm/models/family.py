"""What a family is, and the config fields that all of them spell alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from radixlm.errors import StartupError
from radixlm.kernels.operands import Activation, Heads
from radixlm.layers import Block, Decoder, GatedMLP, RMSNorm, Rope, Vocabulary
from radixlm.layers.weights import Part

# From a layer's path in the `Decoder` to its checkpoint modules; {} stands for the block's index.
Names = Mapping[str, tuple[Part, ...]]
GATES: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Family(NamedTuple):
    model_type: str
    build: Callable[[Any], Decoder]
    names: Names | Callable[[Any], Names]  # a function of the config, if it has `View`s that depend on sizes

    def find_names(self, config: Any) -> Names:
        return self.names(config) if callable(self.names) else self.names


def head_dim(c: Any) -> int:
    return int(getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads)


def heads(c: Any, window: int | None = None) -> Heads:
    if c.num_attention_heads % c.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads; fix config.json")
    return Heads(c.num_attention_heads, c.num_key_value_heads, head_dim(c), head_dim(c) ** -0.5, window)


def layer_window(c: Any, layer: int) -> int | None:
    return int(c.sliding_window) if c.layer_types[layer] == "sliding_attention" else None


def rms(c: Any, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(c.hidden_size, c.rms_norm_eps, offset)


def mlp(c: Any, activation: str, *, bias: bool = False) -> GatedMLP:
    if activation not in GATES:
        raise StartupError(f"the activation {activation!r} is not supported; use a model with {' or '.join(GATES)}")
    return GatedMLP.of(c.hidden_size, c.intermediate_size, GATES[activation], bias=bias)


def decoder(c: Any, block: Callable[[int], Block], norm: RMSNorm) -> Decoder:
    return Decoder(
        embedding=Vocabulary(c.hidden_size, (c.vocab_size,)),
        rope=Rope(c, head_dim(c)),
        blocks=[block(layer) for layer in range(c.num_hidden_layers)],
        norm=norm,
        head=None if c.tie_word_embeddings else Vocabulary(c.hidden_size, (c.vocab_size,)),
    )
