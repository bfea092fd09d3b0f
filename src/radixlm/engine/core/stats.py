"""The engine's load and throughput, for the log and for `Status`."""

import logging
import time

from radixlm.scheduler import Scheduler
from radixlm.types import Status

logger = logging.getLogger(__name__)
MIN_SECONDS_BETWEEN_LINES = 1.0


class EngineStats:
    def __init__(self, scheduler: Scheduler, num_steps_per_reading: int) -> None:
        self._accepts = scheduler.drafts.stats if scheduler.drafts else None
        self._scheduler = scheduler
        self._num_steps_per_reading = num_steps_per_reading
        self._tokens_per_second = 0.0
        self._logged_at = 0.0
        self.num_generated = 0
        self.restart()

    def restart(self) -> None:
        """Begin a reading, so that idle time does not count."""
        self._began, self._num_steps, self._num_tokens = time.monotonic(), 0, 0
        self._accepted_before = self._count_accepted()

    def count_step(self, num_tokens: int) -> None:
        self._num_steps += 1
        self._num_tokens += num_tokens
        self.num_generated += num_tokens
        if self._num_steps < self._num_steps_per_reading:
            return
        now, num_tokens = time.monotonic(), self._num_tokens + self._count_accepted() - self._accepted_before
        self._tokens_per_second = num_tokens / max(now - self._began, 1e-9)
        self.restart()
        if now - self._logged_at >= MIN_SECONDS_BETWEEN_LINES:
            self._logged_at, status = now, self.status(0)
            logger.info(
                "%.1f tokens/s, %d running, %d waiting, %d pool tokens in use",
                *(status.tokens_per_second, status.num_running, status.num_waiting, status.num_used_tokens),
            )

    def status(self, ticket: int, num_compiling: int = 0) -> Status:
        self._scheduler.free_stopped()
        scheduler, page_size = self._scheduler, self._scheduler.caches[0].page_size
        pools = [cache.largest_pool for cache in scheduler.caches]
        num_used = sum(pool.num_pages - pool.num_available for pool in pools) * page_size
        num_cached = sum(pool.num_evictable for pool in pools) * page_size
        return Status(
            ticket=ticket,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_used_tokens=num_used,
            num_cached_tokens=num_cached,
            tokens_per_second=self._tokens_per_second,
            num_waiting_tokens=scheduler.waiting.num_tokens,
            num_compiling=num_compiling,
            accept_lengths=self._accepts.read() if self._accepts else None,
            **{name: value for each in scheduler.connectors for name, value in each.read_usage().items()},
        )

    def _count_accepted(self) -> int:
        return self._accepts.num_accepted if self._accepts else 0
