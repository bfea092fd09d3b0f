"""Finds a checkpoint's model class, in transformers or in its trusted remote code, and loads its weights."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch

from radixlm.checkpoint.remote_code import import_class
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, one_line
from radixlm.model_loader.unused_weights import check_unused
from radixlm.models.transformers_backend.attention import MaskRule
from radixlm.models.transformers_backend.matrices import StoredWeights
from radixlm.models.transformers_backend.probe import refuse

LAYER_TYPES = ("full_attention", "sliding_attention")


@contextmanager
def explain_errors(config: Any) -> Iterator[None]:
    """Turn any exception from the model's code into a one-line refusal."""
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if MaskRule.__name__ in str(error):
            raise refuse(config, "it builds its own attention mask or bias") from error
        raise refuse(config, f"it fails with {type(error).__name__}: {one_line(error)}") from error


def find_class(config: Any, args: ServerArgs) -> Any:
    import transformers

    usual = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if usual and not config.architectures:
        return usual
    name = str((config.architectures or [config.model_type])[0])
    kind = getattr(transformers, name, None)
    if isinstance(kind, type) and isinstance(config, getattr(kind, "config_class", None) or ()):
        return kind
    if usual and usual.config_class is not type(config) and name.endswith("ForCausalLM"):
        return usual  # transformers knows this model type as another's under a new name
    if reference := (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM"):
        return import_class(reference, args)
    raise StartupError(
        f"neither radixlm nor transformers has the architecture {name!r} for the model_type {config.model_type!r}; "
        "docs/models.md lists those that are supported"
    )


def build_on_meta(kind: Any, config: Any) -> Any:
    """Build the model without weights, and refuse it if its config or classes rule out paged attention."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise refuse(config, "it is an encoder-decoder")
    if others := sorted(set(getattr(text, "layer_types", None) or ()).difference(LAYER_TYPES)):
        raise refuse(config, f"it has {others[0]} layers, and only full and sliding attention are paged")
    if getattr(kind, "_is_stateful", False):
        raise refuse(config, "it has recurrent layers")
    if not kind.can_generate():
        raise refuse(config, "it does not generate text")
    if getattr(text, "attn_temperature_tuning", False):  # too small an effect at the probe's positions
        raise refuse(config, "its attention's temperature does not go by position_ids")
    with torch.device("meta"):
        model = kind._from_config(deepcopy(config), attn_implementation="eager")
    sources = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    if not any(
        hasattr(sys.modules[name], "ALL_ATTENTION_FUNCTIONS") for name in sources - {"transformers.modeling_utils"}
    ):
        raise refuse(config, "its attention does not use transformers' attention interface")
    return model


def load_model(kind: Any, config: Any, dtype: torch.dtype, stored: StoredWeights | None) -> Any:
    """The model in host memory, with random weights if none are `stored`."""
    options = {"dtype": dtype, "attn_implementation": "eager"}
    if dtype != torch.bfloat16:  # the one type that PyTorch has tuned grouped matrices for
        options["experts_implementation"] = "eager"
    if stored is None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return kind._from_config(deepcopy(config), **options).eval()

    tensors, files = dict(stored.floats), stored.files
    options["use_kernels"] = False  # by default, newer releases download layers' code from the hub and run it
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    if missing := report["missing_keys"]:
        raise StartupError(f"the checkpoint lacks the tensor {min(missing)}; check that config.json belongs to it")
    if misshapen := report["mismatched_keys"]:
        name, found, wanted = min(misshapen)
        raise StartupError(
            f"{name} has the shape {list(found)}, but the config needs {list(wanted)}; "
            "check that config.json belongs to this checkpoint"
        )
    check_unused(report["unexpected_keys"], model.state_dict(), files.tensors)
    return model
