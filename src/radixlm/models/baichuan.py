"""Baichuan 1 and 2: Llama with fused queries, keys and values. 13B has ALiBi, and Baichuan 2 a normalised head.

The configs state neither, so both are read from the text of the checkpoint's code, or else inferred from the sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.nn import functional

from radixlm.checkpoint import read_code
from radixlm.checkpoint.custom_config import CustomConfig, Fields
from radixlm.kernels import Kernels
from radixlm.layers import Attention, Block, Decoder, NoRope, VocabEmbedding
from radixlm.layers.weights import Part, WeightSource, read_part, unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads, mlp, rms

HIDDEN_SIZE_13B = 5120
VOCAB_SIZE_2 = 125696  # the first Baichuan has 64,000


@dataclass(eq=False)
class NormHead(VocabEmbedding):
    """An output head whose rows have length 1."""

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        weight = read_part(source, parts[0], "weight", (*self.num_outputs, self.num_inputs))
        self.matrix = kernels.pack_vocabulary(functional.normalize(weight))


def derive(fields: Fields) -> Fields:
    longest = fields.get("max_position_embeddings")
    is_13b = fields["hidden_size"] == HIDDEN_SIZE_13B or longest is None
    return {"is_13b": is_13b, "max_position_embeddings": longest or fields["model_max_length"]}


def baichuan(c: Any) -> Decoder:
    code = read_code(c, "modeling_baichuan.py")
    alibi = "RotaryEmbedding" not in code if code else c.is_13b
    has_unit_head = "NormHead" in code if code else c.vocab_size >= VOCAB_SIZE_2

    def block(layer: int) -> Block:
        mixer = replace(Attention.of(c.hidden_size, heads(c, alibi=alibi)), rope=None if alibi else "main")
        return Block(mixer, mlp(c, c.hidden_act), rms(c), rms(c))

    model = decoder(c, block, rms(c), NoRope() if alibi else None)
    return replace(model, head=NormHead(c.hidden_size, (c.vocab_size,))) if has_unit_head else model


def names(c: Any) -> Names:
    return llama.NAMES | {"blocks.{}.mixer.qkv": unfuse("model.layers.{}.self_attn.W_pack", *[c.hidden_size] * 3)}


CUSTOM_CONFIGS = [CustomConfig("baichuan", {"model_max_length": 4096}, derive=derive, like="llama")]
FAMILIES = dict.fromkeys(("BaichuanForCausalLM", "BaiChuanForCausalLM"), Family("baichuan", baichuan, names))
