"""What all drafters that are models share, and the standalone draft model.

They decode as the model does, into the same token table and under the same noise, but keep their own sequence lengths.
Their keys lie in one more cache group, so they are retracted, cached and evicted with the model's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import upload
from radixlm.layers import Decoder
from radixlm.model_runner.cpu_replay import accelerate
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.model_runner.dummy_batches import decode_layouts, size_classes
from radixlm.model_runner.kv_pools import group_layers
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.sizing import WorkerSizes
from radixlm.plan import Draft, PageWrite, Plan, Span
from radixlm.speculative.drafter import Drafter

Execute = Callable[[Layout], Tensor]


class ModelDrafter(Drafter):
    runner: ModelRunner
    reads_next_token = False  # see `ModelRunner`

    def __init__(self, target: ModelRunner, body: Decoder, sizes: WorkerSizes, max_rows: int, dp_size: int) -> None:
        super().__init__(target)
        self._body, self._sizes, self._dp_size = body, sizes, dp_size
        self._graph_sizes = _cover(sizes.graph_sizes, max_rows)
        self.runner = self._create_runner()
        self._execute: Execute = self.runner
        self._has_graphs = False
        self._num_pages = 0  # of each data-parallel rank
        self._dp_ranks: dict[int, int] = {}  # by slot

    def place_pages(self, plan: Plan) -> list[PageWrite]:
        """Under data-parallel attention every rank drafts for all sequences, and so holds the pages of every cache."""
        if self._dp_size == 1:
            return plan.page_writes
        self._dp_ranks |= {admission.slot: admission.dp_rank or 0 for admission in plan.admissions}
        group, writes = len(self.tables.pages) - 1, []
        for write in plan.page_writes:
            first = self._dp_ranks[write.slot] * self._num_pages if write.group == group else 0
            writes.append(write._replace(pages=[first + page for page in write.pages]))
        return writes

    def allocate_pools(self, num_pages: int) -> None:
        self._num_pages = num_pages
        self.runner.allocate_pools([num_pages * self._dp_size] * len(self.runner.groups), self._sizes.page_size)

    def warm_up(self) -> None:
        for layout in self._list_examples(size_classes(max(self._graph_sizes, default=0))):
            self.runner(layout)

    def capture_graphs(self) -> None:
        self._execute = accelerate(self.runner, self._list_examples(self._graph_sizes))
        self._has_graphs = bool(self._graph_sizes) and self.kernels.can_capture

    def drop_graphs(self) -> None:
        self._execute, self._has_graphs = self.runner, False

    def _create_runner(self) -> ModelRunner:
        """All its layers share the last page table."""
        pages = self.tables.pages[-1:].expand(len(group_layers(self._body)), -1, -1)
        tables = replace(self.tables, num_tokens=torch.ones_like(self.tables.num_tokens), pages=pages)
        context_length = self._sizes.context_length
        return ModelRunner(self._body, self.kernels, tables, context_length, reads_next_token=self.reads_next_token)

    def _list_examples(self, sizes: list[int]) -> list[Layout]:
        layouts = decode_layouts(sizes, self._sizes.context_length, self._sizes.num_slots)
        return [layout for layout in layouts if not layout.shared_prefixes]


class DraftChain:
    """The spans that have drafts, longest first, so that those of each pass are the first few."""

    def __init__(self, spans: Sequence[Span], drafts: Sequence[Draft], device: torch.device) -> None:
        self.drafts = sorted(drafts, key=lambda draft: -draft.num_tokens)
        columns = [(*spans[draft.span][:2], draft.num_tokens) for draft in self.drafts]
        self.slots, self.starts, self.counts = np.array(columns, np.int32).T.copy()
        self.device_slots = upload(self.slots, device)
        self.widths = [int((self.counts > depth).sum()) for depth in range(self.counts[0])]  # at each depth

    def lay_out(self, depth: int, offset: int) -> Layout:
        """A row for each sequence of a pass, `offset` from its last token or draft."""
        rows = np.arange(width := self.widths[depth], dtype=np.int32)
        starts, ones = self.starts[:width] + depth + offset, np.ones_like(rows)
        return Layout(self.slots[:width], starts, ones, rows, [], None, offsets=ones * offset if offset else None)


class StandaloneDrafter(ModelDrafter):
    """Its first pass has up to two rows for each span: the last draft of the step before, and the token after it."""

    def propose(self, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
        tables, chain = self.runner.tables, DraftChain(spans, drafts, self.kernels.device)
        tables.num_tokens.copy_(self.tables.num_tokens)
        hidden = self._execute(self._catch_up(chain))
        for depth, width in enumerate(chain.widths):
            hidden = self._execute(chain.lay_out(depth, 0)) if depth else hidden
            self.kernels.sample(self._body.logits(self.kernels, hidden), chain.device_slots[:width], tables)

    def _catch_up(self, chain: DraftChain) -> Layout:
        """The first pass: the tokens for which the draft model lacks KV, then the last token if it is to draft."""
        columns = [(draft.catch_up.start, len(draft.catch_up) + (draft.num_tokens > 0)) for draft in chain.drafts]
        starts, lengths = np.array(columns, np.int32).T
        ends = lengths.cumsum(dtype=np.int32)
        outputs = ends[: chain.widths[0] if chain.widths else 0] - 1
        layout = Layout(chain.slots, starts, lengths, ends - lengths, [], outputs, offsets=starts - chain.starts)
        return as_single_rows(layout) if self._has_graphs and lengths.max() <= 2 else layout


def _cover(sizes: list[int], num_rows: int) -> list[int]:
    """Those of the ascending sizes that are needed for up to `num_rows`."""
    return sizes[: sum(size < num_rows for size in sizes) + 1]
