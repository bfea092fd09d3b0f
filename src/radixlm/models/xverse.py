"""XVERSE, which is Llama."""

from __future__ import annotations

from typing import Any

from radixlm.checkpoint.dialect import Dialect
from radixlm.layers import Decoder
from radixlm.models import llama
from radixlm.models.family import Family, require


def xverse(c: Any) -> Decoder:
    require(c, num_experts=0, quantization_bit=0)
    return llama.llama(c)


DIALECTS = [Dialect("xverse", {"max_position_embeddings": 8192}, like="llama")]
FAMILIES = {"XverseForCausalLM": Family("xverse", xverse, llama.NAMES)}
