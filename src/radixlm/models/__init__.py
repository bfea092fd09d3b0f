"""The model families. Each is a function from a Hugging Face config to shared blocks, and a table of weight names.

Any module here may have `FAMILIES`, which maps architectures to families, and `DIALECTS`, a list of the ways to read
their configs where transformers' will not do. Nothing else lists them.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from radixlm.checkpoint import Checkpoint, open_checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.models.family import Family


@cache
def _import_modules() -> list[ModuleType]:
    return [import_module(module.name) for module in pkgutil.walk_packages(__path__, f"{__name__}.")]


@cache
def list_families() -> dict[str, Family]:
    return {name: family for module in _import_modules() for name, family in getattr(module, "FAMILIES", {}).items()}


def open_model(args: ServerArgs) -> Checkpoint:
    """The checkpoint, with its config read as its family says."""
    dialects = {entry.model_type: entry for module in _import_modules() for entry in getattr(module, "DIALECTS", ())}
    types = {name: family.model_type for name, family in list_families().items()}
    return open_checkpoint(args, dialects | {name: dialects[kind] for name, kind in types.items() if kind in dialects})


def find_family(config: Any) -> Family:
    architecture = (config.architectures or [type(config).__name__.removesuffix("Config") + "ForCausalLM"])[0]
    family = list_families().get(architecture)
    if family is None:
        raise StartupError(f"the architecture {architecture!r} is not supported; docs/models.md lists those that are")
    if family.model_type != config.model_type:
        raise StartupError(f"{architecture} does not go with model_type {config.model_type!r}; fix config.json")
    return family
