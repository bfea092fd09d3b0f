"""The mixture-of-experts layer: its router, its fused experts, and readers for the ways that checkpoints store them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.moe import ALIGNMENT, ClampedGate, ExpertWeights, HashedPicks, MoeOps, RouterWeights, Routing
from radixlm.kernels.operands import Activation, Norm
from radixlm.kernels.quantized import Quantized, Weight, are_alike, dequantize
from radixlm.layers.batch import Batch
from radixlm.layers.weights import (
    Part,
    Weighted,
    WeightSource,
    prepare_parts,
    read_matrix,
    read_part,
    read_stack,
)

logger = logging.getLogger(__name__)


class Expert(NamedTuple):
    gate: Weight  # [inner, hidden], like the next
    up: Weight | None  # None in a plain MLP, whose inner features are the activation of `gate` alone
    down: Weight  # [hidden, inner]
    biases: tuple[Tensor, Tensor, Tensor] | None = None


# Its arguments are the source, the experts' module, their number, and the hidden and intermediate sizes.
Reader = Callable[[WeightSource, str, int, int, int], list[Expert]]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def read_per_expert(names: Sequence[str] = PROJECTIONS) -> Reader:
    """Reads a module per expert, with the matrices `names`; or else stacked tensors, as transformers 5 saves them."""

    def read(source: WeightSource, module: str, count: int, hidden: int, inner: int) -> list[Expert]:
        if f"{module}.0.{names[0]}.weight" in source or f"{module}.gate_up_proj" not in source:
            return [_read_mlp(source, [f"{module}.{i}.{name}" for name in names], hidden, inner) for i in range(count)]
        causes = []
        for transposed in False, True:  # Qwen3-VL and Llama 4 are published as [expert, inputs, outputs]
            try:
                return read_stacked("gate_up_proj", "down_proj", transposed=transposed)(
                    source, module, count, hidden, inner
                )
            except StartupError as error:
                causes.append(str(error))
        raise StartupError(". Transposed: ".join(dict.fromkeys(causes)))

    return read


def read_stacked(gate_up: str, down: str, *, transposed: bool = False) -> Reader:
    """Reads two stacks of matrices. They cannot both be square, so their shapes fit at most one `transposed`."""

    def read(source: WeightSource, module: str, count: int, hidden: int, inner: int) -> list[Expert]:
        both = read_stack(source, f"{module}.{gate_up}", (count, 2 * inner, hidden), transposed)
        downs = read_stack(source, f"{module}.{down}", (count, hidden, inner), transposed)
        return [Expert(up[:inner], up[inner:], last) for up, last in zip(both, downs, strict=True)]

    return read


def _read_mlp(source: WeightSource, parts: Sequence[Part], hidden: int, inner: int) -> Expert:
    """From the modules of its three matrices, or of the two of a plain MLP."""
    gate, *up = (read_matrix(source, part, inner, hidden) for part in parts[:-1])
    return Expert(gate, up[0] if up else None, read_matrix(source, parts[-1], hidden, inner))


@dataclass(eq=False)
class Router(Weighted):
    """Picks each token's experts.

    Its parts are the router's module, then the shared experts' gate or the module with the choice bias, if separate.
    """

    hidden: int
    routing: Routing
    bias: bool = False
    choice_bias: bool = False
    scorer: RouterWeights = field(init=False, repr=False)
    halves: tuple[RouterWeights, RouterWeights] = field(init=False, repr=False)  # if the shared experts are apart

    def __post_init__(self) -> None:
        r = self.routing
        per_group, rest = divmod(r.num_routed, max(r.num_groups, 1))
        if rest or not 1 <= r.top_groups <= r.num_groups or not 1 <= r.top_k <= r.top_groups * per_group:
            raise StartupError(
                f"{r.top_k} of {r.num_routed} experts cannot be picked from {r.top_groups} of {r.num_groups} equal "
                "groups; fix config.json"
            )

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        def read_vector(part: Part, member: str, wanted: bool) -> Tensor | None:
            stored = read_part(source, part, member, (count,)) if wanted else None
            return None if stored is None else stored.to(kernels.device, torch.float32, copy=True)

        count = self.routing.num_routed
        sizes = (count, 1) if self.routing.gates_shared else (count,)
        rows = [read_part(source, part, "weight", (n, self.hidden)) for part, n in zip(parts, sizes, strict=False)]
        matrix = kernels.pack_vocabulary(_pad(torch.cat(rows)))  # like an embedding, it is never held in 4 bits
        choice_bias = read_vector(parts[-1], "e_score_correction_bias", self.choice_bias)
        self.scorer = RouterWeights(self.routing, matrix, read_vector(parts[0], "bias", self.bias), choice_bias)
        routed = replace(self.scorer, routing=replace(self.routing, num_shared=0, gates_shared=False))
        alone = Routing(1, 1, normalized=len(rows) == 1, scoring="softmax" if len(rows) == 1 else "sigmoid")
        self.halves = (
            routed,
            RouterWeights(alone, kernels.pack_vocabulary(_pad(rows[1])) if rows[1:] else matrix, None, None),
        )


@dataclass(eq=False)
class HashTable(Weighted):
    """The experts of each token of the vocabulary, for hash routing. It is named by its tensor, not a module."""

    vocab_size: int
    routing: Routing
    experts: Tensor = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        self.experts = self.read(source, str(parts[0])).to(kernels.device, torch.int32, copy=True)

    def read(self, source: WeightSource, name: str) -> Tensor:
        """The kernels index memory by its values."""
        table, count = source.read(name, (self.vocab_size, self.routing.top_k)), self.routing.num_routed
        if table.min() < 0 or table.max() >= count or not table.sort().values.diff().all():
            raise StartupError(
                f"{name} must give each token distinct experts, from 0 to {count - 1}; "
                "check that config.json belongs to this checkpoint"
            )
        return table


@dataclass(eq=False)
class FusedExperts(Weighted):
    """All of a layer's experts, packed for grouped matrix products.

    Its parts are the routed experts' module, then the shared MLP's or those of its matrices. The shared MLP is split
    into experts of the routed size, so that one kernel computes both.
    """

    hidden: int
    inner: int
    num_routed: int
    gate: Activation
    shared_inner: int = 0
    read: Reader = field(default_factory=read_per_expert)
    clamped: ClampedGate | None = None
    is_gated: bool = True  # else the experts are plain MLPs, and `gate` is their activation
    bank: ExpertWeights = field(init=False, repr=False)
    apart: ExpertWeights | None = field(init=False, repr=False, default=None)  # a shared MLP of another format

    @property
    def num_shared(self) -> int:
        return -(-self.shared_inner // self.inner)

    @property
    def num_matrices(self) -> int:
        return 3 if self.is_gated else 2

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        experts = list(map(_sort_inner, self.read(source, str(parts[0]), self.num_routed, self.hidden, self.inner)))
        if self.shared_inner:
            matrices = parts[1:] if parts[2:] else [f"{parts[1]}.{name}" for name in PROJECTIONS]
            shared = _sort_inner(_read_mlp(source, matrices, self.hidden, self.shared_inner))
            if _can_join(shared, experts[0], self.inner):
                experts += [_cut(shared, first, self.inner) for first in range(0, self.shared_inner, self.inner)]
            else:
                self.apart = self._pack(kernels, [shared], self.shared_inner)
        self.bank = self._pack(kernels, experts, self.inner)

    def count_weights(self) -> int:
        return self.num_matrices * (self.num_routed + self.num_shared) * self.hidden * self.inner

    def count_bytes(self) -> int:
        return sum(bank.up.nbytes + bank.down.nbytes for bank in (self.bank, self.apart) if bank)

    def _pack(
        self, kernels: Kernels, experts: list[Expert], size: int, down_kernels: Kernels | None = None
    ) -> ExpertWeights:
        inner, height = (count + -count % ALIGNMENT for count in (size, self.hidden))
        halves, orders = _take_orders([e.gate for e in experts], [e.up for e in experts if e.up is not None])
        ups = prepare_parts(kernels, _make_alike([_pad_matrix(half, inner, self.hidden) for half in halves]))
        downs = prepare_parts(kernels, _make_alike([_pad_matrix(e.down, height, inner) for e in experts]))
        up_bias = down_bias = None
        if biases := [expert.biases for expert in experts if expert.biases]:
            up_bias = torch.cat([_pad(three[side]) for side in (0, 1) for three in biases])
            down_bias = torch.cat([_pad(three[2]) for three in biases])
        up = (
            kernels.pack(ups, up_bias, self.gate) if self.is_gated else replace(kernels.pack(ups), activation=self.gate)
        )
        down = (down_kernels or kernels).pack(downs, down_bias)
        bank = ExpertWeights(
            up, down, inner, height, self.clamped, None if orders is None else orders.to(kernels.device)
        )
        kernels.ops(MoeOps).prepare(bank)
        return bank


def _make_alike(matrices: list[Weight]) -> list[Weight]:
    """One grouped product reads all of a layer's experts, so they need one format."""
    if are_alike(matrices):
        return matrices
    _warn_of_widening()
    return [dequantize(matrix) for matrix in matrices]


@cache
def _warn_of_widening() -> None:
    logger.warning("The experts of some layers are not all quantized alike, and so are held as floats")


def _sort_inner(expert: Expert) -> Expert:
    """If GPTQ permuted the columns of `down`, permute the outputs of `gate` and `up` instead, which is free."""
    gate, up, down, biases = expert
    if not isinstance(down, Quantized) or (order := down.order) is None:
        return expert
    biases = biases and (biases[0][order], biases[1][order], biases[2])
    return Expert(gate[order], None if up is None else up[order], replace(down, order=None), biases)


def _take_orders(gates: list[Weight], ups: list[Weight]) -> tuple[list[Weight], Tensor | None]:
    """Join gates and ups into one list, and move each matrix's column permutation into one `ExpertWeights.orders`."""
    halves = gates + ups
    orders = [half.order if isinstance(half, Quantized) else None for half in halves]
    if all(order is None for order in orders):
        return halves, None
    if not all(map(are_alike, zip(gates, ups, strict=False))):
        _warn_of_widening()
        return [dequantize(half) for half in halves], None
    plain = torch.arange(gates[0].shape[1], dtype=torch.int32)
    stacked = torch.stack([plain if order is None else order for order in orders[: len(gates)]])
    return [replace(half, order=None) if isinstance(half, Quantized) else half for half in halves], stacked


def _can_join(shared: Expert, routed: Expert, inner: int) -> bool:
    """Whether the shared MLP can be cut into experts that are stored like the routed ones."""
    kinds = [[getattr(matrix, "kind", None) for matrix in expert[:3]] for expert in (shared, routed)]
    return kinds[0] == kinds[1] and (not isinstance(shared.down, Quantized) or shared.down.can_cut(inner))


def _cut(mlp: Expert, first: int, count: int) -> Expert:
    gate, up, down, _ = mlp
    end = min(first + count, len(gate))
    columns = down.take_columns(first, end) if isinstance(down, Quantized) else down[:, first:end]
    return Expert(gate[first:end], None if up is None else up[first:end], columns)


def _pad_matrix(matrix: Weight, num_rows: int, num_columns: int) -> Weight:
    if matrix.shape == (num_rows, num_columns):
        return matrix
    if isinstance(matrix, Quantized):
        return matrix.pad(num_rows, num_columns)
    return functional.pad(matrix, (0, num_columns - matrix.shape[1], 0, num_rows - len(matrix)))


def _pad(x: Tensor) -> Tensor:
    """Pad with rows of zeros to a multiple of `ALIGNMENT`."""
    return functional.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % ALIGNMENT))


@dataclass(eq=False)
class MoE:
    router: Router
    experts: FusedExperts
    hash_table: HashTable | None = None

    def __post_init__(self) -> None:
        self.picks: Tensor | None = None  # see `kept_picks` of `MoeOps.apply`; not a field, since it holds no weights

    @property
    def scorer(self) -> RouterWeights:
        """The router of `experts.bank`."""
        return self.router.scorer if self.experts.apart is None else self.router.halves[0]

    def __call__(self, x: Tensor, batch: Batch, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        slots, table = find_slots(batch), self.hash_table
        hashed = HashedPicks(table.experts, batch.rows.token_ids) if table else None
        apply, bank, apart = batch.kernels.ops(MoeOps).apply, self.experts.bank, self.experts.apart
        if apart is None:
            return apply(x, norm, self.scorer, bank, slots, add_to, self.picks, hashed=hashed)
        x = batch.kernels.normalize(x, norm) if norm else x  # once, as `add_to` may be `x`
        routed = apply(x, None, self.scorer, bank, slots, add_to, self.picks, hashed=hashed)
        return apply(x, None, self.router.halves[1], apart, slots, routed)


def find_slots(batch: Batch) -> Tensor | None:
    """Each row's slot, unless the feed-forward network may get only some of the rows."""
    return batch.rows.slots if batch.output_rows is None else None


def find_mixtures(blocks: Sequence[object]) -> list[MoE]:
    return [member for block in blocks for member in vars(block).values() if isinstance(member, MoE)]
