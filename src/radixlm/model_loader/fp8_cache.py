"""Fits an FP8 KV cache to a checkpoint: reads each attention layer's scales, and finds the layers that FP8 would ruin.

FP8 rounds a key in proportion to its size. In some layers a few dimensions of every key are huge, because of a bias
(the first and last layers of Qwen2 and Qwen2.5) or a norm's weight. Their rounding error then outweighs what tells
one key from another, whatever the scale. Those layers keep an unquantized cache.

Every rank reads the whole checkpoint's tensors, before the model is sharded, so all ranks form the same cache groups.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels.operands import CacheScales
from radixlm.kernels.quant_config import CACHE_TYPES
from radixlm.layers import Attention
from radixlm.layers.weights import View, as_view
from radixlm.model_loader.loader import list_layers
from radixlm.model_loader.weight_files import FLOATS, open_weights
from radixlm.model_loader.weight_names import Names, WeightNames, find_spelling

logger = logging.getLogger(__name__)
MAX_KEY_STEP = 4.0  # between neighbouring FP8 values, at the size of a key's bias: E4M3 reaches it at 32, E5M2 at 16
# For the transformers backend, which has no table of names.
USUAL_MODULE = "model.layers.{}.self_attn"
USUAL_PREFIXES = {"model.": ("model.language_model.", "language_model.model.")}


class KeyModules(NamedTuple):
    """An attention layer, and its modules in the checkpoint."""

    layer: Any  # it has `heads` and `cache_scales`
    keys: View
    values: View
    key_norm: str | None


def fit_fp8_cache(model: Any, names: Names | None, args: ServerArgs) -> None:
    """Set each attention layer's `cache_scales` and `Heads.exact_cache`. `names` is None for transformers' layers."""
    if (dtype := CACHE_TYPES.get(args.kv_cache_dtype)) is None or args.load_format == "dummy":
        return
    files, prefixes = open_weights(args), USUAL_PREFIXES if names is None else WeightNames(names).prefixes

    def read(name: str) -> Tensor | None:
        stored = files.tensors.get(find_spelling(name, files, prefixes))
        return stored.read().float() if stored and stored.dtype in FLOATS.values() else None

    def read_scale(view: View, letter: str) -> float:
        owner = view.module.rpartition(".")[0]
        spellings = [f"{module}.{letter}_scale" for module in (owner, view.module, f"{owner}.attn")]
        for name in (*spellings, f"{owner}.kv_scale"):
            if (scales := read(name)) is not None:
                if not 0 < (largest := float(scales.max())) < math.inf:  # there may be one for each head
                    raise StartupError(f"{name} is {largest}, which is no scale; leave out --kv-cache-dtype")
                return largest
        return 1.0

    layers = list(_list_usual(model) if names is None else _list_named(model, names))
    for layer, keys, values, key_norm in layers:
        fixed = read(f"{key_norm}.weight") if key_norm else None
        if fixed is None and (fixed := read(f"{keys.module}.bias")) is not None and keys.rows is not None:
            fixed = fixed[list(keys.rows)]
        if fixed is not None and fixed.abs().max() * torch.finfo(dtype).eps >= MAX_KEY_STEP:
            layer.heads = replace(layer.heads, exact_cache=True)
        elif (scales := CacheScales(read_scale(keys, "k"), read_scale(values, "v"))) != (1, 1):
            layer.cache_scales = scales
    for block in model.blocks:
        if isinstance(reader := getattr(block, "mixer", None), Attention) and reader.source is not None:
            reader.cache_scales = model.blocks[reader.source].mixer.cache_scales
    if count := sum(each.layer.heads.exact_cache for each in layers):
        logger.info(
            "%d of %d attention layers have keys too large for FP8, and keep an unquantized KV cache",
            count,
            len(layers),
        )


def _list_named(model: Any, names: Names) -> Iterator[KeyModules]:
    modules = {path: [as_view(part) for part in parts] for path, _, parts in list_layers(model, names)}
    for (*path, last), views in modules.items():
        if last == "qkv" and len(views) == 3:
            layer = reduce(lambda at, step: at[step] if isinstance(step, int) else getattr(at, step), path, model)
            norm = modules.get((*path, "key_norm"))
            yield KeyModules(layer, views[1], views[2], norm[0].module if norm else None)


def _list_usual(model: Any) -> Iterator[KeyModules]:
    for index, call in enumerate(model.blocks):
        module = USUAL_MODULE.format(index)
        yield KeyModules(call, View(f"{module}.k_proj"), View(f"{module}.v_proj"), f"{module}.k_norm")
