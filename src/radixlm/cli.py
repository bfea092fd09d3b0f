"""The `radixlm` command. Its flags are the fields of `ServerArgs`; nothing heavy loads until they are checked."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Any, NoReturn

from radixlm.config import ServerArgs, resolve
from radixlm.config.args import TYPES, Option, flag
from radixlm.config.compat import IGNORED, UNSUPPORTED
from radixlm.config.file import read_options
from radixlm.errors import EngineError, StartupError
from radixlm.logs import configure_logging
from radixlm.version import __version__

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        command, options = parse(argv)
        if command == "version":
            print(f"radixlm {__version__}")
            return
        args, notices = resolve(options)
        configure_logging(args.log_level)
        for notice in notices:
            logger.warning(notice)
        (_serve if command == "serve" else _warmup)(args)
    except (StartupError, EngineError) as error:
        sys.exit(f"radixlm: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse(argv: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """The command, and the options from its flags and its `--config` file."""
    options = vars(_parser().parse_args(argv))
    if "model" in options:
        model = options.pop("model")
        if options.setdefault("model_path", model) != model:
            raise StartupError(f"two models are named, {model!r} and {options['model_path']!r}; keep one")
    command = options.pop("command")
    from_file = read_options(options.pop("config")) if "config" in options else {}
    return command, from_file | options


def _serve(args: ServerArgs) -> None:
    from radixlm.server.launch import serve

    serve(args)


def _warmup(args: ServerArgs) -> None:
    from radixlm.engine.api import Engine

    Engine(server_args=args).shutdown()
    logger.info("The model's files and kernels are cached.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="radixlm", description="A fast serving engine for language models.")
    parser.add_argument("--version", action="version", version=f"radixlm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in (
        ("serve", "Serve a model over HTTP."),
        ("warmup", "Download a model and compile its kernels, so that later starts with these flags are quick."),
    ):
        usage = f"radixlm {name} MODEL [flags]"
        command = commands.add_parser(
            name, help=purpose, description=purpose, usage=usage, argument_default=argparse.SUPPRESS
        )
        _add_flags(command)
    commands.add_parser("version", help="Print the version.")
    return parser


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags; the command line overrides it.")
    for setting in fields(ServerArgs):
        rules: Option = setting.metadata["option"]
        names = [flag(name) for name in (setting.name, *rules.aliases)]
        if TYPES[setting.name] is bool:
            parser.add_argument(*names, action="store_true", help=rules.help)
            continue
        parser.add_argument(
            *names,
            nargs="+" if "tuple" in str(setting.type) else None,
            metavar="|".join(rules.choices) or ("JSON" if rules.is_json else "VALUE" if rules.low is None else "N"),
            help=rules.help if setting.default in (None, MISSING) else f"{rules.help} Default: {setting.default}.",
        )
    for name in (*IGNORED, *UNSUPPORTED):
        if name.startswith(("enable_", "disable_", "skip_", "is_")) or "_disable_" in name:
            parser.add_argument(flag(name), action="store_true", help=argparse.SUPPRESS)
        else:
            parser.add_argument(flag(name), nargs="+" if name.startswith("lora_") else None, help=argparse.SUPPRESS)
