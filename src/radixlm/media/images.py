"""Decodes a picture to the RGB that a person would see in a viewer."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageOps

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 1 << 26
# Processors scale the short side up to a fixed length, or pad it to the long one. These bound what that makes.
MAX_ASPECT = 200
MAX_SIDE = 8192
# A progressive JPEG has about ten scans. Each is a pass over all its pixels, and may take only a few bytes.
MAX_SCANS = 256
SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
TOO_LARGE = f"the picture has more than {MAX_PIXELS // 10**6} million pixels; scale it down"


def open_header(data: bytes) -> Image.Image:
    """The picture, not yet decoded, if its header is acceptable."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise MediaError(TOO_LARGE) from None
    except Exception:  # each of Pillow's readers has its own ways to fail
        raise MediaError("the file is not a JPEG, PNG, WebP, GIF or BMP picture") from None
    check_size(*image.size)
    if image.format in ("JPEG", "MPO") and any(islice(SCAN.finditer(data), MAX_SCANS, None)):
        raise MediaError(f"the JPEG has more than {MAX_SCANS} scans; save it again")
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise MediaError(TOO_LARGE)
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise MediaError(f"one side of the picture is more than {MAX_ASPECT} times the other; crop it")


def decode(data: bytes) -> Image.Image:
    """An animation gives its first frame."""
    image = _as_seen(open_header(data))
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    CancelScope.current().check()  # before the caller spends longer still on the pixels
    return image


def serialize(image: Image.Image) -> bytes:
    """A caller's own image as a file, in a format that costs nothing to write."""
    check_size(*image.size)
    file = io.BytesIO()
    _as_seen(image, is_borrowed=True).save(file, "BMP")
    return file.getvalue()


def _as_seen(image: Image.Image, *, is_borrowed: bool = False) -> Image.Image:
    """Upright, in 8 bits a channel, and on white where it is transparent. A borrowed image is left as it is."""
    try:
        image.load()
    except Exception as error:
        raise MediaError(f"the picture is damaged ({str(error)[:100]})") from None
    image = image.copy() if is_borrowed else image
    with suppress(Exception):  # viewers show a picture whose metadata is damaged
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
