"""Parses --lora-paths, whose entries are a path, name=path, or a JSON object."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from radixlm.errors import StartupError

AdapterName = Annotated[str, Meta(min_length=1, max_length=256)]


class AdapterPath(Struct, frozen=True):
    lora_name: AdapterName
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    pinned: bool = False


def spell_paths(value: Any) -> Any:
    """Convert Python's forms (a mapping of names to paths, or a list of paths and mappings) to command-line strings."""
    if isinstance(value, Mapping):
        value = [{"lora_name": name, "lora_path": path} for name, path in value.items()]
    if not isinstance(value, list | tuple):
        return value
    texts = [fspath(entry) if isinstance(entry, PathLike) else entry for entry in value]
    return [json.dumps(dict(text), default=str) if isinstance(text, Mapping) else text for text in texts] or None


def parse_paths(entries: Iterable[str] | None) -> dict[int, AdapterPath]:
    """Returns the adapters by id. Ids start at 1, since 0 stands for the base model."""
    paths = [_parse(entry) for entry in entries or ()]
    if len({path.lora_name for path in paths}) < len(paths):
        raise StartupError("--lora-paths gives two adapters the same name; write each as name=path")
    return dict(enumerate(paths, 1))


def _parse(entry: str) -> AdapterPath:
    try:
        if entry.lstrip().startswith("{"):
            return msgspec.json.decode(entry, type=AdapterPath)
        name, separator, path = entry.partition("=")
        return msgspec.convert({"lora_name": name, "lora_path": path if separator else name}, AdapterPath)
    except msgspec.DecodeError as error:
        raise StartupError(
            f"--lora-paths takes path, name=path or JSON with lora_name, lora_path and pinned, not {entry!r} ({error})"
        ) from None
