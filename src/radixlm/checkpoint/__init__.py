"""Reads a checkpoint's config.json and generation_config.json, and applies --json-model-override-args. No PyTorch."""

import json
import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radixlm import hub
from radixlm.checkpoint import gguf_config
from radixlm.checkpoint.custom_config import CustomConfig, Fields
from radixlm.checkpoint.quantization import MODELOPT_CONFIG, Scheme, find_scheme
from radixlm.checkpoint.remote_code import import_class
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, one_line
from radixlm.gguf_file import open_gguf

ALLOW_LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
SIZE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The settings that a family needs in order to fetch more of the checkpoint's files. They travel in `config.origin`.
ORIGIN_KEYS = ("model_path", "revision", "resolved_revisions", "download_dir", "mm_process_config")
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


@dataclass(frozen=True)
class Checkpoint:
    config: Any  # a transformers config
    text_config: Any  # the language model's part of a composite config; else the same
    context_length: int
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    scheme: Scheme | None = None  # if it is quantized


def open_checkpoint(args: ServerArgs, custom_configs: Mapping[str, CustomConfig] | None = None) -> Checkpoint:
    """`custom_configs` are keyed by model type and, for configs that have none, by architecture."""
    if file := open_gguf(args.model_path, args):
        stored, generation, modelopt = gguf_config.read_config(file), gguf_config.read_generation_config(file), None
    else:
        folder = hub.fetch(args.model_path, ["config.json", "generation_config.json", MODELOPT_CONFIG], args)
        if not (folder / "config.json").is_file():
            raise hub.report_no_config(args.model_path)
        stored = read_json(folder / "config.json")
        generation = read_json(path) if (path := folder / "generation_config.json").is_file() else {}
        modelopt = read_json(path) if (path := folder / MODELOPT_CONFIG).is_file() else None
    config = _parse_config(stored, args, custom_configs or {})
    text = config.get_text_config()
    config.origin = text.origin = {name: getattr(args, name) for name in ORIGIN_KEYS}
    config.dtype = config.dtype or text.dtype

    stops: set[object] = set()
    for ids in (*(getattr(part, "eos_token_id", None) for part in (config, text)), generation.get("eos_token_id")):
        stops.update(ids if isinstance(ids, list) else [ids])
    return Checkpoint(
        config,
        text,
        _choose_context_length(text, args.context_length),
        sorted(i for i in stops if isinstance(i, int) and 0 <= i < getattr(text, "vocab_size", 0)),
        {key: generation[key] for key in SAMPLING_KEYS if isinstance(generation.get(key), int | float)},
        gguf_config.read_scheme(file) if file else find_scheme((config, text), modelopt),
    )


def fetch_files(config: Any, *patterns: str) -> Path:
    """Download more files of the checkpoint that `config` came from, and return its folder."""
    args = ServerArgs(**config.origin)
    return hub.fetch(args.model_path, ["config.json", *patterns], args)  # the hub warns if nothing matches


def read_code(config: Any, name: str) -> str:
    """The text of one of the checkpoint's Python files, or "". Some model variants differ only in their code."""
    path = fetch_files(config, name) / name
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_untag)
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}); repair it or download it again") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object; repair it or download it again")
    return content


def _untag(entry: dict[str, Any]) -> Any:
    """transformers writes the numbers that JSON lacks as {"__float__": "Infinity"}."""
    return float(str(entry["__float__"])) if entry.keys() == {"__float__"} else entry


def _parse_config(stored: Fields, args: ServerArgs, custom_configs: Mapping[str, CustomConfig]) -> Any:
    fields, overrides = _normalize_keys(stored), _normalize_keys(json.loads(args.json_model_override_args))
    text = fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields
    if text is not fields:  # an override is for the text part, unless only the whole has such a field
        inner = {key: value for key, value in overrides.items() if key in text or key not in fields}
        inner = {key: value for key, value in inner.items() if key not in ("architectures", "model_type")}
        inner |= overrides.pop("text_config", None) or {}
        overrides = {key: value for key, value in overrides.items() if key in fields and key not in ROPE_KEYS}
        for key, value in overrides.items():
            fields[key] = fields[key] | value if isinstance(fields[key], dict) and isinstance(value, dict) else value
        overrides = inner
    text |= {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
    for key in {"layer_types", "mlp_layer_types"} - overrides.keys():
        if isinstance(text.get(key), list):
            text[key] = text[key][: text.get("num_hidden_layers")]

    config = _create_config(fields, args, custom_configs)
    if overrides.keys() & ROPE_KEYS:  # apply them after the config class has converted older RoPE keys
        rope = _override_rope(getattr(config.get_text_config(), "rope_parameters", None) or {}, overrides)
        config = _create_config(fields, args, custom_configs, rope)
    return config


def _create_config(
    fields: Fields, args: ServerArgs, custom_configs: Mapping[str, CustomConfig], rope: Fields | None = None
) -> Any:
    from transformers import CONFIG_MAPPING

    fields = deepcopy(fields)
    model_type = fields.pop("model_type", None)
    architectures = fields.get("architectures") or [None]
    if not isinstance(architectures, list):
        raise StartupError("architectures must be a list of names; fix config.json or its overrides")
    custom = custom_configs.get(str(model_type or architectures[0]))
    code = fields["auto_map"].get("AutoConfig") if isinstance(fields.get("auto_map"), dict) else None
    is_known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not (custom or is_known or code):
        raise StartupError(
            f"neither radixlm nor transformers knows the model_type {model_type!r} of the architecture "
            f"{architectures[0]!r}; docs/models.md lists those that are supported, of which some need a "
            "newer transformers"
        )
    try:
        fields = custom.translate(fields) if custom else fields
        text = fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields
        for name in SIZE_KEYS:
            if isinstance(text.get(name), int) and text[name] < 1:
                raise StartupError(f"the model's {name} must be positive; fix config.json or its overrides")
        if rope is not None:
            for key in ROPE_KEYS:
                text.pop(key, None)
            text["rope_parameters"] = rope
        if custom:
            return custom.create_config(fields)
        return (CONFIG_MAPPING[model_type] if is_known else import_class(code, args))(**fields)
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many kinds
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise StartupError(f"the model's config is invalid ({cause}); fix config.json or its overrides") from error


def _normalize_keys(fields: Fields) -> Fields:
    """A copy of a config with the dtype and the RoPE type under the keys that transformers 5 uses."""
    fields = {
        key: _normalize_keys(part) if key == "text_config" and isinstance(part, dict) else part
        for key, part in fields.items()
    }
    if "torch_dtype" in fields:
        fields.setdefault("dtype", fields.pop("torch_dtype"))
    for key in ("rope_parameters", "rope_scaling"):
        if rope := fields.get(key):
            if not isinstance(rope, dict):
                raise StartupError(f"{key} must be a JSON object; fix config.json or its overrides")
            kind = {"rope_type": rope["type"]} if "type" in rope else {}
            fields[key] = kind | {name: value for name, value in rope.items() if name != "type"}
    return fields


def _is_by_layer_type(rope: Fields) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _override_rope(rope: Fields, overrides: Fields) -> Fields:
    """Apply overrides to `rope`. If it has an entry per layer type and they do not, they apply to full attention."""
    changes = {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else {}
    for key in ("rope_parameters", "rope_scaling"):
        if key in overrides:
            changes |= overrides[key] or {"rope_type": "default"}
    if _is_by_layer_type(rope):
        changes = changes if _is_by_layer_type(changes) else {"full_attention": changes}
        if unknown := changes.keys() - rope.keys():
            raise StartupError(f"the model has no RoPE for {min(unknown)}; override it for {' or '.join(rope)}")
        return rope | {
            kind: _override_rope(rope[kind] or {}, _normalize_keys({"rope_parameters": change}))
            for kind, change in changes.items()
        }
    if "rope_type" in changes:  # another scaling keeps nothing of the last
        kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
        rope = {key: rope[key] for key in kept if key in rope}
    return rope | changes


def _choose_context_length(config: Any, wanted: int | None) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    longest = getattr(config, "max_position_embeddings", None) or 2048
    if _is_by_layer_type(rope):  # Gemma 3's maximum already includes its scaling
        rope = rope.get("full_attention") or {}
        rope = rope if "original_max_position_embeddings" in rope else {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        trained = rope.get("original_max_position_embeddings", longest)
        longest = max(longest, int(trained * (rope.get("factor") or 1)))
    longest = getattr(config, "longest_context", None) or longest  # a `CustomConfig` may set this
    if wanted and wanted > longest and os.environ.get(ALLOW_LONGER_CONTEXT, "").lower() not in ("1", "true"):
        raise StartupError(
            f"--context-length {wanted} is more than the model's {longest}; lower it, or set {ALLOW_LONGER_CONTEXT}=1"
        )
    return wanted or longest
