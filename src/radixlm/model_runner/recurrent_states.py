"""The state pool of recurrent layers, and a step's work lists for them.

    spans   first row, the state to start from (-1: zeros), first stop, end stop
    stops   end row, the state to write when the rows before that are done; a span's last is its slot's live state
    owners  by row, the index of its span

A step that has spans of MIN_LONG_SPAN rows or more also cuts those into chunks, which begin anew at each stop:

    chunks      first row, end row, the index of its span, the state to write after it (-1: none). It may have no rows
    long_spans  first chunk, end chunk, the live state; the longest span comes first

Padding spans have no stops, and padding rows have the owner -1. The lists take the host's positions to be exact.
"""

import math

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import MIN_LONG_SPAN, RECURRENT_CHUNK, Ints, Layout
from radixlm.layers import Decoder
from radixlm.layers.caches import CacheKey, ExtraState, Recurrent
from radixlm.layers.weights import find_weighted
from radixlm.plan import StateMoves


def find_recurrent(model: Decoder) -> dict[int, Recurrent]:
    caches = (block.mixer.cache for block in model.blocks)
    return {layer: cache for layer, cache in enumerate(caches) if isinstance(cache, Recurrent)}


def place_states(model: Decoder, kernels: Kernels) -> tuple[dict[CacheKey, int | slice], int, int]:
    """The rows of the pool that each recurrent layer takes, their number, and their floats. The mixers are alike."""
    mixers = find_recurrent(model)
    (num_floats,) = {cache.count_floats(kernels) for cache in mixers.values()} or {0}
    rows: dict[CacheKey, int | slice] = {layer: row for row, layer in enumerate(mixers)}
    count = len(rows)
    for layer in mixers:
        for _, part in find_weighted(model.blocks[layer]):
            if isinstance(part, ExtraState):
                first, count = count, count + math.ceil(part.num_state_floats / num_floats)
                rows[layer, part.INDEX] = slice(first, count)
    return rows, count, num_floats


def count_state_bytes(model: Decoder, kernels: Kernels) -> int:
    """Of one sequence, over all layers."""
    _, num_rows, num_floats = place_states(model, kernels)
    return torch.float32.itemsize * num_rows * num_floats


def allocate_states(model: Decoder, kernels: Kernels, num_states: int) -> Tensor:
    """[row, state, float]; see `place_states`. The host's memory is left untouched until it is needed."""
    _, num_rows, num_floats = place_states(model, kernels)
    create = torch.empty if kernels.device.type == "cpu" else torch.zeros
    return create(num_rows, num_states, num_floats, dtype=torch.float32, device=kernels.device)


def schedule_states(layout: Layout) -> dict[str, Ints]:
    """Neighbouring spans of one slot become one. If all have one row, the shapes depend only on their number."""
    is_first = np.diff(layout.slots, prepend=-1) != 0
    slots, starts, first_rows = layout.slots[is_first], layout.starts[is_first], layout.first_rows[is_first]
    count, num_rows = len(slots), int(layout.lengths.sum())
    end_rows = np.append(first_rows, num_rows)[1:]
    sources, num_stops = np.where(starts > 0, slots, -1), np.ones(count, np.int32)
    stops = np.array([end_rows, slots]).T

    restores, saves = layout.state_moves or StateMoves({}, {})
    if restores or saves:
        index_of = dict(zip(slots.tolist(), range(count), strict=True))
        sources[[index_of[slot] for slot in restores]] = list(restores.values())
        extra = [(index_of[slot], *save) for slot, some in saves.items() for save in some]
        spans, positions, targets = np.array(extra, np.int32).reshape(-1, 3).T
        stops = np.insert(stops, spans, np.array([first_rows[spans] + positions - starts[spans], targets]).T, axis=0)
        np.add.at(num_stops, spans, 1)

    size, end_stops = layout.num_padded_rows or count, num_stops.cumsum()
    work = {
        "spans": np.full((size, 4), -1, np.int32),
        "stops": np.zeros((max(2 * size, len(stops)), 2), np.int32),
        "owners": np.full(layout.num_padded_rows or num_rows, -1, np.int32),
    }
    work["spans"][:count] = np.array([first_rows, sources, end_stops - num_stops, end_stops]).T
    work["stops"][: len(stops)] = stops
    work["owners"][:num_rows] = np.arange(count).repeat(end_rows - first_rows)
    if layout.lengths.max(initial=0) >= MIN_LONG_SPAN:
        work |= _cut_chunks(work, end_rows - first_rows)
    return work


def _cut_chunks(work: dict[str, Ints], lengths: Ints) -> dict[str, Ints]:
    chunks: list[tuple[int, int, int, int]] = []
    long_spans = []
    for span in np.argsort(-lengths)[: np.count_nonzero(lengths >= MIN_LONG_SPAN)].tolist():
        (begin, _, first_stop, end_stop), first_chunk = work["spans"][span].tolist(), len(chunks)
        for end, target in work["stops"][first_stop:end_stop].tolist():
            *whole, last = range(begin, end, RECURRENT_CHUNK) or [begin]
            chunks += [*((row, row + RECURRENT_CHUNK, span, -1) for row in whole), (last, end, span, target)]
            begin = end
        long_spans.append((first_chunk, len(chunks), target))
    return {"chunks": np.array(chunks, np.int32), "long_spans": np.array(long_spans, np.int32)}
