"""A `PageStore` in a folder, bounded in size, which several processes may share.

    FOLDER/radixlm-kv/usage              the bytes that the files take, or more after a crash. It is also the lock
    FOLDER/radixlm-kv/3f/3f09...c2.kv    an entry, named by its key

A file is written under a temporary name and then renamed. Nothing is synced: whatever a crash leaves behind fails its
checksum. A file's modification time is the time of its last use, and the oldest files are evicted first.
"""

import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from radixlm.errors import StartupError
from radixlm.kv_cache.page_store import HEADER_BYTES, Bytes, find_payload, make_header

logger = logging.getLogger(__name__)

SUBFOLDER = "radixlm-kv"
FILE_NAME = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.tmp)")  # no other file is counted or deleted
DISK_BLOCK_BYTES = 4096
MIN_FREE_BYTES = 10**9  # that are left to other users of the disk
EVICTED_SHARE = 0.1  # of the store at once, since finding the oldest files takes a scan of them all


class FileStore:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.root, self.max_bytes = folder / SUBFOLDER, max_bytes
        self.location = str(self.root)
        self._is_counted = False  # the first write counts the files again, in case a crash has left `usage` too low
        self.num_bytes = 0  # in the folder, at the start or at this process's last write
        try:
            with self._lock() as usage, suppress(ValueError):
                self.num_bytes = int(os.pread(usage, 20, 0))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk stops nothing
                raise StartupError(
                    f"the disk tier cannot use {self.root} ({error.strerror}); choose another --hicache-storage-dir"
                ) from None

    def __contains__(self, key: bytes) -> bool:
        return os.path.isfile(self._find_path(key))

    def read(self, key: bytes, num_bytes: int) -> Bytes | None:
        path, content = self._find_path(key), np.empty(HEADER_BYTES + num_bytes, np.uint8)
        try:
            with open(path, "rb", opener=_open_privately) as file:
                found = os.fstat(file.fileno())
                is_ours = stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()
                is_whole = is_ours and found.st_size == len(content) == file.readinto(content.data)
        except FileNotFoundError:
            return None
        except OSError:
            is_whole = False
        if is_whole and (payload := find_payload(key, content)) is not None:
            return payload
        logger.warning("%s is damaged or unreadable; its tokens will be computed again", path)
        self.delete(key)
        return None

    def write(self, key: bytes, pieces: Sequence[Bytes], used_ns: int) -> None:
        path, size = self._find_path(key), HEADER_BYTES + sum(map(len, pieces))
        temporary = f"{path.removesuffix('kv')}{secrets.token_hex(8)}.tmp"
        try:
            with self._lock() as usage:
                self._reserve(usage, _round_up(size))
                with suppress(FileExistsError):
                    os.mkdir(os.path.dirname(path), 0o700)
                with open(temporary, "xb", opener=_open_privately) as file:
                    file.truncate(size)  # so that another process's scan counts all of it
            with open(temporary, "r+b", opener=_open_privately) as file:
                file.writelines([make_header(key, pieces), *(piece.data for piece in pieces)])
            os.utime(temporary, ns=(used_ns, used_ns))
            os.replace(temporary, path)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def touch(self, key: bytes, used_ns: int) -> bool:
        try:
            os.utime(self._find_path(key), ns=(used_ns, used_ns), follow_symlinks=False)
        except OSError:
            return False
        return True

    def delete(self, key: bytes) -> None:
        with suppress(OSError):
            os.unlink(self._find_path(key))

    def _find_path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self.root}/{name[:2]}/{name}.kv"

    @contextmanager
    def _lock(self) -> Iterator[int]:
        """Yields the descriptor of `usage`. The folder is made again if someone has deleted it."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        found = self.root.lstat()
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(0, "it is a link, or belongs to another user")
        if found.st_mode & 0o077:
            self.root.chmod(0o700)
        usage = _open_privately(self.root / "usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _reserve(self, usage: int, num_bytes: int) -> None:
        recorded = os.pread(usage, 20, 0)
        used = int(recorded) if self._is_counted and recorded.isdigit() else None
        spare = shutil.disk_usage(self.root).free - MIN_FREE_BYTES
        if num_bytes > self.max_bytes:
            raise OSError(0, "one block of tokens exceeds --hicache-storage-size")
        if used is None or used + num_bytes > self.max_bytes or num_bytes > spare:
            files = self._scan()
            used, self._is_counted = sum(size for _, size, _ in files), True
            limit = min(self.max_bytes, used + spare)
            while files and used + num_bytes > (1 - EVICTED_SHARE) * limit:
                _, size, path = files.pop()
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
            if num_bytes > limit:
                raise OSError(0, f"the disk has less than {MIN_FREE_BYTES / 10**9:g} GB free")
        self.num_bytes = used + num_bytes
        os.pwrite(usage, b"%020d" % self.num_bytes, 0)

    def _scan(self) -> list[tuple[int, int, str]]:
        """The time of last use, size and path of every file, newest first."""
        files = []
        for folder in self.root.glob("[0-9a-f][0-9a-f]"):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
                for entry in found:
                    with suppress(FileNotFoundError):
                        if FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                            info = entry.stat(follow_symlinks=False)
                            files.append((info.st_mtime_ns, _round_up(info.st_size), entry.path))
        return sorted(files, reverse=True)


def _open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _round_up(num_bytes: int) -> int:
    return -(-num_bytes // DISK_BLOCK_BYTES) * DISK_BLOCK_BYTES
