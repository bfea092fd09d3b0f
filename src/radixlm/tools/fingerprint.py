"""A digest of everything besides the request that decides a model's answer: its files and its settings."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path

from radixlm.config import ServerArgs
from radixlm.config.adapters import parse_paths
from radixlm.errors import StartupError
from radixlm.gguf_file import list_splits
from radixlm.hub import split_tag

# Settings that change only speed, memory or rounding. Every other counts, including any that is added later.
NEUTRAL_SETTINGS = (
    *("*_size", "*_timeout", "*_interval", "*_ratio", "*_mb", "*_gb", "*_key", "*cuda_graph*", "*schedul*", "*_cache"),
    *("max_*", "speculative_*", "disaggregation_*", "dist_*", "log_*", "ssl_*", "disable_*", "*revision"),
    *("device", "base_gpu_id", "nnodes", "use_ray", "load_balance_method", "enable_dp_attention", "attention_backend"),
    *("mem_fraction_static", "enable_mixed_chunk", "enable_metrics", "download_dir", "host", "port"),
    *("network_is_trusted", "allowed_origins", "allowed_hosts", "file_storage_path", "gpu_id_step", "ignored_flags"),
)
MODEL_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".json", ".jinja", ".model", ".tiktoken", ".txt", ".py")
MODEL_PATTERNS = ("*", "[0-9]_*/*", "additional_chat_templates/*")  # the second are sentence-transformers' modules
TRAINER_FILES = ("optimizer", "scheduler", "trainer_state", "training_args")  # beginnings of names


def fingerprint(args: ServerArgs, ignored: Iterable[str] = ()) -> str:
    """A folder counts by its files' contents, except the `ignored` files. A hub id counts by its pinned commit."""
    settings = {
        each.name: value
        for each in fields(args)
        if (value := getattr(args, each.name)) != each.default
        and not any(fnmatchcase(each.name, pattern) for pattern in NEUTRAL_SETTINGS)
    }
    commits = json.loads(args.resolved_revisions)
    adapters = [path.lora_path for path in parse_paths(args.lora_paths).values()]
    names = [split_tag(name)[0] for name in (args.model_path, args.tokenizer_path, *adapters) if name]
    pinned = sorted({commit for key, commit in commits.items() if key.partition("@")[0] in names})
    settings |= {"model_path": args.model_path.rstrip("/"), "resolved_revisions": pinned or args.revision}
    skipped = {Path(name).expanduser().resolve() for name in ignored}
    paths = [path for name in names for path in _list_files(name) if path.resolve() not in skipped]
    for given in args.chat_template, args.ds_channel_config_path:
        if given and os.path.isfile(file := os.path.expanduser(given)):
            paths.append(Path(file))
    with ThreadPoolExecutor() as threads:
        files = list(threads.map(_hash_file, paths))
    return hashlib.sha256(json.dumps([settings, files], sort_keys=True).encode()).hexdigest()


def _list_files(name: str) -> list[Path]:
    """Empty for a hub id."""
    if os.path.isfile(folder := os.path.expanduser(name)):
        return list_splits(Path(folder))
    if not os.path.isdir(folder):
        return []
    paths = (path for pattern in MODEL_PATTERNS for path in Path(folder).glob(pattern) if path.is_file())
    return sorted(path for path in paths if path.suffix in MODEL_SUFFIXES and not path.name.startswith(TRAINER_FILES))


def _hash_file(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            return path.name, hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check its permissions") from None
