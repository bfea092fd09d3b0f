"""A mixture of experts as a block's feed-forward network, and the ways in which checkpoints store one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.experts import ALIGNMENT, Bank, Experts, Routing, Scorer
from radixlm.kernels.operands import Activation, Norm
from radixlm.layers.batch import Batch
from radixlm.layers.weights import Part, Weighted, WeightSource, read_part


class Expert(NamedTuple):
    gate: Tensor  # [inner, hidden], like the next
    up: Tensor
    down: Tensor  # [hidden, inner]
    biases: tuple[Tensor, Tensor, Tensor] | None = None


# From the module that holds the experts, their number, and the hidden and inner sizes.
Reader = Callable[[WeightSource, str, int, int, int], list[Expert]]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def separately(names: tuple[str, str, str] = PROJECTIONS) -> Reader:
    """A module for each expert, with the matrices `names`. Else they are stacked, as transformers 5 holds them."""

    def read(source: WeightSource, module: str, count: int, hidden: int, inner: int) -> list[Expert]:
        if f"{module}.0.{names[0]}.weight" in source or f"{module}.gate_up_proj" not in source:
            return [_read_mlp(source, f"{module}.{index}", names, hidden, inner) for index in range(count)]
        gates, ups = source.read(f"{module}.gate_up_proj", (count, 2 * inner, hidden)).chunk(2, dim=1)
        return list(map(Expert, gates, ups, source.read(f"{module}.down_proj", (count, hidden, inner))))

    return read


def _read_mlp(source: WeightSource, module: str, names: tuple[str, str, str], hidden: int, inner: int) -> Expert:
    gate, up = (source.read(f"{module}.{name}.weight", (inner, hidden)) for name in names[:2])
    return Expert(gate, up, source.read(f"{module}.{names[2]}.weight", (hidden, inner)))


@dataclass(eq=False)
class Router(Weighted):
    """Its parts are its own module, then that of the shared experts' gate if they have one."""

    hidden: int
    routing: Routing
    bias: bool = False
    choice_bias: bool = False
    scorer: Scorer = field(init=False, repr=False)

    def __post_init__(self) -> None:
        r = self.routing
        per_group, rest = divmod(r.num_routed, max(r.num_groups, 1))
        if rest or not 1 <= r.top_groups <= r.num_groups or not 1 <= r.top_k <= r.top_groups * per_group:
            raise StartupError(
                f"{r.top_k} of {r.num_routed} experts cannot be picked from {r.top_groups} of {r.num_groups} equal "
                "groups; fix config.json"
            )

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        def read_vector(member: str, wanted: bool) -> Tensor | None:
            return read_part(source, parts[0], member, (count,)).to(kernels.device, torch.float32) if wanted else None

        count = self.routing.num_routed
        sizes = (count, 1) if self.routing.gates_shared else (count,)
        rows = [read_part(source, part, "weight", (n, self.hidden)) for part, n in zip(parts, sizes, strict=False)]
        matrix = kernels.pack_vocabulary(_pad(torch.cat(rows), 0))  # like a vocabulary, it is never worth 4 bits
        biases = read_vector("bias", self.bias), read_vector("e_score_correction_bias", self.choice_bias)
        self.scorer = Scorer(self.routing, matrix, *biases)


@dataclass(eq=False)
class ExpertBank(Weighted):
    """Its parts are the routed experts' module, then the shared MLP's, which is cut into experts of the same size."""

    hidden: int
    inner: int
    num_routed: int
    gate: Activation
    shared_inner: int = 0
    read: Reader = field(default_factory=separately)
    clamped: tuple[float, float] | None = None
    bank: Bank = field(init=False, repr=False)

    @property
    def num_shared(self) -> int:
        return -(-self.shared_inner // self.inner)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        experts = self.read(source, str(parts[0]), self.num_routed, self.hidden, self.inner)
        if self.shared_inner:
            gate, up, down, _ = _read_mlp(source, str(parts[1]), PROJECTIONS, self.hidden, self.shared_inner)
            experts += map(Expert, gate.split(self.inner), up.split(self.inner), down.split(self.inner, dim=1))
        inner, height = (size + -size % ALIGNMENT for size in (self.inner, self.hidden))

        ups = [_pad(half, 0, inner) for half in (*(e.gate for e in experts), *(e.up for e in experts))]
        downs = [_pad(_pad(expert.down, 1, inner), 0) for expert in experts]
        up_bias = down_bias = None
        if biases := [expert.biases for expert in experts if expert.biases]:
            up_bias = torch.cat([_pad(three[side], 0) for side in (0, 1) for three in biases])
            down_bias = torch.cat([_pad(three[2], 0) for three in biases])
        up_matrix, down_matrix = kernels.pack(ups, up_bias, self.gate), kernels.pack(downs, down_bias)
        self.bank = Bank(up_matrix, down_matrix, inner, height, self.clamped)
        kernels.kit(Experts).prepare(self.bank)

    def count_weights(self) -> int:
        return 3 * (self.num_routed + self.num_shared) * self.hidden * self.inner

    def count_bytes(self) -> int:
        return self.bank.up.weight.nbytes + self.bank.down.weight.nbytes


def _pad(x: Tensor, dim: int, size: int | None = None) -> Tensor:
    """With zeros, up to `size` or else to the next multiple of the alignment."""
    extra = size - x.shape[dim] if size else -x.shape[dim] % ALIGNMENT
    return functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, extra)) if extra else x


@dataclass(eq=False)
class Mixture:
    router: Router
    experts: ExpertBank

    def __call__(self, x: Tensor, batch: Batch, norm: Norm, add_to: Tensor | None) -> Tensor:
        slots = batch.rows.slots if batch.output_rows is None else None  # else `x` may hold only some of the rows
        return batch.kernels.kit(Experts).apply(x, norm, self.router.scorer, self.experts.bank, slots, add_to)
