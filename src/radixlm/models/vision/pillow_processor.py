"""The base of the image processors that transformers has only for torchvision. Their settings keep its names."""

from typing import Annotated

import numpy as np
import torch
from msgspec import Meta, Struct
from PIL import Image
from torch import Tensor

Positive = Annotated[int, Meta(ge=1)]
ByChannel = tuple[float, float, float]


class PillowProcessor(Struct, frozen=True):
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: ByChannel = (0.5, 0.5, 0.5)
    image_std: ByChannel = (0.5, 0.5, 0.5)

    def cut(
        self, image: Image.Image, size: tuple[int, int], canvas: tuple[int, int], side: int, dtype: torch.dtype
    ) -> Tensor:
        """Resize a picture, pad it with black to the right and below, and cut it into squares, row by row.

        Sizes are (width, height). The result is float32 [square, channel, y, x], and is computed in `dtype`.
        """
        pixels = torch.from_numpy(np.array(image.resize(size, self.resample).crop((0, 0, *canvas)))).to(dtype)
        if self.do_rescale:
            pixels = pixels * self.rescale_factor
        if self.do_normalize:
            pixels = (pixels - pixels.new_tensor(self.image_mean)) / pixels.new_tensor(self.image_std)
        squares = pixels.view(canvas[1] // side, side, canvas[0] // side, side, 3).permute(0, 2, 4, 1, 3)
        return squares.flatten(0, 1).float().contiguous()
