"""SmolLM3: Llama with some layers that have no RoPE."""

from typing import Any

from radixlm.errors import StartupError
from radixlm.layers import Block, Decoder
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, heads, layer_window, mlp, rms


def smollm3(c: Any) -> Decoder:
    if len(c.no_rope_layers) < c.num_hidden_layers:
        raise StartupError("no_rope_layers needs an entry for each layer; fix config.json")

    def block(layer: int) -> Block:
        mixer = attention(c, heads(c, layer_window(c, layer)))
        mixer.rope = "main" if c.no_rope_layers[layer] else None  # despite its name, 1 means RoPE
        return Block(mixer, mlp(c, c.hidden_act, bias=c.mlp_bias), rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {"SmolLM3ForCausalLM": Family("smollm3", smollm3, llama.NAMES)}
