"""Samples frames from a video file. FFmpeg runs in a decoder process, where `video_frames.py` drives it."""

import importlib.util
import math
from typing import NamedTuple

from msgspec import Struct
from PIL import Image

from radixlm.media import MediaError, decoder_process
from radixlm.media.decoder_process import DecodeJob, DecodeLimits

LIMITS = DecodeLimits(decoder_process.MAX_BYTES, cpu_seconds=math.inf)  # FFmpeg has threads, so only the clock counts


class FrameSampling(Struct, frozen=True):
    """Frames are evenly spaced from the first to the last. A video with too few is padded with its last."""

    fps: float  # frames to take for each second of video, within the next two bounds
    min_frames: int
    max_frames: int
    multiple: int = 1  # the number of frames is rounded up to a multiple of this


class VideoClip(NamedTuple):
    frames: list[Image.Image]  # all of one size
    times: list[float]  # of the frames, in seconds
    duration: float  # in seconds


def decode(data: bytes, sampling: FrameSampling) -> VideoClip:
    if importlib.util.find_spec("av") is None:
        raise MediaError("video needs PyAV; install radixlm[video] on the server")
    reply, frames = decoder_process.run(DecodeJob("video", sampling), data, LIMITS)
    return VideoClip(frames, list(reply.times), reply.duration)
