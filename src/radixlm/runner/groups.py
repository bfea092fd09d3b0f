"""Cache groups: layers whose attention is alike share a pool, a page table and a step's work lists."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from radixlm.kernels.operands import Heads
from radixlm.layers import Decoder


@dataclass(frozen=True)
class Group:
    heads: Heads
    layers: list[int]

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return len(self.layers) * 2 * self.heads.num_kv * self.heads.dim * dtype.itemsize


def form_groups(model: Decoder) -> list[Group]:
    layers: dict[Heads, list[int]] = {}
    for layer, block in enumerate(model.blocks):
        layers.setdefault(block.mixer.heads, []).append(layer)
    return [Group(heads, members) for heads, members in layers.items()]
