"""Ranks the channels of each attention head by their size over a text, for double sparsity."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from radixlm.config import ServerArgs
from radixlm.engine.core.startup import create_scheduler
from radixlm.errors import StartupError
from radixlm.kernels.operands import Heads, KVView
from radixlm.kernels.sparse_attention import find_pages
from radixlm.layers import Batch
from radixlm.layers.double_sparsity import DoubleSparsity
from radixlm.model_loader.channel_config import KEY, ORIGIN, describe_origin, find_eligible
from radixlm.models.registry import open_model
from radixlm.types import Request, Stopping
from radixlm.worker.startup import build_worker


@dataclass(eq=False)
class ChannelRecorder(DoubleSparsity):
    """Attends densely, and adds up the sizes of the queries and keys after RoPE."""

    sums: dict[str, Tensor] = field(default_factory=dict)  # by the config's type: [head, channel]

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, layer: int, kv: KVView) -> Tensor:
        pages, within = find_pages(kv, batch.rows.slots, batch.rows.positions, kv.pool.shape[3])
        k = kv.pool[0][pages, :, within].float()
        q = qkv[:, : heads.num_query * heads.dim].float().unflatten(1, (heads.num_kv, -1, heads.dim))
        for kind, x in {"q": q.flatten(1, 2), "k": k, "qk": (q * k[:, :, None]).flatten(1, 2)}.items():
            self.sums[kind] = x.abs().sum(dim=0) + self.sums.get(kind, 0)
        return batch.kernels.attend(qkv, heads, batch.rows, kv)


@torch.inference_mode()
def calibrate(args: ServerArgs, token_ids: list[int]) -> dict[str, Any]:
    """The contents of a channel config. A text longer than the context is read as several."""
    args = replace(args, disable_cuda_graph=True, disable_radix_cache=True, max_running_requests=1)
    checkpoint = open_model(args)
    setup = build_worker(replace(args, disable_auto_speculation=True), checkpoint)
    worker, recorders = setup.worker, {}
    if setup.pooling:
        raise StartupError("this model generates nothing, so double sparsity does not apply to it")
    for layer, attention in find_eligible(worker.runner.model).items():
        attention.sparsity = recorders[layer] = ChannelRecorder(torch.empty(0, 0), 0, 0)
    worker.drop_graphs()  # a replay would skip the recorders

    scheduler, sizes = create_scheduler(args, setup), worker.sizes
    longest = min(sizes.context_length, scheduler.caches[0].largest_pool.num_pages * sizes.page_size) - 1
    for first in range(0, len(token_ids), longest):
        scheduler.add(Request(str(first), array("i", token_ids[first : first + longest]), stopping=Stopping(1)), None)
    while plan := scheduler.plan():
        scheduler.commit(plan, worker.sample(worker.forward(plan)).wait())

    config: dict[str, Any] = {ORIGIN: describe_origin(checkpoint.text_config)}
    for layer, recorder in recorders.items():
        for kind, sums in recorder.sums.items():
            if not sums.isfinite().all():
                raise StartupError("the model's output is not finite; try another --dtype, or check its weights")
            config[KEY.format(layer, kind)] = sums.argsort(dim=1, descending=True, stable=True).tolist()
    return config
