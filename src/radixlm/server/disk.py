"""Turns the errors of a full disk, from the operating system or from SQLite, into one HTTP 507."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from radixlm.errors import EngineError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reporting_full_disk(folder: object, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (
            getattr(error, "errno", None) in DISK_FULL_ERRNOS
            or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL"
        ):
            raise EngineError(f"the disk that holds {str(folder)!r} is full; {advice}", 507) from error
        raise
