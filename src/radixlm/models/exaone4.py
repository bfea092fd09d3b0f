"""EXAONE 4: norms after the branches only. Where some layers have a window, the others have no RoPE."""

from typing import Any

from radixlm.layers import Attention, Decoder, PostNormBlock
from radixlm.models import olmo
from radixlm.models.family import Family, decoder, heads, layer_window, mlp, rms


def exaone4(c: Any) -> Decoder:
    def block(layer: int) -> PostNormBlock:
        mixer = Attention.of(c.hidden_size, heads(c, layer_window(c, layer)), qk_norm_eps=c.rms_norm_eps)
        mixer.rope = "main" if mixer.heads.window or c.sliding_window is None else None
        return PostNormBlock(mixer, mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {"Exaone4ForCausalLM": Family("exaone4", exaone4, olmo.POST_NORM_NAMES)}
