"""The model families. Each is a function from a Hugging Face config to shared blocks, and a table of weight names.

Any module here may have `FAMILIES`, which maps architectures to families. Nothing else lists them.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from radixlm.errors import StartupError
from radixlm.models.family import Family


@cache
def list_families() -> dict[str, Family]:
    modules = (import_module(module.name) for module in pkgutil.walk_packages(__path__, f"{__name__}."))
    return {name: family for module in modules for name, family in getattr(module, "FAMILIES", {}).items()}


def find_family(config: Any) -> Family:
    architecture = (config.architectures or [type(config).__name__.removesuffix("Config") + "ForCausalLM"])[0]
    family = list_families().get(architecture)
    if family is None:
        raise StartupError(f"the architecture {architecture!r} is not supported; docs/models.md lists those that are")
    if family.model_type != config.model_type:
        raise StartupError(f"{architecture} does not go with model_type {config.model_type!r}; fix config.json")
    return family
