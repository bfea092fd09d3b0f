"""Idefics3 and SmolVLM. A picture becomes a grid of labelled tiles, followed by one tile of the whole picture."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from radixlm.media import images
from radixlm.models.vision.tower import EncodedMedia, ProcessedMedia, VisionTower, create_module, vision_family
from radixlm.types import Media, MediaLayout

FENCE = "<fake_token_around_image>"
PROCESSORS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


@dataclass(eq=False)
class IdeficsTower(VisionTower):
    def __post_init__(self) -> None:
        c = self.config
        self.module = create_module(c, "text_model")
        self.markers = {"image": self._mark("<image>", c.image_token_id)}
        self._processor = self.settings.create_processor(c.model_type, PROCESSORS[c.model_type])

    def prepare(self, media: Media) -> ProcessedMedia:
        options: dict[str, Any] = {"do_image_splitting": False} if media.is_low_detail else {}
        inputs = self._processor(
            [[images.decode(media.data)]], return_row_col_info=True, return_tensors="np", **options
        )
        tiles, num_rows, num_columns = inputs["pixel_values"][0], int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        count = int((tiles.shape[-1] // self.config.vision_config.patch_size // self.config.scale_factor) ** 2)
        pieces: MediaLayout = []
        for row in range(num_rows):
            for column in range(num_columns):
                pieces += [f"{FENCE}<row_{row + 1}_col_{column + 1}>", count]
            pieces.append("\n\n" if row == num_rows - 1 else "\n")
        return ProcessedMedia([*pieces, f"{FENCE}<global-img>", count, FENCE], tiles)

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        def compute(tiles: Tensor) -> Any:  # one picture's tiles have one size, so no pixel is padding
            return self.module.connector(self.module.vision_model(pixel_values=tiles).last_hidden_state)

        return EncodedMedia(self._map_tiles(compute, prepared.pixels).flatten(0, 1))


FAMILIES = {f"{name}ForConditionalGeneration": vision_family(kind, IdeficsTower) for kind, name in PROCESSORS.items()}
