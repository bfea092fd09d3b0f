"""Stands beside rank 0's loop, which NCCL or a long load may keep from noticing that its group has ended."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from radixlm.distributed import Group
    from radixlm.engine.ranks.processes import RankProcesses

GRACE = 3.0  # seconds in which the loop may end by itself


class Overseer:
    """It belongs to whoever runs the loop, and holds nothing of it."""

    def __init__(self, give_up: Callable[[str], None]) -> None:
        """`give_up` gets the reason why the group has ended, on another thread, if the loop goes on regardless."""
        self._give_up = give_up
        self._group: Group | None = None
        self._closed = threading.Event()

    def watch(self, group: Group, processes: RankProcesses) -> None:
        def wait() -> None:
            reason = group.pulse.wait()
            if not self._closed.wait(GRACE):
                processes.close()
                self._give_up(reason)

        self._group = group
        threading.Thread(target=wait, name="radixlm-overseer", daemon=True).start()

    def close(self) -> None:
        """Once the loop has ended, and has been freed with its CUDA graphs."""
        self._closed.set()
        if self._group:
            self._group.disconnect()
            self._group = None
