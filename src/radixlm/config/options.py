"""Sorts options by name. Each of SGLang's flags is a setting here, is accepted without effect, or is refused."""

import difflib
from collections.abc import Mapping
from typing import Any

from radixlm.config.ignored_flags import IGNORED
from radixlm.config.vllm_flags import explain_vllm_flag
from radixlm.errors import StartupError

_FEATURES = {
    "accepting drafts that the model did not choose": "speculative_accept_threshold_single "
    "speculative_accept_threshold_acc",
    "code in a request (the operator can register --logit-processors)": "enable_custom_logit_processor",
    "a custom weight loader": "custom_weight_loader",
    "another tokenizer implementation": "tokenizer_mode",
}
UNSUPPORTED = {name: feature for feature, names in _FEATURES.items() for name in names.split()}

# Values that leave a feature off, and so are accepted like None and false.
_NEUTRAL: dict[str, Any] = {
    "tokenizer_mode": "auto",
    "torchao_config": "",
    **dict.fromkeys(("tool_call_parser", "reasoning_parser"), "auto"),
    **dict.fromkeys(("speculative_accept_threshold_single", "speculative_accept_threshold_acc"), 1.0),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def snake_case(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_").lower()


def sort_options(options: Mapping[str, Any], field_names: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, under the names that `field_names` maps their spellings to, and the options that have no effect."""
    settings: dict[str, Any] = {}
    ignored: dict[str, Any] = {}
    for spelling, value in options.items():
        name = field_names.get(name := snake_case(spelling), name)
        is_given = value is not None and not _is_neutral(name, value)
        if name in field_names:
            settings |= {name: value} if is_given else {}
        elif name in IGNORED or name == "mamba_ssm_dtype":
            is_number = isinstance(value, str) and value.isdecimal() and len(value) < 20
            ignored |= {name: int(value) if is_number else value} if is_given else {}
        elif name not in UNSUPPORTED:
            similar = difflib.get_close_matches(name, field_names, n=1, cutoff=0.75)
            hint = f"did you mean {flag(similar[0])}?" if similar else "`radixlm serve --help` lists them"
            raise StartupError(explain_vllm_flag(spelling) or f"{spelling!r} is not a setting; {hint}")
        elif is_given and value is not False:
            raise StartupError(f"remove {flag(name)}: {UNSUPPORTED[name]} is not supported yet")
    return settings, ignored


def _is_neutral(name: str, value: Any) -> bool:
    if (neutral := _NEUTRAL.get(name)) is None:
        return False
    try:
        return bool(type(neutral)(value) == neutral)
    except (TypeError, ValueError):
        return False
