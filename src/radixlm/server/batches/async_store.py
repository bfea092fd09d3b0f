"""The `BatchStore` for the event loop: it is opened on first use, and all its calls run on one thread."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os.path import exists, expanduser
from pathlib import Path
from typing import TypeVar

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, StartupError
from radixlm.server.batches.store import INDEX, BatchStore
from radixlm.server.disk import reporting_full_disk

T = TypeVar("T")

logger = logging.getLogger(__name__)

DEFAULT_FOLDER = "radixlm_storage"


class AsyncBatchStore:
    def __init__(self, args: ServerArgs) -> None:
        """Fails if `--file-storage-path` is unusable. The default folder is not created until it is needed."""
        self.changed = asyncio.Event()  # set when the runner may have something to do
        path, self._max_gb = args.file_storage_path, args.max_file_storage_gb
        self._folder = Path(expanduser(path or DEFAULT_FOLDER))
        self._store: BatchStore | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="radixlm-storage")
        if path or exists(self._folder / INDEX):
            try:
                self._use(lambda store: self.changed.set())
            except EngineError as error:
                if path:
                    raise StartupError(str(error)) from error
                logger.warning("Files and batches are unavailable: %s", error)

    async def use(self, work: Callable[[BatchStore], T]) -> T:
        was_closed = self._store is None
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._use, work)
        finally:
            if was_closed and self._store:
                self.changed.set()

    def close(self) -> None:
        """Waits for the work that has been submitted, and then releases the folder."""
        self._thread.shutdown()
        if self._store:
            self._store.close()

    def _use(self, work: Callable[[BatchStore], T]) -> T:
        try:
            with reporting_full_disk(self._folder, "delete some files, or choose another --file-storage-path"):
                self._store = self._store or BatchStore(self._folder, self._max_gb)
                return work(self._store)
        except (OSError, sqlite3.DatabaseError) as error:
            is_taken = getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY"
            cause = "another server is using it" if is_taken else error
            problem = f"the folder {str(self._folder)!r} cannot be used ({cause})"
            raise EngineError(f"{problem}; fix that, or choose another --file-storage-path", 503) from error
