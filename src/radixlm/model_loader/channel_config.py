"""Reads the channel config of double sparsity, and turns it on in a model's attention layers.

The file is SGLang's: a JSON object with, under `model.layers.N.self_attn.TYPE_proj`, each head's channels in order of
importance. `radixlm calibrate` adds an entry "radixlm", which has a version and describes the model.
"""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from radixlm.config import ServerArgs
from radixlm.errors import StartupError, one_line
from radixlm.kernels.operands import Heads
from radixlm.layers import Attention, Decoder
from radixlm.layers.caches import KeysAndValues
from radixlm.layers.double_sparsity import DoubleSparsity
from radixlm.layers.gated_delta_net import GatedAttention

logger = logging.getLogger(__name__)

KEY = "model.layers.{}.self_attn.{}_proj"
ORIGIN, VERSION = "radixlm", 1
ADVICE = "make one for this model with `radixlm calibrate`"


def find_eligible(model: Decoder) -> dict[int, Attention]:
    """The layers that can be sparse: ordinary attention over the whole context, with a KV cache that is not shared."""
    mixers = (getattr(block, "mixer", None) for block in model.blocks)
    inner = (mixer.attention if isinstance(mixer, GatedAttention) else mixer for mixer in mixers)
    layers = {layer: each for layer, each in enumerate(inner) if isinstance(each, Attention)}
    sources = {each.source for each in layers.values()}
    eligible = {
        layer: each
        for layer, each in layers.items()
        if not (each.heads.window or each.heads.alibi or each.heads.two_way or each.sinks)
        and isinstance(each.cache, KeysAndValues)  # which a layer with an indexer of its own lacks
        and layer not in sources
    }
    if not eligible:
        raise StartupError(
            "double sparsity needs ordinary full attention without ALiBi or sinks, in radixlm's own model code, "
            "and this model has no such layer; serve it without --enable-double-sparsity"
        )
    return eligible


def describe_origin(config: Any) -> dict[str, Any]:
    """What tells apart two models whose attention has one shape. A fine-tuned or quantized model keeps it."""
    return {"version": VERSION} | {name: getattr(config, name) for name in ("model_type", "hidden_size", "vocab_size")}


def enable_double_sparsity(model: Decoder, config: Any, args: ServerArgs, context_length: int) -> str:
    """Returns a digest of the heavy channels, which determine the cached labels."""
    layers, path = find_eligible(model), Path(args.ds_channel_config_path or "").expanduser()
    entries = _read(path)
    if (origin := entries.get(ORIGIN, own := describe_origin(config))) != own:
        is_known = isinstance(origin, dict) and origin.get("version") == VERSION
        cause = f"is for another model, {json.dumps(origin)[:200]}" if is_known else "is of another version of radixlm"
        raise StartupError(f"{path} {cause}; {ADVICE}")
    numbers = [int(found[1]) for key in entries if (found := re.match(r"model\.layers\.(\d{1,9})\.", key))]
    if max(numbers, default=0) >= len(model.blocks):
        raise StartupError(f"{path} has {max(numbers) + 1} layers, and the model has {len(model.blocks)}; {ADVICE}")

    top_k, max_dense = (min(n, context_length) for n in (args.ds_heavy_token_num, args.ds_sparse_decode_threshold - 1))
    digest = hashlib.sha256()
    for layer, attention in layers.items():
        if args.ds_heavy_channel_num > attention.heads.dim:
            raise StartupError(f"the model's heads have {attention.heads.dim} channels; lower --ds-heavy-channel-num")
        order = _rank_channels(entries, KEY.format(layer, args.ds_heavy_channel_type), attention.heads, path)
        channels = order[:, : args.ds_heavy_channel_num].int().contiguous()
        attention.sparsity = DoubleSparsity(channels, top_k, max(max_dense, 0))
        digest.update(repr(channels.tolist()).encode())
    logger.info("Double sparsity is on in %d of %d layers, which changes the answers", len(layers), len(model.blocks))
    return digest.hexdigest()[:32]


def _read(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); fix --ds-channel-config-path") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({one_line(error)}); {ADVICE}") from None
    if not isinstance(entries, dict):
        raise StartupError(f"{path} is not a JSON object; {ADVICE}")
    return entries


def _rank_channels(entries: dict[str, Any], key: str, heads: Heads, path: Path) -> Tensor:
    """Each KV head's channels, heaviest first. Where the file has a list for each query head, their ranks are added."""
    if key not in entries:
        raise StartupError(f"{path} lacks {key}; choose another --ds-heavy-channel-type, or {ADVICE}")
    try:
        lists = msgspec.convert(entries[key], list[list[int]])
    except msgspec.ValidationError:
        lists = []
    if len(lists) not in (heads.num_query, heads.num_kv) or any(sorted(each) != [*range(heads.dim)] for each in lists):
        raise StartupError(
            f"{key} in {path} does not order the {heads.dim} channels of each of the model's {heads.num_query} query "
            f"heads or {heads.num_kv} KV heads; {ADVICE}"
        )
    ranks = torch.tensor(lists).argsort(dim=1)
    return ranks.view(heads.num_kv, -1, heads.dim).sum(dim=1).argsort(dim=1, stable=True)
