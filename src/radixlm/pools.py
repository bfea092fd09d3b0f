"""Thread pools for jobs whose time and memory grow with their size, such as bytes of text or pixels.

Each range of sizes has threads of its own. So a small job never waits behind a large one, and the total size in
progress is at most the sum, over the ranges, of the largest size times the number of threads.
"""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

FEW_THREADS = max(2, min(4, os.cpu_count() or 1))


class PoolsBySize:
    def __init__(self, name: str, num_threads: Mapping[float, int]) -> None:
        """`num_threads` goes by each range's largest size, in rising order. The last must cover every job."""
        self._pools = {size: ThreadPoolExecutor(count, f"radixlm-{name}") for size, count in num_threads.items()}

    def submit(self, size: int, work: Callable[..., T], *arguments: Any) -> Future[T]:
        return next(pool for largest, pool in self._pools.items() if size <= largest).submit(work, *arguments)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
