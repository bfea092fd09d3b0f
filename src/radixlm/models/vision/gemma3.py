"""Gemma 3. A picture is a fixed number of features, which all attend to each other."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from radixlm.media import images
from radixlm.models.vision.tower import EncodedMedia, ProcessedMedia, VisionTower, create_module, vision_family
from radixlm.types import Media, MediaLayout

START, FEATURE, END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
# transformers keeps these defaults outside the image processor.
CROPS = {"pan_and_scan_min_crop_size": 256, "pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}


@dataclass(eq=False)
class GemmaTower(VisionTower):
    def __post_init__(self) -> None:
        c = self.config
        self.module = create_module(c)
        self.two_way_tokens = c.mm_tokens_per_image
        self.markers = {"image": self._mark(START, c.boi_token_index, feature=FEATURE, feature_id=c.image_token_index)}
        self._processor = self.settings.create_processor("gemma3", "Gemma3")
        self._crops = {name: getattr(self._processor, name, None) or default for name, default in CROPS.items()}

    def prepare(self, media: Media) -> ProcessedMedia:
        options = self._crops | ({"do_pan_and_scan": False} if media.is_low_detail else {})
        self._check_tiles(pixels := self._processor([[images.decode(media.data)]], **options)["pixel_values"])
        tiles = np.stack(pixels)
        tile: MediaLayout = [f"\n\n{START}", self.two_way_tokens, f"{END}\n\n"]
        if len(tiles) == 1:
            return ProcessedMedia(tile, tiles)
        crops = [*tile, " "] * (len(tiles) - 1)
        words = "Here is the original image ", " and here are some crops to help you see better "  # as it was trained
        return ProcessedMedia([words[0], *tile, words[1], *crops[:-1]], tiles)

    def choose_sample_side(self, wanted: int) -> int:
        return int(self.config.vision_config.image_size)

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        def compute(tiles: Tensor) -> Any:
            return self.module.multi_modal_projector(self.module.vision_tower(pixel_values=tiles).last_hidden_state)

        return EncodedMedia(self._map_tiles(compute, prepared.pixels).flatten(0, 1))


FAMILIES = {"Gemma3ForConditionalGeneration": vision_family("gemma3", GemmaTower)}
