"""Shards a model among the ranks.

Start-up calls `shard` and `connect`, loads the weights, and then calls `add_collectives` and `connect_stages`.
"""

import logging
import re
import socket
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, cast

import torch

from radixlm.distributed import collectives
from radixlm.distributed.dp_attention import DataParallelMixer
from radixlm.distributed.partition import Partition
from radixlm.distributed.pipeline_stage import PipelineStage, StageBuffer
from radixlm.distributed.process_group import Communicator, ProcessGroup
from radixlm.distributed.sharded_layers import ShardedVocabulary
from radixlm.distributed.tensor_parallel import add_all_reduce, shard_branch
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers import Decoder
from radixlm.layers.caches import Elsewhere
from radixlm.layers.moe import MoE, find_mixtures
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.models.vision.tower import VisionDecoder

logger = logging.getLogger(__name__)


class ModelSharding:
    """Rank r is in stage r // tp_size, whose ranks divide its blocks. All ranks divide the vocabulary."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._args = group, group.args
        self.can_capture = True  # whether the collectives fit in a CUDA graph
        self.num_sharers = 1  # the ranks on this device
        self._stage, place = divmod(group.rank, self._args.tp_size)
        self._partition = Partition(place, self._args.tp_size)
        attention_tp_size = self._args.tp_size // self._args.attention_dp_size
        self.dp_rank = place // attention_tp_size if self._args.attention_dp_size > 1 else None
        # By the name of a block's field.
        self._partitions = {"mixer": Partition(place % attention_tp_size, attention_tp_size)}
        self._partitions |= dict.fromkeys(("ffn", "moe", "ngram_embedding"), self._partition)
        self._branches: list[tuple[Any, str]] = []  # that are sharded: the block, and its field
        self._stages: list[range] = []  # their blocks
        self._vocabularies: list[ShardedVocabulary] = []
        self._has_wide_norms = self._has_ngrams = False
        self._everyone: Communicator
        self._within: Communicator  # the stage
        self._across: Communicator  # the stages
        self._heads: Communicator  # the ranks that divide attention's heads, if its norms span them
        self._replicas: Communicator  # a rank of each data-parallel attention group, if the model has n-grams

    def shard(self, model: Decoder, names: Names) -> Names:
        """Leave the model only this rank's shard. Returns the names to load it by."""
        args, count = self._args, len(model.blocks)
        self._check(model)
        self._stages = _divide_layers(model, args.pp_size)
        blocks: list[Any] = list(model.blocks)
        for layer, block in enumerate(blocks):
            divided = [name for name in self._partitions if args.tp_size > 1 and getattr(block, name, None)]
            if args.moe_dense_tp_size:
                divided = [name for name in divided if name != "ffn" or isinstance(getattr(block, name), MoE)]
            for name in divided:
                if self._partitions[name].count > 1:
                    setattr(block, name, shard_branch(getattr(block, name), self._partitions[name], args.ep_size))
            if layer in self._stages[self._stage]:
                self._branches += [(block, name) for name in divided]
            else:
                blocks[layer] = collectives.MissingBlock(Elsewhere(block.mixer.cache))
        self._has_wide_norms = any(isinstance(block.mixer, collectives.WideNorm) for block in model.blocks)
        model.blocks, self._has_ngrams = blocks, model.has_ngrams

        everyone = Partition(self._group.rank, self._group.size)
        self._vocabularies = [ShardedVocabulary.of(table, everyone) for table in (model.embedding, model.head) if table]
        model.embedding, model.head = self._vocabularies[0], self._vocabularies[1] if model.head else None
        if inputs := model.layer_inputs:
            inputs.table = table = ShardedVocabulary.of(inputs.table, everyone)
            self._vocabularies.append(table)
        absent = [layer for layer in range(count) if layer not in self._stages[self._stage]]
        return WeightNames(names, elsewhere=[f"*{stem}.{layer}.*" for stem in _find_stems(names) for layer in absent])

    def connect(self, kernels: Kernels) -> Kernels:
        """Open the communicators. Returns the kernels to use from now on."""
        group, device, tp_size = self._group, kernels.device, self._args.tp_size
        name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()
        own = device.type, name, f"{kernels.backend} kernels in {kernels.dtype}"
        places = group.all_gather_values(own, tuple[str, str, str])
        if len(kinds := sorted({f"{kind} ({precision})" for kind, _, precision in places})) > 1:
            raise StartupError(f"the ranks run on {' and '.join(kinds)}; use machines of one kind")
        names = [name for _, name, _ in places]
        self.num_sharers = names.count(name)
        self.can_capture = uses_nccl = device.type == "cuda" and len(set(names)) == len(names)
        if device.type == "cuda" and not uses_nccl:
            logger.warning("Ranks share a GPU, which NCCL does not allow; using gloo and no graphs, which is slow")
        kernels.share_device(self.num_sharers)

        def form(ranks: Sequence[int]) -> Communicator:
            return group.create_communicator(ranks, device, uses_nccl=uses_nccl)

        self._within = self._across = self._everyone = form(range(group.size))
        if 1 < tp_size < group.size:
            self._within = form(range(self._stage * tp_size, (self._stage + 1) * tp_size))
            self._across = form(range(self._partition.place, group.size, tp_size))
        self._heads = self._within
        if self.dp_rank is not None and self._has_wide_norms:
            place, count = self._partitions["mixer"]
            self._heads = form(range(group.rank - place, group.rank - place + count))
        if self.dp_rank is not None and self._has_ngrams:
            (place, count), first = self._partitions["mixer"], self._stage * tp_size
            self._replicas = form(range(first + place, first + tp_size, count))
        return cast(Kernels, collectives.VocabParallelKernels(kernels, self._vocabularies, self._everyone))

    def add_collectives(self) -> None:
        """Add the all-reduces within a stage."""
        self._group.all_gather_values(None, None)  # so that no device waits for a rank that is still loading
        for block, name in self._branches:
            is_data_parallel = self.dp_rank is not None and name == "mixer"
            setattr(block, name, add_all_reduce(getattr(block, name), self._within, self._heads, is_data_parallel))
            if name == "ngram_embedding" and self.dp_rank is not None:  # only a request's own group has its state
                block.ngram_gate.conv = DataParallelMixer(block.ngram_gate.conv, self._replicas)

    def connect_stages(
        self, model: Decoder, kernels: Kernels, tapped_layers: Collection[int], max_graph_rows: int
    ) -> PipelineStage | None:
        """Add the buffers between pipeline stages. Later stages also get the inputs of the `tapped_layers`."""
        if len(self._stages) == 1:
            return None
        blocks, outputs = list(model.blocks), []
        for stage, layers in enumerate(self._stages[:-1]):
            sent = [layer for layer in layers if layer == layers[-1] or layer + 1 in tapped_layers]
            outputs.append([StageBuffer(kernels, model.residual_width, max_graph_rows) for _ in sent])
            for layer, buffer in zip(sent, outputs[-1], strict=True) if stage <= self._stage else ():
                callback = buffer.write if stage == self._stage else buffer.read
                blocks[layer] = collectives.CallbackBlock(blocks[layer], callback)
        model.blocks = blocks
        tables = [model.embedding, *([model.layer_inputs.table] if model.layer_inputs else [])]
        embeddings = {table: StageBuffer(kernels, table.num_inputs, max_graph_rows) for table in tables}
        return PipelineStage(self._stage, embeddings, outputs, self._across)

    @property
    def divides_caches(self) -> bool:
        """Whether rank 0 lacks the pages of some layers or of some requests."""
        return self._args.pp_size > 1 or self.dp_rank is not None

    def merge_caches(self, x: torch.Tensor) -> torch.Tensor:
        """Add up `x` over the stages and attention groups, in place. The ranks within each have equal values."""
        self._everyone.all_reduce(x.zero_() if self._partitions["mixer"].place else x)
        return x

    def shard_assistant(self, assistant: Decoder) -> None:
        """A drafter that reads the model's KV cache divides its attention as the model does. The rest stays whole."""
        blocks: Sequence[Any] = assistant.blocks
        for block in blocks if self._partitions["mixer"].count > 1 else ():
            block.mixer = shard_branch(block.mixer, self._partitions["mixer"])

    def add_assistant_collectives(self, assistant: Decoder, sources: Sequence[int]) -> None:
        """Each of its blocks runs in the stage that has the model's layer in `sources`."""
        blocks: list[Any] = list(assistant.blocks)
        for layer, (block, source) in enumerate(zip(blocks, sources, strict=True)):
            if self._args.tp_size > 1:
                block.mixer = add_all_reduce(block.mixer, self._within, self._heads, self.dp_rank is not None)
            if len(self._stages) > 1:
                stage = next(index for index, layers in enumerate(self._stages) if source in layers)
                own = block if stage == self._stage else collectives.MissingBlock(Elsewhere(block.mixer.cache))
                blocks[layer] = collectives.CallbackBlock(own, partial(self._across.broadcast, sender=stage))
        assistant.blocks = blocks

    def _check(self, model: Decoder) -> None:
        args = self._args
        if isinstance(model, TransformersDecoder):
            raise StartupError("transformers' layers cannot be divided among ranks; remove --tp-size and --pp-size")
        if isinstance(model, VisionDecoder) and model.tower.keeps_on_device:
            raise StartupError("cross-attention cannot be divided among ranks; remove --tp-size and --pp-size")
        if not find_mixtures(model.blocks) and (args.ep_size > 1 or args.moe_dense_tp_size):
            raise StartupError("this model has no experts; remove --ep-size and --moe-dense-tp-size")


def _divide_layers(model: Decoder, num_stages: int) -> list[range]:
    """Each pipeline stage's blocks. Layers that share a KV cache, and all after the first of them, are in the last."""
    count, sources = len(model.blocks), (getattr(block.mixer, "source", None) for block in model.blocks)
    # A layer that reuses a sparse selection is in the stage of the layer that makes it.
    starts = [layer for layer, block in enumerate(model.blocks) if not getattr(block.mixer, "reuses_selection", False)]
    what, bounds = "layers" if len(starts) == count else "layers with an indexer", [*starts, count]
    shares = (Partition(stage, num_stages).take(len(starts), what, "--pp-size") for stage in range(num_stages))
    stages = [range(bounds[share.start], bounds[share.stop]) for share in shares]
    if (first := min((source for source in sources if source is not None), default=count)) >= stages[-1].start:
        return stages
    earlier = (Partition(stage, num_stages - 1) for stage in range(num_stages - 1))
    return [*(each.take(first, "layers before its shared ones", "--pp-size") for each in earlier), range(first, count)]


def _find_stems(names: Names) -> set[str]:
    """The word before a block's number in the checkpoint, such as "layers"."""
    modules = (part if isinstance(part, str) else part.module for parts in names.values() for part in parts)
    return {found[1] for module in modules if (found := re.search(r"(\w+)\.\{\}", module))}
