"""Where a request waits before the scheduler sees it: for its prompt's pages, its pictures or its grammar."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from radixlm.scheduler.sequence import Guide, Sequence
from radixlm.types import Event, Finish, Request

Outcome = tuple[Request, Finish | Guide | None]  # the request as it goes on, with its failure or its guide


class Stage(ABC):
    """Only the loop's thread calls it. The waiting is done on others, which wake the loop."""

    @property
    @abstractmethod
    def num_waiting(self) -> int: ...

    @abstractmethod
    def wants(self, request: Request) -> bool: ...

    @abstractmethod
    def add(self, request: Request) -> None:
        """It comes back from `take_ready`, unless it is cancelled."""

    @abstractmethod
    def take_ready(self) -> Iterable[Outcome]:
        """Called before every step, and before the loop sleeps."""

    @abstractmethod
    def cancel(self, rid: str | None) -> list[str]:
        """Let go of one request, or of all if `rid` is None. Returns the ids of those that were here."""

    @abstractmethod
    def close(self) -> None: ...

    def turn_away(self, request: Request) -> None:  # noqa: B027
        """One that it wants is refused, since the queue is full."""

    def watch(self, seq: Sequence) -> None:  # noqa: B027
        """One that it wanted has been scheduled."""

    def release(self, events: Iterable[Event]) -> None:  # noqa: B027
        """Take note of the requests that end with these events. The scheduler has settled."""

    def flush(self) -> None:  # noqa: B027
        """The prefix cache has been emptied."""
