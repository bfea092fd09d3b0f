"""Wraps the runner: has drafts written, computes them, and keeps those that equal the model's own samples.

Every row is sampled as it would be in a step of its own: at its position, after the tokens before it. The device alone
finds out how many drafts were right, and sets the sequence's length. The host hears of it at commit.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Layout, Tables
from radixlm.kernels.transfer import Fence, download, upload
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.plan import Plan, Result, SharedPrefix, StateMoves
from radixlm.sampling import Masks, Seats
from radixlm.speculative.drafter import Drafter
from radixlm.types import Logprob
from radixlm.worker import Launched, Pending, Runner
from radixlm.worker.worker import list_columns


class Rows(NamedTuple):
    """Of a step with drafts; all int32 [row], on the device."""

    slots: Tensor
    positions: Tensor  # of the token that each row chooses
    drafts: Tensor  # the tokens there; of no meaning in a span's last row


@dataclass(frozen=True, kw_only=True)
class Followed(Launched):
    layout: Layout


@dataclass(frozen=True, kw_only=True)
class Drafted(Followed):
    rows: Rows
    preview: tuple[Tensor, Fence] | None  # the drafts on their way to the host, if a grammar needs them

    def read_drafts(self) -> dict[int, list[int]]:
        """By slot. The host waits for the drafter, with the model's pass queued behind it."""
        if self.preview is None:
            return {}
        self.preview[1].wait()
        drafts = self.preview[0].tolist()
        return {slot: drafts[first : first + length - 1] for slot, first, length in _list_spans(self.layout)}


@dataclass(frozen=True)
class Verified(Pending):
    launched: Drafted
    num_accepted: Tensor  # by span

    def wait(self) -> Result:
        self.fence.wait()  # the host waits for the device
        assert self.token_ids is not None
        chosen, result = self.token_ids.tolist(), Result({}, {}, {}, {}, {}, {})
        logprobs: dict[int, list[Logprob]] = {}
        for slots, readout in self.readouts:
            for slot, logprob in zip(slots, readout.collect(), strict=True):
                logprobs.setdefault(slot, []).append(logprob)
        for (slot, first, _), count in zip(_list_spans(self.launched.layout), self.num_accepted.tolist(), strict=True):
            result.accepted[slot], result.token_ids[slot] = chosen[first : first + count], chosen[first + count]
            if slot in logprobs:
                result.accepted_logprobs[slot], result.logprobs[slot] = logprobs[slot][:count], logprobs[slot][count]
        for slot, vectors in self.launched.hidden_states:
            result.hidden_states[slot] = [vectors.numpy().tobytes()]
        return result


class Verifier:
    def __init__(
        self, runner: Runner, drafter: Drafter, max_rows: int, states: Tensor, first_spare: int, *, has_graphs: bool
    ) -> None:
        """Of the recurrent `states`, those from `first_spare` on are its own: one for each draft of a step."""
        self._runner, self._drafter, self._has_graphs = runner, drafter, has_graphs
        self._tables, self._device = drafter.tables, drafter.kernels.device
        self._states, self._first_spare = states, first_spare
        self._indices = torch.arange(max_rows, dtype=torch.int32, device=self._device)
        # The sampling kernel also appends each token to a row of a table. These rows overlap, and nothing reads them.
        width = self._tables.tokens.shape[1]
        self._discard = self._tables.tokens.new_zeros(width + max_rows).unfold(0, width, 1)

    def forward(self, plan: Plan) -> Launched:
        if not plan.drafts:
            launched = self._runner.forward(plan)
            return Followed(**vars(launched), layout=_lay_out(plan)) if self._drafter.follows else launched

        layout, found = _lay_out(plan), []

        def draft() -> Layout:
            self._drafter.propose(plan.spans, plan.drafts)
            rows = self._find_rows(layout)
            is_guided = any(draft.is_guided for draft in plan.drafts)
            found.append((rows, (download(rows.drafts), Fence(self._device)) if is_guided else None))
            return self._arrange(layout, plan)

        launched = self._runner.forward_drafts(plan, draft)
        return Drafted(**vars(launched), layout=layout, rows=found[0][0], preview=found[0][1])

    def sample(self, launched: Launched, masks: Masks | None = None) -> Pending:
        if not isinstance(launched, Followed):
            return self._runner.sample(launched, masks)
        layout = launched.layout
        if self._drafter.follows:
            self._drafter.before_sampling()
        pending: Pending
        if isinstance(launched, Drafted):
            pending, slots, last_rows = self._verify(launched, masks)
        else:
            pending = self._runner.sample(launched, masks)
            ends = np.array([layout.slots, layout.first_rows + layout.lengths - 1], np.int64)
            slots, last_rows = upload(ends, self._device)
        if self._drafter.follows:
            self._drafter.follow(
                as_single_rows(layout) if self._has_graphs and isinstance(launched, Drafted) else layout,
                slots,
                last_rows,
            )
        return pending

    def _find_rows(self, layout: Layout) -> Rows:
        offsets = np.arange(layout.lengths.sum(), dtype=np.int32) - layout.first_rows.repeat(layout.lengths)
        slots, ahead = upload(np.array([layout.slots.repeat(layout.lengths), offsets]), self._device)
        positions = self._tables.num_tokens[slots] + ahead
        return Rows(slots, positions, self._tables.tokens[slots, positions])

    def _arrange(self, layout: Layout, plan: Plan) -> Layout:
        """The step as the model is to compute it."""
        if len(self._states):
            layout = replace(layout, state_moves=self._keep_states(layout, plan.state_moves))
        if not self._has_graphs:
            singles = [(count, [i for i in spans if layout.lengths[i] == 1]) for count, spans in plan.shared_prefixes]
            return replace(layout, shared_prefixes=[SharedPrefix(*group) for group in singles if len(group[1]) > 1])
        # In a graph each row is a span. Those of one sequence share its context, and so need not each read it.
        grouped = {span for _, spans in plan.shared_prefixes for span in spans}
        own = [(d.num_computed, [d.span]) for d in plan.drafts if d.num_tokens and d.span not in grouped]
        rows = [range(first, first + length) for _, first, length in _list_spans(layout)]
        shared = [
            SharedPrefix(n, [row for i in spans for row in rows[i]]) for n, spans in (*plan.shared_prefixes, *own)
        ]
        return replace(as_single_rows(layout), shared_prefixes=shared)

    def _keep_states(self, layout: Layout, moves: StateMoves | None) -> StateMoves:
        """Have recurrent layers save their state before each draft."""
        restores, saves = moves or StateMoves({}, {})
        saves, spare = dict(saves), self._first_spare
        for (slot, _, length), start in zip(_list_spans(layout), layout.starts.tolist(), strict=True):
            if length > 1:
                saves[slot] = sorted([*saves.get(slot, ()), *((start + 1 + i, spare + i) for i in range(length - 1))])
                spare += length - 1
        return StateMoves(restores, saves)

    def _verify(self, launched: Drafted, masks: Masks | None) -> tuple[Verified, Tensor, Tensor]:
        """Also returns each span's slot, and the row of its last token."""
        assert launched.logits is not None
        tables, layout, rows, count = self._tables, launched.layout, launched.rows, len(launched.slots)
        seats = Tables(
            self._discard, rows.positions.clone(), tables.num_prompt_tokens, tables.seeds[rows.slots],
            tables.sampling[rows.slots], tables.pages,
        )  # fmt: skip
        sampler = self._runner.sampler
        chosen, readouts = sampler.sample(launched.logits, launched.slots, masks, Seats(self._indices[:count], seats))

        num_masked = Counter(masks.slots if masks else ())
        limits = np.array([num_masked.get(slot, length) - 1 for slot, _, length in _list_spans(layout)])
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
            self._roll_back(layout, last_rows)
        downloads = download(chosen), download(num_accepted)
        done = replace(launched, logits=None)
        return Verified(done, downloads[0], readouts, Fence(self._device), downloads[1]), slots, last_rows

    def _roll_back(self, layout: Layout, last_rows: Tensor) -> None:
        """Make each live state that after its span's last good row."""
        spans, ends = (layout.lengths > 1).nonzero()[0], layout.first_rows + layout.lengths - 1
        after_row = self._first_spare + np.arange(ends[-1] + 1) - np.arange(len(ends)).repeat(layout.lengths)
        after_row[ends] = layout.slots
        given = upload(np.concatenate([spans, layout.slots[spans], after_row], dtype=np.int64), self._device)
        wanted, slots, states = given.split([len(spans), len(spans), len(after_row)])
        self._states.index_copy_(1, slots, self._states.index_select(1, states[last_rows[wanted]]))


def _lay_out(plan: Plan) -> Layout:
    slots, starts, lengths, _ = list_columns(plan)
    return Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, [], None)


def _list_spans(layout: Layout) -> list[tuple[int, int, int]]:
    """Each one's slot, first row and length."""
    return list(zip(layout.slots.tolist(), layout.first_rows.tolist(), layout.lengths.tolist(), strict=True))
