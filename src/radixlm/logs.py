"""Sets up what the engine prints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("radixlm")


def configure_logging(level: str) -> None:
    """Log to standard error from `level` up, unless the program has handlers of its own."""
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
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
