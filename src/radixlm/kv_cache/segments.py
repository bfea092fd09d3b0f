"""How the disk tier divides a sequence's pages into files, and the key of each.

Positions are divided into blocks of `BLOCK_TOKENS`. A segment is a run of one cache group's pages within one block,
usually all of it. Shorter ones make it possible to resume in the middle of a block: at a snapshot of recurrent state,
and where a prompt or a reply ended.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from radixlm.kv_cache.groups import CacheGroup
from radixlm.kv_cache.radix_cache import PageMask
from radixlm.types import PlacedMedia

BLOCK_TOKENS = 64  # rounded up to whole pages


class Segment(NamedTuple):
    group: int
    first: int  # these count the sequence's pages
    end: int

    @property
    def where(self) -> tuple[int, slice]:
        """Its index into an array [group, page]."""
        return self.group, slice(self.first, self.end)


class SegmentedPrefix:
    """One sequence's tokens, as segments. It copies what it is given, so another thread may use it."""

    def __init__(
        self, groups: list[CacheGroup], page_size: int, context: str, tokens: array[int], media: Sequence[PlacedMedia]
    ) -> None:
        """`context` describes everything besides the tokens and the files that shaped the pages."""
        self._groups, self._page_size = groups, page_size
        self._block_pages, self._num_pages = count_block_pages(page_size), len(tokens) // page_size
        # A file's positions hold a negative token that only this process knows, so its digest is hashed instead.
        self._tokens = np.frombuffer(tokens, np.int32).clip(min=-1)
        self._runs: dict[int, list[tuple[int, int, bytes]]] = defaultdict(list)  # by the block in which they start
        for placed in media:
            for start, end in placed.runs:
                self._runs[start // page_size // self._block_pages].append((start, end, placed.media.digest))
        self._chain = [hashlib.sha256(context.encode(errors="surrogatepass")).digest()]  # by block: all before it

    def compute_key(self, segment: Segment) -> bytes:
        block = (segment.end - 1) // self._block_pages
        while len(self._chain) <= block:
            self._chain.append(self._hash(len(self._chain) - 1, len(self._chain) * self._block_pages, None))
        return self._hash(block, segment.end, tuple(segment))

    def find_unwritten(self, start: int, ends: list[int]) -> PageMask:
        """The pages that a write may need, if the first `start` are stored already. No end lies before `start`."""
        positions, rows = np.arange(self._num_pages), []
        for group in self._groups:
            first = group.find_first_needed(start * self._page_size, self._page_size) if group.window else start - 1
            is_new = positions >= first - first % self._block_pages
            rows.append(np.isin(positions + 1, ends) if group.is_recurrent else is_new)
        return np.array(rows)

    def list_stored(self, held: PageMask, wanted: PageMask, ends: Iterable[int]) -> list[Segment]:
        """The segments that should be on disk, in order: whole blocks, and what else it takes to resume at `ends`.

        They are those whose pages are held, and the earlier blocks of full attention, whose pages were not wanted.
        """
        step, segments = self._block_pages, set[Segment]()
        for index, group in enumerate(self._groups):
            usable = held[index] | (~wanted[index] if group.lookback is None else False)
            blocks = np.flatnonzero(usable[: len(usable) // step * step].reshape(-1, step).all(axis=1)).tolist()
            segments |= {Segment(index, i * step, (i + 1) * step) for i in blocks if not group.is_recurrent}
        for end in ends:
            found = self._find_all(0, end, lambda segment: segment in segments or bool(held[segment.where].all()))
            segments.update(found or ())
        return sorted(segments, key=lambda segment: segment.end)

    def list_possible(self) -> Iterator[Segment]:
        """The last segment that each group needs at each position. No position can be resumed without these."""
        for end in range(1, self._num_pages + 1):
            for needed in self._list_needed(end - 1, end):
                yield from self._list_sources(needed)

    def find_longest(self, start: int, exists: Callable[[Segment], bool]) -> tuple[int, list[Segment]]:
        """The most pages after which a sequence could resume, and the segments that this takes.

        It can already resume after `start` pages, which is the answer if there is no better one.
        """
        step, limit = self._block_pages, self._num_pages
        if (group := next((i for i, each in enumerate(self._groups) if each.lookback is None), None)) is not None:
            ends = range(start - start % step + step, limit + 1, step)
            limit = next((end - 1 for end in ends if not exists(Segment(group, end - step, end))), limit)
        for end in range(limit, start, -1):
            if segments := self._find_all(start, end, exists):
                return end, segments[::-1]
        return start, []

    def _find_all(self, start: int, end: int, exists: Callable[[Segment], bool]) -> list[Segment] | None:
        """The segments with the pages past `start` that are needed to resume at `end`, or None if one is missing."""
        segments = []
        for needed in self._list_needed(start, end):
            if (found := next(filter(exists, self._list_sources(needed)), None)) is None:
                return None
            segments.append(found)
        return segments

    def _list_sources(self, needed: Segment) -> list[Segment]:
        """The segments that could supply `needed`. A window may begin inside a block that is stored from its start."""
        offset = 0 if self._groups[needed.group].is_recurrent else needed.first % self._block_pages
        return [needed._replace(first=needed.first - offset), needed] if offset else [needed]

    def _list_needed(self, start: int, end: int) -> Iterator[Segment]:
        """The last group's last one first, since that is the likeliest to be missing."""
        for index, group in reversed(list(enumerate(self._groups))):
            first, stop = group.find_first_needed(end * self._page_size, self._page_size), end
            while stop > max(first, start):
                yield Segment(index, cut := max(first, stop - 1 - (stop - 1) % self._block_pages), stop)
                stop = cut

    def _hash(self, block: int, end: int, label: object) -> bytes:
        first, stop = block * self._block_pages * self._page_size, end * self._page_size
        runs = [run for run in self._runs.get(block, ()) if run[0] < stop]
        described = repr((label, runs)).encode() + b"\0"
        return hashlib.sha256(self._chain[block] + described + self._tokens[first:stop].tobytes()).digest()


def count_block_pages(page_size: int) -> int:
    return -(-BLOCK_TOKENS // page_size)
