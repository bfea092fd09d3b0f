"""Opens a GGUF file's tensors as those of a checkpoint. Quantized matrices stay quantized where the kernels allow."""

import math
from functools import partial

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.gguf_file import GgufFile, GgufTensor
from radixlm.kernels.quantized import Quantized
from radixlm.model_loader.gguf_blocks import DECODERS, can_widen, decode, widen
from radixlm.model_loader.gguf_names import Recipe, list_recipes
from radixlm.model_loader.weight_files import FLOATS, StoredTensor, WeightFiles, map_bytes


class GgufWeights(WeightFiles):
    """A `QuantizedSource`. In `tensors`, a quantized matrix reads as floats."""

    def __init__(self, file: GgufFile) -> None:
        super().__init__([])
        self._file, self._recipes = file, list_recipes(file)
        for name, tensor in file.tensors.items():
            if tensor.type not in FLOATS and not can_widen(tensor.type):
                raise file.refuse(f"has {name} in {tensor.type}, which is not supported", "use another type")
        for name, recipe in self._recipes.items():
            dtype, shape = _choose_dtype(recipe), recipe.shape
            shape = (*shape[:-2], shape[-1], shape[-2]) if recipe.is_transposed else shape
            self.tensors[name] = StoredTensor(dtype, shape, partial(_read_floats, recipe, dtype))
        self.unread = set(self.tensors)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._check(name, self.tensors[name].shape if name in self else None, shape)
        return self.tensors[name].read().reshape(shape)

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        recipe = self._recipes.get(name)
        if recipe is None or recipe.is_transposed != transposed or recipe.is_vector or recipe.convert:
            return None
        self._check(name, recipe.shape, shape)
        if len(types := {source.type for source in recipe.sources}) > 1 or types <= FLOATS.keys():
            return None
        blocks = [_map(source).view(math.prod(source.shape[:-1]), -1) for source in recipe.sources]
        matrix = decode(types.pop(), _take_rows(blocks, recipe))
        return matrix.reorder_columns(recipe.column_runs) if matrix and recipe.column_runs is not None else matrix

    def _check(self, name: str, stored: tuple[int, ...] | None, shape: tuple[int, ...]) -> None:
        """GGUF leaves out dimensions of size 1."""
        if stored is None:
            raise self._file.refuse(f"lacks the tensor for {name}")
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            raise StartupError(f"{name} in {self._file.path} is {list(stored)}, and the config needs {list(shape)}")
        self.unread.discard(name)


def _choose_dtype(recipe: Recipe) -> torch.dtype:
    """What no kernel can hold is widened to float16, whose rounding is small beside that of any quantized type."""
    name, *others = types = {source.type for source in recipe.sources}
    if recipe.convert or (others and types & FLOATS.keys()) or (name in DECODERS and not others):
        return torch.float32
    return FLOATS.get(name, torch.float16)


def _map(tensor: GgufTensor) -> Tensor:
    return map_bytes(tensor.path, tensor.offset, tensor.offset + tensor.num_bytes)


def _take_rows(sources: list[Tensor], recipe: Recipe) -> Tensor:
    rows = torch.cat(sources) if len(sources) > 1 else sources[0]
    return rows if recipe.rows is None else rows.index_select(0, recipe.rows)


def _read_floats(recipe: Recipe, dtype: torch.dtype) -> Tensor:
    def read(source: GgufTensor) -> Tensor:
        octets = _map(source).view(math.prod(source.shape[:-1]), -1)
        values = octets.view(FLOATS[source.type]) if source.type in FLOATS else widen(source.type, octets)
        return values.to(dtype).view(-1, 1 if recipe.is_vector else source.shape[-1])

    values = _take_rows([read(source) for source in recipe.sources], recipe)
    if (runs := recipe.column_runs) is not None:
        values = values.unflatten(1, (len(runs), -1))[:, runs]
    values = values.reshape(recipe.shape)
    values = recipe.convert(values) if recipe.convert else values
    return values.mT if recipe.is_transposed else values
