"""Registers our paged attention with transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from radixlm.kernels.operands import CacheScales, Heads
from radixlm.layers import Batch
from radixlm.layers.caches import KeysAndValues, Paged

# transformers builds no masks for the first name. For the second it passes the mask's function instead of a tensor.
PAGED, PROBED = "radixlm", "radixlm_probe"
# From a module, its queries, keys and values [1, head, row, dim], a mask and options, to [1, row, head, dim].
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class MaskRule:
    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of sequence, head, query and key, broadcast


class AttentionHook:
    """Holds the attention function of the current forward pass, since not every model passes its kwargs down."""

    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        for name in (PAGED, PROBED):
            AttentionInterface.register(name, _dispatch)
        AttentionMaskInterface.register(PROBED, lambda *, mask_function, **_: MaskRule(mask_function))
        self.attend: Attend | None = None
        for module in model.modules():
            module.radixlm_hook = self

    @contextmanager
    def use(self, attend: Attend) -> Iterator[None]:
        self.attend = attend
        try:
            yield
        finally:
            self.attend = None


def _dispatch(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return module.radixlm_hook.attend(module, *arguments, **options), None


@dataclass(eq=False)
class AttentionCall:
    """One attention call in the model's forward pass. Each has its own layer of the KV cache."""

    heads: Heads  # as wide as the wider of keys and values; the other is padded with zeros
    sinks: Tensor | None  # float32
    cache_scales: CacheScales | None = None

    @property
    def mixer(self) -> Self:
        return self

    @property
    def cache(self) -> Paged:
        return KeysAndValues(self.heads)


class PagedAttention:
    """The attention function for one step. Each call moves on to the next layer."""

    def __init__(self, calls: Sequence[AttentionCall], batch: Batch) -> None:
        self._calls, self._batch = enumerate(calls), batch

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        (layer, call), batch = next(self._calls), self._batch
        kernels, heads, kv = batch.kernels, call.heads, replace(batch.caches[layer], scales=call.cache_scales)
        parts = [part[0].transpose(0, 1) for part in (query, key, value)]
        parts = [x if x.shape[2] == heads.dim else functional.pad(x, (0, heads.dim - x.shape[2])) for x in parts]
        dtype = torch.float32 if kernels.backend == "cpu" else kernels.dtype  # of that backend's activations
        qkv = torch.cat(parts, dim=1).flatten(1).to(dtype).contiguous()
        kernels.rotate_and_store(qkv, heads, None, None, batch.rows, kv)
        out = kernels.attend(qkv, heads, batch.rows, kv, call.sinks).view(1, -1, heads.num_query, heads.dim)
        return out[..., : value.shape[3]].to(value.dtype).contiguous()
