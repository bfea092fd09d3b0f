"""Llama 4. A picture becomes a grid of tiles and, if that has several, one more tile of the whole picture."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta, field
from PIL import Image
from torch import Tensor

from radixlm.media import images
from radixlm.models.vision.pillow_processor import PillowProcessor, Positive
from radixlm.models.vision.tower import (
    EncodedMedia,
    ProcessedMedia,
    VisionTower,
    building,
    if_configured,
    vision_family,
)
from radixlm.types import Media, MediaLayout

PLACEHOLDER, FEATURE, START, END = "<|image|>", "<|patch|>", "<|image_start|>", "<|image_end|>"
TILE_END, ROW_END = "<|tile_x_separator|>", "<|tile_y_separator|>"
PLACEHOLDER_OFFSET = -2  # from the id of FEATURE in Llama 4's vocabulary; the config has only that one


class Llama4Processor(PillowProcessor, frozen=True):
    size: dict[str, Positive] = field(default_factory=lambda: {"height": 336, "width": 336})
    max_patches: Annotated[int, Meta(ge=1, le=256)] = 16  # tiles
    resize_to_max_canvas: bool = False

    def __call__(self, image: Image.Image, max_tiles: int) -> tuple[Tensor, tuple[int, int]]:
        """The tiles, and the grid's columns and rows. The model was trained on pixels that are computed in bfloat16."""
        side, (width, height) = self.size["height"], image.size
        columns, rows = self._choose_grid(width / side, height / side, max_tiles)
        room = canvas = columns * side, rows * side
        if not self.resize_to_max_canvas:  # a picture is enlarged only up to one tile
            room = min(max(width, side), canvas[0]), min(max(height, side), canvas[1])
        if room[0] / width < room[1] / height:
            size = room[0], min(max(int(height * (room[0] / width)), 1), room[1])
        else:
            size = min(max(int(width * (room[1] / height)), 1), room[0]), room[1]
        tiles = [self.cut(image, size, canvas, side, torch.bfloat16)]
        if columns * rows > 1:
            tiles.append(self.cut(image, (side, side), (side, side), side, torch.bfloat16))
        return torch.cat(tiles), (columns, rows)

    def _choose_grid(self, width: float, height: float, max_tiles: int) -> tuple[int, int]:
        """The tightest that holds the picture, whose size is in tiles, or else the one that shrinks it least."""
        grids = [(columns, rows) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)]
        scales = {grid: min(grid[0] / width, grid[1] / height) for grid in sorted(grids, key=lambda g: g[0] * g[1])}
        roomy = [grid for grid, scale in scales.items() if scale >= 1 and not self.resize_to_max_canvas]
        return min(roomy, key=scales.__getitem__) if roomy else max(scales, key=scales.__getitem__)


@dataclass(eq=False)
class Llama4Tower(VisionTower):
    def __post_init__(self) -> None:
        from transformers.models.llama4.modeling_llama4 import Llama4MultiModalProjector, Llama4VisionModel

        c, vision = self.config, self.config.vision_config
        with building():
            self.module = torch.nn.Module()
            self.module.vision_model = Llama4VisionModel._from_config(
                vision, dtype=torch.float32, attn_implementation="sdpa"
            )
            self.module.multi_modal_projector = Llama4MultiModalProjector(c)
        feature_id = c.image_token_index
        marker = self._mark(PLACEHOLDER, feature_id + PLACEHOLDER_OFFSET, feature=FEATURE, feature_id=feature_id)
        self.markers = {"image": marker}
        side = vision.image_size
        self._processor = self.settings.create_own_processor(Llama4Processor, size={"height": side, "width": side})
        self._tile_features = int(side // vision.patch_size * vision.pixel_shuffle_ratio) ** 2

    def prepare(self, media: Media) -> ProcessedMedia:
        max_tiles, count = 1 if media.is_low_detail else self._processor.max_patches, self._tile_features
        tiles, (columns, rows) = self._processor(images.decode(media.data), max_tiles)
        row: MediaLayout = [count, TILE_END] * columns
        row[-1] = ROW_END
        return ProcessedMedia([START, *(row * rows if len(tiles) > 1 else ()), PLACEHOLDER, count, END], tiles.numpy())

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        def compute(tiles: Tensor) -> Any:
            return self.module.multi_modal_projector(self.module.vision_model(tiles).last_hidden_state)

        return EncodedMedia(self._map_tiles(compute, prepared.pixels).flatten(0, 1))


FAMILIES = {"Llama4ForConditionalGeneration": vision_family("llama4", if_configured(Llama4Tower))}
