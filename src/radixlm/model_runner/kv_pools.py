"""Groups the layers whose attention is alike. Each group has one KV pool, one page table and one set of work lists."""

from dataclasses import dataclass

from radixlm.layers import Decoder
from radixlm.layers.caches import Elsewhere, Paged, Recurrent


@dataclass(frozen=True)
class LayerGroup:
    cache: Paged
    layers: list[int]  # those on this rank

    def count_values(self) -> int:
        """The values that the group caches for one token."""
        return len(self.layers) * self.cache.count_values()


def group_layers(model: Decoder) -> list[LayerGroup]:
    layers: dict[Paged, list[int]] = {}
    for layer, block in enumerate(model.blocks):
        own: Paged | Recurrent | Elsewhere | None = block.mixer.cache
        cache = own.cache if isinstance(own, Elsewhere) else own
        if cache and not isinstance(cache, Recurrent):
            layers.setdefault(cache, []).extend([layer] if cache is own else [])
    return [LayerGroup(cache, members) for cache, members in layers.items()]
