"""Decides what a stored tensor means when no layer has read it.

In a block or module that is in use, such a tensor stands for arithmetic that would be left out, so the checkpoint is
refused unless the tensor is known to be harmless. Other modules, such as blocks that an override cuts off, get a
warning; transformers ignores them too.
"""

import fnmatch
import logging
import re
from collections.abc import Collection, Iterable, Mapping

from radixlm.errors import StartupError
from radixlm.model_loader.weight_files import StoredTensor, WeightFiles
from radixlm.model_loader.weight_names import WeightNames, leave_out

logger = logging.getLogger(__name__)
MAX_NAMED = 5  # tensors in one message

# Buffers that follow from the config, which older releases of transformers and other trainers saved.
BUFFERS = (
    *("*inv_freq", "*.cos_cached", "*.sin_cached", "*.position_ids", "*._extra_state"),
    *("*.masked_bias", "*.attn.bias", "*.attention.bias", "*.causal_mask"),
)
# Scales of activations, which get scales of their own if they are rounded at all, and of the cache: see `fp8_cache`.
ACTIVATION_SCALES = tuple(
    f"*.{of}_{what}"
    for of in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for what in ("scale", "global_scale", "zero_point")
)
CACHE_OFFSETS = ("*.k_proj.k_bias", "*.v_proj.v_bias")  # ModelOpt subtracts these before it rounds, and adds them back


def check_unread(files: WeightFiles, naming: WeightNames) -> None:
    """Check the tensors of `files` that no layer has read. Call it after loading."""
    for pattern, expected in naming.derived.items():
        for name in fnmatch.filter(files.unread, pattern):
            if isinstance((stored := files.tensors[name]).dtype, str) or stored.read().tolist() != list(expected):
                raise StartupError(
                    f"{name} differs from what the config gives, {list(expected)}; check that config.json belongs to "
                    "this checkpoint, or correct it with --json-model-override-args"
                )
    check_unused(naming.find_unexpected(files.unread), files.tensors.keys() - files.unread, files.tensors)


def check_unused(unused: Iterable[str], used: Collection[str], tensors: Mapping[str, StoredTensor]) -> None:
    names = leave_out_harmless(unused, tensors)
    in_use = set(map(_find_owner, used)) if names else set()
    # The output head is in use even when its matrix is the embedding.
    if needed := [name for name in names if (owner := _find_owner(name)) in in_use or owner.endswith("lm_head")]:
        raise StartupError(
            f"the config has no place for {_list_some(needed)}, and without that the model would give other answers; "
            "check that config.json belongs to this checkpoint, or correct it with --json-model-override-args"
        )
    if names:
        logger.warning("The model has no layer for %s, which it leaves out", _list_some(names))


def leave_out_harmless(unused: Iterable[str], tensors: Mapping[str, StoredTensor]) -> list[str]:
    names = sorted(leave_out(unused, (*BUFFERS, *ACTIVATION_SCALES, *CACHE_OFFSETS)))
    return [name for name in names if not _adds_nothing(name, tensors)]


def _adds_nothing(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Some quantizers and converters give every module a bias or a zero point, and leave it at zero."""
    stored = tensors.get(name)
    if stored is None or isinstance(stored.dtype, str) or not name.endswith((".bias", "zero_point")):
        return False
    return not stored.read().float().any()


def _find_owner(tensor: str) -> str:
    """The numbered block that a tensor belongs to, such as `model.layers.3.`, or else its module."""
    block = re.match(r".*?\.\d+\.", tensor)
    return block[0] if block else tensor.rpartition(".")[0] or tensor


def _list_some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more tensors" if len(names) > MAX_NAMED else ""
    return ", ".join(repr(name[:200]) for name in names[:MAX_NAMED]) + more
