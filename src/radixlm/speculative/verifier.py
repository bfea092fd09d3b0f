"""Verifies drafts: keeps those that equal the model's own samples.

Every row is sampled as it would be in a step of its own: at its position, after the tokens before it. The device alone
finds out how many drafts were right, and sets the sequence's length. The host hears of it at commit.
"""

from collections import Counter
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Ints, Layout, Tables
from radixlm.kernels.transfer import Fence, download, upload
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.plan import DraftLimits, Plan, SharedPrefix, StateMoves
from radixlm.sampling import Masks, Readout, Sampler, SampleTargets
from radixlm.speculative.drafter import Drafter, write_guesses


class DraftRows(NamedTuple):
    """The rows that a step with drafts samples. The tensors are int32 [row], on the device."""

    layout: Layout  # of these rows: the decoding spans, and then the last row of each chunk that ends a prompt
    host_slots: list[int]
    slots: Tensor
    positions: Tensor  # of the token that each row chooses
    drafts: Tensor  # the tokens there; of no meaning in a span's last row
    preview: tuple[Tensor, Fence] | None  # the drafts on their way to the host, if a grammar needs them
    first_spare: int  # the first of the recurrent states that the step saves before its drafts

    def read(self) -> dict[int, list[int]]:
        """The drafts by slot. The host waits for the drafter, with the model's pass queued behind it."""
        if self.preview is None:
            return {}
        self.preview[1].wait()
        drafts = self.preview[0].tolist()
        return {slot: drafts[first : first + length - 1] for slot, first, length in list_spans(self.layout)}


class Verified(NamedTuple):
    """On the device."""

    num_accepted: Tensor  # by span that samples
    last_rows: Tensor  # that chose a span's last token, as far as the last span with drafts


class DraftVerifier:
    def __init__(
        self, drafter: Drafter, limits: DraftLimits, states: Tensor, first_spares: list[int], *, has_graphs: bool
    ) -> None:
        """A step saves one of the recurrent `states` for each draft. Steps take turns to start at `first_spares`."""
        self.drafter, self.limits, self._has_graphs = drafter, limits, has_graphs
        self._tables, self._device = drafter.tables, drafter.kernels.device
        self._states, self._first_spares = states, cycle(first_spares)
        self._indices = torch.arange(limits.max_rows, dtype=torch.int32, device=self._device)
        # The sampling kernel also appends each token to a row of a table. These rows overlap, and nothing reads them.
        width = self._tables.tokens.shape[1]
        self._discard = self._tables.tokens.new_zeros(width + limits.max_rows).unfold(0, width, 1)

    def propose(self, plan: Plan, layout: Layout, num_sampled: Ints) -> tuple[DraftRows, Layout]:
        """Run the drafter. Each span's last `num_sampled` rows are to be sampled.

        Returns those rows, and the layout in which the model is to compute the step.
        """
        if guessed := [draft for draft in plan.drafts if draft.guess]:
            write_guesses(self._tables, plan.spans, guessed)
        if others := [draft for draft in plan.drafts if not draft.guess]:
            self.drafter.propose(plan.spans, others)
        spans = num_sampled.nonzero()[0]
        lengths, ends = num_sampled[spans], (layout.starts + layout.lengths)[spans]
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        sampled = Layout(layout.slots[spans], ends - lengths, lengths, first_rows, [], None)
        host_slots = sampled.slots.repeat(lengths)
        offsets = np.arange(len(host_slots), dtype=np.int32) - first_rows.repeat(lengths)
        slots, ahead = upload(np.array([host_slots, offsets]), self._device)
        positions = self._tables.num_tokens[slots] + ahead
        drafts = self._tables.tokens[slots, positions]
        preview = (download(drafts), Fence(self._device)) if any(draft.has_grammar for draft in plan.drafts) else None
        rows = DraftRows(sampled, host_slots.tolist(), slots, positions, drafts, preview, next(self._first_spares))
        return rows, self._arrange(layout, plan, rows)

    def verify(
        self, sampler: Sampler, logits: Tensor, rows: DraftRows, masks: Masks | None
    ) -> tuple[Tensor, list[tuple[list[int], Readout]], Verified]:
        """Sample every row, and append to each sequence what it has gained. Returns what `Sampler.sample` does too."""
        tables, layout = self._tables, rows.layout
        by_row = Tables(
            self._discard, rows.positions.clone(), tables.num_prompt_tokens, tables.seeds[rows.slots],
            tables.sampling[rows.slots], tables.pages,
        )  # fmt: skip
        targets = SampleTargets(self._indices[: len(logits)], by_row)
        chosen, readouts = sampler.sample(logits, rows.host_slots, masks, targets)

        num_masked = Counter(masks.slots if masks else ())
        limits = np.array([num_masked.get(slot, length) - 1 for slot, _, length in list_spans(layout)])
        depths = np.arange(layout.lengths.max())
        grid = layout.first_rows[:, None] + np.minimum(depths, limits[:, None])
        given = upload(np.column_stack([layout.slots, grid, depths >= limits[:, None]]).astype(np.int64), self._device)
        slots, span_rows, is_last = given[:, 0], given[:, 1 : 1 + len(depths)], given[:, 1 + len(depths) :]
        num_accepted = ((chosen != rows.drafts)[span_rows] | is_last).argmax(dim=1)  # the first of them
        last_rows = span_rows[:, 0] + num_accepted
        positions = rows.positions[last_rows]
        tables.tokens[slots, positions] = chosen[last_rows].clamp_(min=0)  # it may be NOT_FINITE
        tables.num_tokens[slots] = positions + 1
        if len(self._states):
            self._roll_back(layout, last_rows, rows.first_spare)
        num_leading = np.flatnonzero(layout.lengths > 1).max(initial=-1) + 1
        return chosen, readouts, Verified(num_accepted, last_rows[:num_leading])

    def after_sampling(self, layout: Layout, verified: Verified | None) -> None:
        """Let a draft head store its keys for the step, whether or not that had drafts."""
        if not self.drafter.follows:
            return
        layout = replace(layout, shared_prefixes=[], state_moves=None)
        ends = np.array([layout.slots, layout.first_rows + layout.lengths - 1], np.int64)
        slots, last_rows = upload(ends, self._device)
        if verified:
            last_rows[: len(verified.last_rows)] = verified.last_rows
        self.drafter.follow(as_single_rows(layout) if self._has_graphs and verified else layout, slots, last_rows)

    def _arrange(self, layout: Layout, plan: Plan, drafts: DraftRows) -> Layout:
        if len(self._states):
            layout = replace(layout, state_moves=self._keep_states(drafts.layout, plan.state_moves, drafts.first_spare))
        if not self._has_graphs:
            singles = [(count, [i for i in spans if layout.lengths[i] == 1]) for count, spans in plan.shared_prefixes]
            return replace(layout, shared_prefixes=[SharedPrefix(*group) for group in singles if len(group[1]) > 1])
        # In a graph each row is a span. Those of one sequence share its context, and so need not each read it.
        grouped = {span for _, spans in plan.shared_prefixes for span in spans}
        own = [(d.num_computed, [d.span]) for d in plan.drafts if d.num_tokens and d.span not in grouped]
        rows = [range(first, first + length) for _, first, length in list_spans(layout)]
        shared = [
            SharedPrefix(n, [row for i in spans for row in rows[i]]) for n, spans in (*plan.shared_prefixes, *own)
        ]
        return replace(as_single_rows(layout), shared_prefixes=shared)

    def _keep_states(self, layout: Layout, moves: StateMoves | None, first_spare: int) -> StateMoves:
        """Have recurrent layers save their state before each draft."""
        restores, saves = moves or StateMoves({}, {})
        saves, spare = dict(saves), first_spare
        for (slot, _, length), start in zip(list_spans(layout), layout.starts.tolist(), strict=True):
            if length > 1:
                saves[slot] = sorted([*saves.get(slot, ()), *((start + 1 + i, spare + i) for i in range(length - 1))])
                spare += length - 1
        return StateMoves(restores, saves)

    def _roll_back(self, layout: Layout, last_rows: Tensor, first_spare: int) -> None:
        """Roll each sequence's recurrent state back to the one after its last accepted token."""
        spans, ends = (layout.lengths > 1).nonzero()[0], layout.first_rows + layout.lengths - 1
        after_row = first_spare + np.arange(ends[-1] + 1) - np.arange(len(ends)).repeat(layout.lengths)
        after_row[ends] = layout.slots
        given = upload(np.concatenate([spans, layout.slots[spans], after_row], dtype=np.int64), self._device)
        wanted, slots, states = given.split([len(spans), len(spans), len(after_row)])
        self._states.index_copy_(1, slots, self._states.index_select(1, states[last_rows[wanted]]))


def list_spans(layout: Layout) -> list[tuple[int, int, int]]:
    """Each one's slot, first row and length."""
    return list(zip(layout.slots.tolist(), layout.first_rows.tolist(), layout.lengths.tolist(), strict=True))
