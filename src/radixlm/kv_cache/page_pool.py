"""The free list and the reference counts of one cache group's pages.

A page is in use while an allocation holds it, evictable while only the radix tree has it, and free otherwise.
"""

import numpy as np
from numpy.typing import NDArray

from radixlm.kv_cache.groups import CacheGroup

Pages = NDArray[np.int32]
HOLE = -1  # in a list of pages, where there is none


class PagePool:
    def __init__(self, group: CacheGroup) -> None:
        self.group, self.lookback = group, group.lookback
        self.num_pages = num_pages = group.num_pages
        self.num_free = num_pages
        self.num_evictable = 0
        self.num_readers = np.zeros(num_pages, np.int32)
        self.in_tree = np.zeros(num_pages, np.bool_)
        # A page's flag goes with its copies to other tiers. For a draft model, whose keys may lag behind the model's,
        # it says that the page has been written. For a snapshot, it says that it is a fallback.
        self.flags = np.zeros(num_pages, np.bool_)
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
        if self.group.is_draft or self.group.is_recurrent:
            self.flags[pages] = False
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
        """Pages that are in use enter the tree."""
        self.in_tree[pages] = True

    def evict(self, pages: Pages) -> None:
        """Free evictable pages."""
        self.in_tree[pages] = False
        self.num_evictable -= len(pages)
        self._give_back(pages)

    def unread(self, pages: Pages) -> Pages:
        unread: Pages = pages[self.num_readers[pages] == 0]
        return unread

    def _give_back(self, pages: Pages) -> None:
        self._free[self.num_free : self.num_free + len(pages)] = pages[::-1]
        self.num_free += len(pages)
