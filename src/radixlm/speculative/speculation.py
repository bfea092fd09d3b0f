"""From the `--speculative-*` flags to a drafter and its verifier. Start-up calls the methods in their order here."""

import math
from dataclasses import replace

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed import ModelSharding
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers import Decoder
from radixlm.layers.moe import find_mixtures
from radixlm.layers.weights import find_weighted
from radixlm.model_loader.weight_names import Names
from radixlm.model_runner.cuda_graphs import default_sizes
from radixlm.model_runner.kv_pools import group_layers
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.sizing import WorkerSizes
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.plan import DraftLimits
from radixlm.scheduler.draft_costs import DraftCosts
from radixlm.speculative.algorithms import read_draft_checkpoint
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.draft_models import StandaloneDrafter
from radixlm.speculative.drafter import Drafter
from radixlm.speculative.head_drafters import AssistantDrafter, AutoregressiveDrafter, BlockDrafter
from radixlm.speculative.heads.base import AutoregressiveHead, DraftHead
from radixlm.speculative.heads.dflash import Codebook, DFlashHead
from radixlm.speculative.heads.gemma4 import AssistantHead
from radixlm.speculative.verifier import DraftVerifier

DEPTHS = {"NGRAM": 11, "STANDALONE": 3, "EAGLE": 5, "EAGLE3": 5, "NEXTN": 3}
MAX_DEPTH = 31
SPARE_STATE_SHARE = 0.25  # the most that drafts' recurrent states take of the memory that the KV cache would get
# By device, and else as on a GPU: the most rows in a step with drafts, and `DraftCosts.row`.
MAX_ROWS, ROW_COSTS = {"cpu": 32, "cuda": 128}, {"cpu": 0.08, "cuda": 1 / 150}


class Speculation:
    def __init__(
        self, args: ServerArgs, checkpoint: Checkpoint, model: object, names: Names, sharding: ModelSharding | None
    ) -> None:
        if not isinstance(model, Decoder):
            raise StartupError("remove --speculative-algorithm: this model gives vectors, and generates nothing")
        if isinstance(model, TransformersDecoder):
            raise StartupError("remove --speculative-algorithm: it does not work with transformers' layers")
        self._args, self._model, self._sharding = args, model, sharding
        self.algorithm, draft = str(args.speculative_algorithm), None
        if self.algorithm != "NGRAM":
            self.algorithm, draft = read_draft_checkpoint(args, checkpoint, model, names)
        self._draft = draft
        self.layers = layers = draft.layers if draft else None  # not loaded yet
        self.tapped_layers = layers.tapped_layers if isinstance(layers, DraftHead) else ()
        if sharding and isinstance(layers, AssistantHead):
            sharding.shard_assistant(layers.body)
        # The drafter's layers, all of which share one cache group.
        self.cache_groups = group_layers(draft.body) if draft and not isinstance(layers, AssistantHead) else []
        self.drafter_depth = self._choose_depth()  # the most drafts of the chosen algorithm for one span
        # `resize` settles these.
        self.num_spare_states = 0  # of the model's recurrent layers, after the snapshots
        self.limits: DraftLimits
        self.costs: DraftCosts

    def resize(self, sizes: WorkerSizes, kernels: Kernels, room: int, state_bytes: int) -> WorkerSizes:
        """`room` is the bytes for all pools, and `state_bytes` those of one state of the model's recurrent layers."""
        args, kind = self._args, "cpu" if kernels.device.type == "cpu" else "cuda"
        is_given = args.speculative_num_steps or args.speculative_num_draft_tokens or args.speculative_dflash_block_size
        ngram_depth = 0 if is_given or args.disable_adaptive_speculation else DEPTHS["NGRAM"]
        depth = max(min(max(self.drafter_depth, ngram_depth), sizes.context_length - 4), 0)
        max_rows = min(MAX_ROWS[kind], sizes.num_slots * (1 + depth))
        if not kernels.can_capture:
            sizes = replace(sizes, graph_sizes=[])
        if sizes.graph_sizes:
            if not args.cuda_graph_bs:  # those that were chosen count sequences
                more = (size for size in default_sizes(max_rows) if size > sizes.graph_sizes[-1])
                sizes = replace(sizes, graph_sizes=[*sizes.graph_sizes, *more])
            max_rows = min(max_rows, sizes.graph_sizes[-1])
        max_drafts = max_rows
        if sizes.num_states:  # each draft needs a state to roll back to
            affordable = int((room // state_bytes - sizes.num_states) * SPARE_STATE_SHARE) // args.pp_size
            max_drafts = min(max(affordable, self.drafter_depth), max_rows - 1, sizes.num_slots * depth)
            self.num_spare_states = max_drafts * args.pp_size  # each pipeline stage holds a step
        # On a GPU, drafts beside a chunk would go through the prefill attention kernel, whose cost there is not known.
        max_mixed_rows = sizes.chunk_tokens + sizes.num_slots if kernels.backend == "cpu" else 0
        self.limits = DraftLimits(depth, min(max_rows // 2, sizes.num_slots), max_rows, max_drafts, max_mixed_rows)
        self.costs = _estimate_costs(self._model, self._draft, ROW_COSTS[kind] * _count_speed_up(kernels))
        return sizes

    def load(self, kernels: Kernels) -> None:
        if self._draft:
            try:
                self._draft.load(kernels)
            except StartupError as error:
                raise StartupError(f"the drafter cannot be used: {error}") from error
        if self._sharding and isinstance(self.layers, AssistantHead):
            self._sharding.add_assistant_collectives(self.layers.body, self.layers.sources)

    def create_verifier(self, target: ModelRunner, sizes: WorkerSizes) -> DraftVerifier:
        """Its drafter has pools of one page, for the warm-up."""
        assert target.states is not None
        limits, dp_size = self.limits, self._args.attention_dp_size
        drafter: Drafter
        match self.layers:
            case AssistantHead():
                drafter = AssistantDrafter(target, self.layers, sizes, limits, dp_size)
            case AutoregressiveHead():
                drafter = AutoregressiveDrafter(target, self.layers, sizes, limits, dp_size)
            case DFlashHead():
                drafter = BlockDrafter(target, self.layers, sizes, limits, dp_size)
            case Decoder():
                drafter = StandaloneDrafter(target, self.layers, sizes, 2 * max(limits.max_spans, 1), dp_size)
            case _:
                drafter = Drafter(target)
        drafter.allocate_pools(1)
        first_spares = [sizes.num_states + step * limits.max_drafts for step in range(self._args.pp_size)]
        return DraftVerifier(drafter, limits, target.states, first_spares, has_graphs=bool(sizes.graph_sizes))

    def _choose_depth(self) -> int:
        args = self._args
        num_steps, num_tokens = args.speculative_num_steps, args.speculative_num_draft_tokens
        if isinstance(self.layers, DFlashHead):
            return min((args.speculative_dflash_block_size or num_tokens or self.layers.block_size) - 1, MAX_DEPTH)
        if num_tokens and (self.algorithm == "NGRAM" or not num_steps):
            return min(num_tokens - 1, MAX_DEPTH if self.algorithm == "NGRAM" else DEPTHS["EAGLE"])
        if num_steps and num_tokens and args.speculative_eagle_topk != 1:
            return min(num_steps, num_tokens - 1)
        return num_steps or DEPTHS[self.algorithm]


def _count_speed_up(kernels: Kernels) -> float:
    """Of a step with one row, from quantized weights. Further rows gain nothing."""
    return math.sqrt(max(2 / kernels.bytes_per_weight, 1))


def _count_weights(layers: object, body: Decoder) -> tuple[float, float, float]:
    """The weights that one row reads, those of them that are in routed experts, and its odds of picking an expert."""
    tables = (body.embedding, body.head, body.positions, body.layer_inputs and body.layer_inputs.table)
    parts = [part for path, part in find_weighted(layers) if part not in tables and "tower" not in path]
    parts = [part for part in parts if not isinstance(part, Codebook)]  # which is looked up too
    total: float = sum(part.count_weights() for part in (*parts, body.head or body.embedding))
    routed, odds = 0.0, 1.0
    for moe in find_mixtures(body.blocks):
        bank, odds = moe.experts, moe.router.routing.top_k / moe.experts.num_routed
        count = bank.num_matrices * bank.num_routed * bank.hidden * bank.inner
        total, routed = total - count * (1 - odds), routed + count * odds
    return total, routed, odds


def _estimate_costs(model: Decoder, draft: DraftCheckpoint | None, row_cost: float) -> DraftCosts:
    total, routed, odds = _count_weights(model, model)
    draft_pass = 0.0
    if draft:  # a small model's time goes as much by its layers as by its weights
        weights = _count_weights(draft.layers, draft.body)[0] / total
        draft_pass = weights + 0.1 * len(draft.body.blocks) / len(model.blocks) + 0.02
    drafts_blocks = draft is not None and isinstance(draft.layers, DFlashHead)
    return DraftCosts(row_cost, draft_pass, routed / total, odds, drafts_blocks)
