"""Ministral 3, Devstral and Mistral Small 3, with Pixtral's tower. A picture is rows of features, each with an end."""

from dataclasses import dataclass
from typing import Any

import torch

from radixlm.media import images
from radixlm.models.vision.tower import (
    EncodedMedia,
    ProcessedMedia,
    VisionTower,
    create_module,
    if_configured,
    vision_family,
)
from radixlm.types import Media, MediaLayout

FEATURE, ROW_END, END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
COARSE_SIDE = 512


@dataclass(eq=False)
class PixtralTower(VisionTower):
    def __post_init__(self) -> None:
        c = self.config
        self.module = create_module(c)
        self.markers = {"image": self._mark(FEATURE, c.image_token_id)}
        self._processor = self.settings.create_processor("pixtral", "Pixtral", must_resize=True)
        self._feature_side: int = c.vision_config.patch_size * c.spatial_merge_size
        self._longest: int = self._processor.size["longest_edge"]

    def prepare(self, media: Media) -> ProcessedMedia:
        image, side = images.decode(media.data), self._feature_side
        longest = min(self._longest, COARSE_SIDE) if media.is_low_detail else self._longest
        options: dict[str, Any] = {"size": {"longest_edge": longest}, "patch_size": side, "return_tensors": "np"}
        pixels = self._processor([image], **options)["pixel_values"]
        rows: MediaLayout = [pixels.shape[3] // side, ROW_END] * (pixels.shape[2] // side)
        return ProcessedMedia([*rows[:-1], END], pixels)

    def choose_sample_side(self, wanted: int) -> int:
        """The largest, since the tower's scratch memory grows with the square of the number of patches."""
        return self._longest

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        return 1.0

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        sizes = torch.tensor([prepared.pixels.shape[2:]])
        (features,) = self.module.get_image_features(self._upload(prepared.pixels), sizes).pooler_output
        return EncodedMedia(features.cpu())


FAMILIES = {"Mistral3ForConditionalGeneration": vision_family("mistral3", if_configured(PixtralTower))}
