"""Decodes a picture to the RGB that an image viewer would show.

`read_size` and `decode` hand the file to a decoder process, which calls `open_header` and `to_rgb` on it.
"""

import io
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from PIL import Image, ImageOps

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError, decoder_process
from radixlm.media.decoder_process import STRIP_ROWS, DecodeJob, DecodeLimits
from radixlm.pools import FEW_THREADS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 1 << 26
# Image processors scale the short side up to a fixed length, or pad it to the long one. These two bound the result.
MAX_ASPECT = 200
MAX_SIDE = 8192
# A progressive JPEG has about ten scans. Each is a pass over all its pixels, and may take only a few bytes.
MAX_SCANS = 256
SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
TOO_LARGE = f"the picture has more than {MAX_PIXELS // 10**6} million pixels; scale it down"
# Decoding may take what a header may, and this much more for each pixel. Ordinary files take under a tenth of the time.
HEADER_LIMITS = DecodeLimits(256 << 20, cpu_seconds=1.0)
BYTES_PER_PIXEL = 20
CPU_SECONDS_PER_PIXEL = 1e-6

_header_threads = ThreadPoolExecutor(FEW_THREADS, "radixlm-image-header")  # each uses one decoder process at a time


def read_size(data: bytes) -> tuple[int, int]:
    """The width and height in a picture's header. A picture that is past a limit is refused here."""
    scope = CancelScope.current()
    decoding = _header_threads.submit(scope.run, decoder_process.run, DecodeJob("header"), data, HEADER_LIMITS)
    reply, _ = scope.wait(decoding)
    return reply.size


def decode(data: bytes) -> Image.Image:
    """An animation gives its first frame. A side over `MAX_SIDE` is scaled down."""
    num_pixels, (num_bytes, seconds) = math.prod(read_size(data)), HEADER_LIMITS
    limits = DecodeLimits(num_bytes + BYTES_PER_PIXEL * num_pixels, seconds + CPU_SECONDS_PER_PIXEL * num_pixels)
    _, (image,) = decoder_process.run(DecodeJob("picture"), data, limits)
    return image


def open_header(data: bytes) -> Image.Image:
    """Opens a picture and checks its header, without decoding its pixels."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise MediaError(TOO_LARGE) from None
    except MemoryError:
        raise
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


def serialize(image: Image.Image) -> bytes:
    """Turns a PIL image that was passed to `Engine` into a file. BMP is the fastest format to write."""
    check_size(*image.size)
    file = io.BytesIO()
    to_rgb(image, keeps_original=True).save(file, "BMP")
    return file.getvalue()


def to_rgb(image: Image.Image, *, keeps_original: bool = False) -> Image.Image:
    """Applies EXIF rotation, reduces each channel to 8 bits, and puts white behind transparent pixels."""
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:
        raise MediaError(f"the picture is damaged ({str(error)[:100]})") from None
    image = image.copy() if keeps_original else image
    with suppress(Exception):  # viewers show a picture whose metadata is damaged
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        import numpy as np  # here, since it would double the start-up time of a decoder process

        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return _composite_on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _composite_on_white(image: Image.Image) -> Image.Image:
    """A strip at a time, which saves three copies of the whole picture."""
    result = Image.new("RGB", image.size)
    for top in range(0, image.height, STRIP_ROWS):
        strip = image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height))).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return result
