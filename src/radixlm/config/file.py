"""Reads the YAML file that `--config` names."""

from __future__ import annotations

from datetime import date
from pathlib import Path
from typing import Any

import yaml

from radixlm.config.compat import canonical
from radixlm.errors import StartupError


def read_options(path: str) -> dict[str, Any]:
    """The file's options, by their canonical names."""
    try:
        source = Path(path).expanduser().read_bytes()  # as bytes, so that YAML detects the encoding
        document, values = yaml.compose(source, yaml.SafeLoader), yaml.safe_load(source)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path} could not be read: {' '.join(str(error).split())}") from error
    if document is None:
        return {}
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise StartupError(f"--config {path} must hold one `flag: value` on each line")

    options: dict[str, Any] = {}
    for key, node in document.value:
        name, value = canonical(key.value), values.get(key.value)
        if name in options:
            raise StartupError(f"--config {path} sets {key.value!r} a second time on line {key.start_mark.line + 1}")
        # Numbers stay as typed, as on the command line: YAML would turn the revision 1.10 into 1.1.
        options[name] = node.value if type(value) in (int, float, date) else value
    return options
