"""Records the admin tasks that changed the replicas (weight updates, adapters), to replay them on a restarted one."""

import os
from pathlib import Path

from msgspec.structs import replace

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.config.adapters import parse_paths
from radixlm.gguf_file import list_splits

MODEL_FILES = (".safetensors", ".gguf", ".bin", ".pt", "config.json", ".index.json", "modules.json", ".py")  # endings
Stamp = frozenset[tuple[str, int, int]]


class AdminLog:
    """Only the dispatcher's thread calls `record`. Any thread may call `find_obstacle`."""

    def __init__(self, args: ServerArgs) -> None:
        self._checkpoint: admin_tasks.FromDisk | None = None
        self._version: str | None = None
        self._adapters: dict[int, admin_tasks.LoadAdapter] = {}
        self._unloaded: set[int] = set()  # adapters from --lora-paths that have since been unloaded
        self._is_patched = False  # updated from tensors, which cannot be replayed
        self._groups: set[str] = set()
        self._released: set[admin_tasks.Tag] = set()
        # The folders that a new replica would read, by adapter number (0 is the model), each with its stamp.
        paths = {0: args.model_path} | {number: each.lora_path for number, each in parse_paths(args.lora_paths).items()}
        self._sources = {number: (path, _stamp(path)) for number, path in paths.items()}

    def record(self, task: admin_tasks.Task) -> None:
        """Note an admin task that has succeeded."""
        match task:
            case admin_tasks.LoadAdapter(number, folder, _, replaces):
                self._unload(replaces)
                self._adapters[number] = replace(task, replaces=0)
                self._sources[number] = folder, _stamp(folder)
            case admin_tasks.UnloadAdapter(number):
                self._unload(number)
            case admin_tasks.Update(origin, version):
                self._version = version or self._version
                if isinstance(origin, admin_tasks.FromDisk):
                    self._checkpoint, self._sources[0] = origin, (origin.model_path, _stamp(origin.model_path))
                self._is_patched = not isinstance(origin, admin_tasks.FromDisk)
            case admin_tasks.CheckWeights("reset_tensors"):
                self._is_patched = True
            case admin_tasks.Rename(version):
                self._version = version
            case admin_tasks.Join():
                self._groups.add(task.group_name)
            case admin_tasks.Leave(name):
                self._groups.discard(name)
            case admin_tasks.Release(tags):
                self._released |= set(tags) - {"cuda_graph"}
            case admin_tasks.Reclaim(tags):
                self._released -= set(tags)

    def list_tasks(self) -> list[admin_tasks.Task]:
        """The tasks that a new replica must run, in order, to match the others."""
        tasks: list[admin_tasks.Task] = [admin_tasks.Update(self._checkpoint, None, False)] if self._checkpoint else []
        tasks += [*map(admin_tasks.UnloadAdapter, self._unloaded), *self._adapters.values()]
        return [*tasks, admin_tasks.Rename(self._version)] if self._version else tasks

    def find_obstacle(self) -> str | None:
        """Why a new replica could not be made to match the others now, if so."""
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


def can_repeat(task: admin_tasks.Task) -> bool:
    """Whether a replica can replay this task later, by itself."""
    if isinstance(task, admin_tasks.Update):
        return isinstance(task.origin, admin_tasks.FromDisk)
    return isinstance(task, admin_tasks.LoadAdapter | admin_tasks.UnloadAdapter | admin_tasks.Rename)


def _stamp(path: str) -> Stamp:
    """The names, sizes and times of a folder's weights and configs. Empty for a hub id, which is pinned instead."""
    folder = Path(os.path.expanduser(path))
    try:
        paths = (
            list_splits(folder) if folder.is_file() else (p for p in folder.iterdir() if p.name.endswith(MODEL_FILES))
        )
        files = {file.name: file.stat() for file in paths}
    except (OSError, ValueError):
        return frozenset()
    return frozenset((name, found.st_size, found.st_mtime_ns) for name, found in files.items())
