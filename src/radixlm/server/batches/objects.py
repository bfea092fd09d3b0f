"""OpenAI's file and batch objects. The index stores the same JSON that clients get, so a new field needs a default."""

import time
import uuid
from typing import Any, Literal

from msgspec import Struct, field

WINDOW_SECONDS = 24 * 3600

FinalStatus = Literal["completed", "cancelled", "expired"]


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class FileObject(Struct, kw_only=True):
    id: str
    object: str = "file"
    bytes: int
    created_at: int = field(default_factory=now)
    filename: str
    purpose: str
    status: str = "processed"


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchObject(Struct, kw_only=True):
    id: str
    object: str = "batch"
    endpoint: str
    model: str  # only a server with this served model name runs the batch
    input_file_id: str
    completion_window: str = "24h"
    status: Literal["in_progress", "cancelling"] | FinalStatus = "in_progress"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: dict[str, Any] | None = None  # never stored: a reply uses it to say why the batch is waiting
    created_at: int
    in_progress_at: int
    expires_at: int
    completed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    metadata: dict[str, str] | None = None

    @property
    def final_status(self) -> FinalStatus | None:
        """The status with which an unfinished batch must end now, or None if it goes on."""
        counts = self.request_counts
        if self.status == "cancelling":
            return "cancelled"
        if counts.completed + counts.failed == counts.total:
            return "completed"
        return "expired" if now() >= self.expires_at else None
