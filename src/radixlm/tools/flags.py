"""Flags that several commands share: the engine's, which are the fields of `ServerArgs`, and a server's address."""

import json
import logging
import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any

from radixlm.config import ServerArgs, resolve
from radixlm.config.args import TYPES
from radixlm.config.ignored_flags import IGNORED, LISTS, SWITCHES
from radixlm.config.model_list import resolve_models
from radixlm.config.options import UNSUPPORTED, flag
from radixlm.config.values import Option
from radixlm.config.yaml_file import read_options
from radixlm.errors import StartupError
from radixlm.logs import configure_logging

logger = logging.getLogger(__name__)

OTHER_NAMES = (*sorted(IGNORED), *UNSUPPORTED, "mamba_ssm_dtype")  # SGLang's, which `resolve` answers for
LAUNCH_NAMES = (*(setting.name for setting in fields(ServerArgs)), *OTHER_NAMES)
# The sections of the help, each under the setting that it begins with.
HEADINGS = {
    "model_path": "model",
    "device": "device",
    "mem_fraction_static": "memory",
    "enable_hierarchical_cache": "host memory",
    "disaggregation_mode": "prefill and decode on separate servers",
    "max_running_requests": "scheduling",
    "speculative_algorithm": "speculative decoding",
    "enable_lora": "LoRA",
    "enable_double_sparsity": "double sparsity",
    "chat_template": "requests",
    "mm_process_config": "pictures and video",
    "constrained_json_whitespace_pattern": "structured output",
    "host": "server",
    "log_level": "logs",
}


def add_launch_flags(parser: ArgumentParser, *, listed: bool = False, model_help: str = "") -> None:
    """Add the engine's flags, which appear in the help only if `listed`. Flags that are not given stay unset."""
    parser.usage = f"{parser.prog} MODEL [flags]"
    if not listed:
        parser.epilog = "It also takes the flags of `radixlm serve`."

    section: Any = parser

    def add(*names: str, help: str = SUPPRESS, **rules: Any) -> None:
        section.add_argument(*names, default=SUPPRESS, help=help if listed else SUPPRESS, **rules)

    model_help = model_help or "A checkpoint folder or a Hugging Face id; the same as --model-path."
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    add("--config", metavar="FILE", help="A YAML file of flags; the command line overrides it.")
    for setting in fields(ServerArgs):
        if listed and setting.name in HEADINGS:
            section = parser.add_argument_group(HEADINGS[setting.name])
        rules: Option = setting.metadata["option"]
        names = [flag(name) for name in (setting.name, *rules.aliases)]
        if TYPES[setting.name] is bool:
            add(*names, action="store_true", help=rules.help)
            continue
        add(
            *names,
            nargs="+" if "tuple" in str(setting.type) else None,
            metavar="|".join(rules.choices) or ("JSON" if rules.is_json else "VALUE" if rules.low is None else "N"),
            help=rules.help if setting.default in (None, MISSING) else f"{rules.help} Default: {setting.default}.",
        )
    for name in OTHER_NAMES:
        if name in SWITCHES or name.startswith("enable_"):
            add(flag(name), action="store_true")
        else:
            add(flag(name), nargs="+" if name in LISTS else None)


def read_launch_options(options: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if name in LAUNCH_NAMES}
    model = getattr(options, "model", None)
    if model is not None and given.setdefault("model_path", model) != model:
        raise StartupError(f"two models are named, {model!r} and {given['model_path']!r}; keep one")
    return (read_options(options.config) if "config" in options else {}) | given


def resolve_args(options: Namespace, **defaults: Any) -> ServerArgs:
    """Build the engine's settings and set up logging. The user's flags override the command's `defaults`."""
    args, notices = resolve(defaults | read_launch_options(options))
    _start_logging(args, notices)
    return args


def resolve_served(options: Namespace) -> ServerArgs | list[ServerArgs]:
    """As `resolve_args`, but a config file may list `models`."""
    given = read_launch_options(options)
    if "models" in given:
        models, notices = resolve_models(given)
        _start_logging(models[0], notices)
        return models
    for name in "max_loaded_models", "model_idle_timeout":
        if given.get(name) is not None:
            raise StartupError(f"{flag(name)} needs `models` in a --config file; list the model there, or remove it")
    args, notices = resolve(given)
    _start_logging(args, notices)
    return args


def _start_logging(args: ServerArgs, notices: list[str]) -> None:
    configure_logging(args.log_level, args.log_format)
    for notice in notices:
        logger.warning(notice)


def add_address_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--base-url", "--url", metavar="URL", help="The server's URL, in place of --host and --port.")
    group.add_argument("--host", default="127.0.0.1", help="Default: %(default)s.")
    add_number(group, "--port", None, "Default: 30000, or the backend's usual one.", high=65535)
    group.add_argument("--api-key", metavar="KEY", help="Default: $OPENAI_API_KEY, else $API_KEY as the whole header.")
    group.add_argument(
        "--header", nargs="+", action="extend", type=_header, metavar="NAME=VALUE", help="More headers to send."
    )


def add_number(parser: Any, names: str, default: Any, help: str, low: float = 1, high: float = 2**31 - 1) -> None:
    """A flag for a whole number, or for any if `low` is a float. It takes several if its default is a list."""
    several = isinstance(default, list)
    if (shown := default[0] if several else default) is not None:
        help = f"{help} Default: {shown}."
    kind = _number(low, high)
    parser.add_argument(
        *names.split(), type=kind, default=default, nargs="+" if several else None, metavar="N", help=help
    )


def add_switch(parser: Any, names: str, help: str) -> None:
    parser.add_argument(*names.split(), action="store_true", help=help)


def add_extra_body(parser: Any, help: str = "A JSON object of fields to add to each request, or to replace.") -> None:
    parser.add_argument("--extra-request-body", type=_json_object, default={}, metavar="JSON", help=help)


def _number(low: float, high: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = type(low)(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            kind = "a whole number" if isinstance(low, int) else "a number"
            limit = f"at most {high}" if value > high else f"at least {low}"
            raise ArgumentTypeError(f"must be {kind} of {limit}, not {text!r}")
        return value

    return read


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"must be a JSON object, not {text!r}")
    return value


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and text.isprintable()):
        raise ArgumentTypeError("must be NAME=VALUE")
    return name, value
