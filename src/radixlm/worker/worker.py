"""A step in two launches, `forward` and `sample`. Neither waits for the device; `Pending.wait` alone does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

import numpy as np
from torch import Tensor

from radixlm.kernels.operands import Ints, Layout
from radixlm.kernels.transfer import Fence, download
from radixlm.layers import Embeddings
from radixlm.model_runner.model_runner import Forward
from radixlm.model_runner.slot_tables import write_admissions, write_jumps, write_pages
from radixlm.plan import NOT_FINITE, Plan, Result
from radixlm.sampling import Masks, Readout, Sampler, count_slice_rows
from radixlm.types import Logprob, LogprobQuery
from radixlm.worker.embeddings import Vectors


@dataclass(frozen=True)
class Launched:
    """A forward pass that the device has been given."""

    slots: list[int]  # that get a new token
    logits: Tensor | None  # a row for each of them
    prompt_readouts: list[tuple[int, Readout]]
    hidden_states: list[tuple[int, Tensor]]  # by slot, in order of position
    chunks: tuple[list[int], Tensor] | None = None  # slots that get no token yet, and whether their output is finite


@dataclass(frozen=True)
class Pending:
    """A whole step that the device has been given."""

    launched: Launched  # without its logits
    token_ids: Tensor | None
    readouts: list[tuple[list[int], Readout]]
    fence: Fence

    def wait(self) -> Result:
        self.fence.wait()  # the host waits for the device
        token_ids = [] if self.token_ids is None else self.token_ids.tolist()
        tokens = dict(zip(self.launched.slots, token_ids, strict=True))
        if chunks := self.launched.chunks:
            tokens |= {slot: NOT_FINITE for slot, ok in zip(chunks[0], chunks[1].tolist(), strict=True) if not ok}
        logprobs: dict[int, Logprob] = {}
        for slots, readout in self.readouts:
            logprobs.update(zip(slots, readout.collect(), strict=True))
        prompt_logprobs: dict[int, list[Logprob]] = {}
        for slot, readout in self.launched.prompt_readouts:
            prompt_logprobs.setdefault(slot, []).extend(readout.collect())
        states: dict[int, list[bytes]] = {}
        for slot, vectors in self.launched.hidden_states:
            states.setdefault(slot, []).extend(vector.tobytes() for vector in vectors.numpy())
        return Result(tokens, logprobs, prompt_logprobs, states)


class Stepper(Protocol):
    """A runner, or what wraps one."""

    def forward(self, plan: Plan) -> Launched: ...

    def sample(self, launched: Launched, masks: Masks | None = None) -> Pending: ...


def list_columns(plan: Plan) -> Ints:
    """Its spans as [field, span]."""
    return np.fromiter(chain.from_iterable(plan.spans), np.int32, 4 * len(plan.spans)).reshape(-1, 4).T.copy()


class Runner:
    def __init__(self, forward: Forward, execute: Callable[[Layout], Tensor]) -> None:
        """`execute` is `forward` itself, or a faster way to the same result."""
        self._model, self._kernels, self._tables = forward.model, forward.kernels, forward.tables
        self._forward, self._execute = forward, execute
        self._vectors = Vectors(self._model.norm.norm)
        self.sampler = Sampler(self._kernels, self._tables)
        self._num_given = np.zeros(len(self._tables.tokens), np.int32)  # by slot: the tokens that came from the host
        self._queries: dict[int, LogprobQuery | None] = {}

    def forward(self, plan: Plan) -> Launched:
        slots, starts, lengths, num_logits = columns = self._begin(plan)
        end_rows = lengths.cumsum(dtype=np.int32)
        samples = starts + lengths >= self._num_given[slots]
        num_scored = num_logits - samples
        scoring = num_scored.nonzero()[0]

        # The hidden states come back in this order: those to sample from, those that score prompts, and the last of
        # each unfinished prompt. A NaN spreads to earlier rows of its chunk, which must then stay out of the cache.
        output_rows: Ints | None = None
        if len(scoring) or end_rows[-1] > samples.sum():
            scored_rows = [end_rows[i] - num_logits[i] + np.arange(num_scored[i], dtype=np.int32) for i in scoring]
            output_rows = np.concatenate([end_rows[samples] - 1, *scored_rows, end_rows[~samples] - 1])
        hidden = self._run(plan, columns, output_rows)

        sampled_slots = slots[samples].tolist()
        row, readouts, states = len(sampled_slots), [], []
        for index in scoring:
            span, count = plan.spans[index], int(num_scored[index])
            first_position = span.start + span.length - span.num_logits
            readouts += [(span.slot, r) for r in self._score(span.slot, first_position, hidden[row : row + count])]
            if span.slot in self._vectors.readers:
                states.append((span.slot, self._vectors.read(hidden[row : row + count])))
            row += count
        for slot in self._vectors.readers and self._vectors.readers.intersection(sampled_slots):
            states.append((slot, self._vectors.read(hidden[sampled_slots.index(slot)][None])))
        logits = self._model.logits(self._kernels, hidden[: len(sampled_slots)]) if sampled_slots else None
        chunks = None
        if len(sampled_slots) < len(slots):
            chunks = slots[~samples].tolist(), download(hidden[row:].isfinite().all(dim=1))
        return Launched(sampled_slots, logits, readouts, states, chunks)

    def forward_drafts(self, plan: Plan, draft: Callable[[], Layout]) -> Launched:
        """For a plan with drafts: logits for every row. `draft` is called once the tables are up to date."""
        self._apply(plan)
        layout = draft()
        hidden, slots = self._compute(layout, None), layout.slots.repeat(layout.lengths).tolist()
        readers = self._vectors.readers.intersection(slots)  # they have no drafts
        states = [(slot, self._vectors.read(hidden[slots.index(slot)][None])) for slot in readers]
        return Launched(slots, self._model.logits(self._kernels, hidden), [], states)

    def sample(self, launched: Launched, masks: Masks | None = None) -> Pending:
        token_ids = None
        readouts: list[tuple[list[int], Readout]] = []
        if launched.logits is not None:
            token_ids, readouts = self.sampler.sample(launched.logits, launched.slots, masks)
            token_ids = download(token_ids)
        return Pending(replace(launched, logits=None), token_ids, readouts, Fence(self._kernels.device))

    def execute_with(self, execute: Callable[[Layout], Tensor]) -> None:
        """For when the addresses in graphs or recordings no longer hold."""
        self._execute = execute

    def check_device(self) -> None:
        """Wait for the device, and raise if it can no longer be used."""
        Fence(self._kernels.device).wait()

    def _begin(self, plan: Plan) -> Ints:
        """Apply a plan's changes to the tables. Returns its spans as [field, span]."""
        self._apply(plan)
        return list_columns(plan)

    def _run(self, plan: Plan, columns: Ints, output_rows: Ints | None) -> Tensor:
        """Compute the spans. Returns the hidden states of `output_rows`."""
        slots, starts, lengths, _ = columns
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        layout = Layout(
            slots, starts, lengths, first_rows, plan.shared_prefixes, output_rows, state_moves=plan.state_moves
        )
        return self._compute(layout, self._vectors.find_embeddings(layout, self._kernels.device))

    def _compute(self, layout: Layout, embeddings: Embeddings | None) -> Tensor:
        return self._execute(layout) if embeddings is None else self._forward(layout, embeddings)

    def _apply(self, plan: Plan) -> None:
        if plan.admissions:
            write_admissions(self._tables, plan.admissions)
        for slot, request, tokens in plan.admissions:
            self._num_given[slot] = len(tokens)
            self.sampler.admit(slot, request)
            self._vectors.admit(slot, request)
            self._queries[slot] = request.logprobs
            self._forward.admit(slot, request)
        if plan.page_writes:
            write_pages(self._tables, plan.page_writes)
        if plan.jumps:
            write_jumps(self._tables, plan.jumps)
        for slot, first, tokens in plan.jumps:
            self._num_given[slot] = first + len(tokens)

    def _score(self, slot: int, first_position: int, hidden: Tensor) -> Iterator[Readout]:
        """How likely each position found the prompt's next token, a slice at a time."""
        query, end = self._queries[slot], first_position + len(hidden)
        if query is None or query.prompt_start is None or query.prompt_start >= end:
            return  # these are wanted only as hidden states
        first = max(first_position, query.prompt_start)
        hidden, targets = hidden[first - first_position :], self._tables.tokens[slot, first + 1 : end + 1].clone()
        step = count_slice_rows(self._model.embedding.num_outputs[0], hidden.device)
        for states, token_ids in zip(hidden.split(step), targets.split(step), strict=True):
            yield Readout(self._model.logits(self._kernels, states), token_ids, [query] * len(states))
