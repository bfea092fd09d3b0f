"""A feature's place in the loop. The loop calls these hooks, on its own thread, and knows no feature by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from radixlm.types import Event, Finish


class Part:
    def list_handlers(self) -> Mapping[type, Callable[[Any], None]]:
        """For the commands that it obeys."""
        return {}

    def attend(self) -> None:
        """Get on with what other threads have finished. Called before every step, and before the loop sleeps."""

    def check(self) -> None:
        """Raise if the engine must stop. Called before a step's events go out."""

    def release(self, events: list[Event]) -> None:
        """These have gone out, and the scheduler has settled."""

    def cancel(self, rid: str | None, finish: Finish) -> None:
        """End a request that it holds, or all if `rid` is None."""

    def flush(self) -> None:
        """The prefix cache has been emptied."""

    def recover(self, error: Exception) -> None:
        """A step failed. Raise if there can be no other."""

    def close(self, error: BaseException | None) -> None:
        """The loop has ended."""
