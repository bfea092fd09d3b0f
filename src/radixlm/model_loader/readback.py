"""Implements /get_weights_by_name: rebuilds a checkpoint's tensor from the fused and packed layers that hold it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers.attention import Sinks
from radixlm.layers.linear import Linear
from radixlm.layers.norms import LayerNorm, RMSNorm
from radixlm.layers.weights import View
from radixlm.model_loader.read_log import LoadedLayer
from radixlm.model_loader.reload import WeightUpdater

MAX_VALUES = 1 << 22


def read_back(weights: WeightUpdater, given: str, count: int) -> Tensor:
    """The first `count` rows of the tensor named `given`, as float32 on the host."""
    readers = [(loaded, name) for loaded in weights.layers for name in weights.match(loaded, {given})]
    if not readers:
        if given.endswith("lm_head.weight") and isinstance(table := weights.naming["embedding"][0], str):  # tied
            return read_back(weights, f"{table}.weight", count)
        raise StartupError(f"the model has no tensor {given}; use a name from its checkpoint")
    loaded, name = readers[0]
    shape = loaded.reads.tensors[name].shape
    if torch.Size(shape[1:]).numel() * min(count, shape[0]) > MAX_VALUES:
        raise StartupError(f"a reply holds at most {MAX_VALUES} values; lower truncate_size")
    out = torch.full((min(count, shape[0]), *shape[1:]), torch.nan)
    for loaded, name in readers:
        _fill(out, loaded, name, weights.kernels)
    if out.isnan().any():
        raise StartupError(f"{given} cannot be read back; ask for a norm, or for a matrix outside the experts")
    return out


def _fill(out: Tensor, loaded: LoadedLayer, name: str, kernels: Kernels) -> None:
    layer, is_bias = loaded.layer, name.endswith(".bias")
    if isinstance(layer, RMSNorm | LayerNorm):
        vector = layer.norm.bias if is_bias and layer.norm.bias is not None else layer.norm.weight
        out[:] = vector[: len(out)].cpu() - getattr(layer, "offset", 0.0)
    elif isinstance(layer, Sinks):
        out[:] = layer.scores[: len(out)].cpu()
    elif isinstance(layer, Linear):
        for view, pairs in _pair_rows(layer, loaded, name.rpartition(".")[0]):
            is_turned = view.transposed and not is_bias
            if not (pairs := [pair for pair in pairs if is_turned or pair[0] < len(out)]):
                continue
            theirs, ours = zip(*pairs, strict=True)
            if (values := (kernels.read_bias if is_bias else kernels.read_rows)(layer.matrix, ours)) is not None:
                values = values.float().cpu()
                (out.T if is_turned else out)[list(theirs)] = values[:, : len(out)] if is_turned else values


def _pair_rows(layer: Linear, loaded: LoadedLayer, module: str) -> Iterator[tuple[View, list[tuple[int, int]]]]:
    """For each part of a fused layer that comes from `module`, the pairs (row in the module, row in the layer)."""
    first = 0
    for part, size in zip(loaded.parts, layer.num_outputs, strict=True):
        view = View(part) if isinstance(part, str) else part
        if view.module == module:
            yield view, list(zip(view.rows or range(size), range(first, first + size), strict=True))
        first += size
