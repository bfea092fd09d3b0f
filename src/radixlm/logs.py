"""Sets up what the engine prints."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

logger = logging.getLogger("radixlm")


class JsonFormatter(logging.Formatter):
    """One object a line. It includes the record's `fields`, if it has any."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(entry | getattr(record, "fields", {}))


def configure_logging(level: str, format: str = "text") -> None:
    """Log to standard error from `level` up, unless the program has handlers of its own."""
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        plain = logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S")
        handler.setFormatter(JsonFormatter() if format == "json" else plain)
        logger.addHandler(handler)


@contextmanager
def download_progress() -> Iterator[None]:
    """Within this block, downloads show their progress only if the log level is info or below."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hide = not logger.isEnabledFor(logging.INFO) and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            enable_progress_bars()
