"""Runs a plan in two launches, `forward` and `sample`. Neither waits for the device; only `PendingStep.wait` does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from torch import Tensor

from radixlm.kernels.operands import Ints, Layout
from radixlm.kernels.transfer import Fence, download, upload
from radixlm.model_runner.cpu_replay import accelerate
from radixlm.model_runner.dummy_batches import decode_layouts
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.sizing import WorkerSizes
from radixlm.model_runner.slot_tables import write_admissions, write_jumps, write_pages
from radixlm.plan import Plan
from radixlm.sampling import Masks, Readout, Sampler, count_slice_rows
from radixlm.sampling.processors import LogitProcessors
from radixlm.speculative.verifier import DraftVerifier
from radixlm.types import LogprobQuery
from radixlm.worker.embeddings import InputEmbeddings, download_hidden_states
from radixlm.worker.host_pools import HostPools
from radixlm.worker.media_features import MediaFeatures
from radixlm.worker.model_spec import ModelSpec
from radixlm.worker.pipeline import Pipeline
from radixlm.worker.pooler import Pooler
from radixlm.worker.routed_experts import RoutedExperts
from radixlm.worker.step import Finisher, ForwardPass, LaunchedStep, PendingStep


class Worker:
    def __init__(
        self,
        spec: ModelSpec,
        runner: ModelRunner,
        sizes: WorkerSizes,
        verifier: DraftVerifier | None = None,
        processors: LogitProcessors | None = None,
    ) -> None:
        self.processors = processors
        self.runner, self.sizes, self.verifier = runner, sizes, verifier
        self.media = MediaFeatures(spec.tower, runner) if spec.tower else None
        self.host_pools: HostPools | None = None  # start-up adds them once the device's pools have their size
        self.routed_experts: RoutedExperts | None = None  # start-up adds it, if it is enabled
        self.pipeline: Pipeline | None = None  # start-up adds it, if there are several stages
        self._model, self._kernels, self._tables = runner.model, runner.kernels, runner.tables
        self._can_replay = spec.can_replay
        self._execute: Callable[[Layout], Tensor] = runner
        self._sampler, self._embeddings = Sampler(self._kernels, self._tables, processors), InputEmbeddings()
        self._pooler = Pooler(spec.pooling, self._kernels, sizes.num_slots) if spec.pooling else None
        # By slot:
        self._num_given = np.zeros(sizes.num_slots, np.int32)  # the tokens that came from the host
        self._queries: dict[int, LogprobQuery | None] = {}
        self._wants_states: set[int] = set()

    @property
    def pools(self) -> list[Tensor]:
        """Those of every paged cache group."""
        draft_runner = self.verifier.drafter.runner if self.verifier else None
        experts = [self.routed_experts.pool] if self.routed_experts else []
        return [*self.runner.pools, *experts, *(draft_runner.pools if draft_runner else ())]

    @property
    def has_staged_steps(self) -> bool:
        """Whether some steps are between two pipeline stages, and need further calls of `advance`."""
        return self.pipeline is not None and self.pipeline.is_busy

    def forward(self, plan: Plan) -> LaunchedStep:
        """Launch a whole forward pass. No other step may be in the pipeline."""
        if self.pipeline is None:
            forward_pass = self._begin(plan)
            return forward_pass.finish(self._compute(forward_pass)) if forward_pass else LaunchedStep()
        leaving = self.advance(plan)
        while leaving is None:
            leaving = self.advance(None)
        return leaving[1]

    def advance(self, plan: Plan | None) -> tuple[Plan, LaunchedStep] | None:
        """Launch one pipeline stage of every step, with `plan` in the first. Returns the step that ends its last."""
        if self.pipeline is None:
            return plan and (plan, self.forward(plan))
        return self.pipeline.advance(plan, self._begin(plan) if plan else None, self._compute)

    def sample(self, step: LaunchedStep, masks: Masks | None = None) -> PendingStep:
        verifier, layout, logits, step.logits = self.verifier, step.layout, step.logits, None
        token_ids = verified = None
        readouts: list[tuple[list[int], Readout]] = []
        if verifier and layout:
            verifier.drafter.before_sampling()
        if verifier and step.drafts and logits is not None:
            token_ids, readouts, verified = verifier.verify(self._sampler, logits, step.drafts, masks)
        elif logits is not None:
            token_ids, readouts = self._sampler.sample(logits, step.slots, masks)
        token_ids = None if token_ids is None else download(token_ids)
        num_accepted = download(verified.num_accepted) if verified else None
        pending = PendingStep(step, token_ids, readouts, num_accepted, Fence(self._kernels.device), self.host_pools)
        if verifier and layout:
            verifier.after_sampling(layout, verified)
        return pending

    def capture_graphs(self) -> None:
        """From now on, replay CUDA graphs or CPU recordings. No request may be running."""
        sizes = self.sizes
        self.runner.clear_slots()
        if self._can_replay:
            layouts = decode_layouts(sizes.graph_sizes, sizes.context_length, sizes.num_slots)
            self._execute = accelerate(self.runner, list(layouts))
        if self.verifier:
            self.verifier.drafter.capture_graphs()

    def drop_graphs(self) -> None:
        """Run eagerly from now on, because the addresses in the graphs are about to change."""
        self._execute = self.runner
        if self.verifier:
            self.verifier.drafter.drop_graphs()

    def synchronize(self) -> None:
        """Wait for the device, and raise if it can no longer be used."""
        Fence(self._kernels.device).wait()

    def _begin(self, plan: Plan) -> ForwardPass | None:
        """Do all that comes before the model: the plan's copies, its changes to the tables, and its drafts."""
        if plan.copies and self.host_pools:
            self.host_pools.launch(plan.copies)
        if not plan.spans:
            return None
        self._apply(plan)
        columns = np.fromiter(chain.from_iterable(plan.spans), np.int32, 4 * len(plan.spans))
        slots, starts, lengths, num_logits = columns.reshape(-1, 4).T.copy()
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        layout = Layout(slots, starts, lengths, first_rows, plan.shared_prefixes, None, state_moves=plan.state_moves)
        if self._pooler:
            rows, finish = self._pooler.begin(layout, plan.admissions, self._num_given)
        else:
            rows, finish = self._begin_generating(plan, layout, num_logits)
        if self.routed_experts:
            finish = partial(_add_experts, self.routed_experts, layout, finish)
        embeddings, rotations = self._embeddings.find(rows, self._kernels.device), None
        if self.media:
            rows, embeddings, rotations = self.media.add_features(rows, embeddings)
        return ForwardPass(layout, rows, embeddings, rotations, finish)

    def _apply(self, plan: Plan) -> None:
        """Write the plan's admissions, pages and jumps into the per-slot tables."""
        if admissions := [self.media.admit(a) for a in plan.admissions] if self.media else plan.admissions:
            write_admissions(self._tables, admissions)
        for admission in admissions:
            slot, request, tokens, _ = admission
            self._num_given[slot], self._queries[slot] = len(tokens), request.logprobs
            self._wants_states.add(slot) if request.hidden_states else self._wants_states.discard(slot)
            self._sampler.admit(slot, request)
            self._embeddings.admit(slot, request)
            self.runner.admit(admission)
            if self.routed_experts:
                self.routed_experts.admit(admission)
        if writes := self.verifier.drafter.place_pages(plan) if self.verifier else plan.page_writes:
            write_pages(self._tables, writes)
        if plan.jumps:
            write_jumps(self._tables, plan.jumps)
        for slot, first, tokens in plan.jumps:
            self._num_given[slot] = first + len(tokens)

    def _compute(self, forward_pass: ForwardPass) -> Tensor:
        """Run this rank's layers. Returns the final hidden states of the output rows."""
        layout, rows, embeddings, rotations, _ = forward_pass
        if self.routed_experts and rows.output_rows is not None:  # or the last layer would route only those rows
            hidden = self._compute(forward_pass._replace(rows=replace(rows, output_rows=None)))
            return hidden.index_select(0, upload(rows.output_rows, hidden.device))
        hidden = self._execute(rows) if embeddings is None else self.runner(rows, embeddings, rotations)
        if self.routed_experts:
            self.routed_experts.store(layout)
        return hidden

    def _begin_generating(self, plan: Plan, layout: Layout, num_logits: Ints) -> tuple[Layout, Finisher]:
        slots, end_rows = layout.slots, layout.first_rows + layout.lengths
        samples = layout.starts + layout.lengths >= self._num_given[slots]
        counts = samples.astype(np.int32)  # of the rows that each span samples, which are its last
        for draft in plan.drafts:
            counts[draft.span] += draft.num_tokens
        num_scored = num_logits - counts
        scoring, step = num_scored.nonzero()[0], LaunchedStep(layout, slots.repeat(counts).tolist())
        num_sampled = len(step.slots)
        if plan.drafts and self.verifier:
            step.drafts, layout = self.verifier.propose(plan, layout, counts)

        # The hidden states come back in this order: those to sample from, those that score prompts, and the last of
        # each unfinished prompt. A NaN spreads to earlier rows of its chunk, which must then stay out of the cache.
        if len(scoring) or end_rows[-1] > num_sampled:
            scored_rows = [end_rows[i] - num_logits[i] + np.arange(num_scored[i], dtype=np.int32) for i in scoring]
            num_skipped = end_rows - counts.cumsum(dtype=np.int32)
            sampled_rows = np.arange(num_sampled, dtype=np.int32) + num_skipped.repeat(counts)
            output_rows = np.concatenate([sampled_rows, *scored_rows, end_rows[~samples] - 1])
            layout = replace(layout, output_rows=output_rows)

        def finish(hidden: Tensor) -> LaunchedStep:
            row = num_sampled
            for index in scoring:
                (slot, start, length, count), states = plan.spans[index], hidden[row : row + num_scored[index]]
                step.prompt_readouts += [(slot, each) for each in self._score(slot, start + length - count, states)]
                if slot in self._wants_states:
                    step.hidden_states.append((slot, download_hidden_states(states, self._model)))
                row += len(states)
            if not samples.all():
                step.finite_checks.append((slots[~samples].tolist(), download(hidden[row:].isfinite().all(dim=1))))
            return self._add_logits(step, hidden[:num_sampled]) if num_sampled else step

        return layout, finish

    def _add_logits(self, step: LaunchedStep, hidden: Tensor) -> LaunchedStep:
        for slot in self._wants_states and self._wants_states.intersection(step.slots):  # they have no drafts
            step.hidden_states.append((slot, download_hidden_states(hidden[step.slots.index(slot)][None], self._model)))
        step.logits = self._model.logits(self._kernels, hidden)
        return step

    def _score(self, slot: int, first_position: int, hidden: Tensor) -> Iterator[Readout]:
        """The logprob of the prompt's next token at each position, a slice of positions at a time."""
        query, end = self._queries[slot], first_position + len(hidden)
        if query is None or query.prompt_start is None or query.prompt_start >= end:
            return  # these are wanted only as hidden states
        first = max(first_position, query.prompt_start)
        hidden, targets = hidden[first - first_position :], self._tables.tokens[slot, first + 1 : end + 1].clone()
        step = count_slice_rows(self._model.embedding.num_outputs[0], hidden.device)
        for states, token_ids in zip(hidden.split(step), targets.split(step), strict=True):
            yield Readout(self._model.logits(self._kernels, states), token_ids, [query] * len(states))


def _add_experts(experts: RoutedExperts, layout: Layout, finish: Finisher, hidden: Tensor) -> LaunchedStep:
    step = finish(hidden)
    step.routed_experts = experts.read(layout)
    return step
