"""The inputs of one forward pass, as the layers see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import KVView, Rows
from radixlm.kernels.sparse_attention import Selection
from radixlm.layers.caches import CacheKey


class Embeddings(NamedTuple):
    """Rows whose input is given, and not looked up."""

    rows: Tensor  # int64
    values: Tensor  # [row, hidden]
    between: Callable[[int, Tensor], None] | None = None  # gets each block's index and input, and may change that
    cross_attend: Callable[[int, Tensor], Tensor] | None = None  # a block's attention to the encoder, for its queries


@dataclass(frozen=True)
class Batch:
    kernels: Kernels
    rows: Rows
    rotations: Tensor  # of no width if the model has no RoPE
    caches: Mapping[CacheKey, KVView]
    output_rows: Tensor | None  # whose final hidden states are wanted; None for all
    embeddings: Embeddings | None
    local_rotations: Tensor | None = None  # see `Decoder.local_rope`
    taps: tuple[Callable[[int, Tensor], None], ...] = ()  # each is called with every block's index and input
    layer_inputs: Tensor | None = None  # [row, block * width], from `Decoder.layer_inputs`
    tokens: Tensor | None = None  # `Tables.tokens`, for layers that read the tokens before a row's own
    selections: list[Selection] = field(default_factory=list)  # the latest sparse layer's, for layers that reuse it
