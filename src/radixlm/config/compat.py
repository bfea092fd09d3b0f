"""Resolves options into `ServerArgs`, with a notice for each one that has no effect, and checks the environment."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from radixlm.config.args import FIELD_NAMES, ServerArgs
from radixlm.config.kv_events import KVEventsConfig
from radixlm.config.options import flag, snake_case, sort_options
from radixlm.errors import StartupError

# SGLang's environment variables that would change results.
REFUSED_VARIABLES = {
    **dict.fromkeys(
        ("SGLANG_RETURN_ORIGINAL_LOGPROB", "RETURN_ORIGINAL_LOGPROB"),
        "output logprobs that leave out the temperature are not supported yet",
    ),
    **dict.fromkeys(("SGLANG_IMAGE_MAX_PIXELS", "SGLANG_RESIZE_RESAMPLE"), "use --mm-process-config instead"),
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE": "use --enable-deterministic-inference instead",
    "SGLANG_TOOL_STRICT_LEVEL": 'set "strict": true on each tool instead',
    "SGLANG_EMBEDDINGS_SPARSE_HEAD": "sparse embeddings are not supported yet",
}


def canonical(name: str) -> str:
    """The field name of a setting, given any of its spellings: `--tp`, `tp-size`, `tensor_parallel_size`."""
    return FIELD_NAMES.get(name := snake_case(name), name)


def resolve(options: Mapping[str, Any]) -> tuple[ServerArgs, list[str]]:
    """The settings that `options` ask for, and a notice for each option that has no effect here."""
    if "models" in options:
        raise StartupError("only `radixlm serve` and `radixlm warmup` take a list of `models`; name one model")
    settings, ignored = sort_options(options, FIELD_NAMES)
    notices = [f"{flag(name)} has no effect in radixlm" for name in ignored if name != "mamba_ssm_dtype"]
    if (dtype := ignored.get("mamba_ssm_dtype", "float32")) != "float32":
        notices.append(f"--mamba-ssm-dtype {dtype} has no effect in radixlm: recurrent states stay in float32")
    if settings.get("attention_backend") not in (None, "triton", "torch_native"):
        notices.append(f"--attention-backend {settings.pop('attention_backend')} has no effect in radixlm")
    for name, advice in REFUSED_VARIABLES.items():
        if os.environ.get(name, "").lower() not in ("", "0", "false", "n", "no"):
            raise StartupError(f"unset {name}: {advice}")
    args = ServerArgs(**settings, **ignored)
    changed = [field.name for field in fields(args) if getattr(args, field.name) != field.default]
    if not args.speculative_algorithm:
        unused = (name for name in changed if name.startswith("speculative_"))
        notices += [f"{flag(name)} has no effect without --speculative-algorithm" for name in unused]
    else:
        notices += _list_speculation_notices(args)
    if args.enable_dp_attention and args.dp_size == 1:
        notices.append("--enable-dp-attention has no effect without --dp-size")
    elif args.enable_dp_attention and "load_balance_method" in changed:
        notices.append("--load-balance-method has no effect with --enable-dp-attention")
    if not args.has_host_tier:
        unused = (name for name in ("hicache_ratio", "hicache_size") if getattr(args, name))
        notices += [f"{flag(name)} has no effect without --enable-hierarchical-cache" for name in unused]
    if args.hicache_storage_backend != "file":
        unused = (name for name in ("hicache_storage_dir", "hicache_storage_size") if name in changed)
        notices += [f"{flag(name)} has no effect without --hicache-storage-backend file" for name in unused]
    if not args.enable_double_sparsity:
        unused = (name for name in changed if name.startswith("ds_"))
        notices += [f"{flag(name)} has no effect without --enable-double-sparsity" for name in unused]
    if args.kv_events_config and not KVEventsConfig.parse(args.kv_events_config):
        notices.append('--kv-events-config publishes nothing, since it lacks "publisher": "zmq" or is switched off')
    return args, notices


def _list_speculation_notices(args: ServerArgs) -> Iterator[str]:
    is_dflash = args.speculative_algorithm == "DFLASH"
    if (args.speculative_eagle_topk or 1) > 1:
        yield "--speculative-eagle-topk has no effect in radixlm, which drafts a chain and not a tree"
    if is_dflash and (args.speculative_num_steps or 1) > 1:
        yield "--speculative-num-steps has no effect with DFLASH; use --speculative-dflash-block-size"
    if args.speculative_dflash_block_size and not is_dflash:
        yield "--speculative-dflash-block-size has no effect without --speculative-algorithm DFLASH"
