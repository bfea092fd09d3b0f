"""Decoding pictures, and refusing those that are past a limit."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from seeing import as_file, noise, read_media

from radixlm.media import MediaError, images

RED, WHITE = (200, 30, 30), (255, 255, 255)
PNG = as_file(noise(0, 8, 8))


def flat(mode, color):
    return Image.new(mode, (8, 8), color)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


PICTURES = {
    "jpeg": (as_file(flat("RGB", RED), "JPEG"), RED),
    "cmyk": (as_file(flat("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "webp": (as_file(flat("RGB", RED), "WEBP"), RED),
    "animation": (as_file(flat("RGB", RED), "GIF", save_all=True, append_images=[flat("RGB", WHITE)]), RED),
    "palette": (as_file(palette()), RED),
    "transparent palette": (as_file(palette(), "GIF", transparency=1, optimize=False), WHITE),
    "alpha": (as_file(flat("RGBA", (0, 0, 0, 128))), (127,) * 3),
    "grey and alpha": (as_file(flat("LA", (0, 0))), WHITE),
    "grey": (as_file(flat("L", 90), "JPEG"), (90,) * 3),
    "16 bits": (as_file(flat("I;16", 90 << 8)), (90,) * 3),
    "1 bit": (as_file(flat("1", 1)), WHITE),
}


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_look_as_in_a_viewer(name):
    data, color = PICTURES[name]
    assert images.decode(data).getpixel((4, 4)) == pytest.approx(color, abs=4)


def test_transparency_is_composited_as_by_pillow():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 7, 4), np.uint8)
    expected = Image.alpha_composite(Image.new("RGBA", (7, 300), "white"), Image.fromarray(pixels)).convert("RGB")
    assert np.array_equal(images.decode(as_file(Image.fromarray(pixels))), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True, "method": 0, "quality": 0})])
def test_the_largest_picture_fits_the_decoders_limits(format, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = as_file(Image.new("RGBA", (8192, 8192)), format, exif=exif, **options)
    assert images.decode(data).getpixel((8191, 8191)) == WHITE


def test_a_photograph_is_turned_upright():
    upright, exif = noise(0, 6, 10), Image.Exif()
    exif[0x0112] = 6
    data = as_file(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(images.decode(data), upright)
    assert np.array_equal(images.decode(read_media(images.open_header(data)).data), upright)


@pytest.mark.parametrize(
    ("width", "height", "problem"), [(12000, 12000, "pixels"), (60000, 60000, "pixels"), (1, 900, "side")]
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bomb_is_refused_by_its_header(width, height, problem):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    with pytest.raises(MediaError, match=problem):
        read_media(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


def test_a_jpeg_cannot_ask_for_endless_passes():
    data = as_file(flat("RGB", RED), "JPEG", progressive=True)
    assert images.decode(data).getpixel((4, 4)) == pytest.approx(RED, abs=4)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(MediaError, match="scans"):
        read_media(data[:-2] + last_scan * images.MAX_SCANS + data[-2:])


def test_a_damaged_picture_raises_nothing_but_a_refusal():
    rng, num_refused = random.Random(0), 0
    for data, _ in list(PICTURES.values()) * 20:
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            assert images.decode(bytes(damaged)).mode == "RGB"
        except MediaError:
            num_refused += 1
    assert num_refused > 50
