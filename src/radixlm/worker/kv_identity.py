"""The settings that shape a KV page's bytes. Two servers exchange pages, or share files, only if these are equal."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.version import __version__
from radixlm.worker.startup import WorkerSetup

INCIDENTAL = ("origin", "_name_or_path", "_commit_hash", "transformers_version")  # in a config, but not of the model


def describe_pages(args: ServerArgs, checkpoint: Checkpoint, setup: WorkerSetup) -> dict[str, str]:
    """By the name under which a difference is reported."""
    config = json.dumps(_remove_incidental(checkpoint.config.to_dict()), default=str)
    pools = setup.worker.host_pools.pools if setup.worker.host_pools else []
    return {
        "radixlm's version": __version__,
        "the model's config": hashlib.sha256(config.encode()).hexdigest()[:32],
        "--device": setup.device.type,
        "--dtype": str(setup.dtype),
        "--quantization": str(args.quantization),
        "--torchao-config": str(args.torchao_config),
        "--model-impl transformers": str(args.model_impl == "transformers"),
        "--page-size": str(setup.worker.sizes.page_size),
        "--kv-cache-dtype": args.kv_cache_dtype,
        "the KV cache's type (see --dtype)": str(setup.worker.runner.kernels.cache_dtype),
        "--enable-double-sparsity or its heavy channels": str(setup.channels_digest),
        "--mm-process-config": args.mm_process_config,
        "--tp-size, --pp-size or --dp-size": str((args.tp_size, args.pp_size, args.attention_dp_size)),
        "the cache's layout": str([[pool.device_pages.shape[1:] for pool in own] for own in pools]),
    }


def digest_settings(args: ServerArgs, checkpoint: Checkpoint, setup: WorkerSetup) -> str:
    """For the disk tier, whose pages may be months old: it also covers the code, and whatever changes rounding."""
    runner, device = setup.worker.runner, setup.device
    settings = (
        describe_pages(args, checkpoint, setup),
        [(group.window, group.is_draft, group.is_recurrent) for group in setup.groups],
        (type(runner.kernels).__name__, args.ep_size, args.moe_dense_tp_size),
        torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        [version(name) for name in ("torch", "transformers", "pillow")],
    )
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _remove_incidental(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _remove_incidental(item) for name, item in value.items() if name not in INCIDENTAL}
