"""Imports a checkpoint's own config or model class, which needs --trust-remote-code. Nothing else runs such code."""

from typing import Any

from radixlm import hub
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, one_line


def import_class(reference: object, args: ServerArgs) -> Any:
    """`reference` is an entry of the config's `auto_map`: module.Class, or repository--module.Class."""
    if not args.trust_remote_code:
        raise StartupError(
            f"radixlm has no family for this model, and {reference} is code from the checkpoint; "
            "add --trust-remote-code to let it run"
        )
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    folder = hub.fetch(args.model_path, ["config.json", "*.py"], args)
    try:
        return get_class_from_dynamic_module(reference, folder, cache_dir=args.download_dir)
    except Exception as error:  # it may raise anything
        cause = one_line(error)
        raise StartupError(f"the checkpoint's {reference} cannot be imported ({cause}); check its needs") from error
