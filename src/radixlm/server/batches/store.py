"""Files and batches on disk: `index.sqlite3`, and each file's bytes in `files/` under its id.

Every change is one transaction, so the process may be killed at any moment. A batch's lines are copied into the index,
where each gets its result exactly once; when the batch ends they move to its output files.

The index uses a rollback journal, not a write-ahead log, so `index.sqlite3` by itself holds every commit. A file that
the index does not know (it was restored from an older copy, or a crash came before the commit) is added to it.

A new format raises `VERSION`, and must upgrade every older one in `_prepare`.
"""

import logging
import math
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import msgspec
from starlette.exceptions import HTTPException

from radixlm.errors import RequestError
from radixlm.server.batches.files import FileFolder
from radixlm.server.batches.lines import RESULT_PREFIX, BatchLine, LineResult, read_lines
from radixlm.server.batches.objects import WINDOW_SECONDS, BatchObject, FileObject, FinalStatus, new_id, now
from radixlm.server.serialization import encode

T = TypeVar("T", FileObject, BatchObject)

logger = logging.getLogger(__name__)

VERSION = 1
INDEX = "index.sqlite3"
SCHEMA = """
CREATE TABLE objects (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,  -- "file" or "batch"
    label TEXT,  -- a file's purpose or a batch's status; null for a deleted file, which may still be a list's cursor
    document BLOB
);
CREATE INDEX objects_by_label ON objects (kind, label);
CREATE TABLE lines (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    batch TEXT NOT NULL,
    number INTEGER NOT NULL,
    custom_id TEXT,
    failed INTEGER,  -- null until the line has a result
    content BLOB NOT NULL  -- the request's body, and then its result
);
CREATE INDEX lines_by_state ON lines (batch, failed);
"""
KINDS = {FileObject: "file", BatchObject: "batch"}


class PendingLine(NamedTuple):
    """A line that has no result yet."""

    position: int
    batch: BatchObject
    line: BatchLine


class BatchStore:
    """Not thread-safe. It locks its folder against other processes until it is closed."""

    def __init__(self, folder: Path, max_gb: float = math.inf) -> None:
        self._max_gb = max_gb
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = sqlite3.connect(folder / INDEX, timeout=0, check_same_thread=False)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._prepare()
            self._files = FileFolder(folder / "files")
            self._index_unknown_files()
            on_failure.pop_all()

    def close(self) -> None:
        self._db.close()

    def get(self, kind: type[T], name: str) -> T:
        query = "SELECT document FROM objects WHERE kind = ? AND id = ? AND label NOT NULL"
        for (document,) in self._db.execute(query, (KINDS[kind], name)).fetchall():
            return msgspec.json.decode(document, type=kind)
        raise HTTPException(404, f"there is no {KINDS[kind]} {name[:100]!r}")

    def find(
        self, kind: type[T], label: str | None = None, after: str | None = None, order: str = "asc", limit: int = -1
    ) -> list[T]:
        """Lists files by purpose or batches by status, in order of creation, from the id `after` on."""
        cursor = self._db.execute("SELECT position FROM objects WHERE id = ?", (after,)).fetchone()
        if after and not cursor:
            raise RequestError("after", "must be an id from an earlier page")
        sign = 1 if order == "asc" else -1
        rows = self._db.execute(
            f"SELECT document FROM objects WHERE kind = :kind AND label {'= :label' if label else 'NOT NULL'} "
            "AND (:cursor IS NULL OR :sign * position > :sign * :cursor) ORDER BY :sign * position LIMIT :limit",
            {"kind": KINDS[kind], "label": label, "cursor": cursor and cursor[0], "sign": sign, "limit": limit},
        )
        return [msgspec.json.decode(document, type=kind) for (document,) in rows]

    def describe_limit_excess(self, num_bytes: int = 0) -> str | None:
        """An error message if `num_bytes` more would put the store over its size limit, or else None."""
        (num_index_bytes,) = self._db.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
        if self._files.num_bytes + num_index_bytes + num_bytes <= self._max_gb * 1e9:
            return None
        return f"files and batches may take {self._max_gb:g} GB; delete some files, or raise --max-file-storage-gb"

    def require_space(self, num_bytes: int = 0) -> None:
        if excess := self.describe_limit_excess(num_bytes):
            raise HTTPException(413, excess)

    def begin_upload(self) -> str:
        """Returns the new file's id. The caller must finish or discard the upload."""
        return self._files.create()

    def extend_upload(self, name: str, content: bytes) -> None:
        self.require_space(len(content))
        self._files.append(name, [content])

    def finish_upload(self, name: str, filename: str) -> FileObject:
        with self._db:
            return self._add_file(name, filename, "batch")

    def discard_upload(self, name: str) -> None:
        """It does nothing to an upload that was finished."""
        if not self._db.execute("SELECT 1 FROM objects WHERE id = ?", (name,)).fetchall():
            self._files.remove(name)

    def open_file(self, name: str) -> BinaryIO:
        return self._files.find(self.get(FileObject, name).id).open("rb")

    def delete_file(self, name: str) -> None:
        self._files.remove(self.get(FileObject, name).id)  # first, since on a full disk the journal needs that room
        with self._db:
            self._db.execute("UPDATE objects SET label = NULL, document = NULL WHERE id = ?", (name,))

    def add_batch(
        self, input_file_id: str, endpoint: str, model: str | Callable[[bytes], str], metadata: dict[str, str] | None
    ) -> BatchObject:
        """`model` is the batch's, or finds it in each line's body. A line that names no model of the server fails."""
        if (file := self.get(FileObject, input_file_id)).purpose != "batch":
            raise RequestError("input_file_id", 'must name a file that was uploaded with the purpose "batch"')
        self.require_space(file.bytes)  # for the copy of its lines
        created_at = now()
        batch = BatchObject(
            id=new_id("batch_"),
            endpoint=endpoint,
            model=model if isinstance(model, str) else "",
            input_file_id=file.id,
            created_at=created_at,
            in_progress_at=created_at,
            expires_at=created_at + WINDOW_SECONDS,
            metadata=metadata,
        )
        with self._db:
            for line, failure in read_lines(self._files.find(file.id), endpoint):
                if callable(model) and not failure:
                    failure = _adopt_model(batch, line, model)
                row = batch.id, line.number, line.custom_id, *(failure or (None, line.body))
                self._db.execute("INSERT INTO lines VALUES (NULL, ?, ?, ?, ?, ?)", row)
                batch.request_counts.total += 1
                batch.request_counts.failed += failure is not None
            self._put(batch)
            self.require_space()  # a bad line's error can be far longer than the line
        return batch

    def cancel_batch(self, name: str) -> BatchObject:
        batch = self.get(BatchObject, name)
        if batch.status in ("completed", "expired"):
            raise RequestError("batch_id", f"the batch has already {batch.status}, so it cannot be cancelled")
        if batch.status == "in_progress":
            batch.status, batch.cancelling_at = "cancelling", now()
            with self._db:
                self._put(batch)
        return batch

    def pending(self, batches: Iterable[BatchObject], after: int, limit: int) -> list[PendingLine]:
        """The first lines of these batches that have no result and come after this position."""
        query = (
            "SELECT position, number, custom_id, content FROM lines "
            "WHERE batch = ? AND failed IS NULL AND position > ? ORDER BY position LIMIT ?"
        )
        found: list[PendingLine] = []
        for batch in batches:
            rows = self._db.execute(query, (batch.id, after, limit - len(found)))
            found += [PendingLine(position, batch, BatchLine(*line)) for position, *line in rows]
        return found

    def record(self, results: Iterable[tuple[PendingLine, LineResult]]) -> None:
        """A result is dropped if its line has one already, or its batch has ended."""
        with self._db:
            for work, result in results:
                batch = self.get(BatchObject, work.batch.id)
                self._answer(batch, work.position, result)
                self._put(batch)

    def end_finished_batches(self) -> list[BatchObject]:
        """End the batches that are complete, cancelled or expired. Returns the unfinished ones, oldest first."""
        unfinished = []
        for batch in self.find(BatchObject, "cancelling") + self.find(BatchObject, "in_progress"):
            if final_status := batch.final_status:
                self._end(batch, final_status)
            else:
                unfinished.append(batch)
        return unfinished

    def _prepare(self) -> None:
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")  # held until `close`
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise sqlite3.DatabaseError(f"its format is version {version}, which needs a later release of radixlm")
        if version == 0:
            self._db.executescript(
                f"PRAGMA auto_vacuum = FULL; VACUUM; BEGIN; {SCHEMA} PRAGMA user_version = 1; COMMIT"
            )
        # Earlier releases used a write-ahead log. Leaving that mode moves what it holds into the index.
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA journal_mode = DELETE; PRAGMA journal_size_limit = 0")

    def _index_unknown_files(self) -> None:
        labels = dict(self._db.execute("SELECT id, label FROM objects WHERE kind = 'file'"))
        found = []
        for name in self._files.list_ids():
            if name not in labels:
                with (path := self._files.find(name)).open("rb") as file:
                    purpose = "batch_output" if file.read(len(RESULT_PREFIX)) == RESULT_PREFIX else "batch"
                stat = path.stat()
                found.append(
                    FileObject(
                        id=name, bytes=stat.st_size, created_at=int(stat.st_mtime), filename=name, purpose=purpose
                    )
                )
            elif labels[name] is None:  # a client deleted it, and the server stopped before the bytes were removed
                self._files.remove(name)
        with self._db:
            for item in sorted(found, key=lambda item: item.created_at):
                self._put(item)
        if found:
            logger.warning("Added %d stored files that %s did not list; their filenames are lost", len(found), INDEX)

    def _put(self, item: FileObject | BatchObject) -> None:
        row = item.id, item.object, item.purpose if isinstance(item, FileObject) else item.status, encode(item)
        self._db.execute(
            "INSERT INTO objects VALUES (NULL, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET label = excluded.label, document = excluded.document",
            row,
        )

    def _add_file(self, name: str, filename: str, purpose: str) -> FileObject:
        file = FileObject(id=name, bytes=self._files.finish(name), filename=filename, purpose=purpose)
        self._put(file)
        return file

    def _answer(self, batch: BatchObject, position: int, result: LineResult) -> None:
        query = "UPDATE lines SET failed = ?, content = ? WHERE position = ? AND failed IS NULL"
        if self._db.execute(query, (*result, position)).rowcount:
            batch.request_counts.failed += result.failed
            batch.request_counts.completed += not result.failed

    def _end(self, batch: BatchObject, final_status: FinalStatus) -> None:
        """The output files may take the store over its limit for a moment, until the lines are deleted."""

        def export(suffix: str, failed: bool) -> str:
            name = self._files.create()
            on_failure.callback(self._files.remove, name)
            query = "SELECT content FROM lines WHERE batch = ? AND failed = ? ORDER BY position"
            self._files.append(name, (content for (content,) in self._db.execute(query, (batch.id, failed))))
            return self._add_file(name, f"{batch.id}_{suffix}.jsonl", "batch_output").id

        with ExitStack() as on_failure:
            with self._db:
                if final_status == "expired":
                    for work in self.pending([batch], 0, batch.request_counts.total):
                        self._answer(batch, work.position, work.line.expiry())
                batch.output_file_id = export("output", False) if batch.request_counts.completed else None
                batch.error_file_id = export("error", True) if batch.request_counts.failed else None
                batch.status = final_status
                setattr(batch, f"{final_status}_at", now())
                self._put(batch)
                self._db.execute("DELETE FROM lines WHERE batch = ?", (batch.id,))
            on_failure.pop_all()


def _adopt_model(batch: BatchObject, line: BatchLine, find_model: Callable[[bytes], str]) -> LineResult | None:
    try:
        name = find_model(line.body)
    except RequestError as error:
        return line.failure(error)
    if batch.model not in ("", name):
        problem = f"a batch has one model, and line {line.number} names {name!r} after {batch.model!r}; split the file"
        raise RequestError("input_file_id", problem)
    batch.model = name
    return None
