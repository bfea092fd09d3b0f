"""Finds the linear layers that can take LoRA, and fuses and shards an adapter's A and B matrices to match them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels.lora import pad_rank
from radixlm.layers.linear import Linear
from radixlm.layers.weights import Part, View, read_part
from radixlm.model_loader.loader import list_layers
from radixlm.model_loader.peft import PeftAdapter
from radixlm.model_loader.weight_names import Names, WeightNames, find_spelling, leave_out

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}  # as SGLang has them


@runtime_checkable
class LinearShard(Protocol):
    """One tensor-parallel rank's shard of a linear layer. LoRA matrices are sharded in the same way."""

    whole: Linear
    rows: Sequence[range]
    columns: range


class LoraMatrices(NamedTuple):
    """One layer's A (`down`) and B (`up`) matrices, laid out as one LoRA slot holds them, and each part's rank."""

    down: Tensor
    up: Tensor
    ranks: Tensor


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    """A whole adapter in host memory, ready to be copied into a LoRA slot."""

    factors: dict[Linear, LoraMatrices]
    rank: int
    is_pinned: bool


class LoraTargets:
    """The linear layers in a model's blocks. Experts, the embedding and the output head are not among them."""

    def __init__(self, model: object, names: Names) -> None:
        self._prefixes, self._elsewhere = WeightNames(names).prefixes, WeightNames(names).elsewhere
        self.layers = {
            layer: [_as_view(part) for part in parts]
            for path, layer, parts in list_layers(model, names)
            if path[0] in ("blocks", "streams") and isinstance(layer, Linear)
        }

    def select(self, wanted: Collection[str]) -> set[Linear]:
        """The layers that --lora-target-modules names."""
        kinds = {layer: {_name_kind(view) for view in views} for layer, views in self.layers.items()}
        known, chosen = set().union(*kinds.values()), set()
        for name in wanted:
            if not (matches := known if name == "all" else known & {name, *FUSED.get(name, ())}):
                listed = ", ".join(sorted(known))
                raise StartupError(f"--lora-target-modules takes all, or some of {listed}; not {name!r}")
            chosen |= matches
        return {layer for layer, own in kinds.items() if own & chosen}

    def fit(self, files: PeftAdapter, dtype: torch.dtype, is_pinned: bool) -> LoraAdapter:
        """Lay an adapter out for this model. Raises if any of its tensors would go unused."""
        factors, largest = {}, max(files.ranks.values(), default=0)
        for layer, views in self.layers.items():
            modules = [find_spelling(view.module, files.ranks, self._prefixes) for view in views]
            if any(ranks := [files.ranks.get(module, 0) for module in modules]):
                own = [replace(view, module=module) for view, module in zip(views, modules, strict=True)]
                factors[layer] = _read_factors(files, layer, own, ranks, dtype)
        if unread := leave_out(files.unread, self._elsewhere):
            kinds = ", ".join(sorted({_name_kind(view) for views in self.layers.values() for view in views}))
            raise StartupError(
                f"the adapter's tensor {unread[0]} cannot be applied to this model; "
                f"merge the adapter into the model, or train one for some of {kinds}"
            )
        if not (factors or files.unread):
            raise StartupError("the adapter has no tensors; save it again")
        return LoraAdapter(factors, largest, is_pinned)


def _read_factors(
    files: PeftAdapter, layer: Linear, views: Sequence[View], ranks: list[int], dtype: torch.dtype
) -> LoraMatrices:
    whole, rows, columns = layer, list(map(range, layer.num_outputs)), range(layer.num_inputs)
    if isinstance(layer, LinearShard):
        whole, rows, columns = layer.whole, list(layer.rows), layer.columns
    read = {
        part: (
            files.read(f"{view.module}.lora_A.weight", (rank, whole.num_inputs))[:, columns],
            read_part(files, replace(view, module=f"{view.module}.lora_B"), "weight", (size, rank)).T[:, rows[part]],
        )
        for part, (view, rank, size) in enumerate(zip(views, ranks, whole.num_outputs, strict=True))
        if rank
    }
    down = torch.zeros(len(views), pad_rank(max(ranks)), layer.num_inputs, dtype=dtype)
    up = torch.zeros(down.shape[1], sum(layer.num_outputs), dtype=dtype)
    for part, (a, b) in read.items():
        down[part, : len(a)], up.split(list(layer.num_outputs), dim=1)[part][: len(b)] = a, b
    if not (down.isfinite().all() and up.isfinite().all()):
        raise StartupError(f"the adapter has values that are not finite in {dtype} near {views[0].module}; retrain it")
    return LoraMatrices(down, up, torch.tensor([pad_rank(rank) for rank in ranks], dtype=torch.int32))


def _as_view(part: Part) -> View:
    """PEFT does not transpose the LoRA matrices of a module whose base weight is stored transposed."""
    return View(part) if isinstance(part, str) else replace(part, transposed=False)


def _name_kind(view: View) -> str:
    return view.module.rpartition(".")[2]
