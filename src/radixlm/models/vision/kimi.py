"""Kimi K2.5, with the MoonViT tower. A picture keeps its size, up to a limit on its patches."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import field
from PIL import Image
from torch import Tensor

from radixlm.layers.weights import WeightSource
from radixlm.media import images
from radixlm.models.family import require
from radixlm.models.vision.pillow_processor import PillowProcessor, Positive
from radixlm.models.vision.tower import (
    EncodedMedia,
    ProcessedMedia,
    VisionTower,
    create_module,
    if_configured,
    vision_family,
)
from radixlm.types import Media

START, FEATURE, END = "<|media_begin|>image<|media_content|>", "<|media_pad|>", "<|media_end|>"
COARSE_PIXELS = 512 * 512
# The published processor's settings, under transformers' names.
SETTINGS = {"in_patch_limit": "max_patches", "merge_kernel_size": "merge_size"}
# From transformers' names to the checkpoint's, in this order.
RENAMES = {".layers.": ".encoder.blocks.", ".final_layernorm": ".encoder.final_layernorm", ".attn.proj": ".wo"}
RENAMES |= {".norm1": ".norm0", ".norm2": ".norm1", ".fc1": ".fc0", ".fc2": ".fc1"}
RENAMES |= {".in_proj": ".proj.0", ".out_proj": ".proj.2", ".position_embeddings": ".weight"}
QKV = re.compile(r"attn\.([qkv])_proj")


class KimiProcessor(PillowProcessor, frozen=True):
    resample: Image.Resampling = Image.Resampling.BICUBIC
    size: dict[str, Positive] = field(default_factory=dict)  # max_height: the most patches on either side
    max_patches: Positive = 16384
    patch_size: Positive = 14
    merge_size: Positive = 2

    def __call__(self, image: Image.Image, max_patches: int) -> tuple[Tensor, tuple[int, int]]:
        """The patches, and their rows and columns."""
        side, unit = self.patch_size, self.patch_size * self.merge_size
        longest, count = self.size.get("max_height", 512) * side, math.prod(max(n // side, 1) for n in image.size)
        scale = min(1, math.sqrt(max_patches / count), longest / max(image.size))
        width, height = (min(max(int(n * scale), 1), longest) for n in image.size)
        canvas = width + -width % unit, height + -height % unit
        return self.cut(image, (width, height), canvas, side, torch.float32), (canvas[1] // side, canvas[0] // side)


@dataclass(eq=False)
class KimiTower(VisionTower):
    def __post_init__(self) -> None:
        c, vision = self.config, self.config.vision_config
        require(vision, vt_num_attention_heads=vision.num_attention_heads)  # transformers reads only the second
        self.module = create_module(c)
        token_id = getattr(c, "media_placeholder_token_id", c.image_token_id)
        self.markers = {"image": self._mark(FEATURE, token_id, START, END)}
        settings = self.settings
        if published := settings.stored.get("media_proc_cfg"):
            stored = {SETTINGS.get(name, name): value for name, value in published.items()}
            settings = replace(
                settings, stored=stored | {"size": {"max_height": stored.get("patch_limit_on_one_side")}}
            )
        fixed = {"patch_size": vision.patch_size, "merge_size": vision.merge_kernel_size[0]}
        self._processor = settings.create_own_processor(KimiProcessor, **fixed)

    def prepare(self, media: Media) -> ProcessedMedia:
        processor, most = self._processor, self._processor.max_patches
        most = min(most, COARSE_PIXELS // processor.patch_size**2) if media.is_low_detail else most
        patches, grid = processor(images.decode(media.data), most)
        return ProcessedMedia([len(patches) // processor.merge_size**2], patches.numpy(), grid)

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        grid = torch.tensor([[1, *prepared.facts]], device=self.device)
        (features,) = self.module.get_image_features(self._upload(prepared.pixels), grid).pooler_output
        return EncodedMedia(features.cpu())

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        return max(self._processor.max_patches / len(prepared.pixels), 1)

    def list_stored(self) -> Iterator[Tensor]:
        state = self.module.state_dict()
        for name, tensor in state.items():
            if not (found := QKV.search(name)):
                yield tensor
            elif found[1] == "q":
                q, k, v = (state[QKV.sub(f"attn.{part}_proj", name)] for part in "qkv")
                yield torch.cat([self._regroup(q, (2, -1)), self._regroup(k, (2, -1)), v])

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
        """The checkpoint fuses Q, K and V, and its RoPE pairs adjacent dimensions where transformers' pairs halves."""
        for ours, theirs in RENAMES.items():
            name = name.replace(ours, theirs)
        if not (found := QKV.search(name)):
            saved = name.replace(".patch_embed.", ".encoder.patch_embed.")  # as transformers saves its projection
            return super()._read(source, saved if saved in source else name, shape)
        fused = super()._read(source, QKV.sub("wqkv", name), (3 * shape[0], *shape[1:]))
        part = fused.chunk(3)["qkv".index(found[1])]
        return part if found[1] == "v" else self._regroup(part, (-1, 2))

    def _regroup(self, x: Tensor, shape: tuple[int, int]) -> Any:
        """View each head's rows as a matrix of this shape, and transpose it."""
        return x.unflatten(0, (self.config.vision_config.num_attention_heads, *shape)).transpose(1, 2).flatten(0, 2)


FAMILY = vision_family("kimi_k25", if_configured(KimiTower))
# As it is published, and as transformers saves it.
FAMILIES = {"KimiK25ForConditionalGeneration": FAMILY, "Kimi_K25ForConditionalGeneration": FAMILY}
