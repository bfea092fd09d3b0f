"""Reads a program's images and videos into data URIs. The backend decodes them."""

import base64
import io
import mimetypes
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from radixlm.lang.ir import LoadedMedia, MediaExpr


def read(attached: MediaExpr) -> LoadedMedia:
    source, kind = attached.source, attached.kind
    if isinstance(source, str) and source.startswith(("data:", "http://", "https://")):
        if attached.num_frames is not None:
            raise ValueError("num_frames needs the video's path or bytes, not a URL")
        return LoadedMedia(kind, source)
    name = ""
    if isinstance(source, str | PathLike):
        name = fspath(source)
        data = Path(name).expanduser().read_bytes()
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif kind == "image" and hasattr(source, "save"):
        data = _as_png(source)
    else:
        raise TypeError(f"{kind}() takes a path, bytes or a URL, not `{type(source).__name__}`")
    media_type = _image_type(data, name) if kind == "image" else _video_type(name, attached.num_frames)
    return LoadedMedia(kind, f"data:{media_type};base64,{base64.b64encode(data).decode()}")


def unpack(url: str) -> tuple[str, str] | None:
    """A data URI's media type and base64; None for any other URL."""
    header, _, data = url.partition(",")
    return (header.removeprefix("data:").partition(";")[0], data) if url.startswith("data:") else None


def _as_png(picture: Any) -> bytes:
    from PIL import ImageOps

    upright, buffer = ImageOps.exif_transpose(picture), io.BytesIO()
    (upright if upright.mode in ("L", "RGB", "RGBA") else upright.convert("RGBA")).save(buffer, "PNG")
    return buffer.getvalue()


def _image_type(data: bytes, name: str) -> str:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data)) as picture:  # reads only the header
            # A camera's JPEG with extra frames is still a JPEG to whoever reads the first.
            return (picture.get_format_mimetype() or "image/unknown").replace("image/mpo", "image/jpeg")
    except UnidentifiedImageError:
        raise ValueError(f"{name or 'what image() was given'} is not an image in a known format") from None


def _video_type(name: str, num_frames: int | None) -> str:
    media_type = mimetypes.guess_type(name)[0] or "video/mp4"
    return media_type if num_frames is None else f"{media_type};num_frames={num_frames}"
