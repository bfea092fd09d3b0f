"""Builds this rank's model, without weights, and describes how vision and pooling models differ from the rest."""

from dataclasses import dataclass

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed import ModelSharding
from radixlm.errors import StartupError
from radixlm.layers import Decoder
from radixlm.model_loader.channel_config import enable_double_sparsity
from radixlm.model_loader.fp8_cache import fit_fp8_cache
from radixlm.model_loader.weight_names import Names
from radixlm.model_runner.sizing import WorkerSizes
from radixlm.models.pooling import PoolingModel, build_pooling
from radixlm.models.registry import choose_family
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.models.vision.tower import VisionDecoder, VisionTower


@dataclass(frozen=True)
class ModelSpec:
    model: Decoder
    names: Names
    context_length: int
    can_replay: bool  # CUDA graphs or CPU recordings
    pooling: PoolingModel | None = None
    tower: VisionTower | None = None
    channels_digest: str | None = None  # of double sparsity's heavy channels

    @property
    def is_two_way(self) -> bool:
        """With bidirectional attention a prompt is never split, neither into chunks nor into a graph's single rows."""
        return bool(self.pooling and self.pooling.is_two_way)

    @property
    def picture_tokens(self) -> int:
        """The length of a picture whose positions all attend to each other, and which no chunk may cut; or 0."""
        return min(self.tower.two_way_tokens, self.context_length) if self.tower else 0

    def count_step_tokens(self, sizes: WorkerSizes) -> int:
        """The most prompt tokens in one step."""
        return max(sizes.chunk_tokens, self.context_length if self.is_two_way else 0)

    def count_useful_tokens(self, sizes: WorkerSizes) -> int | None:
        """The most that the pools need, if no page outlives its step. Two steps are in flight."""
        return 2 * (self.count_step_tokens(sizes) + sizes.num_slots * sizes.page_size) if self.is_two_way else None


def build_model(args: ServerArgs, checkpoint: Checkpoint, sharding: ModelSharding | None) -> ModelSpec:
    if pooling := build_pooling(args, checkpoint):
        model, names, context_length, tower = pooling.body, pooling.names, pooling.context_length, None
    else:
        family, context_length = choose_family(args, checkpoint), checkpoint.context_length
        model, names = family.build(checkpoint.config), family.find_names(checkpoint.config)
        tower = model.tower if isinstance(model, VisionDecoder) else None
    is_eager = args.cpu_offload_gb or (pooling.is_two_way if pooling else isinstance(model, TransformersDecoder))
    if tower and tower.speech and args.disaggregation_mode != "null":
        raise StartupError("a transcription is a series of requests, which a router cannot pair; use --dp-size instead")
    is_eager = is_eager or bool(tower and tower.speech)  # every step has cross-attention
    if not isinstance(model, TransformersDecoder):  # whose layers are known only once it is loaded
        fit_fp8_cache(model, names, args)
    channels_digest = None
    if args.enable_double_sparsity:
        if pooling:
            raise StartupError("this model generates nothing; remove --enable-double-sparsity")
        channels_digest = enable_double_sparsity(model, checkpoint.text_config, args, context_length)
    names = sharding.shard(model, names) if sharding else names
    return ModelSpec(model, names, context_length, not is_eager, pooling, tower, channels_digest)
