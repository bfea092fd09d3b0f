"""What a checkpoint says about itself: its config in transformers' current spelling, its context and its stops."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radixlm import hub
from radixlm.config import ServerArgs
from radixlm.errors import StartupError

ALLOW_LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
SIZE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Checkpoint:
    config: Any  # a transformers config
    context_length: int
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]


def open_checkpoint(args: ServerArgs) -> Checkpoint:
    folder = hub.fetch(args.model_path, ["config.json", "generation_config.json"], args)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{args.model_path!r} has no config.json; give a checkpoint in the Hugging Face format")
    config = _parse_config(read_json(folder / "config.json"), json.loads(args.json_model_override_args))
    generation = read_json(path) if (path := folder / "generation_config.json").is_file() else {}

    stops: set[object] = set()
    for ids in (getattr(config, "eos_token_id", None), generation.get("eos_token_id")):
        stops.update(ids if isinstance(ids, list) else [ids])
    return Checkpoint(
        config,
        _choose_context_length(config, args.context_length),
        sorted(i for i in stops if isinstance(i, int) and 0 <= i < getattr(config, "vocab_size", 0)),
        {key: generation[key] for key in SAMPLING_KEYS if isinstance(generation.get(key), int | float)},
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}); repair it or download it again") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object; repair it or download it again")
    return content


def _parse_config(stored: dict[str, Any], overrides: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    fields = _respell(stored)
    overrides = _respell(overrides)
    rope = fields.get("rope_parameters", {})
    if "rope_type" in overrides.get("rope_parameters", {}):  # another scaling keeps nothing but the base
        rope = {key: rope[key] for key in rope.keys() & {"rope_theta"}}
    fields |= overrides
    if rope := rope | overrides.get("rope_parameters", {}):
        fields["rope_parameters"] = {"rope_type": "default"} | rope
    if isinstance(fields.get("layer_types"), list) and "layer_types" not in overrides:
        fields["layer_types"] = fields["layer_types"][: fields.get("num_hidden_layers")]

    model_type = fields.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise StartupError(f"config.json has the unknown model_type {model_type!r}; see docs/models.md for the list")
    if fields.get("quantization_config"):
        raise StartupError("quantized checkpoints are not supported; use the model's 16-bit or 32-bit checkpoint")
    for name in SIZE_KEYS:
        if isinstance(fields.get(name), int) and fields[name] < 1:
            raise StartupError(f"the model's {name} must be positive; fix config.json or its overrides")
    try:
        return CONFIG_MAPPING[model_type](**fields)
    except Exception as error:  # transformers' validators raise many kinds
        cause = " ".join(str(error).split())
        raise StartupError(f"the model's config is invalid ({cause}); fix config.json or its overrides") from error


def _respell(fields: dict[str, Any]) -> dict[str, Any]:
    """`fields` in the spelling of transformers 5, so that overrides in either spelling meet the same keys."""
    fields = dict(fields)
    if "torch_dtype" in fields:
        fields.setdefault("dtype", fields.pop("torch_dtype"))
    rope = {"rope_theta": fields.pop("rope_theta")} if "rope_theta" in fields else {}
    for key in ("rope_parameters", "rope_scaling"):
        if key in fields:
            given = fields.pop(key) or {"rope_type": "default"}
            if not isinstance(given, dict):
                raise StartupError(f"{key} must be a JSON object; fix config.json or its overrides")
            rope |= {"rope_type" if name == "type" else name: value for name, value in given.items()}
    return fields | {"rope_parameters": rope} if rope else fields


def _choose_context_length(config: Any, wanted: int | None) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    longest = getattr(config, "max_position_embeddings", 2048)
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        trained = rope.get("original_max_position_embeddings", longest)
        longest = max(longest, int(trained * (rope.get("factor") or 1)))
    if wanted and wanted > longest and os.environ.get(ALLOW_LONGER_CONTEXT, "").lower() not in ("1", "true"):
        raise StartupError(
            f"--context-length {wanted} is more than the model's {longest}; lower it, or set {ALLOW_LONGER_CONTEXT}=1"
        )
    return wanted or longest
