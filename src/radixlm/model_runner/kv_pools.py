"""Cache groups: layers whose attention is alike share a pool, a page table and a step's work lists."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from radixlm.layers import Decoder
from radixlm.layers.caches import Elsewhere, Paged, Recurrent


@dataclass(frozen=True)
class Group:
    cache: Paged
    layers: list[int]

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return len(self.layers) * self.cache.count_values() * dtype.itemsize


def form_groups(model: Decoder) -> list[Group]:
    layers: dict[Paged, list[int]] = {}
    for layer, block in enumerate(model.blocks):
        own: Paged | Recurrent | Elsewhere = block.mixer.cache
        if not isinstance(cache := own.cache if isinstance(own, Elsewhere) else own, Recurrent):
            layers.setdefault(cache, []).extend([layer] if cache is own else [])
    return [Group(cache, members) for cache, members in layers.items()]
