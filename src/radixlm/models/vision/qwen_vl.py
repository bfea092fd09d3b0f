"""Qwen2-VL, 2.5-VL, 3-VL, 3.5 and 4. Pictures keep their aspect ratio, and M-RoPE encodes time, row and column."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from radixlm.errors import StartupError
from radixlm.layers import Block, Decoder
from radixlm.media import MediaError, images, video
from radixlm.models import qwen, qwen3_next, qwen4, qwen_moe
from radixlm.models.family import Family, attention, decoder, head_dim, heads, mlp, rms
from radixlm.models.vision.tower import (
    EncodedMedia,
    ProcessedMedia,
    VisionTower,
    create_module,
    if_configured,
    vision_family,
)
from radixlm.types import Media, MediaLayout

START, END = "<|vision_start|>", "<|vision_end|>"

COARSE_PIXELS = 512 * 512
FRAME_FEATURES = (128, 768)  # the least and the most
VIDEO_FEATURES = 12288  # for all its frames


@dataclass(eq=False)
class QwenTower(VisionTower):
    def __post_init__(self) -> None:
        c, vision = self.config, self.config.vision_config
        self._is_third = c.model_type.startswith(("qwen3", "qwen4"))
        self._merge, self._depth = vision.spatial_merge_size, vision.temporal_patch_size
        self._feature_side: int = self._merge * vision.patch_size
        self._feature_pixels = self._feature_side**2
        self._num_stacked = len(vision.deepstack_visual_indexes) if c.model_type.startswith("qwen3_vl") else 0
        if self._num_stacked >= c.get_text_config().num_hidden_layers:
            raise StartupError("the model needs more layers than deepstack_visual_indexes; fix config.json")
        self.module = create_module(c)
        self.markers = {
            "image": self._mark("<|image_pad|>", c.image_token_id, START, END),
            "video": self._mark("<|video_pad|>", c.video_token_id, START, END, replaces_frame=self._is_third),
        }
        self.axes = _assign_axes(c.get_text_config(), interleaved=self._is_third)
        self._processor = self.settings.create_processor("qwen2_vl", "Qwen2VL")
        self._bounds = self._processor.size["shortest_edge"], self._processor.size["longest_edge"]  # in pixels

    def prepare(self, media: Media) -> ProcessedMedia:
        if media.kind == "video":
            return self._prepare_video(media)
        image, (least, most) = images.decode(media.data), self._bounds
        resizes = self._processor.do_resize or media.is_low_detail
        unit = self._feature_side
        if not resizes and (image.width % unit or image.height % unit or image.width * image.height > most):
            raise MediaError(
                f"the server does not resize pictures (do_resize); send one whose sides are multiples of {unit}, "
                f"with at most {most} pixels"
            )
        pixels, grid = self._cut(image, least, min(most, COARSE_PIXELS) if media.is_low_detail else most, resizes)
        coordinates = self._locate(1, grid, 1)
        return ProcessedMedia([coordinates.shape[1]], pixels, grid, coordinates)

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        """Frames do not see each other in the tower, so a few are taken at a time."""
        height, width = prepared.facts
        step = max(self._count_max_patches() // (height * width), 1) * height * width
        parts = []
        for at in range(0, len(prepared.pixels), step):
            patches = self._upload(prepared.pixels[at : at + step])
            grid = torch.tensor([[len(patches) // (height * width), height, width]], device=self.device)
            out = self.module.visual(patches, grid_thw=grid)
            stack = out.deepstack_features if self._num_stacked else ()
            parts.append(torch.cat([out.pooler_output, *stack], 1).cpu())
        return EncodedMedia(torch.cat(parts), prepared.coordinates)

    def count_kept_bytes(self, num_features: int) -> int:
        return super().count_kept_bytes(num_features) * (1 + self._num_stacked) + 24 * num_features

    def choose_sample_side(self, wanted: int) -> int:
        return max(min(wanted, math.isqrt(int(self._bounds[1]))) // self._feature_side, 1) * self._feature_side

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        return max(self._count_max_patches() / len(prepared.pixels), 1)

    def _count_max_patches(self) -> int:
        most = max(self._bounds[1], self.settings.options.video.max_pixels or FRAME_FEATURES[1] * self._feature_pixels)
        return int(most // self._feature_pixels * self._merge**2)

    def _prepare_video(self, media: Media) -> ProcessedMedia:
        depth = self._depth
        clip = video.decode(media.data, self.settings.select_frames(media, multiple=depth))
        num_steps = len(clip.frames) // depth
        most = self.settings.options.video.max_pixels or self._feature_pixels * min(
            FRAME_FEATURES[1], VIDEO_FEATURES // num_steps
        )
        least = self._bounds[0] // len(clip.frames) if self._is_third else FRAME_FEATURES[0] * self._feature_pixels
        most = min(most, COARSE_PIXELS // 4) if media.is_low_detail else most
        # The image processor repeats a picture `depth` times in each temporal patch. Put one frame in each copy.
        steps = []
        for index, frame in enumerate(clip.frames):
            pixels, grid = self._cut(frame, max(least, 1), most)
            by_frame = pixels.reshape(len(pixels), 3, depth, -1)
            if index % depth == 0:
                steps.append(by_frame)
            steps[-1][:, :, index % depth] = by_frame[:, :, 0]
        pixels = np.concatenate(steps).reshape(num_steps * len(pixels), -1)

        if self._is_third:  # Qwen3 writes timestamps as text, and not in M-RoPE
            coordinates = self._locate(1, grid, 1)
            pieces: MediaLayout = []
            for first, last in zip(clip.times[::depth], clip.times[depth - 1 :: depth], strict=True):
                pieces += [f"<{(first + last) / 2:.1f} seconds>{START}", coordinates.shape[1], END]
            return ProcessedMedia(pieces, pixels, grid, np.tile(coordinates, num_steps))
        rate = self.config.vision_config.tokens_per_second if self.config.model_type == "qwen2_5_vl" else None
        coordinates = self._locate(num_steps, grid, rate * clip.duration / num_steps if rate else 1)
        return ProcessedMedia([coordinates.shape[1]], pixels, grid, coordinates)

    def _cut(
        self, image: Any, least: int, most: int, resizes: bool = True
    ) -> tuple[NDArray[np.float32], tuple[int, int]]:
        """Resize a picture to between `least` and `most` pixels. Returns its patches, and their (rows, columns)."""
        size = {"shortest_edge": min(least, most), "longest_edge": most}
        inputs = self._processor([image], size=size, do_resize=resizes, return_tensors="np")
        _, height, width = inputs["image_grid_thw"][0].tolist()
        return inputs["pixel_values"], (height, width)

    def _locate(self, num_steps: int, grid: tuple[int, int], interval: float) -> NDArray[np.int64]:
        coordinates = np.indices((num_steps, grid[0] // self._merge, grid[1] // self._merge), np.int64).reshape(3, -1)
        coordinates[0] = np.floor(coordinates[0] * interval + 1e-6)
        return coordinates


def _assign_axes(c: Any, *, interleaved: bool) -> list[int]:
    parameters = c.rope_parameters
    count = int(head_dim(c) * (parameters.get("partial_rotary_factor") or 1)) // 2
    is_hybrid = c.model_type.startswith(("qwen3_5", "qwen4"))
    default = [11, 11, 10] if is_hybrid else [24, 20, 20] if interleaved else [16, 24, 24]
    sections = parameters.get("mrope_section") or default
    if len(sections) != 3 or sum(sections) != count or parameters.get("rope_type") in ("dynamic", "longrope"):
        raise StartupError(f"multimodal RoPE needs fixed frequencies and an mrope_section that adds up to {count}")
    if interleaved:
        return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count)]
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def qwen3_text(c: Any) -> Decoder:
    """Qwen3-VL's text model: Qwen3, with a config that has no sliding-window fields."""

    def block(layer: int) -> Block:
        return Block(attention(c, heads(c), c.rms_norm_eps), mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c))


def _family(kind: str, build_text: Callable[[Any], Decoder], names: Any, tower: Any = QwenTower) -> Family:
    return vision_family(kind, tower, {f"{kind}_text": Family(kind, build_text, names)})


OPTIONAL, HYBRID_NAMES = if_configured(QwenTower), qwen3_next.qwen3_5_names
FAMILIES = {
    "Qwen2VLForConditionalGeneration": _family("qwen2_vl", qwen.qwen2, qwen.NAMES),
    "Qwen2_5_VLForConditionalGeneration": _family("qwen2_5_vl", qwen.qwen2, qwen.NAMES),
    "Qwen3VLForConditionalGeneration": _family("qwen3_vl", qwen3_text, qwen.NAMES),
    "Qwen3VLMoeForConditionalGeneration": _family("qwen3_vl_moe", qwen_moe.qwen3_moe, qwen_moe.NAMES, OPTIONAL),
    "Qwen3_5ForConditionalGeneration": _family("qwen3_5", qwen3_next.dense, HYBRID_NAMES, OPTIONAL),
    "Qwen3_5MoeForConditionalGeneration": _family("qwen3_5_moe", qwen3_next.sparse, HYBRID_NAMES, OPTIONAL),
    "Qwen4ForConditionalGeneration": _family("qwen4", qwen4.qwen4, qwen4.qwen4_names, OPTIONAL),
    "Qwen4MoeForConditionalGeneration": _family("qwen4_moe", qwen4.qwen4, qwen4.qwen4_names, OPTIONAL),
    "Qwen4ExpForConditionalGeneration": _family("qwen4_exp", qwen4.qwen4, qwen4.qwen4_names, OPTIONAL),
}
