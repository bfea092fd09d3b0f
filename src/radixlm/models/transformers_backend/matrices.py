"""Moves a transformers model's linear layers and experts onto our matrix kernels, which can keep them quantized."""

import re
from collections.abc import Callable, Collection
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from radixlm.kernels import Kernels
from radixlm.kernels.operands import size_class
from radixlm.kernels.quantized import Quantized, Weight
from radixlm.layers.weights import prepare_parts
from radixlm.model_loader.quantized_weights import QuantizedWeights
from radixlm.model_loader.weight_files import WeightFiles

MAX_EXPERT_ROWS = 1024  # in one product, so that start-up can compile the kernels for every size
Pack = Callable[[Tensor, Tensor | None], "PackedLinear"]


class StoredWeights:
    """A checkpoint as floats for transformers to load, and the way back to its quantized matrices.

    transformers renames, joins and stacks tensors as it loads them. So a matrix is found again by its values.
    """

    def __init__(self, source: WeightFiles | QuantizedWeights, dtype: torch.dtype) -> None:
        self.files = files = source if isinstance(source, WeightFiles) else source.files
        self.floats: dict[str, Tensor] = {}
        self._by_first_row: dict[bytes, list[tuple[Tensor, Quantized]]] = {}
        for name, shape, matrix in source.read_all() if isinstance(source, QuantizedWeights) else ():
            self.floats[name] = matrix.dequantize().to(dtype).view(shape)
            for index, values in enumerate(self.floats[name].view(-1, *shape[-2:])):  # a stack has several
                rows = matrix[index * len(values) : (index + 1) * len(values)]
                self._by_first_row.setdefault(_key(values), []).append((values, rows))
        unread = {name: files.tensors[name] for name in files.unread}
        self.floats |= {name: stored.read() for name, stored in unread.items() if isinstance(stored.dtype, torch.dtype)}

    def find_parts(self, weight: Tensor) -> list[Weight]:
        """The quantized matrices whose rows make up `weight`, or else `weight` itself."""
        parts: list[Weight] = []
        while len(rest := weight[sum(map(len, parts)) :]):
            candidates = self._by_first_row.get(_key(rest), ())
            found = next((rows for values, rows in candidates if torch.equal(values, rest[: len(values)])), None)
            if found is None:
                return [weight]
            parts.append(found)
        return parts


def _key(matrix: Tensor) -> bytes:
    return matrix[0, :64].float().numpy().tobytes()


class PackedLinear(nn.Module):
    def __init__(self, kernels: Kernels, stored: StoredWeights | None, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        parts = stored.find_parts(weight) if stored else [weight]
        if parts[0] is weight and weight.dtype == torch.float32 and torch.equal(weight.bfloat16(), weight):
            parts = [weight.bfloat16()]  # as it was stored: a CPU keeps that type, and reads half the bytes
        self.out_features, self.in_features = weight.shape
        self._kernels, self.matrix = kernels, kernels.pack(prepare_parts(kernels, parts), bias)
        self.register_buffer("weight", weight.new_empty(0))  # models ask for its dtype and device

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self._kernels.backend == "cpu" else self._kernels.dtype  # of its activations
        rows = x.reshape(-1, self.in_features).to(dtype).contiguous()
        y = self._kernels.linear(rows.clone() if rows.data_ptr() % 16 else rows, self.matrix)
        return y.view(*x.shape[:-1], self.out_features).to(x.dtype)


class PackedExperts(nn.Module):
    """Replaces a module that has transformers' experts interface. It computes one expert after another."""

    def __init__(self, experts: Any, pack: Pack) -> None:
        super().__init__()

        def pack_stack(name: str) -> nn.ModuleList:
            stack = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
            biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(stack)
            setattr(experts, name, None)
            return nn.ModuleList(map(pack, stack, biases))

        self.ups, self.downs = pack_stack("gate_up_proj" if experts.has_gate else "up_proj"), pack_stack("down_proj")
        self._experts = experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        activate = self._experts._apply_gate if self._experts.has_gate else self._experts.act_fn
        out, picks = torch.zeros_like(hidden_states, dtype=torch.float32), top_k_index.flatten()
        counts = picks.bincount(minlength=len(self.ups)).tolist()  # waits for the device
        for up, down, all_pairs in zip(self.ups, self.downs, picks.argsort().split(counts), strict=False):
            for pairs in all_pairs.split(MAX_EXPERT_ROWS) if len(all_pairs) else ():
                rows = pairs // top_k_index.shape[1]
                y = down(activate(up(hidden_states[rows])))
                out.index_add_(0, rows, y.float() * top_k_weights.take(pairs)[:, None])
        return out.to(hidden_states.dtype)


def warm_up_experts(body: nn.Module) -> None:
    """A warm-up of the whole model cannot choose how many rows an expert gets."""
    counts = {size_class(count) for count in range(1, MAX_EXPERT_ROWS + 1)}
    stacks: list[Any] = [stack for m in body.modules() if isinstance(m, PackedExperts) for stack in (m.ups, m.downs)]
    for (first, *_), count in product(stacks, counts):
        first(first.weight.new_zeros(count, first.in_features))


def pack_matrices(
    body: nn.Module, called: Collection[nn.Module], kernels: Kernels, stored: StoredWeights | None, *, experts: bool
) -> None:
    """Replace the linear layers that are `called`, and with `experts` the stacked experts. Routers stay as they are.

    A layer that is never called is unused, or its weight is read directly. Numbered layers, such as experts that were
    not picked, go by their siblings.
    """
    pack, paths = partial(PackedLinear, kernels, stored), dict(body.named_modules())
    used = {re.sub(r"\d+", "", path) for path, module in paths.items() if module in called}
    for path in [path for path in paths if path and re.sub(r"\d+", "", path) in used]:
        module: Any = paths.pop(path)
        is_router = path.endswith((".gate", ".router", ".router.layer"))
        if type(module) is nn.Linear and not is_router and module.weight.dtype == kernels.dtype:
            body.set_submodule(path, pack(module.weight, module.bias))
        elif experts and hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False):
            body.set_submodule(path, PackedExperts(module, pack))
