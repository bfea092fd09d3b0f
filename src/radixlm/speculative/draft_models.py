"""The drafters that are models: a smaller one of its own, and a head that reads the model's hidden states.

They decode as the model does, into the same token table and under the same noise, but count in a table of their own.
Their keys lie in one more cache group, so they are retracted, cached and evicted with the model's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Layout, Rows
from radixlm.kernels.transfer import upload
from radixlm.layers import Batch, Decoder
from radixlm.model_runner.cpu_replay import accelerate
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.model_runner.kv_pools import Group, form_groups
from radixlm.model_runner.model_runner import ROWS, Forward, Inputs
from radixlm.model_runner.sizing import Sizes
from radixlm.model_runner.warmup import decode_layouts, size_classes
from radixlm.plan import Draft, Span
from radixlm.speculative.drafter import Drafter
from radixlm.speculative.heads import Head

Execute = Callable[[Layout], Tensor]


class ShiftedForward(Forward):
    """A head's position reads the token after it."""

    def prepare(self, layout: Layout) -> Inputs:
        inputs = super().prepare(layout)
        return inputs | {(ROWS, "next"): inputs[ROWS, "offsets"] + 1}

    def _locate(self, given: dict[str, Tensor]) -> Rows:
        ahead = super()._locate(given | {"offsets": given["next"]})
        return replace(super()._locate(given), token_ids=ahead.token_ids)


class ModelDrafter(Drafter):
    """What the two have in common."""

    def __init__(self, target: Forward, body: Decoder, sizes: Sizes, max_rows: int, kind: type[Forward]) -> None:
        super().__init__(target)
        self._body, self._sizes, self._kind = body, sizes, kind
        self._graph_sizes = _cover(sizes.graph_sizes, max_rows)
        self._groups: list[Group] = form_groups(body)
        self._forward = self._create_forward()
        self._execute: Execute = self._forward
        self._has_graphs = False

    def allocate(self, num_pages: int) -> int:
        self._forward.allocate_pools([num_pages] * len(self._groups), self._sizes.page_size)
        return sum(layer.nbytes for pool in self._forward.pools for layer in pool)

    def rehearse(self) -> None:
        for layout in self._list_examples(size_classes(max(self._graph_sizes, default=0))):
            self._forward(layout)

    def capture(self) -> None:
        self._execute = accelerate(self._forward, self._list_examples(self._graph_sizes))
        self._has_graphs = bool(self._graph_sizes) and self.kernels.can_capture

    def _create_forward(self) -> Forward:
        pages = self.tables.pages[-1:].expand(len(self._groups), -1, -1)
        tables = replace(self.tables, num_tokens=torch.ones_like(self.tables.num_tokens), pages=pages)
        rope = self._body.rope.frequencies(self._sizes.context_length, self.kernels.device)
        return self._kind(self._body, self.kernels, tables, self._groups, rope)

    def _list_examples(self, sizes: list[int]) -> list[Layout]:
        layouts = decode_layouts(sizes, self._sizes.context_length, self._sizes.num_slots)
        return [layout for layout in layouts if not layout.shared_prefixes]


class Chain:
    """The spans that have drafts, longest first, so that those of each pass are the first few."""

    def __init__(self, spans: Sequence[Span], drafts: Sequence[Draft], device: torch.device) -> None:
        self.drafts = sorted(drafts, key=lambda draft: -draft.num_tokens)
        columns = [(*spans[draft.span][:2], draft.num_tokens) for draft in self.drafts]
        self.slots, self.starts, counts = np.array(columns, np.int32).T.copy()
        self.device_slots = upload(self.slots, device)
        self.widths = [int((counts > depth).sum()) for depth in range(counts[0])]  # of each pass

    def lay_out(self, depth: int, offset: int) -> Layout:
        """A row for each sequence of a pass, `offset` from its last token or draft."""
        rows = np.arange(width := self.widths[depth], dtype=np.int32)
        starts, ones = self.starts[:width] + depth + offset, np.ones_like(rows)
        return Layout(self.slots[:width], starts, ones, rows, [], None, offsets=ones * offset if offset else None)


class StandaloneDrafter(ModelDrafter):
    def __init__(self, target: Forward, model: Decoder, sizes: Sizes, max_spans: int) -> None:
        super().__init__(target, model, sizes, 2 * max_spans, Forward)

    def propose(self, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
        tables, chain = self._forward.tables, Chain(spans, drafts, self.kernels.device)
        tables.num_tokens.copy_(self.tables.num_tokens)
        hidden = self._execute(self._catch_up(chain))
        for depth, width in enumerate(chain.widths):
            hidden = self._execute(chain.lay_out(depth, 0)) if depth else hidden
            self.kernels.sample(self._body.logits(self.kernels, hidden), chain.device_slots[:width], tables)

    def _catch_up(self, chain: Chain) -> Layout:
        """The first pass: what the draft model has not read, and then the last token if it is to draft."""
        columns = [(draft.owed.start, len(draft.owed) + (draft.num_tokens > 0)) for draft in chain.drafts]
        starts, lengths = np.array(columns, np.int32).T
        ends = lengths.cumsum(dtype=np.int32)
        outputs = ends[: chain.widths[0] if chain.widths else 0] - 1
        layout = Layout(chain.slots, starts, lengths, ends - lengths, [], outputs, offsets=starts - chain.starts)
        return as_single_rows(layout) if self._has_graphs and lengths.max() <= 2 else layout


class HeadDrafter(ModelDrafter):
    """Position p of a head reads the model's features at p, and the token at p + 1.

    Features are not kept, so after every step the head stores the keys of that step's rows. It computes no more than
    that unless it drafts.
    """

    follows = True

    def __init__(self, target: Forward, head: Head, sizes: Sizes, max_spans: int, max_rows: int) -> None:
        super().__init__(target, head.body, sizes, max_spans, ShiftedForward)
        self._head, self._target = head, target.model
        kernels, width = self.kernels, head.body.embedding.num_inputs
        dtype = torch.float32 if kernels.backend == "cpu" else kernels.dtype
        num_rows = max([sizes.chunk_tokens + sizes.num_slots, *sizes.graph_sizes, max_rows])
        self._indices = torch.arange(num_rows, dtype=torch.int32, device=kernels.device)
        self._features = torch.zeros(num_rows, width, dtype=dtype, device=kernels.device)  # of the latest step
        self._latest = self._features.new_zeros(sizes.num_slots, width)  # by slot: those that chose its last token
        self._inputs = self._features.new_zeros(max([max_spans, *self._graph_sizes]), width)  # of the next pass
        self._logits: Tensor | None = None  # over the model's vocabulary, if the head has a smaller one
        if head.token_ids is not None:
            shape = (max_spans, self._target.embedding.num_outputs[0])
            self._logits = torch.full(shape, -torch.inf, dtype=torch.float32, device=kernels.device)

        self._follower = self._create_forward()
        self._execute_follower: Execute = self._follower
        target.run, self._forward.run, self._follower.run = self._run_model, self._run_head, self._store_keys

    def propose(self, spans: Sequence[Span], drafts: Sequence[Draft]) -> None:
        tables, chain = self._forward.tables, Chain(spans, drafts, self.kernels.device)
        tables.num_tokens.copy_(self.tables.num_tokens)
        features = self._latest.index_select(0, chain.device_slots)
        for depth, width in enumerate(chain.widths):
            self._inputs[:width] = features[:width]
            features = self._execute(chain.lay_out(depth, -1))
            logits = self._head.logits(self.kernels, features)
            if self._logits is not None and self._head.token_ids is not None:
                logits = self._logits[:width].index_copy_(1, self._head.token_ids, logits)
            self.kernels.sample(logits, chain.device_slots[:width], tables)

    def before_sampling(self) -> None:
        self._follower.tables.num_tokens.copy_(self.tables.num_tokens)

    def follow(self, layout: Layout, slots: Tensor, last_rows: Tensor) -> None:
        self._latest.index_copy_(0, slots, self._features.index_select(0, last_rows))
        self._execute_follower(layout)

    def allocate(self, num_pages: int) -> int:
        num_bytes = super().allocate(num_pages)
        self._follower.pools = self._forward.pools
        return num_bytes

    def rehearse(self) -> None:
        super().rehearse()
        for layout in self._list_examples(size_classes(max(self._sizes.graph_sizes, default=0))):
            self._follower(layout)

    def capture(self) -> None:
        super().capture()
        self._execute_follower = accelerate(self._follower, self._list_examples(self._sizes.graph_sizes))

    def _run_model(self, batch: Batch) -> Tensor:
        hidden, features = self._head.tap(self._target, batch)
        count = len(features)
        batch.kernels.select(features, self._indices[:count], out=self._features[:count])
        return hidden

    def _run_head(self, batch: Batch) -> Tensor:
        return self._head(batch, self._inputs[: len(batch.rows.slots)])

    def _store_keys(self, batch: Batch) -> Tensor:
        features = self._features[: len(batch.rows.slots)]
        self._head.store_keys(batch, features)
        return features


def _cover(sizes: list[int], num_rows: int) -> list[int]:
    """Those of the ascending sizes that are needed for up to `num_rows`."""
    return sizes[: sum(size < num_rows for size in sizes) + 1]
