"""Takes frames from a video. FFmpeg runs in a child process, so no file can crash, hang or bloat the engine."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from typing import NamedTuple

from msgspec import Struct, json, msgpack
from PIL import Image

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError

MAX_SECONDS = 60
MAX_BYTES = 1536 << 20  # of the child's memory
OUT_OF_MEMORY = 3  # the child's exit status


class Selection(Struct, frozen=True):
    """Frames are evenly spaced from the first to the last. A video with too few is padded with its last."""

    fps: float  # wanted, within the next two
    min_frames: int
    max_frames: int
    multiple: int = 1  # of which their number is


class Decoded(Struct, frozen=True):
    """What the child writes."""

    frames: list[tuple[int, int, bytes]]  # width, height and RGB
    times: list[float]
    duration: float


class Clip(NamedTuple):
    frames: list[Image.Image]  # all of one size
    times: list[float]  # in seconds, like the next
    duration: float


def decode(data: bytes, selection: Selection) -> Clip:
    if importlib.util.find_spec("av") is None:
        raise MediaError("video needs PyAV; install radixlm[video] on the server")
    scope = CancelScope.current()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "radixlm.media.frames", json.encode(selection).decode(), str(MAX_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,
    ) as child:
        try:
            with scope.interrupting(child.kill):
                output, _ = child.communicate(data, MAX_SECONDS)
        except subprocess.TimeoutExpired:
            raise MediaError(f"the video took over {MAX_SECONDS} s to decode; send a shorter or smaller one") from None
        finally:
            child.kill()
    scope.check()
    if child.returncode == OUT_OF_MEMORY:
        raise MediaError(f"the video takes over {MAX_BYTES >> 20} MiB to decode; send a smaller one")
    if child.returncode:
        raise MediaError("the video is damaged, or is not MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg or GIF")
    decoded: Decoded | str = msgpack.decode(output, type=Decoded | str)
    del output, child  # each holds a copy of the frames
    if isinstance(decoded, str):
        raise MediaError(decoded)
    frames = [Image.frombytes("RGB", (width, height), pixels) for width, height, pixels in decoded.frames]
    return Clip(frames, decoded.times, decoded.duration)
