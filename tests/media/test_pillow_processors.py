"""Our image processors for Llama 4 and Kimi K2.5 against transformers', which need torchvision."""

import pytest
import torch
import transformers
from PIL import Image
from seeing import noise

from radixlm.errors import StartupError
from radixlm.models.vision.kimi import KimiProcessor
from radixlm.models.vision.llama4 import Llama4Processor
from radixlm.models.vision.processor_config import ProcessorConfig, ProcessorOptions

# By a picture's size: Llama 4's columns and rows of tiles, and Kimi's rows and columns of patches.
GRIDS = {
    (20, 13): ((1, 1), (2, 2)),
    (336, 337): ((1, 2), (26, 24)),
    (640, 480): ((2, 2), (36, 46)),
    (300, 1500): ((1, 5), (108, 22)),
    (2500, 1900): ((4, 4), (112, 148)),
    (8000, 50): ((16, 1), (4, 512)),
}


@pytest.mark.parametrize("size", GRIDS)
def test_grids(size):
    image = Image.new("RGB", size)
    assert (Llama4Processor()(image, 16)[1], KimiProcessor()(image, 16384)[1]) == GRIDS[size]


def test_a_picture_is_cut_row_by_row_and_padded_with_black():
    image = Image.new("RGB", (7, 5), "white")
    image.putpixel((5, 1), (255, 0, 255))
    expected = -torch.ones(4, 3, 4, 4)
    expected[0], expected[1, :, :, :3], expected[2, :, :1], expected[3, :, :1, :3], expected[1, 1, 1, 1] = (
        1,
        1,
        1,
        1,
        -1,
    )
    torch.testing.assert_close(KimiProcessor(patch_size=4)(image, 9)[0], expected)
    torch.testing.assert_close(Llama4Processor(size={"height": 4})(image, 4)[0][:4], expected)


@pytest.mark.parametrize("size", GRIDS)
def test_pixels_match_transformers(size):
    """The two libraries' filters round differently, by up to two of a byte's steps."""
    pytest.importorskip("torchvision")
    image = noise(0, 9, 9).resize(size, Image.Resampling.BILINEAR)
    for options in {}, {"resize_to_max_canvas": True}:
        theirs, (tiles, grid) = (
            transformers.Llama4ImageProcessor(**options)(image),
            Llama4Processor(**options)(image, 16),
        )
        assert theirs["aspect_ratios"][0].tolist() == list(grid[::-1])
        torch.testing.assert_close(tiles, theirs["pixel_values"][0].float(), atol=0.02, rtol=0)
    theirs, (patches, grid) = transformers.Kimi_K25ImageProcessor()(image), KimiProcessor()(image, 16384)
    assert theirs["image_grid_thw"].tolist() == [[1, *grid]]
    torch.testing.assert_close(patches, theirs["pixel_values"], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_pixels": 9}, "no option 'max_pixels'"),
        ({"max_patches": 0}, ">= 1"),
        ({"patch_size": 8}, "patch_size = 14"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    settings = ProcessorConfig({"image_mean": [0.4] * 3, "device": None}, ProcessorOptions(image=options))
    with pytest.raises(StartupError, match=cause):
        settings.create_own_processor(KimiProcessor, patch_size=14)
