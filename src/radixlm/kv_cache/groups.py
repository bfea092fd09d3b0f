"""Cache groups: every kind of memory that a sequence keeps between steps.

    kind                            a page holds                      needed to resume at position n
    full or latent attention        `page_size` positions             every page before n
    sliding-window attention        the same                          the pages of the last `window` - 1 positions
    routed experts                  the same                          every page before n
    a drafter's keys                the same                          every page before n
    recurrent state                 a snapshot at the page's end      the snapshot at n

A sequence frees whatever it no longer needs in order to resume.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheGroup:
    """The model's attention groups come first, then the routed experts', the drafter's, and the recurrent one."""

    num_pages: int
    window: int | None = None  # a token attends to this many positions, its own included
    is_draft: bool = False
    # Snapshots are optional: a sequence has one only where the scheduler asks for it, and runs without any.
    is_recurrent: bool = False

    @property
    def lookback(self) -> int | None:
        """How many positions before n must be cached in order to resume at n. None means all."""
        return 1 if self.is_recurrent else None if self.window is None else self.window - 1

    def find_first_needed(self, position: int, page_size: int) -> int:
        """The first page that is needed in order to resume at `position`."""
        return 0 if (lookback := self.lookback) is None else max(position - lookback, 0) // page_size

    def count_held_tokens(self, num_tokens: int, chunk_tokens: int) -> int:
        """The most positions that a sequence holds while it computes `num_tokens`, with two chunks in flight."""
        return num_tokens if self.window is None else min(num_tokens, self.window + 2 * chunk_tokens)
