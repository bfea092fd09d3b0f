"""LLaVA 1.5, NeXT, NeXT-Video and OneVision. All but the first add a grid of tiles to the whole picture."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.media import images, video
from radixlm.models.vision.processor_config import ProcessorOptions
from radixlm.models.vision.tower import EncodedMedia, ProcessedMedia, VisionTower, create_module, vision_family
from radixlm.types import Media

PROCESSORS = {
    "llava": ("llava", "Llava"),
    "llava_next": ("llava_next", "LlavaNext"),
    "llava_next_video": ("llava_next", "LlavaNext"),
    "llava_onevision": ("llava_onevision", "LlavaOnevision"),
}
CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}
NUM_FRAMES = 16


@dataclass(eq=False)
class LlavaTower(VisionTower):
    def __post_init__(self) -> None:
        c, vision = self.config, self.config.vision_config
        if vision.model_type not in CLASS_TOKENS:
            raise StartupError(
                f"LLaVA with a {vision.model_type!r} tower is not supported; use one with CLIP or SigLIP"
            )
        if self.settings.options.video.max_pixels:
            raise StartupError("--mm-process-config: LLaVA's frames have a fixed size; remove max_pixels")
        self._is_onevision = c.model_type == "llava_onevision"
        self._has_grid = getattr(c, "has_grid", c.model_type != "llava")
        self._num_frames = _find_override(c, "num_frames", NUM_FRAMES)
        self._side = vision.image_size // vision.patch_size
        self._num_skipped = int(c.vision_feature_select_strategy == "default")
        self._count = self._side**2 + CLASS_TOKENS[vision.model_type] - self._num_skipped
        stride = _find_override(c, "mm_spatial_pool_stride", getattr(c, "spatial_pool_stride", 2))
        if stride > self._side or (self._is_onevision and stride != 2):
            raise StartupError(f"this model cannot pool frames with a stride of {stride}; use 2")
        c.spatial_pool_stride = stride

        self.module = create_module(c)
        self.markers = {
            "image": self._mark("<image>", c.image_token_index, after="\n", depends_on_image_count=self._is_onevision)
        }
        if hasattr(c, "video_token_index"):
            self.markers["video"] = self._mark("<video>", c.video_token_index, after="\n")
        kind = PROCESSORS[c.model_type if self._has_grid else "llava"]
        if c.model_type == "llava" and str(self.settings.stored.get("image_processor_type")).startswith("Siglip"):
            kind = "siglip", "Siglip"
        self._processor = self.settings.create_processor(*kind)
        stored = self._processor.to_dict() | {"do_center_crop": not self._is_onevision, "do_pad": False}
        self._frame_processor = replace(self.settings, stored=stored, options=ProcessorOptions()).create_processor(
            "clip", "CLIP"
        )

    def prepare(self, media: Media) -> ProcessedMedia:
        if media.kind == "video":
            return self._prepare_video(media)
        image = images.decode(media.data)
        if not self._has_grid:
            return ProcessedMedia(
                [self._count], self._check(self._processor([image], return_tensors="np")["pixel_values"])
            )
        if self._is_onevision and not media.is_alone:  # it gives no grid to a picture that is one of several
            tiles = self._processor([[image, image.resize((8, 8))]], return_tensors="np")["pixel_values"][0]
        else:
            tiles = self._processor([image], return_tensors="np")["pixel_values"][0]
        tiles, size = self._check(tiles[:1].copy() if media.is_low_detail else tiles), [image.height, image.width]
        return ProcessedMedia(
            [len(self._arrange(torch.zeros(len(tiles), self._count, 1), size, torch.zeros(1)))], tiles, size
        )

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        is_video = prepared.facts == "video"
        features = self._map_tiles(self._encode_frames if is_video else self._encode_tiles, prepared.pixels)
        if is_video and self._is_onevision:
            return EncodedMedia(torch.cat([features.flatten(0, 1), self.module.image_newline.cpu()[None]]))
        if is_video or not self._has_grid:
            return EncodedMedia(features.flatten(0, 1))
        return EncodedMedia(self._arrange(features, prepared.facts, self.module.image_newline.cpu()))

    def _prepare_video(self, media: Media) -> ProcessedMedia:
        frames = video.decode(media.data, self.settings.select_frames(media, default=self._num_frames)).frames
        pixels = np.concatenate([self._frame_processor([each], return_tensors="np")["pixel_values"] for each in frames])
        side = math.ceil(self._side / 2) if self._is_onevision else self._side // self.config.spatial_pool_stride
        return ProcessedMedia([len(frames) * side**2 + self._is_onevision], pixels, "video")

    def _check(self, tiles: NDArray[np.float32]) -> NDArray[np.float32]:
        self._check_tiles(tiles)
        return tiles

    def _look(self, tiles: Tensor) -> Tensor:
        states, layers = self.module.vision_tower(tiles, output_hidden_states=True).hidden_states, self._layers
        return torch.cat([states[layer][:, self._num_skipped :] for layer in layers], dim=2)

    @property
    def _layers(self) -> list[int]:
        layers = self.config.vision_feature_layer
        return [layers] if isinstance(layers, int) else list(layers)

    def _encode_tiles(self, tiles: Tensor) -> Any:
        return self.module.multi_modal_projector(self._look(tiles))

    def _encode_frames(self, frames: Tensor) -> Any:
        if self._is_onevision:
            return self.module.apply_pooling(self._encode_tiles(frames))
        return self.module.multi_modal_projector(self.module.vision_resampler(self._look(frames)))

    def _arrange(self, features: Tensor, size: list[int], newline: Tensor) -> Any:
        """The whole picture, then the grid's rows without their padding, each ended by `newline`."""
        c = self.config
        if self._is_onevision:
            rest = {"vision_aspect_ratio": c.vision_aspect_ratio}
        else:
            rest = {"vision_feature_select_strategy": c.vision_feature_select_strategy}
        return self.module.pack_image_features([features], [size], image_newline=newline, **rest)[0][0]


def _find_override(c: Any, name: str, default: int) -> int:
    """`--json-model-override-args` puts a field that the config lacks into its text part."""
    value = getattr(c.get_text_config(), name, None) or getattr(c, name, None) or default
    if not isinstance(value, int) or value < 1:
        raise StartupError(f"{name} must be a positive whole number; fix config.json or its overrides")
    return value


FAMILIES = {
    "LlavaForConditionalGeneration": vision_family("llava", LlavaTower),
    "LlavaNextForConditionalGeneration": vision_family("llava_next", LlavaTower),
    "LlavaNextVideoForConditionalGeneration": vision_family("llava_next_video", LlavaTower),
    "LlavaOnevisionForConditionalGeneration": vision_family("llava_onevision", LlavaTower),
}
