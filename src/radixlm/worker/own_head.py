"""Decides whether a checkpoint's own multi-token head drafts although no flag asks for it.

That must refuse nothing that would work without the head. So a head that does not load is left out, and its memory
comes on top of the KV cache's, out of the half of the free memory that a CPU's pools leave alone.
"""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, first_line
from radixlm.hardware import GIB
from radixlm.kernels import Kernels
from radixlm.layers.weights import find_weighted
from radixlm.model_runner.kv_pools import group_layers
from radixlm.model_runner.sizing import WorkerSizes
from radixlm.speculative.heads.nextn import TYPES_WITH_HEADS
from radixlm.speculative.speculation import Speculation
from radixlm.worker.model_spec import ModelSpec

logger = logging.getLogger(__name__)

MAX_MEMORY_SHARE = 1 / 3  # that the head may add to the memory of the KV cache


class OwnHead(NamedTuple):
    speculation: Speculation  # resized and loaded
    fixed_bytes: int  # of its weights and its drafts' recurrent states
    key_ratio: float  # its bytes for a token over the model's

    def enlarge_pools(self, spare_bytes: int) -> int:
        """The bytes in which the pools hold as many tokens as they would without the head."""
        return math.ceil((spare_bytes + self.fixed_bytes) * (1 + self.key_ratio))


def load_own_head(
    args: ServerArgs,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    kernels: Kernels,
    sizes: WorkerSizes,
    room: int,
    state_bytes: int,
) -> OwnHead | None:
    """`room` is the estimated bytes of the pools without the head, and `state_bytes` those of one recurrent state."""
    if not _is_eligible(args, checkpoint, kernels):
        return None
    args = replace(args, speculative_num_steps=None, speculative_num_draft_tokens=None)  # as the notices say
    args = replace(args, speculative_dflash_block_size=None, speculative_algorithm="NEXTN")
    try:
        speculation = Speculation(args, checkpoint, spec.pooling or spec.model, spec.names, None)
        speculation.resize(sizes, kernels, room, state_bytes)
        num_weights = sum(part.count_weights() for _, part in find_weighted(speculation.layers))
        fixed_bytes = int(num_weights * kernels.bytes_per_weight) + speculation.num_spare_states * state_bytes
        token_bytes = sum(group.count_bytes(kernels, sizes.page_size) for group in group_layers(spec.model))
        key_ratio = sum(group.count_bytes(kernels, sizes.page_size) for group in speculation.cache_groups) / token_bytes
        max_tokens = args.max_total_tokens or sizes.num_slots * sizes.context_length
        num_bytes = fixed_bytes + key_ratio * min(room - sizes.num_states * state_bytes, max_tokens * token_bytes)
        if num_bytes > MAX_MEMORY_SHARE * room:
            raise StartupError(f"it needs {num_bytes / GIB:.1f} GiB, so it waits for --speculative-algorithm NEXTN")
        speculation.load(kernels)
    except Exception as error:  # the model alone may be fine
        logger.info("No multi-token head drafts: %s", first_line(error).partition(";")[0])  # without the advice
        return None
    logger.info("The checkpoint's multi-token head drafts; --disable-auto-speculation turns that off")
    return OwnHead(speculation, fixed_bytes, key_ratio)


def _is_eligible(args: ServerArgs, checkpoint: Checkpoint, kernels: Kernels) -> bool:
    """No head has been timed on a GPU or on several ranks. Some flags fix an amount of memory, and leave it none."""
    is_declined = args.speculative_algorithm or args.disable_auto_speculation or args.disable_adaptive_speculation
    has_budget = args.mem_fraction_static or args.max_loaded_models or args.has_host_tier or args.cpu_offload_gb
    has_head = checkpoint.text_config.model_type in TYPES_WITH_HEADS and args.load_format != "dummy"
    return has_head and kernels.backend == "cpu" and args.num_ranks == 1 and not (is_declined or has_budget)
