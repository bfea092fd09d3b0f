"""Reads the YAML file that `--config` names."""

from datetime import date
from pathlib import Path
from typing import Any

import yaml

from radixlm.config.compat import canonical
from radixlm.errors import StartupError

# Without these the server is open or unencrypted. Templates and `jq` write null for a value that is missing.
NEVER_NULL = ("api_key", "admin_api_key", "ssl_certfile", "allowed_hosts")


def read_options(path: str) -> dict[str, Any]:
    """The file's options, by their canonical names."""
    try:
        source = Path(path).expanduser().read_bytes()  # as bytes, so that YAML detects the encoding
        document, values = yaml.compose(source, yaml.SafeLoader), yaml.safe_load(source)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path} could not be read: {_describe(error)}") from None
    if document is None:
        raise StartupError(f"--config {path} sets nothing; write the flags in it, or leave --config out")
    return _read_flags(path, document, values)


def _read_flags(path: str, document: yaml.Node, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise StartupError(f"--config {path} must hold one `flag: value` on each line")
    options: dict[str, Any] = {}
    for key, node in document.value:
        name, value, line = canonical(key.value), values.get(key.value), key.start_mark.line + 1
        if name in options:
            raise StartupError(f"--config {path} sets {key.value!r} a second time on line {line}")
        if value is None and (not node.value or name in NEVER_NULL):
            raise StartupError(
                f"--config {path} leaves {key.value!r} empty on line {line}; give it a value, or remove the line"
            )
        # Numbers stay as typed, as on the command line: YAML would turn the revision 1.10 into 1.1.
        options[name] = node.value if type(value) in (int, float, date) else value
        if name == "models":
            options[name] = _read_models(path, node, value)
    return options


def _read_models(path: str, document: yaml.Node, values: Any) -> dict[str, dict[str, Any]]:
    """Each model's flags by its name. A text stands for `model-path`, and so does the name if nothing else does."""
    if not values or not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise StartupError(f"--config {path} must list `models` as `NAME: MODEL` lines; quote a name that is a number")
    models: dict[str, dict[str, Any]] = {}
    for key, node in document.value:
        name, value = key.value, values.get(key.value)
        if name in models:
            raise StartupError(f"--config {path} lists {name!r} a second time on line {key.start_mark.line + 1}")
        if isinstance(node, yaml.ScalarNode):
            models[name] = {} if value is None else {"model_path": node.value}
        else:
            models[name] = _read_flags(path, node, value)
    return models


def _describe(error: Exception) -> str:
    """PyYAML's own message quotes the line, which may hold a key."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        return f"it is not YAML at line {mark.line + 1}, column {mark.column + 1}; indent with spaces, and quote text"
    return " ".join(str(error).split())
