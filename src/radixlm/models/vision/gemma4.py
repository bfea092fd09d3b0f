"""Gemma 4. A picture keeps its aspect ratio, and is scaled to at most `max_soft_tokens` features."""

from dataclasses import dataclass

import torch

from radixlm.media import images
from radixlm.models.vision.tower import (
    EncodedMedia,
    ProcessedMedia,
    VisionTower,
    building,
    if_configured,
    vision_family,
)
from radixlm.types import Media

START, FEATURE, END = "<|image>", "<|image|>", "<image|>"
COARSE_FEATURES = 70  # the least that the processor takes


@dataclass(eq=False)
class Gemma4Tower(VisionTower):
    def __post_init__(self) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        c, text = self.config, self.config.text_config
        with building():
            self.module = torch.nn.Module()
            self.module.vision_tower = Gemma4VisionModel._from_config(c.vision_config, dtype=torch.float32)
            self.module.embed_vision = Gemma4MultimodalEmbedder(c.vision_config, text)
        self._processor = self.settings.create_processor("gemma4", "Gemma4", must_resize=True)
        self.two_way_tokens = self._processor.max_soft_tokens if text.use_bidirectional_attention else 0
        # Per-layer embeddings take a feature's token to be padding.
        self.markers = {"image": self._mark(FEATURE, c.image_token_id, filler_id=text.pad_token_id or 0)}

    def prepare(self, media: Media) -> ProcessedMedia:
        options = {"max_soft_tokens": COARSE_FEATURES} if media.is_low_detail else {}
        inputs = self._processor([images.decode(media.data)], return_tensors="np", **options)
        positions = inputs["image_position_ids"][0]
        is_real = positions[:, 0] >= 0  # the rest pads a batch
        count = int(inputs["num_soft_tokens_per_image"][0])
        return ProcessedMedia([START, count, END], inputs["pixel_values"][0][is_real], positions[is_real])

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        return float(self._processor.max_soft_tokens * self._processor.pooling_kernel_size**2 / len(prepared.pixels))

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        pixels, positions = (torch.from_numpy(x[None]).to(self.device) for x in (prepared.pixels, prepared.facts))
        hidden = self.module.vision_tower(pixel_values=pixels, pixel_position_ids=positions).last_hidden_state
        return EncodedMedia(self.module.embed_vision(hidden).cpu())


AUDIO = ("*audio_tower.*", "*embed_audio.*")
FAMILIES = {"Gemma4ForConditionalGeneration": vision_family("gemma4", if_configured(Gemma4Tower), unread=AUDIO)}
