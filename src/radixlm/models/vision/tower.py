"""The base class of vision towers and audio encoders, and `vision_family`. Their modules are transformers' own."""

import copy
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from radixlm.errors import StartupError, one_line
from radixlm.kernels import Kernels
from radixlm.layers import Decoder, Embeddings
from radixlm.layers.weights import FrozenModule, Part, WeightSource
from radixlm.media import MediaError, images
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.family import Family
from radixlm.models.registry import list_families
from radixlm.models.vision.processor_config import ProcessorConfig
from radixlm.types import Media, MediaKind, MediaLayout, MediaPlaceholder, Speech

TILES_PER_CALL = {"cpu": 1, "cuda": 16}  # which bounds the scratch memory
BUILDING = threading.Lock()  # transformers patches PyTorch meanwhile, and two threads would leave it patched
# Where checkpoints keep the language model. The published ones and those that transformers 5 can save differ.
PREFIXES = {
    "model.": ("language_model.model.", "model.language_model.", "model.text_model.", "model.language_model.model."),
    "model.layers.": ("language_model.model.blocks.",),  # Kimi K2.5, as transformers saves it
    "lm_head": ("language_model.lm_head",),
}


@dataclass(frozen=True)
class ProcessedMedia:
    """A picture or video after preprocessing, ready for the tower."""

    pieces: MediaLayout
    pixels: NDArray[np.float32]  # [tile or patch, ...]
    facts: Any = None  # whatever else the tower needs
    coordinates: NDArray[np.int64] | None = (
        None  # for M-RoPE: [axis (time, row, column), feature], from the run's start
    )


class EncodedMedia(NamedTuple):
    features: Tensor  # [feature, hidden], on the host; wider if the tower also adds to later layers
    coordinates: NDArray[np.int64] | None = None
    memory: Any = None  # on the device, for cross-attention


class CrossSpan(NamedTuple):
    """The part of one sequence that a step computes, with the sequence's files."""

    files: list[tuple[int, Any]]  # each one's position and `EncodedMedia.memory`
    start: int
    end: int
    first_row: int


@dataclass(eq=False)
class VisionTower(FrozenModule):
    """Preprocesses and encodes media, off the engine's main thread. `prepare` is thread-safe; `encode` is not."""

    keeps_on_device: ClassVar[bool] = False  # whether `encode`'s result stays in GPU memory, for cross-attention
    shapes_earlier_text: ClassVar[bool] = False  # if text before a picture depends on it, as in Mllama

    config: Any
    settings: ProcessorConfig
    markers: dict[MediaKind, MediaPlaceholder] = field(init=False)
    module: Any = field(init=False, repr=False)
    two_way_tokens: int = field(init=False, default=0)  # the length of a picture's bidirectional run, if any
    axes: list[int] | None = field(init=False, default=None)  # M-RoPE: the axis of each frequency
    speech: Speech | None = field(init=False, default=None)  # if it is a speech model's audio encoder
    device: torch.device = field(init=False)
    dtype: torch.dtype = field(init=False)

    @abstractmethod
    def prepare(self, media: Media) -> ProcessedMedia:
        """Decode, resize and normalise a file. Raises `MediaError` if the file is at fault."""

    @abstractmethod
    def encode(self, prepared: ProcessedMedia) -> EncodedMedia: ...

    def count_kept_bytes(self, num_features: int) -> int:
        """The bytes that `encode`'s result takes in the encoder cache."""
        return int(num_features * self.config.get_text_config().hidden_size * self.dtype.itemsize)

    def add_cross_attention(self, embeddings: Embeddings, spans: Iterable[CrossSpan]) -> Embeddings:
        """For a tower that `keeps_on_device`: one step's `embeddings`, with the function that attends to the files."""
        raise NotImplementedError

    def make_sample(self, is_large: bool) -> Media:
        """A file with which start-up tries the tower out."""
        side = self.choose_sample_side(896 if is_large else 64)
        return Media(b"", "image", images.serialize(Image.new("RGB", (side, side), "red")))

    def choose_sample_side(self, wanted: int) -> int:
        """The side of a square test picture that the tower accepts, even if its processor does not resize."""
        return wanted

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        """The peak scratch memory of the largest possible file, as a multiple of that of `prepared`."""
        return max(self._tiles_per_call / len(prepared.pixels), 1)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        self.device = kernels.device
        self.dtype = torch.float32 if self.device.type == "cpu" else kernels.dtype
        weights = {}
        for name, blank in self.module.state_dict().items():
            weight = self._read(source, name, tuple(blank.shape))
            weights[name] = weight.to(self.device, self.dtype if blank.is_floating_point() else None, copy=True)
        self.module.load_state_dict(weights, assign=True)
        self.module.to(self.device).eval().requires_grad_(False)  # what is not in checkpoints keeps its precision

    def count_weights(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def count_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.module.parameters())

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
        spellings = [prefix + spelling for spelling in spell(name) for prefix in ("", "model.")]
        return source.read(next((spelling for spelling in spellings if spelling in source), spellings[0]), shape)

    @property
    def _tiles_per_call(self) -> int:
        return TILES_PER_CALL.get(self.device.type, 1)

    def _check_tiles(self, tiles: Iterable[NDArray[np.float32]]) -> None:
        """Refuse tiles of the wrong size, which a processor gives if it was told not to resize or crop."""
        side = self.config.vision_config.image_size
        if shape := next((tile.shape[1:] for tile in tiles if tile.shape[1:] != (side, side)), None):
            raise MediaError(
                f"the server's image processor gives tiles of {shape[1]}x{shape[0]} pixels, and the tower takes "
                f"{side}x{side}; send a picture of that size"
            )

    def _upload(self, pixels: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(pixels).to(self.device).to(self.dtype)

    def _map_tiles(self, compute: Callable[[Tensor], Tensor], tiles: NDArray[np.float32]) -> Tensor:
        """Apply `compute` to a few tiles at a time, and join the results on the host."""
        step = self._tiles_per_call
        return torch.cat([compute(self._upload(tiles[at : at + step])).cpu() for at in range(0, len(tiles), step)])

    def _mark(self, text: str, token_id: int, before: str = "", after: str = "", **rest: Any) -> MediaPlaceholder:
        """Describe a placeholder token. By default the same token is repeated once for each feature."""
        rest = {"feature": text, "feature_id": token_id, **rest}
        is_known = 0 <= rest["feature_id"] < self.config.get_text_config().vocab_size
        rest.setdefault("filler_id", rest["feature_id"] if is_known else 0)
        return MediaPlaceholder(text, token_id, before, after, **rest)


def spell(name: str) -> Iterator[str]:
    """The names that a tower's tensor may have. Published checkpoints have an extra `vision_model` level."""
    if name.startswith("vision_tower."):
        rest = name.removeprefix("vision_tower.").removeprefix("vision_model.")
        yield from (f"vision_tower.vision_model.{rest}", f"vision_tower.{rest}")
    else:
        yield name


@contextmanager
def building() -> Iterator[None]:
    """For creating transformers' modules. Their weights are uninitialised, so take no memory yet."""
    from transformers.initialization import no_init_weights

    try:
        with BUILDING, no_init_weights():
            yield
    except Exception as error:  # each module checks its config in its own way, or not at all
        cause = one_line(error)
        raise StartupError(f"the vision tower cannot be built ({cause}); fix config.json or its overrides") from error


def create_module(config: Any, language_model: str = "language_model") -> Any:
    """transformers' model without its language model."""
    from transformers import AutoModel

    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    with building():
        module = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
    delattr(module, language_model)
    return module


@dataclass(eq=False)
class VisionDecoder(Decoder):
    tower: VisionTower = field(kw_only=True)


def if_configured(kind: type[VisionTower]) -> Callable[[Any, ProcessorConfig], VisionTower | None]:
    """For families whose text-only fine-tunes keep the architecture, but leave out the tower or its processor."""
    return lambda c, settings: kind(c, settings) if c.vision_config and settings.stored else None


def vision_family(
    model_type: str,
    create_tower: Callable[[Any, ProcessorConfig], VisionTower | None] | None,
    text_families: Mapping[str, Family] | None = None,
    unread: Sequence[str] = (),
) -> Family:
    """A family that adds a tower to a text family. `text_families`, by text model type, replace the registry's.

    Without a tower, only the language model is served.
    """

    def find_text_family(c: Any) -> Family:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

        kind = c.get_text_config().model_type
        family = text_families.get(kind) if text_families else list_families().get(ARCHITECTURES.get(kind))
        if family is None:
            raise StartupError(f"a language model of type {kind!r} is not supported; see docs/models.md")
        return family

    def text_config(c: Any) -> Any:
        text = copy.copy(c.get_text_config())
        text.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (c, text))
        return text

    def build(c: Any) -> Decoder:
        family, text = find_text_family(c), text_config(c)
        family.check_layers(text)
        model = family.build(text)
        if not (tower := create_tower and create_tower(c, ProcessorConfig.of(c))):
            return model
        members = {member.name: getattr(model, member.name) for member in fields(model) if member.init}
        return VisionDecoder(**members, tower=tower)

    def names(c: Any) -> Names:
        naming = WeightNames(
            find_text_family(c).find_names(text_config(c)), prefixes=PREFIXES, unread=("*.position_ids", *unread)
        )
        naming["tower"] = ()
        return naming

    return Family(model_type, build, names, varies_by_layer=True)
