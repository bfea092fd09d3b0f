"""NGRAM: drafts are what followed a sequence's last tokens where they occurred before. Integers only.

It looks in the sequence itself, and in an archive of what finished requests left in the prefix cache. A guess is tied
to positions, so the device can pick it up wherever the step in flight turns out to end.

Whether a guess was right shows in the tokens that follow, drafted or not. So chances are learned at no cost.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from radixlm.kv_cache import Allocation
from radixlm.plan import Draft
from radixlm.scheduler import Sequence
from radixlm.scheduler.drafts import DraftEstimator

TOKEN_BYTES = 4
MIN_MATCH = 2
GOOD_MATCH = 8  # a longer one is not looked for
MAX_MATCH = 64  # longer ones are no likelier to go on
MAX_SEARCHES = 8  # in a step; more sequences take turns
TOKENS_PER_PAUSE = 4096  # after a search through this many tokens, a sequence waits a token for the next
LEARNING_RATE = 1 / 32

ARCHIVE_TOKENS = 1 << 20
KEY_TOKENS = 4
MAX_QUOTE = 2048
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class NgramArchive:
    """A ring of finished sequences, and the latest place of each run of KEY_TOKENS in it. Namespaces stay apart."""

    def __init__(self) -> None:
        self._tokens = np.empty(ARCHIVE_TOKENS, np.int32)
        self._owners = np.empty(ARCHIVE_TOKENS, np.int64)  # the hash of each token's namespace
        self._ends = np.empty(ARCHIVE_TOKENS, np.int32)  # by the hash of a run: the place after it
        self.clear()

    def clear(self) -> None:
        """In place, so that the process holds the same 16 MiB from its start on."""
        self._tokens[:] = self._owners[:] = self._ends[:] = self._cursor = 0

    def add(self, namespace: Hashable, tokens: array[int]) -> None:
        new = np.append(np.frombuffer(tokens[1 - ARCHIVE_TOKENS :], np.int32), -1)  # which no draft goes past
        if len(new) <= KEY_TOKENS + 1:
            return
        first = self._cursor if self._cursor + len(new) <= ARCHIVE_TOKENS else 0
        self._cursor = end = first + len(new)
        self._tokens[first:end], self._owners[first:end] = new, hash(namespace)
        keys = np.full(len(new) - KEY_TOKENS - 1, hash(namespace), np.int64).view(np.uint64)
        for index in range(KEY_TOKENS):
            keys = (keys + new[index : index + len(keys)].astype(np.uint32)) * MULTIPLIER
        self._ends[(keys >> np.uint64(32)) % np.uint64(ARCHIVE_TOKENS)] = np.arange(first + KEY_TOKENS, end - 1)

    def find(self, namespace: Hashable, tokens: array[int]) -> tuple[array[int], int] | None:
        """A passage, and the place in it that may follow the last of `tokens`."""
        key = owner = hash(namespace)
        for token_id in tokens[-KEY_TOKENS:]:
            key = (key + token_id % 2**32) * int(MULTIPLIER) % 2**64
        place = int(self._ends[(key >> 32) % ARCHIVE_TOKENS])
        if not place or self._owners[place] != owner or self._tokens[place - 1] != tokens[-1]:
            return None
        first, after = max(place - MAX_MATCH, 0), self._tokens[place : place + MAX_QUOTE]
        end = place + int(np.append(after == -1, True).argmax())
        return array("i", self._tokens[first:end].tobytes()), place - first


@dataclass(slots=True)
class NgramMatch:
    """A sequence's guess: its token at a position will be `source[position + shift]`."""

    seq: Sequence
    text: bytearray = field(default_factory=bytearray)  # the tokens that have been seen
    source: array[int] | None = None
    shift: int = 0
    num_matched: int = 0  # tokens up to the last that has been seen
    is_tried: bool = False  # whether drafts have come from this guess
    next_search: int = 0  # the sequence's length by then


class NgramEstimator(DraftEstimator):
    def __init__(self, vocab_size: int, *, archives: bool) -> None:
        self._vocab_size = vocab_size
        self._archive = NgramArchive() if archives else None
        self._matches: dict[Allocation, NgramMatch] = {}
        self._num_searches = 0
        # That a match goes on for another token, by `_grade`.
        self._chances = [0.0, 0.0, 0.3, 0.45, 0.6, 0.75, 0.85, 0.92, 0.96]

    def admit(self, seq: Sequence, alloc: Allocation) -> None:
        self._matches[alloc] = NgramMatch(seq)

    def release(self, seq: Sequence, alloc: Allocation) -> None:
        del self._matches[alloc]
        if self._archive and seq.finish:
            self._archive.add(seq.namespace, seq.tokens[max(seq.num_cached_tokens - MAX_MATCH, 0) :])

    def begin_step(self) -> None:
        self._num_searches = 0

    def estimate(self, seq: Sequence, alloc: Allocation, limit: int) -> list[float]:
        match = self._matches[alloc]
        self._advance(match)
        is_due = len(seq.tokens) >= match.next_search and self._num_searches < MAX_SEARCHES
        if match.num_matched < GOOD_MATCH and is_due:
            self._search(match)
        if match.source is None or not limit:
            return []
        # The guess must also hold for what is in flight. Drafts from an older guess will have failed.
        num_unseen = seq.num_planned - len(seq.tokens)
        num_unseen = num_unseen if match.is_tried else min(num_unseen, 1)
        chances, chance = [], 1.0
        for index in range(num_unseen + limit):
            chance *= self._chances[_grade(match.num_matched + index)]
            chances.append(chance)
        return chances[num_unseen:]

    def complete(self, seq: Sequence, alloc: Allocation, draft: Draft) -> Draft | None:
        match, first = self._matches[alloc], len(seq.tokens)
        assert match.source is not None
        num_unseen = seq.num_planned - first
        count = num_unseen + draft.num_tokens
        guess = match.source[first + match.shift : first + match.shift + count].tolist()
        if match.source is seq.tokens:  # a match that runs into its own continuation repeats
            guess = (guess * count)[:count]
        # A prompt's pictures are keys, not tokens.
        count = next((i for i, token_id in enumerate(guess) if not 0 <= token_id < self._vocab_size), len(guess))
        if count <= num_unseen:
            return None
        match.is_tried = True
        return draft._replace(num_tokens=count - num_unseen, guess_first=first, guess=guess[:count])

    def reset(self) -> None:
        if self._archive:
            self._archive.clear()

    def _advance(self, match: NgramMatch) -> None:
        """Compare the guess with the new tokens, and update the acceptance estimates."""
        tokens, first = match.seq.tokens, len(match.text) // TOKEN_BYTES
        match.text += tokens[first:].tobytes()
        for position in range(first, len(tokens)):
            if match.source is None:
                break
            place, grade = position + match.shift, _grade(match.num_matched)
            is_right = place < len(match.source) and match.source[place] == tokens[position]
            self._chances[grade] += LEARNING_RATE * (is_right - self._chances[grade])
            match.num_matched += 1
            if not is_right:
                match.source, match.num_matched = None, 0

    def _search(self, match: NgramMatch) -> None:
        """Adopt the longest match, and of those the latest."""
        tokens, text = match.seq.tokens, match.text
        self._num_searches += 1
        match.next_search = len(tokens) + len(tokens) // TOKENS_PER_PAUSE + -(-len(self._matches) // MAX_SEARCHES)

        def consider(source: array[int], place: int) -> None:
            count, most = 0, min(place, len(tokens), MAX_MATCH)
            while count < most and source[place - 1 - count] == tokens[-1 - count]:
                count += 1
            if count >= MIN_MATCH and count > match.num_matched:
                match.source, match.shift, match.num_matched, match.is_tried = source, place - len(tokens), count, False

        end = len(text) - TOKEN_BYTES
        while match.num_matched < GOOD_MATCH:
            suffix = text[-max(match.num_matched + 1, MIN_MATCH) * TOKEN_BYTES :]
            if (found := text.rfind(suffix, 0, end)) < 0:
                break
            end = found + len(suffix) - 1
            if found % TOKEN_BYTES == 0:
                consider(tokens, (end + 1) // TOKEN_BYTES)
        if self._archive and (quote := self._archive.find(match.seq.namespace, tokens)):
            consider(*quote)


def _grade(num_matched: int) -> int:
    """2 and 3 have grades of their own; then each doubling has one."""
    return num_matched if num_matched < 4 else min(num_matched, MAX_MATCH).bit_length() + 1
