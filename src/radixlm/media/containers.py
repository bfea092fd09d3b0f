"""Opens a client's file with FFmpeg, through PyAV. It runs only in a decoder process."""

import io
from typing import Any

import av
from av.container import InputContainer

from radixlm.media.images import MAX_PIXELS


def open_container(data: bytes, formats: str) -> InputContainer:
    """`formats` are FFmpeg's names of those allowed. Others, such as playlists, name further files and URLs."""
    options = {"format_whitelist": formats, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    # Tags need not be UTF-8. PyAV 19 allows that by itself, and no longer has the option.
    leniency: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    container: InputContainer = av.open(io.BytesIO(data), "r", options=options, **leniency)
    return container
