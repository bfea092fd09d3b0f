"""The disk tier's files: what counts as a miss, who may read them, and how much room they take."""

import errno
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from radixlm.errors import StartupError
from radixlm.kv_cache.file_store import MIN_FREE_BYTES, FileStore

PAYLOAD = np.arange(4000, dtype=np.uint8)  # with its header, one block of the disk
KEYS = [hashlib.sha256(bytes([number])).digest() for number in range(120)]


def find_file(store, key):
    (path,) = store.root.glob(f"*/{key.hex()}.kv")
    return path


def report_full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def replace_with(make):
    return lambda path, other: (path.unlink(), make(path, other))


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "torn": lambda path, other: os.truncate(path, 2000),
    "never synced": lambda path, other: path.write_bytes(path.read_bytes()[:2000].ljust(path.stat().st_size, b"\0")),
    "one bit": lambda path, other: path.write_bytes(path.read_bytes()[:-1] + bytes([PAYLOAD[-1] ^ 1])),
    "longer": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "a later version": lambda path, other: path.write_bytes(path.read_bytes().replace(b"version 1", b"version 2")),
    "another key's": lambda path, other: shutil.copy(other, path),
    "a link": lambda path, other: path.symlink_to(path.rename(other)),
    "a pipe": replace_with(lambda path, other: os.mkfifo(path)),
}
DAMAGE |= {"another user's": lambda path, other: os.chown(path, 12345, -1)} if os.geteuid() == 0 else {}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_a_miss(damage, tmp_path):
    store = FileStore(tmp_path, 10**6)
    for key in KEYS[:2]:
        store.write(key, [PAYLOAD[:7], PAYLOAD[7:]], 0)
    assert np.array_equal(store.read(KEYS[0], len(PAYLOAD)), PAYLOAD)
    DAMAGE[damage](find_file(store, KEYS[0]), find_file(store, KEYS[1]))
    assert store.read(KEYS[0], len(PAYLOAD)) is None and not store.touch(KEYS[0], 0)


def test_only_the_owner_can_read_it(tmp_path):
    (tmp_path / "radixlm-kv").mkdir(0o755)
    umask = os.umask(0)
    try:
        store = FileStore(tmp_path, 10**6)
        store.write(KEYS[0], [PAYLOAD], 0)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o077 for path in (store.root, *store.root.rglob("*"))] == [0] * 4


def test_a_folder_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "radixlm-kv").symlink_to(tmp_path)
    for folder in tmp_path, tmp_path / "file":
        with pytest.raises(StartupError, match="--hicache-storage-dir"):
            FileStore(folder, 10**6)


def test_a_full_disk_does_not_stop_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "mkdir", report_full_disk)
    assert KEYS[0] not in FileStore(tmp_path, 10**6)


def test_stores_that_share_a_folder_share_its_limit(tmp_path):
    stores = [FileStore(tmp_path, 20 * 4096) for _ in range(3)]
    (tmp_path / "radixlm-kv" / "00").mkdir()
    foreign, orphan = (tmp_path / "radixlm-kv" / "00" / name for name in ("notes.kv", f"{'0' * 64}.{'0' * 16}.tmp"))
    for path in foreign, orphan:
        path.write_bytes(PAYLOAD)
        os.utime(path, ns=(0, 0))

    def fill(store, keys):
        for key in keys:
            store.write(key, [PAYLOAD], 10**9)
            assert int((store.root / "usage").read_bytes()) <= 20 * 4096

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, stores, (KEYS[number::3] for number in range(3))))
    assert 15 <= sum(key in stores[0] for key in KEYS) <= 20
    assert foreign.exists() and not orphan.exists()


def test_the_least_recently_used_files_are_evicted(tmp_path):
    store = FileStore(tmp_path, 10 * 4096)
    for number, key in enumerate(KEYS[:11]):
        store.write(key, [PAYLOAD], number * 10**9)
        assert store.touch(KEYS[0], 100 * 10**9)
    assert [key in store for key in KEYS[:11]] == [True, False, False] + [True] * 8


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda root: (root / "usage").write_text("?")])
def test_it_survives_the_loss_of_its_folder_or_its_count(damage, tmp_path):
    store = FileStore(tmp_path, 10 * 4096)
    for number, key in enumerate(KEYS[:18]):
        store.write(key, [PAYLOAD], number * 10**9)
        if number == 8:
            damage(store.root)
    assert KEYS[17] in store and sum(key in store for key in KEYS) <= 10


def test_it_leaves_room_on_a_disk_that_fills_up(tmp_path, monkeypatch):
    store, capacity = FileStore(tmp_path, 10**9), 5

    def measure(folder):
        return SimpleNamespace(free=MIN_FREE_BYTES + 4096 * (capacity - sum(key in store for key in KEYS)))

    monkeypatch.setattr(shutil, "disk_usage", measure)
    for number, key in enumerate(KEYS[:12]):
        store.write(key, [PAYLOAD], number * 10**9)
        assert key in store and measure(tmp_path).free >= MIN_FREE_BYTES
    capacity = 0
    with pytest.raises(OSError, match="less than 1 GB free"):
        store.write(KEYS[12], [PAYLOAD], 0)


def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch):
    store = FileStore(tmp_path, 10**6)
    monkeypatch.setattr(os, "replace", report_full_disk)
    with pytest.raises(OSError, match="No space"):
        store.write(KEYS[0], [PAYLOAD], 0)
    assert not list(store.root.glob("*/*"))
