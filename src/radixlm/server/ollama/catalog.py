"""Describes models as /api/tags, /api/ps and /api/show do."""

import hashlib
import math
import time
from datetime import UTC, datetime
from typing import Any

from radixlm.server.served_models import ServedModel

STARTED_AT = datetime.now(UTC)
NEVER_SECONDS = 200 * 365 * 86400  # Ollama too gives a date centuries away for a model that stays loaded


def describe_listed(model: ServedModel) -> dict[str, Any]:
    """Its size and family are known once it has been loaded."""
    ready, args = model.facts and model.facts.ready, model.args
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": STARTED_AT,
        "size": ready.memory_bytes["weight"] if ready else 0,
        "digest": hashlib.sha256(f"{model.name}\0{args.model_path}".encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf" if "gguf" in args.model_path.lower() else "safetensors",
            "family": ready.model_type if ready else "",
            "families": [ready.model_type] if ready else [],
            "parameter_size": "",
            "quantization_level": args.quantization or "",
        },
    }


def describe_loaded(model: ServedModel) -> dict[str, Any]:
    ready = model.require_frontend().ready
    expires_at = model.expires_at if model.expires_at < math.inf else time.time() + NEVER_SECONDS
    return describe_listed(model) | {
        "size": model.num_bytes,
        "size_vram": 0 if ready.chosen["device"] == "cpu" else model.num_bytes,
        "expires_at": datetime.fromtimestamp(expires_at, UTC),
        "context_length": ready.max_length,
    }


def describe_in_full(model: ServedModel) -> dict[str, Any]:
    facts = model.facts
    assert facts
    ready, listed = facts.ready, describe_listed(model)
    generates = not (ready.pooling or ready.speech)
    capabilities = {
        "completion": generates,
        "tools": generates and bool(facts.template),  # a model whose template has no tools is taught a format
        "thinking": generates and facts.can_reason,
        "insert": generates and facts.can_infill,
        "vision": "image" in ready.markers,
        "embedding": bool(ready.pooling and not ready.pooling.labels),
    }
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{name} {value}" for name, value in ready.sampling_defaults.items()),
        "template": facts.template,
        "details": listed["details"],
        "modified_at": listed["modified_at"],
        "model_info": {
            "general.architecture": ready.model_type,
            f"{ready.model_type}.context_length": ready.max_length,
            f"{ready.model_type}.embedding_length": ready.pooling.size if ready.pooling else ready.hidden_size,
            f"{ready.model_type}.vocab_size": ready.vocab_size,
        },
        "capabilities": [name for name, is_able in capabilities.items() if is_able],
    }
