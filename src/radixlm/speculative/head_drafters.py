"""The drafters that run a draft head: one pass for each draft, or one pass for a whole block of them.

The model's features are not kept. So after every step a head stores its keys for that step's rows, and it computes no
more than that unless it drafts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Layout, Tables
from radixlm.kernels.transfer import upload
from radixlm.layers import Batch
from radixlm.model_runner.cpu_replay import accelerate
from radixlm.model_runner.dummy_batches import decode_layouts, size_classes
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.sizing import WorkerSizes
from radixlm.plan import Draft, DraftLimits, PageWrite, Plan, SharedPrefix, Span
from radixlm.speculative.draft_models import DraftChain, Execute, ModelDrafter
from radixlm.speculative.heads.base import AutoregressiveHead, DraftHead
from radixlm.speculative.heads.dflash import BlockRows, DFlashHead
from radixlm.speculative.heads.gemma4 import AssistantHead


class HeadDrafter(ModelDrafter):
    follows = True
    has_cache = True  # of its own

    def __init__(
        self,
        target: ModelRunner,
        head: DraftHead,
        sizes: WorkerSizes,
        limits: DraftLimits,
        dp_size: int,
        max_pass_rows: int,
    ) -> None:
        self._head, self._target = head, target
        super().__init__(target, head.body, sizes, max_pass_rows, dp_size)
        self._max_pass_rows = max([max_pass_rows, *self._graph_sizes])  # with a graph's padding
        self._draft_tables = self.runner.tables  # in which the drafts are counted
        kernels, num_rows = (
            self.kernels,
            max([sizes.chunk_tokens + sizes.num_slots, *sizes.graph_sizes, limits.max_rows]),
        )
        self._indices = torch.arange(num_rows, dtype=torch.int32, device=kernels.device)
        self.features = self._features = kernels.empty(num_rows, head.num_features).zero_()
        self._logits: Tensor | None = None  # over the model's vocabulary, if the head has a smaller one
        if head.token_ids is not None:
            shape = (max(limits.max_spans, 1), target.model.embedding.num_outputs[0])
            self._logits = torch.full(shape, -torch.inf, dtype=torch.float32, device=kernels.device)

        self._follower = self._create_runner()  # it stores the keys
        self._execute_follower: Execute = self._follower
        target.model_fn, self._follower.model_fn = self._run_model, self._store_keys

    def before_sampling(self) -> None:
        if self.has_cache:
            self._follower.tables.num_tokens.copy_(self.tables.num_tokens)

    def follow(self, layout: Layout, slots: Tensor, last_rows: Tensor) -> None:
        if self.has_cache:
            self._execute_follower(layout)

    def allocate_pools(self, num_pages: int) -> None:
        super().allocate_pools(num_pages)
        self._follower.use_pools(self.runner.pools)

    def warm_up(self) -> None:
        super().warm_up()
        for layout in self._list_follower_examples(size_classes(max(self._sizes.graph_sizes, default=0))):
            self._follower(layout)

    def capture_graphs(self) -> None:
        super().capture_graphs()
        self._execute_follower = accelerate(self._follower, self._list_follower_examples(self._sizes.graph_sizes))

    def drop_graphs(self) -> None:
        super().drop_graphs()
        self._execute_follower = self._follower

    def _list_follower_examples(self, sizes: list[int]) -> list[Layout]:
        return super()._list_examples(sizes) if self.has_cache else []

    def _run_model(self, batch: Batch) -> Tensor:
        hidden, features = self._head.tap(self._target.model, batch)
        count = len(features)
        batch.kernels.select(features, self._indices[:count], out=self._features[:count])
        return hidden

    def _store_keys(self, batch: Batch) -> Tensor:
        features = self._features[: len(batch.rows.slots)]
        self._head.store_keys(batch, features)
        return features

    def _widen(self, logits: Tensor) -> Tensor:
        """From the head's vocabulary to the model's."""
        if self._logits is None or self._head.token_ids is None:
            return logits
        return self._logits[: len(logits)].index_copy_(1, self._head.token_ids, logits)


class AutoregressiveDrafter(HeadDrafter):
    """Position p of the head reads the model's features at p, and the token at p + 1."""

    reads_next_token = True
    _head: AutoregressiveHead

    def __init__(
        self, target: ModelRunner, head: AutoregressiveHead, sizes: WorkerSizes, limits: DraftLimits, dp_size: int
    ) -> None:
        super().__init__(target, head, sizes, limits, dp_size, max(limits.max_spans, 1))
        self._latest = self._features.new_zeros(sizes.num_slots, head.num_features)  # that chose each slot's last token
        self._inputs = self._features.new_zeros(self._max_pass_rows, head.num_features)  # of the next pass
        self.runner.model_fn = self._run_head

    def propose(self, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
        chain = DraftChain(spans, drafts, self.kernels.device)
        self._draft_tables.num_tokens.copy_(self.tables.num_tokens)
        features = self._latest.index_select(0, chain.device_slots)
        for depth, width in enumerate(chain.widths):
            self._inputs[:width] = features[:width]
            logits, features = self._head.read_out(self.kernels, self._run_pass(chain, depth))
            self.kernels.sample(self._widen(logits), chain.device_slots[:width], self._draft_tables)

    def follow(self, layout: Layout, slots: Tensor, last_rows: Tensor) -> None:
        self._latest.index_copy_(0, slots, self._features.index_select(0, last_rows))
        super().follow(layout, slots, last_rows)

    def _run_pass(self, chain: DraftChain, depth: int) -> Tensor:
        return self._execute(chain.lay_out(depth, -1))

    def _run_head(self, batch: Batch) -> Tensor:
        return self._head(batch, self._inputs[: len(batch.rows.slots)])


class AssistantDrafter(AutoregressiveDrafter):
    """Gemma 4's assistant reads the model's KV cache. Every pass is at the model's last computed position."""

    has_cache = False
    _head: AssistantHead

    def __init__(
        self, target: ModelRunner, head: AssistantHead, sizes: WorkerSizes, limits: DraftLimits, dp_size: int
    ) -> None:
        super().__init__(target, head, sizes, limits, dp_size)
        self._draft_tables = replace(self.tables, num_tokens=torch.ones_like(self.tables.num_tokens))
        self._token_ids = self.tables.tokens.new_zeros(self._max_pass_rows)  # of the next pass

    def place_pages(self, plan: Plan) -> list[PageWrite]:
        return plan.page_writes

    def allocate_pools(self, num_pages: int) -> None:
        self.runner.borrow_pools(self._target, self._head.sources)

    def _create_runner(self) -> ModelRunner:
        context_length = self._sizes.context_length
        return ModelRunner(
            self._body, self.kernels, self.tables, context_length, reads_next_token=True, rotates_next=True
        )

    def _run_pass(self, chain: DraftChain, depth: int) -> Tensor:
        width = chain.widths[depth]
        self._token_ids[:width] = _read_last_tokens(self._draft_tables, chain.device_slots[:width])
        layout = chain.lay_out(depth, -1)
        return self._execute(replace(layout, starts=layout.starts - depth))

    def _run_head(self, batch: Batch) -> Tensor:
        rows = replace(batch.rows, token_ids=self._token_ids[: len(batch.rows.slots)])
        return super()._run_head(replace(batch, rows=rows))


class BlockDrafter(HeadDrafter):
    """DFlash makes all drafts in one pass, whose rows are the very positions that the model then verifies."""

    _head: DFlashHead

    def __init__(
        self, target: ModelRunner, head: DFlashHead, sizes: WorkerSizes, limits: DraftLimits, dp_size: int
    ) -> None:
        super().__init__(target, head, sizes, limits, dp_size, limits.max_rows)
        self._rows = BlockRows._make(self.tables.tokens.new_zeros(self._max_pass_rows) for _ in BlockRows._fields)
        self.runner.model_fn = self._run_head

    def propose(self, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
        kernels, head, tables = self.kernels, self._head, self._draft_tables
        chain = DraftChain(spans, drafts, kernels.device)
        tables.num_tokens.copy_(self.tables.num_tokens)
        hidden, first_rows = self._run_pass(chain)
        all_logits, selector = head.body.logits(kernels, hidden), head.selector
        projected = kernels.linear(hidden, selector.projection.matrix, head.norm.norm) if selector else hidden
        for depth, width in enumerate(chain.widths):
            slots, rows = chain.device_slots[:width], first_rows[:width] + (1 + depth)
            logits = self._widen(all_logits.index_select(0, rows))
            if selector:
                logits = selector.rescore(kernels, logits, projected[rows], _read_last_tokens(tables, slots))
            kernels.sample(logits, slots, tables)

    def _run_pass(self, chain: DraftChain) -> tuple[Tensor, Tensor]:
        """The hidden states of all blocks, and the first row of each."""
        lengths = chain.counts + 1
        first_rows, rows = lengths.cumsum(dtype=np.int32) - lengths, np.arange(lengths.sum(), dtype=np.int32)
        slots, offsets, counts = (
            chain.slots.repeat(lengths),
            rows - first_rows.repeat(lengths),
            chain.counts.repeat(lengths),
        )
        given = upload(np.concatenate([slots, offsets, counts, first_rows]), self.kernels.device)
        own_slots, own_offsets, own_counts, own_first_rows = given.split([len(rows)] * 3 + [len(first_rows)])
        token_ids = _read_last_tokens(self.tables, own_slots).masked_fill_(own_offsets > 0, self._head.mask_token_id)
        ends = self.tables.num_tokens[own_slots] - 1 + own_counts
        for buffer, values in zip(self._rows, (token_ids, own_offsets, ends), strict=True):
            buffer[: len(rows)] = values

        # A row may attend as far as its block's end, so that is its upper bound. A block reads its context once.
        blocks = zip(chain.drafts, np.split(rows, first_rows[1:]), strict=True)
        shared = [SharedPrefix(draft.num_computed, own.tolist()) for draft, own in blocks]
        bounds = chain.starts.repeat(lengths) + counts
        return self._execute(
            Layout(slots, bounds, np.ones_like(rows), rows, shared, None, offsets=offsets)
        ), own_first_rows

    def _list_examples(self, sizes: list[int]) -> list[Layout]:
        return list(decode_layouts(sizes, self._sizes.context_length, self._sizes.num_slots))

    def _run_head(self, batch: Batch) -> Tensor:
        return self._head(batch, BlockRows._make(buffer[: len(batch.rows.slots)] for buffer in self._rows))

    def _store_keys(self, batch: Batch) -> Tensor:
        # On a GPU, some kernel must wait for the rows and rotations before others start early. Elsewhere `embed` does.
        features = batch.kernels.select(self._features, self._indices[: len(batch.rows.slots)])
        self._head.store_keys(batch, features)
        return features


def _read_last_tokens(tables: Tables, slots: Tensor) -> Tensor:
    return tables.tokens[slots, tables.num_tokens[slots] - 1]
