"""The state pool of recurrent layers, and a step's work lists for them.

    spans   first row, the state to start from (-1: zeros), first stop, end stop
    stops   end row, the state to write when the rows before that are done; a span's last is its slot's live state
    owners  by row, the index of its span

Padding spans have no stops, and padding rows have the owner -1. The lists take the host's positions to be exact.
"""

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Ints, Layout
from radixlm.layers import Decoder
from radixlm.layers.caches import Recurrent
from radixlm.plan import StateMoves


def find_recurrent(model: Decoder) -> dict[int, Recurrent]:
    caches = (block.mixer.cache for block in model.blocks)
    return {layer: cache for layer, cache in enumerate(caches) if isinstance(cache, Recurrent)}


def count_state_bytes(model: Decoder) -> int:
    """Of one sequence, over all layers."""
    return torch.float32.itemsize * sum(cache.num_floats for cache in find_recurrent(model).values())


def allocate_states(model: Decoder, num_states: int, device: torch.device) -> Tensor:
    """[recurrent layer, state, float]; the layers are alike. The host's memory is left untouched until it is needed."""
    caches = find_recurrent(model).values()
    (num_floats,) = {cache.num_floats for cache in caches} or {0}
    create = torch.empty if device.type == "cpu" else torch.zeros
    return create(len(caches), num_states, num_floats, dtype=torch.float32, device=device)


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
    return work
