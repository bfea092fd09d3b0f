"""Groups the layers whose attention is alike. Each group has one KV pool, one page table and one set of work lists."""

from dataclasses import dataclass

from radixlm.kernels import Kernels
from radixlm.layers import Decoder
from radixlm.layers.caches import Cache, CacheKey, CacheSet, Elsewhere, Paged, Recurrent


@dataclass(frozen=True)
class LayerGroup:
    cache: Paged
    layers: list[CacheKey]  # those on this rank

    def count_bytes(self, kernels: Kernels, page_size: int) -> int:
        """What the group caches for one token."""
        num_values = len(self.layers) * self.cache.count_values(page_size)
        return -(-num_values * self.cache.choose_dtype(kernels).itemsize // page_size)


def group_layers(model: Decoder) -> list[LayerGroup]:
    layers: dict[Paged, list[CacheKey]] = {}
    for layer, block in enumerate(model.blocks):
        own: Cache | Elsewhere | None = block.mixer.cache
        cache = own.cache if isinstance(own, Elsewhere) else own
        if cache and not isinstance(cache, Recurrent):
            for index, member in enumerate(cache.members if isinstance(cache, CacheSet) else [cache]):
                layers.setdefault(member, []).extend([(layer, index) if index else layer] if cache is own else [])
    return [LayerGroup(cache, members) for cache, members in layers.items()]
