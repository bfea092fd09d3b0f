"""The model families. Each is a function from a Hugging Face config to shared blocks, and a table of weight names."""

from __future__ import annotations

from typing import Any

from radixlm.errors import StartupError
from radixlm.models import gemma2, llama, qwen
from radixlm.models.family import Family

FAMILIES = {
    "LlamaForCausalLM": Family(llama.llama, llama.NAMES),
    "MistralForCausalLM": Family(llama.mistral, llama.NAMES),
    "Qwen2ForCausalLM": Family(qwen.qwen2, qwen.NAMES),
    "Qwen3ForCausalLM": Family(qwen.qwen3, qwen.NAMES),
    "Gemma2ForCausalLM": Family(gemma2.gemma2, gemma2.NAMES),
}


def find_family(config: Any) -> Family:
    architecture = (config.architectures or [type(config).__name__.removesuffix("Config") + "ForCausalLM"])[0]
    if architecture not in FAMILIES:
        raise StartupError(f"the architecture {architecture!r} is not supported; use one of {', '.join(FAMILIES)}")
    if not architecture.lower().startswith(f"{config.model_type}for"):
        raise StartupError(f"{architecture} does not go with model_type {config.model_type!r}; fix config.json")
    return FAMILIES[architecture]
