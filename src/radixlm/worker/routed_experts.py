"""Records the experts that each token was routed to, for trainers that replay them (`return_routed_experts`).

They are a cache group of their own, so prefix hits, eviction and the tiers treat them as they treat keys and values.
Each router writes its picks into a fixed buffer instead of scratch memory, which costs no launch and fits in a CUDA
graph. After the forward pass the picks are copied to their pages, and the requests that want them read those pages.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm.distributed import ModelSharding
from radixlm.kernels.moe import MoeOps
from radixlm.kernels.operands import Ints, Layout
from radixlm.kernels.transfer import download, upload
from radixlm.layers.moe import MoE, find_mixtures
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.plan import Admission

SLICE_VALUES = 1 << 24  # that are read from the pool at once


class ExpertsLayout(NamedTuple):
    """What a position holds: `top_k` experts for each of the model's layers. Those of a dense layer are 0."""

    mixtures: list[MoE | None]  # by layer; None also for a layer of another pipeline stage
    top_k: int

    @classmethod
    def of(cls, blocks: list[object]) -> "ExpertsLayout":
        mixtures = [next(iter(find_mixtures([block])), None) for block in blocks]
        return cls(mixtures, max((moe.router.routing.top_k for moe in mixtures if moe), default=0))

    @property
    def num_values(self) -> int:
        return len(self.mixtures) * self.top_k


@dataclass
class ExpertsReadout:
    """The picks of some spans, on their way to the host. A request's first span also brings the cached prefix's."""

    spans: list[tuple[int, int, int]]  # the slot, the span's length, and the number of positions that are read
    positions: Tensor
    slices: list[Tensor]  # int16 [position, layer * pick]

    def collect(self, accepted: dict[int, list[int]]) -> dict[int, tuple[int, list[bytes]]]:
        """By slot: the first position, and a row for it and each later one. Rejected drafts are left out."""
        values, positions = np.concatenate([each.numpy() for each in self.slices]), self.positions.numpy()
        rows, first, found = values.view(f"V{values[0].nbytes}").ravel().tolist(), 0, {}
        for slot, length, count in self.spans:
            num_rejected = length - 1 - len(accepted[slot]) if slot in accepted else 0
            found[slot] = int(positions[first]), rows[first : first + count - num_rejected]
            first += count
        return found


class RoutedExperts:
    def __init__(
        self, runner: ModelRunner, layout: ExpertsLayout, page_size: int, max_rows: int, sharding: ModelSharding | None
    ) -> None:
        """Its cache group follows those of the `runner`. No step has more than `max_rows` rows."""
        self.num_values, self._tables, self._page_size = layout.num_values, runner.tables, page_size
        self._pages, self._device = runner.tables.pages[len(runner.groups)], runner.kernels.device
        self._sharding = sharding if sharding and sharding.divides_caches else None
        self._is_own = np.ones(len(self._pages), np.bool_)  # by slot: false for another attention group's requests
        self._unread: dict[int, int | None] = {}  # by slot that wants them: where its next read starts, if it is new
        self._stored: tuple[Layout, Tensor, Tensor] | None = None  # the last step, with its positions and picks

        # A layer's picks are [row, stride] at its offset in one buffer. Layers without experts read its first zeros.
        ops, top_k = runner.kernels.ops(MoeOps), layout.top_k
        strides = np.array([ops.count_columns(moe.scorer.routing) if moe else 0 for moe in layout.mixtures])
        sizes = strides * (max_rows + -max_rows % 4)  # so that each begins on a 16-byte boundary, as scratch does
        offsets = np.where(strides, 4 * top_k + sizes.cumsum() - sizes, 0)
        self._picks = torch.zeros(4 * top_k + sizes.sum(), dtype=torch.int32, device=self._device)
        for moe, offset, size in zip(layout.mixtures, offsets, sizes, strict=True):
            if moe:
                moe.picks = self._picks[offset : offset + size]
        self._offsets = upload((offsets[:, None] + np.arange(top_k)).ravel(), self._device)
        self._strides = upload(strides.repeat(top_k), self._device)
        self.allocate_pool(1)

    def allocate_pool(self, num_pages: int) -> None:
        self.pool = torch.empty(num_pages, self._page_size, self.num_values, dtype=torch.int16, device=self._device)

    def admit(self, admission: Admission) -> None:
        slot, start = admission.slot, admission.request.routed_experts_start
        self._unread.pop(slot, None)
        if start is not None:
            self._unread[slot] = start
        if self._sharding:
            self._is_own[slot] = admission.dp_rank is None or admission.dp_rank == (self._sharding.dp_rank or 0)

    def store(self, layout: Layout) -> None:
        """Copy the picks of the forward pass to their pages. Call it before sampling, which moves the positions on."""
        spans = _list_rows(layout.slots, layout.starts, layout.lengths)
        rows = self._is_own[spans[0]].nonzero()[0]
        given = upload(np.vstack([spans[:, rows], rows]), self._device)
        places, positions = self._locate(given)
        picks = self._picks[self._offsets + given[3, :, None] * self._strides].short()
        self.pool.flatten(0, 1)[places] = picks
        self._stored = None if self._sharding or not self._unread else (layout, positions, picks)

    def read(self, layout: Layout) -> ExpertsReadout | None:
        """Start to download the picks of the requests that want them."""
        wanted = [index for index, slot in enumerate(layout.slots.tolist()) if slot in self._unread]
        if not wanted:
            return None
        slots, starts, lengths = layout.slots[wanted], layout.starts[wanted], layout.lengths[wanted]
        counts = lengths.copy()
        for index, slot in enumerate(slots.tolist()):
            if (first := self._unread[slot]) is not None:
                num_cached = max(starts[index] - first, 0)
                starts[index], counts[index] = starts[index] - num_cached, counts[index] + num_cached
                self._unread[slot] = None
        spans = list(zip(slots.tolist(), lengths.tolist(), counts.tolist(), strict=True))
        if self._stored and self._stored[0] is layout and np.array_equal(counts, layout.lengths):  # just its own rows
            return ExpertsReadout(spans, download(self._stored[1]), [download(self._stored[2])])
        rows = _list_rows(slots, starts, counts)
        places, positions = self._locate(upload(rows, self._device))
        slices, step = [], SLICE_VALUES // self.num_values
        for first in range(0, len(places), step):
            values = self.pool.flatten(0, 1)[places[first : first + step]]
            if self._sharding:
                is_own = upload(self._is_own[rows[0, first : first + step], None], self._device)
                values = self._sharding.merge_caches(values.int() * is_own).short()
            slices.append(download(values))
        return ExpertsReadout(spans, download(positions), slices)

    def _locate(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's place in the pool and its position, which is found as in `Kernels.locate`."""
        slots, starts, offsets = rows[:3]
        positions = torch.minimum(starts, self._tables.num_tokens[slots] - 1) + offsets
        pages = self._pages[slots, (positions // self._page_size).clamp_(max=self._pages.shape[1] - 1)]
        return pages * self._page_size + positions % self._page_size, positions


def _list_rows(slots: Ints, starts: Ints, lengths: Ints) -> np.ndarray:
    """int64 [3, row]: the slot and the start of each row's span, and its offset in that span."""
    offsets = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return np.array([slots.repeat(lengths), starts.repeat(lengths), offsets], np.int64)
