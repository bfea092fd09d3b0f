"""From the flags to a drafter that is loaded, compiled and captured, and to the two wrappers that the loop uses."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Ints, Layout
from radixlm.layers import Decoder
from radixlm.layers.moe import MoE
from radixlm.layers.weights import find_weighted
from radixlm.model_runner.cuda_graphs import default_sizes
from radixlm.model_runner.kv_pools import Group, form_groups
from radixlm.model_runner.model_runner import Forward
from radixlm.model_runner.sizing import Sizes
from radixlm.model_runner.warmup import decode_layouts, rehearse, size_classes
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.plan import Admission, Draft, Plan, Span
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler
from radixlm.scheduler.draft_costs import Costs
from radixlm.scheduler.drafts import Forecaster, Planner, Reach
from radixlm.speculative.acceptance import HeadForecaster, ModelForecaster
from radixlm.speculative.checkpoints import Blueprint, has_own_head, read_blueprint
from radixlm.speculative.draft_models import HeadDrafter, StandaloneDrafter
from radixlm.speculative.drafter import Drafter, GuessCopier
from radixlm.speculative.heads import Head
from radixlm.speculative.ngram import NgramForecaster
from radixlm.speculative.verifier import Verifier
from radixlm.types import LogprobQuery, Request, Sampling, Stopping
from radixlm.worker import Runner
from radixlm.worker.extension import Extension

DEPTHS = {"NGRAM": 11, "STANDALONE": 3, "EAGLE": 5, "EAGLE3": 5, "NEXTN": 3}
MAX_DEPTH = 31
MAX_SPARE_STATES = 16
# By device, and else as on a GPU: the most rows in a step with drafts, and `Costs.row`.
MAX_ROWS, ROW_COSTS = {"cpu": 32, "cuda": 128}, {"cpu": 0.08, "cuda": 1 / 150}


@dataclass(frozen=True)
class DraftKeys:
    """All of a drafter's layers, as one cache group. It has no window, since the drafter may fall far behind."""

    num_values: int
    window: None = None

    def count_values(self) -> int:
        return self.num_values

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        raise NotImplementedError("the drafter allocates its layers' pools")

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        raise NotImplementedError("the drafter schedules its layers' attention")


class Speculation(Extension):
    def __init__(self, args: ServerArgs, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._args, self._checkpoint = args, checkpoint
        is_own = args.speculative_algorithm == "EAGLE" and has_own_head(checkpoint)  # as SGLang spells it
        self._algorithm = "NEXTN" if is_own else str(args.speculative_algorithm)
        self._blueprint: Blueprint | None = None
        self.overlaps = True  # whether a step is to be planned before the last is committed

    def declare(self, model: object) -> object:
        if not isinstance(model, Decoder):
            raise StartupError("remove --speculative-algorithm: this model gives vectors, and generates nothing")
        if isinstance(model, TransformersDecoder):
            raise StartupError("remove --speculative-algorithm: it does not work with transformers' layers")
        self._model = model
        if self._algorithm == "NGRAM":
            return None
        self._blueprint = read_blueprint(self._algorithm, self._args, self._checkpoint, model)
        groups = form_groups(self._blueprint.body)
        num_values = sum(group.cache.count_values() * len(group.layers) for group in groups)
        self.groups = [Group(DraftKeys(num_values * self._args.num_teams), [0])]  # a rank drafts for every team
        return self._blueprint.layers

    def resize(self, sizes: Sizes, kernels: Kernels) -> Sizes:
        kind = "cpu" if kernels.device.type == "cpu" else "cuda"
        self.overlaps = _can_overlap(kernels)
        depth = max(min(self._choose_depth(), sizes.context_length - 4), 0)
        max_rows = min(MAX_ROWS[kind], sizes.num_slots * (1 + depth))
        if not kernels.can_capture:
            sizes = replace(sizes, graph_sizes=[])
        if sizes.graph_sizes:
            if not self._args.cuda_graph_bs:  # those that were chosen count sequences
                more = (size for size in default_sizes(max_rows) if size > sizes.graph_sizes[-1])
                sizes = replace(sizes, graph_sizes=[*sizes.graph_sizes, *more])
            max_rows = min(max_rows, sizes.graph_sizes[-1])
        max_drafts = max_rows
        if sizes.num_states:
            self.num_states = max_drafts = min(max(MAX_SPARE_STATES, depth), sizes.num_slots * depth)
        self._reach = Reach(depth, min(max_rows // 2, sizes.num_slots), max_rows, max_drafts)
        self._costs = _estimate_costs(self._model, self._blueprint, ROW_COSTS[kind] * _count_speed_up(kernels))
        self._sizes = sizes
        return sizes

    def load(self, kernels: Kernels) -> None:
        if self._blueprint:
            try:
                needs_floats = self._args.enable_deterministic_inference and kernels.backend != "cpu"
                self._blueprint.load(kernels, stays_quantized=not needs_floats)
            except StartupError as error:
                raise StartupError(f"the drafter cannot be used: {error}") from error

    def connect(self, forward: Forward, states: Tensor) -> None:
        self._forward, self._states = forward, states
        layers, max_spans = self._blueprint and self._blueprint.layers, max(self._reach.max_spans, 1)
        self._drafter: Drafter
        if isinstance(layers, Head):
            self._drafter = HeadDrafter(forward, layers, self._sizes, max_spans, self._reach.max_rows)
        elif isinstance(layers, Decoder):
            self._drafter = StandaloneDrafter(forward, layers, self._sizes, max_spans)
        else:
            self._drafter = GuessCopier(forward)
        self._drafter.allocate(1)

    def rehearse(self, runner: Runner, sizes: Sizes, step_tokens: int) -> None:
        verifier = self.wrap_runner(runner)
        rehearse(verifier, sizes.num_slots, step_tokens, sizes.context_length)
        counts = size_classes(self._reach.max_rows) if sizes.graph_sizes else []
        for layout in decode_layouts(counts, sizes.context_length, sizes.num_slots):
            self._forward(layout)
        self._drafter.rehearse()
        for plan in self._list_plans():
            launched = verifier.forward(plan)
            everything = np.full((1, -(-self._model.embedding.num_outputs[0] // 32)), -1, np.int32)
            verifier.sample(launched, Masks(launched.slots[:1], everything)).fence.wait()
            self._forward.tables.tokens[: len(plan.spans)].zero_()  # kernels that only compile leave garbage

    def allocate(self, num_pages: int) -> int:
        return self._drafter.allocate(num_pages * self._args.num_teams)

    def capture(self) -> None:
        self._drafter.capture()

    def wrap_runner(self, runner: Runner) -> Verifier:
        reach, sizes = self._reach, self._sizes
        has_graphs = bool(sizes.graph_sizes)
        return Verifier(runner, self._drafter, reach.max_rows, self._states, sizes.num_states, has_graphs=has_graphs)

    def wrap_scheduler(self, scheduler: Scheduler) -> Planner:
        adapts, cache = not self._args.disable_adaptive_speculation, scheduler.cache
        forecaster: Forecaster
        if self._blueprint is None:
            forecaster = NgramForecaster(self._model.embedding.num_outputs[0], archives=cache.reuse)
        elif self._algorithm == "STANDALONE":
            forecaster = ModelForecaster(self._costs, cache, self._sizes.chunk_tokens, adapts=adapts)
        else:
            forecaster = HeadForecaster(self._costs)
        return Planner(scheduler, forecaster, self._reach, self._costs if adapts else None)

    def _choose_depth(self) -> int:
        args = self._args
        num_steps, num_tokens = args.speculative_num_steps, args.speculative_num_draft_tokens
        if num_tokens and (self._algorithm == "NGRAM" or not num_steps):
            return min(num_tokens - 1, MAX_DEPTH if self._algorithm == "NGRAM" else DEPTHS["EAGLE"])
        if num_steps and num_tokens and args.speculative_eagle_topk != 1:
            return min(num_steps, num_tokens - 1)
        return num_steps or DEPTHS[self._algorithm]

    def _list_plans(self) -> list[Plan]:
        """Steps with each size class of spans that draft, of rows, and of rows for a draft model to catch up with."""
        reach, sizes = self._reach, self._sizes
        plans: list[Plan] = []
        longest = sizes.context_length - reach.max_depth - 2

        def add(counts: list[int], num_owed: int) -> None:
            length = num_owed + 1
            sampling, query = Sampling(top_p=0.9, repetition_penalty=1.1), LogprobQuery(num_top=5)
            request = Request("", array("i", [0]) * length, sampling, Stopping(1), query if plans else None)
            admissions = [Admission(slot, request, request.prompt) for slot in range(len(counts))]
            spans = [Span(slot, length - 1, 1 + count, 1 + count) for slot, count in enumerate(counts)]
            drafts = [Draft(i, n, 0, True, length, [0] * n, range(length - 1)) for i, n in enumerate(counts) if n]
            plans.append(Plan(admissions, [], spans, [], drafts=drafts))

        if not (reach.max_depth and reach.max_spans):
            return []
        for count in size_classes(reach.max_spans):
            add([min(reach.max_depth, 2) if count == 1 and reach.max_rows > 2 else 1] * min(count, reach.max_drafts), 1)
        for num_rows in size_classes(reach.max_rows)[1:]:
            num_spans = min(max(num_rows // 2, 1), reach.max_spans)
            num_drafts = min(num_rows - num_spans, reach.max_drafts)
            add([min(len(range(i, num_drafts, num_spans)), reach.max_depth) for i in range(num_spans)], 1)
        if self._algorithm == "STANDALONE":
            for num_rows in size_classes(sizes.chunk_tokens + 2 * reach.max_spans):
                num_spans = min(-(-num_rows // longest), reach.max_spans, reach.max_drafts)
                add([1] * num_spans, max(min(num_rows // num_spans, longest) - 1, 1))
        return plans


def _can_overlap(kernels: Kernels) -> bool:
    """A CPU's step is over when it has been launched, so to plan ahead of it would only make the drafts stale."""
    return kernels.device.type != "cpu"


def _count_speed_up(kernels: Kernels) -> float:
    """Of a step with one row, from quantized weights. Further rows gain nothing."""
    return math.sqrt(max(2 / kernels.bytes_per_weight, 1))


def _count_weights(layers: object, body: Decoder) -> tuple[float, float, float]:
    """The weights that one row reads, those of them that are in routed experts, and its odds of picking an expert."""
    tables = (body.embedding, body.head, body.positions)
    parts = [part for path, part in find_weighted(layers) if part not in tables and "tower" not in path]
    total: float = sum(part.count_weights() for part in (*parts, body.head or body.embedding))
    routed, odds = 0.0, 1.0
    for ffn in (getattr(block, "ffn", None) for block in body.blocks):
        if isinstance(ffn, MoE):
            bank, odds = ffn.experts, ffn.router.routing.top_k / ffn.experts.num_routed
            count = 3 * bank.num_routed * bank.hidden * bank.inner
            total, routed = total - count * (1 - odds), routed + count * odds
    return total, routed, odds


def _estimate_costs(model: Decoder, blueprint: Blueprint | None, row_cost: float) -> Costs:
    total, routed, odds = _count_weights(model, model)
    draft_pass = 0.0
    if blueprint:  # a small model's time goes as much by its layers as by its weights
        weights = _count_weights(blueprint.layers, blueprint.body)[0] / total
        draft_pass = weights + 0.1 * len(blueprint.body.blocks) / len(model.blocks) + 0.02
    return Costs(row_cost, draft_pass, routed / total, odds)
