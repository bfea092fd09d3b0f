"""Finds the model family for a checkpoint's architecture, or falls back to the transformers backend.

Families register themselves. Any module of `models` may define `FAMILIES`, a map from architecture names to families,
and `CUSTOM_CONFIGS`, a list of the configs that transformers cannot read. No other file lists them.
"""

import logging
import pkgutil
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from radixlm import models
from radixlm.checkpoint import Checkpoint, open_checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.layers import Decoder
from radixlm.model_loader.tied_embeddings import use_stored_head
from radixlm.model_loader.weight_files import open_weights
from radixlm.models.family import Family, find_two_way_option
from radixlm.models.transformers_backend import TransformersDecoder

logger = logging.getLogger(__name__)


@cache
def _import_modules() -> list[ModuleType]:
    return [import_module(module.name) for module in pkgutil.walk_packages(models.__path__, "radixlm.models.")]


@cache
def list_families() -> dict[str, Family]:
    return {name: family for module in _import_modules() for name, family in getattr(module, "FAMILIES", {}).items()}


def open_model(args: ServerArgs) -> Checkpoint:
    """Read the checkpoint's config, through its family's `CustomConfig` if it has one."""
    if args.model_impl == "transformers":
        return open_checkpoint(args)
    custom = {
        entry.model_type: entry for module in _import_modules() for entry in getattr(module, "CUSTOM_CONFIGS", ())
    }
    types = {name: family.model_type for name, family in list_families().items()}
    return open_checkpoint(args, custom | {name: custom[kind] for name, kind in types.items() if kind in custom})


def choose_family(args: ServerArgs, checkpoint: Checkpoint) -> Family:
    """The family that generates with this checkpoint: one of ours, or the transformers backend."""
    if option := find_two_way_option(checkpoint.text_config):
        raise StartupError(
            f"the config's {option} asks for attention in both directions, with which a model cannot generate; "
            "add --is-embedding, or change that field with --json-model-override-args"
        )
    architecture = _find_architecture(checkpoint.config)
    if args.model_impl == "sglang" or (args.model_impl == "auto" and architecture in list_families()):
        family = find_family(checkpoint.config)
        return family if args.load_format == "dummy" else family._replace(build=partial(_build_as_stored, family, args))
    if args.model_impl == "auto":
        logger.warning("radixlm has no family for %r; trying transformers' layers, which are slower", architecture)
    build = partial(TransformersDecoder, args=args, context_length=checkpoint.context_length)
    return Family(checkpoint.config.model_type, build, {})


def find_family(config: Any) -> Family:
    architecture = _find_architecture(config)
    family = list_families().get(architecture)
    if family is None:
        raise StartupError(f"the architecture {architecture!r} is not supported; docs/models.md lists those that are")
    if family.model_type != config.model_type:
        raise StartupError(f"{architecture} does not go with model_type {config.model_type!r}; fix config.json")
    family.check_layers(config.get_text_config())
    return family


def _build_as_stored(family: Family, args: ServerArgs, config: Any) -> Decoder:
    model = family.build(config)
    if model.head is None:  # only then are the weights needed this early
        use_stored_head(model, family.find_names(config), open_weights(args).tensors)
    return model


def _find_architecture(config: Any) -> str:
    return str((config.architectures or [type(config).__name__.removesuffix("Config") + "ForCausalLM"])[0])
