"""The kernels' arguments: packed weights, the device's per-request tables, and the metadata of one step."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from radixlm.plan import SharedPrefix, StateMoves

Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu_tanh", "gelu", "relu2"]
RECURRENT_CHUNK, MIN_LONG_SPAN = 64, 32  # in rows: see `model_runner/recurrent_states.py`


def size_class(num_rows: int) -> int:
    """Round a number of rows up to its bucket. Kernels may be specialised by bucket, never by the exact number."""
    return 192 if 128 < num_rows <= 192 else 1 << (num_rows - 1).bit_length()


@dataclass(frozen=True)
class Matrix:
    """A linear map. With `gate`, its outputs are two halves a and b, and it yields gate(a) * b."""

    weight: Tensor  # [outputs, inputs], or as the kernels that packed it prefer
    bias: Tensor | None
    gate: Activation | None
    activation: Activation | None = field(default=None, kw_only=True)  # of each output, if there is no gate
    order: Tensor | None = field(default=None, kw_only=True)  # int32: GPTQ's act-order, the input of each column

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Tensor) and part is not self.bias)


@dataclass(frozen=True)
class MixedMatrix(Matrix):
    """A fused matrix whose parts are stored in different formats. Each piece is multiplied by itself.

    The pieces have the weights and biases. With `gate` there are two, of which the first has it as its activation.
    """

    pieces: tuple[Matrix, ...]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x^2) + eps) * weight + bias, over the last dimension."""

    weight: Tensor  # float32, like the bias; [group, size] normalises each group of columns by itself
    eps: float
    bias: Tensor | None = None  # only if centered
    centered: bool = False  # whether the mean is subtracted first, as in LayerNorm


@dataclass(frozen=True)
class Frequencies:
    """RoPE's angular frequencies, which some scalings change as a sequence grows.

    A token uses row clamp(horizon - switch, 0, last). Its horizon is the sequence's length when transformers'
    `generate` would compute it: the prompt's length for a prompt token, else its position + 1.
    """

    table: Tensor  # float32 [row, pair of rotary dimensions]
    switch: int = 0
    scale: float = 1.0  # multiplies cosines and sines
    restarts: bool = False  # whether a sequence that grows past the switch is computed afresh, as one long prompt

    def row(self, horizon: int) -> int:
        return min(max(horizon - self.switch, 0), len(self.table) - 1)


class Temperature(NamedTuple):
    """Llama 4's attention temperature: a query is multiplied by 1 + gain * ln(1 + (position + offset) // period)."""

    gain: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class Heads:
    """The geometry and scoring of one attention layer."""

    num_query: int
    num_kv: int
    dim: int
    scale: float
    window: int | None = None  # positions seen, the current one included
    logit_cap: float | None = None
    interleaved: bool = False  # whether RoPE pairs adjacent dimensions (GPT-J) instead of halves (NeoX)
    clip: float | None = None  # the bound on queries, keys and values, after their norms
    alibi: bool = False  # whether a score falls in proportion to the distance
    two_way: bool = False  # bidirectional: each token of a span also sees the rest of that span, or `window` - 1 of it
    among: tuple[int, int] | None = None  # for ALiBi on one of several ranks: its first query head, and the total
    chunked: bool = False  # the window does not slide: it starts at the last multiple of its size, as in Llama 4
    always_causal: bool = False  # it ignores `Layout.lookahead`, as Gemma 4's global layers do
    value_eps: float | None = None  # if given, values get an RMS norm without weights
    temperature: Temperature | None = None
    exact_cache: bool = False  # its keys are too large for FP8, so --kv-cache-dtype does not apply to it


@dataclass(frozen=True)
class Tables:
    """The state of each running request on the device, one row per slot. The host's copy may be a step behind."""

    tokens: Tensor  # int32 [slot, position]
    num_tokens: Tensor  # int32 [slot]
    num_prompt_tokens: Tensor  # int32 [slot]
    seeds: Tensor  # int32 [slot]
    sampling: Tensor  # float32 [slot, 4]: temperature (0: greedy), top-k (0: all), top-p, min-p
    pages: Tensor  # int32 [group, slot, page]


@dataclass(frozen=True)
class Layout:
    """A step's spans as the host knows them. Their tokens are the rows of the activations, one span after another."""

    slots: Ints
    starts: Ints  # upper bounds on each span's first position; the device has the true ones
    lengths: Ints
    first_rows: Ints
    shared_prefixes: list[SharedPrefix]
    output_rows: Ints | None  # whose final hidden states are wanted; None for all
    # Spans of length 1 may be padded to this many rows. The shapes of the work lists then depend on nothing else.
    num_padded_rows: int | None = None
    # For each row, how many of the next rows it sees too. They are in its span, and see at least as far as it does.
    lookahead: Ints | None = None
    state_moves: StateMoves | None = None  # for recurrent layers
    # For each span, the most positions between its sequence's last token and its start, for drafts. None means 0.
    offsets: Ints | None = None
    prompt_lengths: Ints | None = None  # how many of each span's rows are in its prompt; only for double sparsity

    def count_rows(self) -> int:
        """With the padding."""
        return self.num_padded_rows or int(self.lengths.sum())


@dataclass(frozen=True)
class Rows:
    """The request, token and position of each row of the activations; all int32 [row]. Padding rows have slot -1."""

    slots: Tensor
    token_ids: Tensor
    positions: Tensor
    horizons: Tensor  # see `Frequencies`


class CacheScales(NamedTuple):
    """An FP8 cache holds keys and values divided by these. Queries and outputs are multiplied by them instead."""

    key: float
    value: float


@dataclass(frozen=True)
class KVView:
    """One layer's KV cache, with the page table and this step's attention metadata."""

    pool: Tensor  # [key or value, page, kv head, position in page, dim]
    pages: Tensor  # int32 [slot, page]
    work: dict[str, Tensor]  # from `Kernels.schedule`
    scales: CacheScales | None = None
    page_size: int | None = None  # only for a pool whose pages hold a vector for each block of positions
