"""Imports transformers without letting it read the source of all its models, which takes longer than the rest.

It reads them to list its lazy names, at every import. That index is kept in the user's cache folder instead, under a
hash of the sizes and times of the files that it came from.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash
from msgspec import DecodeError, msgpack

from radixlm.hub import find_cache_folder

SCAN_MODULE = "transformers.utils.import_utils"
SCAN_FUNCTION = "create_import_structure_from_path"  # private to transformers, so it may be missing
FORMAT = 1

Index = dict[Any, Any]  # nested; its keys are names or frozensets of names, and its leaves are sets of names


def import_transformers() -> None:
    if "transformers" in sys.modules:
        return
    with ExitStack() as undo:

        def patch(module: ModuleType) -> None:
            if scan := getattr(module, SCAN_FUNCTION, None):
                setattr(module, SCAN_FUNCTION, _cache_scan(module, scan))
                undo.callback(setattr, module, SCAN_FUNCTION, scan)

        sys.meta_path.insert(0, hook := _AfterImport(SCAN_MODULE, patch))
        undo.callback(sys.meta_path.remove, hook)
        import_module("transformers.models")


class _AfterImport:
    """Calls `action` on a module as soon as it has run, before its importer goes on."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec, action = PathFinder.find_spec(name, path) if name == self._name else None, self._action
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                action(module)

        spec.loader = Loader(name, spec.loader.path)
        return spec


def _cache_scan(module: ModuleType, scan: Callable[[Any], Index]) -> Callable[[Any], Index]:
    """transformers asks for the index twice, by its folder and by a file in that."""
    models = Path(str(module.__file__)).parents[1] / "models"

    @cache
    def load() -> Index:
        stamp = xxhash.xxh3_128_digest(msgpack.encode([FORMAT, *_list_sources(models.parent)]))
        path = find_cache_folder() / f"transformers-{xxhash.xxh3_64_hexdigest(os.fsencode(models))}.msgpack"
        with suppress(OSError, DecodeError):
            if (content := path.read_bytes()).startswith(stamp):
                return _restore_sets(msgpack.decode(content[len(stamp) :]))
        index = scan(models)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(stamp + msgpack.encode(index))
            os.replace(file.name, path)  # another process sees all of it or none
        return index

    return lambda path: load() if Path(path) in (models, models / "__init__.py") else scan(path)


def _list_sources(folder: str | Path) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _list_sources(entry.path)


def _restore_sets(index: Index) -> Index:
    return {
        frozenset(key) if isinstance(key, tuple) else key: _restore_sets(part) if isinstance(part, dict) else set(part)
        for key, part in index.items()
    }
