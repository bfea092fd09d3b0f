"""How the serving replicas differ from one that has just started, and whether that one can be made like them."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from radixlm import errands
from radixlm.config import ServerArgs
from radixlm.config.adapters import parse_paths

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
Stamp = frozenset[tuple[str, int, int]]


class AdminLog:
    """One thread records. Any may call `find_obstacle`."""

    def __init__(self, args: ServerArgs) -> None:
        self._checkpoint: errands.FromDisk | None = None
        self._version: str | None = None
        self._adapters: dict[int, errands.LoadAdapter] = {}
        self._unloaded: set[int] = set()  # of the adapters that the flags name
        self._is_patched = False  # with tensors that are gone
        self._groups: set[str] = set()
        self._released: set[errands.Tag] = set()
        # The folders that a new replica would read, by adapter, with 0 for the model; and how they were when read.
        paths = {0: args.model_path} | {number: each.lora_path for number, each in parse_paths(args.lora_paths).items()}
        self._sources = {number: (path, _stamp(path)) for number, path in paths.items()}

    def record(self, task: errands.Task) -> None:
        """Note an errand that has succeeded."""
        match task:
            case errands.LoadAdapter(number, folder, _, replaces):
                self._unload(replaces)
                self._adapters[number] = replace(task, replaces=0)
                self._sources[number] = folder, _stamp(folder)
            case errands.UnloadAdapter(number):
                self._unload(number)
            case errands.Update(origin, version):
                self._version = version or self._version
                if isinstance(origin, errands.FromDisk):
                    self._checkpoint, self._sources[0] = origin, (origin.model_path, _stamp(origin.model_path))
                self._is_patched = not isinstance(origin, errands.FromDisk)
            case errands.Rename(version):
                self._version = version
            case errands.Join():
                self._groups.add(task.group_name)
            case errands.Leave(name):
                self._groups.discard(name)
            case errands.Release(tags):
                self._released |= set(tags) - {"cuda_graph"}
            case errands.Reclaim(tags):
                self._released -= set(tags)

    def list_tasks(self) -> list[errands.Task]:
        """What a new replica must do, in order."""
        tasks: list[errands.Task] = [errands.Update(self._checkpoint, None, False)] if self._checkpoint else []
        tasks += [*map(errands.UnloadAdapter, self._unloaded), *self._adapters.values()]
        return [*tasks, errands.Rename(self._version)] if self._version else tasks

    def find_obstacle(self) -> str | None:
        """Why no replica can join now, if so."""
        if self._is_patched:
            return "the weights were updated from tensors that are gone; update them from disk"
        if self._groups:
            return "the others are in a weight update group; destroy it"
        if self._released:
            return "memory is released; resume it"
        for path, stamp in list(self._sources.values()):
            if _stamp(path) != stamp:
                return f"the weights in {path} have changed since the others read them; load them again"
        return None

    def _unload(self, number: int) -> None:
        if number in self._adapters:
            del self._adapters[number], self._sources[number]
        elif number != 0 and number in self._sources:
            del self._sources[number]
            self._unloaded.add(number)


def can_repeat(task: errands.Task) -> bool:
    """Whether a replica can do it later, alone."""
    if isinstance(task, errands.Update):
        return isinstance(task.origin, errands.FromDisk)
    return isinstance(task, errands.LoadAdapter | errands.UnloadAdapter | errands.Rename)


def _stamp(path: str) -> Stamp:
    """The names, sizes and times of the weights in a folder. Empty for a hub id."""
    try:
        files = {file.name: file.stat() for file in Path(path).iterdir() if file.suffix in WEIGHT_SUFFIXES}
    except (OSError, ValueError):
        return frozenset()
    return frozenset((name, found.st_size, found.st_mtime_ns) for name, found in files.items())
