"""Refuses settings that contradict each other, or that lack another."""

from __future__ import annotations

from typing import TYPE_CHECKING

from radixlm.config.adapters import parse_paths
from radixlm.config.options import flag
from radixlm.errors import StartupError

if TYPE_CHECKING:
    from radixlm.config.args import ServerArgs


def check_combinations(args: ServerArgs) -> None:
    if args.quantization and args.torchao_config:
        raise StartupError("give --quantization or --torchao-config, not both")
    if args.chunked_prefill_size == 0:
        raise StartupError("--chunked-prefill-size must be positive, or -1")
    if args.constrained_json_whitespace_pattern and args.constrained_json_disable_any_whitespace:
        raise StartupError("give --constrained-json-whitespace-pattern or -disable-any-whitespace, not both")
    for name in "chat_template", "tool_call_parser", "reasoning_parser":
        if getattr(args, name) and args.skip_tokenizer_init:
            raise StartupError(f"{flag(name)} needs a tokenizer; remove it or --skip-tokenizer-init")
    if args.enable_double_sparsity != bool(args.ds_channel_config_path):
        raise StartupError(
            "give --enable-double-sparsity and --ds-channel-config-path together; `radixlm calibrate` makes one"
        )
    _check_host_memory(args)
    algorithm, draft = args.speculative_algorithm, args.speculative_draft_model_path
    if draft and algorithm in (None, "NGRAM"):
        raise StartupError("a draft model needs --speculative-algorithm STANDALONE, EAGLE, EAGLE3, NEXTN or DFLASH")
    if not draft and algorithm in ("STANDALONE", "EAGLE3", "DFLASH"):
        raise StartupError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path")
    block_sizes = {args.speculative_dflash_block_size, args.speculative_num_draft_tokens} - {None}
    if algorithm == "DFLASH" and len(block_sizes) > 1:
        raise StartupError("--speculative-dflash-block-size and --speculative-num-draft-tokens differ; give one")
    if args.enable_lora and not (args.lora_paths or (args.max_lora_rank and args.lora_target_modules)):
        raise StartupError("--enable-lora needs --lora-paths, or both --max-lora-rank and --lora-target-modules")
    if sum(path.pinned for path in parse_paths(args.lora_paths).values()) >= args.max_loras_per_batch:
        raise StartupError("pinned adapters must leave one of --max-loras-per-batch free; raise it")


def _check_host_memory(args: ServerArgs) -> None:
    is_split = args.disaggregation_mode != "null"
    if args.tier_flag and args.disable_radix_cache:
        raise StartupError(f"{args.tier_flag} has nothing to keep with --disable-radix-cache; remove one")
    if (args.hicache_storage_backend == "valkey") != bool(args.hicache_storage_url):
        raise StartupError("give --hicache-storage-backend valkey and --hicache-storage-url together")
    if is_split and (args.num_replicas > 1 or args.use_ray):
        raise StartupError(
            "with --disaggregation-mode the router chooses among servers; "
            "remove --dp-size and --use-ray, and start a server for each replica"
        )
    if is_split and not args.disaggregation_host.strip("0.:"):
        raise StartupError("--disaggregation-host must be the one address at which peers reach this server")
