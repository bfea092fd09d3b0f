"""What a model is for: continuing text, also seeing, or pooling. Start-up asks this wherever they differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed import Whole
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Layout
from radixlm.layers import Decoder
from radixlm.model_loader.weight_names import Names
from radixlm.model_runner.model_runner import Forward
from radixlm.model_runner.mrope import MultimodalRope
from radixlm.model_runner.sizing import Sizes
from radixlm.models.pooling import PoolingModel, build_pooling
from radixlm.models.registry import choose_family
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.models.vision.tower import VisionDecoder
from radixlm.worker.media_encoder import Encoder
from radixlm.worker.media_inputs import VisionRunner, rehearse_two_way
from radixlm.worker.pooler import PoolingRunner
from radixlm.worker.worker import Runner


class Purpose:
    """This one continues text."""

    pooling: PoolingModel | None = None
    unordered: str | None = None  # what it has that a GPU does not compute deterministically

    def __init__(self, model: Decoder, names: Names, context_length: int) -> None:
        self.model, self.names, self.context_length = model, names, context_length
        self.can_replay = not isinstance(model, TransformersDecoder)

    def check(self, args: ServerArgs, device: torch.device) -> None:
        if args.enable_deterministic_inference and device.type == "cuda" and self.unordered:
            raise StartupError(
                f"--enable-deterministic-inference on a GPU does not cover {self.unordered}, "
                "where PyTorch adds in an order that depends on the step; leave it out"
            )

    def resize(self, sizes: Sizes) -> Sizes:
        return sizes

    def count_step_tokens(self, sizes: Sizes) -> int:
        """The most tokens of prompts in one step."""
        return sizes.chunk_tokens

    def count_useful_tokens(self, sizes: Sizes) -> int | None:
        """That the pools should hold, if more would never be read."""
        return None

    def create_runner(self, forward: Forward, execute: Callable[[Layout], Tensor]) -> Runner:
        return Runner(forward, execute)

    def prepare(self, kernels: Kernels, forward: Forward, rehearse: Callable[[], None]) -> None:
        """Compile the kernels."""
        kernels.prepare(rehearse)

    def create_encoder(self, args: ServerArgs) -> Encoder | None:
        return None


class Seeing(Purpose):
    unordered = "pictures"

    def __init__(self, model: VisionDecoder, names: Names, context_length: int) -> None:
        super().__init__(model, names, context_length)
        self._tower = model.tower
        self._run_tokens = min(model.tower.two_way_tokens, context_length)  # that no chunk may cut

    def resize(self, sizes: Sizes) -> Sizes:
        return replace(sizes, chunk_tokens=max(sizes.chunk_tokens, self._run_tokens))

    def create_runner(self, forward: Forward, execute: Callable[[Layout], Tensor]) -> Runner:
        return VisionRunner(forward, execute, self._tower)

    def prepare(self, kernels: Kernels, forward: Forward, rehearse: Callable[[], None]) -> None:
        if self._tower.axes:
            forward.multimodal_rope = MultimodalRope(self._tower.axes, forward.rope, forward.tables)
        kernels.prepare(rehearse)
        if self._run_tokens:
            kernels.prepare(partial(rehearse_two_way, forward, self._run_tokens))

    def create_encoder(self, args: ServerArgs) -> Encoder:
        return Encoder(self._tower, args)


class Pooling(Purpose):
    """With two-way attention a prompt is never split, neither into chunks nor into a graph's single rows."""

    pooling: PoolingModel
    unordered = "pooling"

    def __init__(self, pooling: PoolingModel, names: Names) -> None:
        super().__init__(pooling.body, names, pooling.context_length)
        self.pooling, self.can_replay = pooling, not pooling.is_two_way

    def count_step_tokens(self, sizes: Sizes) -> int:
        return max(sizes.chunk_tokens, self.context_length if self.pooling.is_two_way else 0)

    def count_useful_tokens(self, sizes: Sizes) -> int | None:
        if not self.pooling.is_two_way:
            return None
        # No page outlives its step, and two steps are in flight.
        return 2 * (self.count_step_tokens(sizes) + sizes.num_slots * sizes.page_size)

    def create_runner(self, forward: Forward, execute: Callable[[Layout], Tensor]) -> Runner:
        return PoolingRunner(forward, execute, self.pooling)


def build_model(args: ServerArgs, checkpoint: Checkpoint, shard: Whole) -> Purpose:
    """This rank's share of it, without weights."""
    if pooling := build_pooling(args, checkpoint):
        return Pooling(pooling, shard.cut(pooling.body, pooling.names))
    family = choose_family(args, checkpoint)
    model = family.build(checkpoint.config)
    names = shard.cut(model, family.find_names(checkpoint.config))
    if isinstance(model, VisionDecoder):
        return Seeing(model, names, checkpoint.context_length)
    return Purpose(model, names, checkpoint.context_length)
