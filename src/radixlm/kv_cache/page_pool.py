"""Who holds each page of one cache group.

A page is in use while a lease reads it, evictable while only the tree has it, and free otherwise.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int32]
HOLE = -1  # stands where a page was given up


class PagePool:
    def __init__(self, num_pages: int, window: int | None = None) -> None:
        self.num_pages = num_pages
        self.window = window  # the group's layers see this many positions, the current one included
        self.num_free = num_pages
        self.num_evictable = 0
        self.num_readers = np.zeros(num_pages, np.int32)
        self.in_tree = np.zeros(num_pages, np.bool_)
        # A stack, so that memory which was touched once is used again before fresh memory is.
        self._free = np.arange(num_pages - 1, -1, -1, dtype=np.int32)

    @property
    def num_available(self) -> int:
        return self.num_free + self.num_evictable

    def take(self, count: int) -> Pages:
        """Free pages, each now with one reader."""
        assert count <= self.num_free
        self.num_free -= count
        pages = self._free[self.num_free : self.num_free + count][::-1].copy()
        self.num_readers[pages] = 1
        return pages

    def hold(self, pages: Pages) -> None:
        """Add a reader to pages of the tree."""
        self.num_evictable -= len(self.unread(pages))
        self.num_readers[pages] += 1

    def drop(self, pages: Pages) -> None:
        """Remove a reader."""
        self.num_readers[pages] -= 1
        unread = self.unread(pages)
        orphans = unread[~self.in_tree[unread]]
        self.num_evictable += len(unread) - len(orphans)
        self._give_back(orphans)

    def adopt(self, pages: Pages) -> None:
        """The tree takes a share in pages that are being read."""
        self.in_tree[pages] = True

    def evict(self, pages: Pages) -> None:
        """The tree gives up pages that nobody reads."""
        self.in_tree[pages] = False
        self.num_evictable -= len(pages)
        self._give_back(pages)

    def unread(self, pages: Pages) -> Pages:
        unread: Pages = pages[self.num_readers[pages] == 0]
        return unread

    def _give_back(self, pages: Pages) -> None:
        self._free[self.num_free : self.num_free + len(pages)] = pages[::-1]
        self.num_free += len(pages)
