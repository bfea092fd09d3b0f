"""Chooses the next token of each sequence. Rows that ask for nothing special cost the host nothing."""

from collections.abc import Container, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Ints, Tables
from radixlm.kernels.transfer import upload
from radixlm.sampling.adjust import Adjustment, adjust
from radixlm.sampling.logprobs import Readout, count_slice_rows
from radixlm.sampling.processors import LogitProcessors
from radixlm.types import LogprobQuery, Request


class Masks(NamedTuple):
    """Grammar bitmasks for some slots. A slot with drafts is listed once for each of its masked rows, in order."""

    slots: list[int]
    bits: Ints  # [slot, word], as `Kernels.mask` takes them


class SampleTargets(NamedTuple):
    """Where the sampling kernel finds each row's position and settings, and leaves its token."""

    slots: Tensor
    tables: Tables


class Sampler:
    def __init__(self, kernels: Kernels, tables: Tables, processors: LogitProcessors | None = None) -> None:
        self._processors = processors
        self._kernels = kernels
        self._tables = tables
        self._adjustments: dict[int, Adjustment] = {}  # by slot, like the next
        self._queries: dict[int, LogprobQuery] = {}
        self._slots: list[int] = []  # of the last call, which the next usually repeats
        self._device_slots = tables.num_tokens[:0]

    def admit(self, slot: int, request: Request) -> None:
        self._adjustments.pop(slot, None)
        self._queries.pop(slot, None)
        if self._processors:
            self._processors.admit(slot, request)
        if Adjustment.is_needed(request):
            self._adjustments[slot] = Adjustment(request)
        if request.logprobs is not None:
            self._queries[slot] = request.logprobs

    def sample(
        self, logits: Tensor, slots: list[int], masks: Masks | None, targets: SampleTargets | None = None
    ) -> tuple[Tensor, list[tuple[list[int], Readout]]]:
        """A token for each row, and readouts with the slots that they describe. Overwrites `logits`.

        The token is appended to its slot's. With `targets` it is not, and a slot may have several rows.
        """
        if slots != self._slots:
            self._slots, self._device_slots = slots, upload(np.array(slots, np.int32), logits.device)
        places, tables = targets or (self._device_slots, self._tables)
        for rows, some in self._slices(logits, self._adjustments):
            adjusted, lengths = logits[rows], tables.num_tokens[places[rows]]
            adjustments = [self._adjustments[slot] for slot in some]
            adjust(adjusted, self._device_slots[rows], lengths, adjustments, self._tables)
            logits[rows] = adjusted
        if self._processors:
            self._processors.apply(logits, slots, places, tables.num_tokens, self._tables.tokens)
        if masks is not None:
            rows_of = {slot: count(row) for row, slot in reversed(list(enumerate(slots)))}
            rows = upload(np.array([next(rows_of[slot]) for slot in masks.slots], np.int32), logits.device)
            self._kernels.mask(logits, rows, upload(masks.bits, logits.device))

        token_ids = self._kernels.sample(logits, places, tables)

        readouts = []
        for rows, some in self._slices(logits, self._queries):
            filters = self._tables.sampling[self._device_slots[rows]]
            scaled = logits[rows].div_(filters[:, :1].where(filters[:, :1] > 0, 1.0))
            readouts.append((some, Readout(scaled, token_ids[rows], [self._queries[slot] for slot in some], filters)))
        return token_ids, readouts

    def _slices(self, logits: Tensor, wanted: Container[int]) -> Iterator[tuple[Tensor, list[int]]]:
        """The rows whose slots are wanted, and those slots, a bounded number at a time."""
        rows = [row for row, slot in enumerate(self._slots) if slot in wanted] if wanted else []
        step = count_slice_rows(logits.shape[1], logits.device)
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            yield upload(np.array(some), logits.device), [self._slots[row] for row in some]
