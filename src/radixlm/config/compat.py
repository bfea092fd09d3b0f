"""Resolves options into `ServerArgs`. Each of SGLang's flags works, is ignored with a notice, or is refused by name."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from radixlm.config.args import ServerArgs, flag
from radixlm.config.ignored_flags import IGNORED
from radixlm.config.vllm_flags import explain_vllm_flag
from radixlm.errors import StartupError

_FEATURES = {
    "accepting drafts that the model did not choose": "speculative_accept_threshold_single "
    "speculative_accept_threshold_acc",
    "a prefix cache on disk or on other machines": "hicache_storage_backend",
    "a custom logit processor": "enable_custom_logit_processor",
    "exporting traces": "enable_trace",
    "another tokenizer implementation": "tokenizer_mode",
    "sparse attention": "enable_double_sparsity",
}
UNSUPPORTED = {name: feature for feature, names in _FEATURES.items() for name in names.split()}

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

# Values that leave a feature off, and so are accepted like None and false.
_NEUTRAL: dict[str, Any] = {
    "tokenizer_mode": "auto",
    "torchao_config": "",
    **dict.fromkeys(("tool_call_parser", "reasoning_parser"), "auto"),
    **dict.fromkeys(("speculative_accept_threshold_single", "speculative_accept_threshold_acc"), 1.0),
}

_FIELDS = {
    name: setting.name for setting in fields(ServerArgs) for name in (setting.name, *setting.metadata["option"].aliases)
}


def canonical(name: str) -> str:
    """The field name of a setting, given any of its spellings: `--tp`, `tp-size`, `tensor_parallel_size`."""
    name = name.strip().lstrip("-").replace("-", "_").lower()
    return _FIELDS.get(name, name)


def resolve(options: Mapping[str, Any]) -> tuple[ServerArgs, list[str]]:
    """The settings that `options` ask for, and a notice for each option that has no effect here."""
    settings: dict[str, Any] = {}
    notices = []
    for spelling, value in options.items():
        name = canonical(spelling)
        if name in _FIELDS:
            if value is not None and not _is_neutral(name, value):
                settings[name] = value
        elif name in IGNORED:
            notices.append(f"{flag(name)} has no effect in radixlm")
        elif name == "mamba_ssm_dtype":
            if value not in (None, "float32"):
                notices.append(f"{flag(name)} {value} has no effect in radixlm: recurrent states stay in float32")
        elif name not in UNSUPPORTED:
            similar = difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0.75)
            hint = f"did you mean {flag(similar[0])}?" if similar else "`radixlm serve --help` lists them"
            raise StartupError(explain_vllm_flag(spelling) or f"{spelling!r} is not a setting; {hint}")
        elif value is not None and value is not False and not _is_neutral(name, value):
            raise StartupError(f"remove {flag(name)}: {UNSUPPORTED[name]} is not supported yet")
    if settings.get("attention_backend") not in (None, "triton", "torch_native"):
        notices.append(f"--attention-backend {settings.pop('attention_backend')} has no effect in radixlm")
    for name, advice in REFUSED_VARIABLES.items():
        if os.environ.get(name, "").lower() not in ("", "0", "false", "n", "no"):
            raise StartupError(f"unset {name}: {advice}")
    if "model_path" not in settings:
        raise StartupError("name a model: a checkpoint folder or a Hugging Face id (--model-path)")
    args = ServerArgs(**settings)
    if not args.speculative_algorithm:
        unused = (name for name in settings if name.startswith("speculative_"))
        notices += [f"{flag(name)} has no effect without --speculative-algorithm" for name in unused]
    elif (args.speculative_eagle_topk or 1) > 1:
        notices.append("--speculative-eagle-topk has no effect in radixlm, which drafts a chain and not a tree")
    if args.enable_dp_attention and args.dp_size == 1:
        notices.append("--enable-dp-attention has no effect without --dp-size")
    elif args.enable_dp_attention and "load_balance_method" in settings:
        notices.append("--load-balance-method has no effect with --enable-dp-attention")
    if not args.has_host_tier:
        unused = (name for name in ("hicache_ratio", "hicache_size") if getattr(args, name))
        notices += [f"{flag(name)} has no effect without --enable-hierarchical-cache" for name in unused]
    return args, notices


def _is_neutral(name: str, value: Any) -> bool:
    if (neutral := _NEUTRAL.get(name)) is None:
        return False
    try:
        return bool(type(neutral)(value) == neutral)
    except (TypeError, ValueError):
        return False
