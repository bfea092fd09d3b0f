"""Updates a loaded model's weights in place, because CUDA graphs and recorded CPU programs hold their addresses.

To update a layer, a temporary copy of it is loaded from the new tensors and copied over the old. A tensor that the
update leaves out is loaded as NaN. However the layer shards, fuses or packs its weights, the NaNs then mark exactly the
old values to keep. That cannot work for a quantized layer, so its tensors are held until all of them have arrived.
"""

import copy
import hashlib
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from radixlm.checkpoint.quantization import Scheme
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Matrix, MixedMatrix
from radixlm.kernels.quantized import Quantized
from radixlm.layers import Decoder
from radixlm.layers.moe import HashTable
from radixlm.layers.weights import FrozenModule, read_quantized
from radixlm.model_loader.loader import open_source
from radixlm.model_loader.read_log import LoadedLayer, ReadLog, describe
from radixlm.model_loader.tied_embeddings import find_matrix, find_other_head, sum_rows
from radixlm.model_loader.unused_weights import BUFFERS, check_unread, check_unused, leave_out_harmless
from radixlm.model_loader.weight_files import FLOATS, INTEGERS, StoredTensor, WeightFiles
from radixlm.model_loader.weight_names import Names, WeightNames, find_spelling, leave_out

SLICE_VALUES = 1 << 24  # merged at once
Tensors = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class LayerUpdate:
    """The part of a checked update that belongs to one layer. It is a `WeightSource` for reloading that layer."""

    loaded: LoadedLayer
    tensors: Tensors  # by the names that the layer asks for
    device: torch.device
    is_held: bool = False  # it is part of a quantized layer, and waits for the rest

    @property
    def missing(self) -> list[str]:
        return [name for name in self.loaded.reads.tensors if name not in self.tensors]

    def __contains__(self, name: str) -> bool:
        return name in self.loaded.reads.present

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        loaded_shape, dtype, _ = self.loaded.reads.tensors[name]  # the dtype may have decided how the layer is packed
        assert isinstance(dtype, torch.dtype)
        if shape != loaded_shape:  # a layer may try several layouts
            raise StartupError(f"{name} has the shape {list(loaded_shape)}, not {list(shape)}")
        if name in self.tensors:
            return self.tensors[name].read().to(self.device, dtype)
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        is_quantized = isinstance(self.loaded.reads.tensors[name].dtype, str)
        return cast(Quantized, self.tensors[name].read()) if is_quantized else None


class WeightUpdater:
    def __init__(
        self, model: Decoder, layers: list[LoadedLayer], names: Names, kernels: Kernels, scheme: Scheme | None
    ) -> None:
        self.layers, self.naming, self.kernels = layers, WeightNames(names), kernels
        self._model, self._scheme = model, scheme
        self._held: dict[object, dict[str, StoredTensor]] = {}  # by layer
        self._embedding_sums: Tensor | None = None  # of a tied embedding, as the last update gave it

    def unpack(self, checkpoint: WeightFiles, scheme: Scheme) -> Tensors:
        """A quantized checkpoint's tensors, under the names that the layers use and in the form that they read."""
        tensors = self._unpack(checkpoint, scheme, is_whole=True)
        self._check_tie(checkpoint.tensors)
        check_unread(checkpoint, self.naming)
        return tensors

    def unpack_some(self, given: Tensors) -> Tensors:
        """The same for a trainer's tensors, if the model's checkpoint is quantized. `check` judges the rest."""
        if self._scheme is None:
            return given
        files = WeightFiles([])
        files.tensors, files.unread = dict(given), set(given)
        tensors = self._unpack(files, self._scheme, is_whole=False)
        return {name: given[name] for name in leave_out_harmless(files.unread, given)} | tensors

    def _unpack(self, checkpoint: WeightFiles, scheme: Scheme, *, is_whole: bool) -> dict[str, StoredTensor]:
        source, tensors = open_source(checkpoint, self.naming, scheme, self.kernels.device), {}
        for loaded in self.layers:
            for name, (shape, dtype, transposed) in loaded.reads.tensors.items():
                if not (is_whole or name in source):
                    continue
                read: Any = partial(source.read, name, shape)
                if isinstance(dtype, str):
                    read = partial(read_quantized, source, name, shape, transposed)
                found = read()
                if isinstance(found, Quantized) and not found.has_finite_scales():
                    raise StartupError(f"{name} has scales that are NaN or infinite; quantize it again")
                kind = describe(found) if isinstance(found, Quantized) else getattr(found, "dtype", "not quantized")
                tensors[name] = StoredTensor(kind, shape, read)
        return tensors

    def check(self, tensors: Tensors, *, is_checkpoint: bool, may_hold: bool = False) -> list[LayerUpdate]:
        """Raises unless all of the update can be applied. It changes nothing, and may run on any thread."""
        patches = []
        used: set[str] = set()
        for loaded in self.layers:
            spelled = self.match(loaded, tensors)
            patch = LayerUpdate(loaded, {name: tensors[given] for name, given in spelled.items()}, self.kernels.device)
            used.update(spelled.values())
            if is_checkpoint and patch.missing:
                raise StartupError(f"the checkpoint lacks the tensor {patch.missing[0]}; give a whole one")
            if patch.tensors:
                patches.append(patch)
        unexpected = self.naming.find_unexpected(tensors.keys() - used)
        if is_checkpoint:
            check_unused(unexpected, used, tensors)
        elif unexpected := leave_out(unexpected, BUFFERS):
            raise StartupError(f"the model has no tensor {unexpected[0][:200]}; use the names in its checkpoint")
        for patch in patches:
            self._check_patch(patch)
        self._check_tie(tensors)
        return [self._join(patch, may_hold) for patch in patches if not isinstance(patch.loaded.layer, FrozenModule)]

    def find_known(self, given: Collection[str]) -> set[str]:
        """Those names that belong to the model on any rank. A packed matrix gets the name that it has as floats."""
        names = {name.removesuffix("_packed").replace(".qweight", ".weight") for name in given}
        used = {spelling for loaded in self.layers for spelling in self.match(loaded, names).values()}
        return names.difference(self.naming.find_unexpected(names - used))

    def match(self, loaded: LoadedLayer, given: Container[str]) -> dict[str, str]:
        """Map each of a layer's tensors that is in `given` to the name that it has there."""
        spellings = {name: find_spelling(name, given, self.naming.prefixes) for name in loaded.reads.tensors}
        return {name: spelling for name, spelling in spellings.items() if spelling in given}

    def apply(self, patch: LayerUpdate) -> None:
        """Overwrite one layer's weights. Call it between steps, on the thread that runs the model."""
        layer, is_partial = patch.loaded.layer, bool(patch.missing)
        if patch.is_held:
            held = self._held.setdefault(layer, {})
            held |= {name: _copy(given) for name, given in patch.tensors.items() if given is not held.get(name)}
            return
        fresh = copy.copy(layer)
        fresh.load(self.kernels, patch, patch.loaded.parts)
        for old, new in zip(self._list_values(layer), self._list_values(fresh), strict=True):
            assert old.shape == new.shape and old.dtype == new.dtype
            step = max(SLICE_VALUES * len(old) // max(old.numel(), 1), 1)
            for target, values in zip(old.split(step), new.split(step), strict=True):
                target.copy_(target.where(values.isnan(), values) if is_partial else values)
        self._held.pop(layer, None)
        vars(self._model).pop("_scaled_norm", None)  # `Decoder` derives it again
        if layer is self._model.embedding and self._model.head is None and not patch.loaded.reads.is_quantized:
            (given,) = patch.tensors.values()
            self._embedding_sums = sum_rows(given.read())

    def list_tensors(self) -> list[Tensor]:
        """Every weight tensor of the model, except those of a vision tower."""
        return [tensor for loaded in self.layers for tensor in self._list_values(loaded.layer)]

    def erase(self) -> set[str]:
        """Overwrite those with zeros. Returns their names."""
        self._held.clear()
        layers = [each for each in self.layers if each.reads.tensors and not isinstance(each.layer, FrozenModule)]
        for loaded in layers:
            for tensor in self._list_values(loaded.layer):
                tensor.zero_()
        return {name for loaded in layers for name in loaded.reads.tensors}

    def hash_layers(self) -> list[bytes]:
        """A SHA-256 for each of `layers`, as it lies in memory."""
        digests = [hashlib.sha256() for _ in self.layers]
        for digest, loaded in zip(digests, self.layers, strict=True):
            for tensor in self._list_values(loaded.layer):
                digest.update(tensor.flatten().contiguous().view(torch.uint8).cpu().numpy().data)
        return [digest.digest() for digest in digests]

    def _join(self, patch: LayerUpdate, may_hold: bool) -> LayerUpdate:
        """Add the layer's held tensors, and decide whether the result can be applied now."""
        layer = patch.loaded.layer
        joined = replace(patch, tensors={**self._held.get(layer, {}), **patch.tensors})
        if not joined.missing or (not patch.loaded.reads.is_quantized and all(map(self._has_floats, _walk(layer)))):
            return joined
        if not may_hold:
            raise StartupError(
                f"{next(iter(patch.tensors))} is quantized together with {joined.missing[0]}; "
                "send them in one update, or pause generation first"
            )
        return replace(joined, is_held=True)

    def _check_tie(self, tensors: Tensors) -> None:
        """A tied model has no separate head, so an update may contain one only as a copy of the embedding."""
        if self._model.head is not None or (name := find_other_head(self.naming, tensors)) is None:
            return
        head, sums = tensors[name], self._embedding_sums
        shape = (*self._model.embedding.num_outputs, self._model.embedding.num_inputs)
        is_alone = find_matrix(self.naming, "embedding", tensors) is None  # a trainer sends its tensors in buckets
        can_compare = head.shape == shape and head.dtype in FLOATS.values()
        if not (is_alone and can_compare and sums is not None and torch.equal(sum_rows(head.read()), sums)):
            raise StartupError(
                f"the model's head is tied to its embedding, and {name} is not a copy of the embedding in this update "
                "or the last; leave it out or, if the two differ, restart with a checkpoint that has both"
            )

    def _check_patch(self, patch: LayerUpdate) -> None:
        layer, reads = patch.loaded.layer, patch.loaded.reads
        for name, given in patch.tensors.items():
            self._check_tensor(name, given, reads)
        if isinstance(layer, HashTable):
            layer.read(patch, *patch.tensors)
        if isinstance(layer, FrozenModule):
            for name, held in zip(reads.tensors, layer.list_stored(), strict=True):
                if name in patch.tensors and not torch.equal(patch.read(name, held.shape).to(held), held):
                    raise StartupError(f"{name} has changed, and a vision tower cannot be updated; freeze it")

    def _check_tensor(self, name: str, given: StoredTensor, reads: ReadLog) -> None:
        shape, dtype, _ = reads.tensors[name]
        if isinstance(dtype, str):
            if given.dtype != dtype:
                raise StartupError(f"{name} is held quantized; send it and its scales, quantized alike")
            return
        dtypes, kind = (INTEGERS, "integers") if dtype in INTEGERS else ((*FLOATS.values(), torch.float64), "floats")
        if given.shape != shape or given.dtype not in dtypes:
            raise StartupError(
                f"{name} is {given.dtype} {list(given.shape)}, but the model needs {kind} of shape {list(shape)}"
            )
        if dtype in INTEGERS:
            return
        limit = min(torch.finfo(dtype).max, torch.finfo(self.kernels.dtype).max)
        if not all(abs(float(extreme)) <= limit for extreme in given.read().aminmax()):
            raise StartupError(f"{name} has values that are NaN, infinite or too large; check the training run")

    def _has_floats(self, item: Tensor | Matrix) -> bool:
        return isinstance(item, Tensor) or self.kernels.view_floats(item) is not None

    def _list_values(self, layer: object) -> Iterator[Tensor]:
        for item in _walk(layer):
            if isinstance(item, Tensor):
                yield item
                continue
            floats = self.kernels.view_floats(item)
            for tensor in _walk(list(vars(item).values())):
                assert isinstance(tensor, Tensor)
                yield floats if floats is not None and tensor is item.weight else tensor


def _copy(stored: StoredTensor) -> StoredTensor:
    """The sender may reuse its memory, and an uploaded file is deleted."""
    value: Any = stored.read()
    if isinstance(value, Quantized):
        parts: dict[str, Any] = {name: part.clone() for name, part in vars(value).items() if isinstance(part, Tensor)}
        value = replace(value, **parts)
    else:
        value = value.to("cpu", copy=True)
    return stored._replace(read=lambda: value)


def _walk(value: object) -> Iterator[Tensor | Matrix]:
    if isinstance(value, MixedMatrix):
        yield from value.pieces
    elif isinstance(value, Tensor | Matrix):
        yield value
    elif isinstance(value, list | tuple) or (is_dataclass(value) and not isinstance(value, FrozenModule)):
        for item in value if isinstance(value, list | tuple) else vars(value).values():
            yield from _walk(item)
