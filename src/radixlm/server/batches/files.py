"""The `files/` folder: each stored file's bytes under its id, and a count of them all.

A file is written as `ID.partial`, and renamed once it is complete and on disk. So a file with a plain id is whole.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from starlette.exceptions import HTTPException

from radixlm.server.batches.objects import new_id

ID_PATTERN = "file-" + "[0-9a-f]" * 32
PARTIAL = ".partial"


class FileFolder:
    def __init__(self, path: Path) -> None:
        """The caller holds the store's lock, so a partial file is left from a crash and no client knows its id."""
        self._path = path
        path.mkdir(exist_ok=True)
        for partial in path.glob(ID_PATTERN + PARTIAL):
            partial.unlink()
        self._sizes = {file.name: file.stat().st_size for file in path.glob(ID_PATTERN) if file.is_file()}
        self.num_bytes = sum(self._sizes.values())

    def list_ids(self) -> list[str]:
        return list(self._sizes)

    def find(self, name: str) -> Path:
        if not (path := self._path / name).exists():
            raise HTTPException(404, f"the content of {name} is missing from the storage folder; upload it again")
        return path

    def create(self) -> str:
        """The id of a new, partial file. The caller must `finish` or `remove` it."""
        name = new_id("file-")
        self._partial(name).touch(exist_ok=False)
        self._sizes[name] = 0
        return name

    def append(self, name: str, chunks: Iterable[bytes]) -> None:
        with self._partial(name).open("ab") as target:
            for chunk in chunks:
                self._sizes[name] += len(chunk)
                self.num_bytes += len(chunk)
                target.write(chunk)

    def finish(self, name: str) -> int:
        """Returns the file's size."""
        _sync(self._partial(name))
        self._partial(name).rename(self._path / name)
        _sync(self._path)
        return self._sizes[name]

    def remove(self, name: str) -> None:
        for path in self._partial(name), self._path / name:
            path.unlink(missing_ok=True)
        self.num_bytes -= self._sizes.pop(name, 0)

    def _partial(self, name: str) -> Path:
        return self._path / (name + PARTIAL)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
