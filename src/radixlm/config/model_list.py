"""Resolves a config file's `models`, with which one server serves several models, into the settings of each."""

from collections.abc import Mapping
from typing import Any

from radixlm.config.args import ServerArgs
from radixlm.config.compat import resolve
from radixlm.config.options import flag
from radixlm.errors import StartupError

# The HTTP server has one of each, whatever the number of models.
SERVER_SETTINGS = frozenset(
    {
        *("host", "port", "api_key", "admin_api_key", "network_is_trusted", "allowed_origins", "allowed_hosts"),
        *("ssl_certfile", "ssl_keyfile", "ssl_keyfile_password", "file_storage_path", "max_file_storage_gb"),
        *("log_level", "log_format", "log_requests", "enable_metrics", "enable_trace"),
        *("shutdown_timeout", "max_loaded_models"),
    }
)
DEFAULT_MAX_LOADED = 4
DEFAULT_IDLE_SECONDS = 300.0


def resolve_models(options: Mapping[str, Any]) -> tuple[list[ServerArgs], list[str]]:
    """Each listed model's settings, which are its own over the shared ones, and the notices for them all."""
    shared = {name: value for name, value in options.items() if value is not None}
    entries: dict[str, dict[str, Any]] = shared.pop("models")
    for name in "model_path", "served_model_name":
        if name in shared:
            raise StartupError(f"{flag(name)} cannot be given beside `models`; list every model under `models`")
    shared = {"max_loaded_models": min(len(entries), DEFAULT_MAX_LOADED)} | shared
    models, notices = [], []
    for name, own in entries.items():
        try:
            args, own_notices = _resolve_one(name, own, shared)
        except StartupError as error:
            raise StartupError(f"the model {name!r}: {error}") from None
        models.append(args)
        notices += own_notices
    return models, list(dict.fromkeys(notices))


def _resolve_one(name: str, own: dict[str, Any], shared: dict[str, Any]) -> tuple[ServerArgs, list[str]]:
    if misplaced := SERVER_SETTINGS.intersection(own):
        raise StartupError(f"{flag(min(misplaced))} is the whole server's; move it to the top level of the file")
    if "served_model_name" in own:
        raise StartupError("its key under `models` is its name; remove --served-model-name")
    defaults = {"model_path": name, "served_model_name": name, "model_idle_timeout": DEFAULT_IDLE_SECONDS}
    args, notices = resolve(defaults | shared | own)
    if args.nnodes > 1:
        raise StartupError("the ranks on other machines cannot be loaded on demand; serve it alone, or remove --nnodes")
    if args.disaggregation_mode != "null":
        raise StartupError("a router needs it loaded at all times; serve it alone, or remove --disaggregation-mode")
    return args, notices
