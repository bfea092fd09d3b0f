"""The `radixlm` command. Only the chosen subcommand's module is imported, so that `--help` and mistakes are quick."""

import argparse
import difflib
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from radixlm.config.ignored_flags import IGNORED
from radixlm.config.vllm_flags import explain_vllm_flag
from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.tools.flags import read_launch_options
from radixlm.version import __version__

# Each command's help line, and its module in `radixlm.tools`, which defines `add_flags(parser)` and `run(options)`.
COMMANDS = {
    "serve": ("Serve a model over HTTP.", "serve"),
    "chat": ("Talk to a model or a server in the terminal.", "chat"),
    "batch": ("Answer a file of requests without a server, resuming where it stopped.", "batch"),
    "bench": ("Measure speed, and plot the results.", None),
    "bench serving": ("Put load on a server, and report throughput and latency.", "bench.serving"),
    "bench offline": ("Measure the throughput of an engine that has all its requests at once.", "bench.offline"),
    "bench one-batch": ("Time the model alone on one static batch.", "bench.one_batch"),
    "bench one-batch-server": ("Time one batch through a server, and price its tokens.", "bench.one_batch_server"),
    "bench plot": ("Draw result files against each other.", "bench.plot"),
    "eval": ("Score a server's model on GSM8K, MMLU, GPQA, MATH, MGSM, HumanEval or MMMU.", "evals.command"),
    "profile": ("Record a server's next steps as a Perfetto trace.", "profile"),
    "check-env": ("Say what is installed, which kernels will run, and what is wrong.", "check_env"),
    "warmup": ("Download a model and compile its kernels, so that later starts with these flags are quick.", "warmup"),
    "calibrate": ("Make the channel config for --enable-double-sparsity from a text.", "calibrate"),
    "version": ("Print the version.", None),
}


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's text may not fit the terminal's encoding
    try:
        options = _read(argv)
        if options.command == "version":
            print(f"radixlm {__version__}")
        else:
            options.run(options)
    except (StartupError, EngineError, RequestError) as error:
        sys.exit(f"radixlm: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def run_command(command: str) -> None:
    """Run one command with this process's arguments, for the modules that give it SGLang's name."""
    main([*command.split(), *sys.argv[1:]])


def parse(argv: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """Returns the command's name, and the engine's options from its flags and its `--config` file."""
    options = _read(argv)
    return options.command, read_launch_options(options)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message} (see `{self.prog} --help`)")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """The flags that an abbreviation matches. SGLang's ignored flags do not make an abbreviation ambiguous."""
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if match[0].dest not in IGNORED] or matches

    def refuse_unknown(self, word: str) -> NoReturn:
        """Report an unknown argument, and suggest the closest flag."""
        name = word.partition("=")[0]  # the value may be a key
        if word.startswith("-") and "--model-path" in self._option_string_actions and (hint := explain_vllm_flag(name)):
            self.error(hint)
        if not word.startswith("--"):
            self.error(f"unexpected argument {word!r}; a switch takes no value, and JSON needs quotes around it")
        similar = difflib.get_close_matches(name.replace("_", "-"), self._option_string_actions, n=1, cutoff=0.8)
        self.error(f"there is no flag {name}; remove it" + (f", unless you meant {similar[0]}" if similar else ""))


def _read(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    root = _Parser(prog="radixlm", description="A fast serving engine for language models.")
    root.add_argument("--version", action="version", version=f"radixlm {__version__}")
    groups = {"": root.add_subparsers(required=True, metavar="COMMAND")}
    for name, (summary, module) in COMMANDS.items():
        group, _, word = name.rpartition(" ")
        parser = groups[group].add_parser(word, help=summary, description=summary)
        parser.set_defaults(command=name, refuse_unknown=parser.refuse_unknown)
        if any(other.startswith(f"{name} ") for other in COMMANDS):
            groups[name] = parser.add_subparsers(required=True, metavar="COMMAND")
        elif module and name.split() == words[: len(name.split())]:
            command = import_module(f"radixlm.tools.{module}")
            command.add_flags(parser)
            parser.set_defaults(run=command.run)
    options, unknown = root.parse_known_args(words or ["--help"])
    if unknown:
        options.refuse_unknown(unknown[0])
    return options
