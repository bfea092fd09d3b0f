"""Decodes a recording. FFmpeg runs in a decoder process, where `audio_samples.py` drives it."""

import math

from radixlm.media import decoder_process
from radixlm.media.decoder_process import DecodeJob, DecodeLimits

SAMPLE_RATE = 16_000
SAMPLE_BYTES = 2
MAX_HOURS = 3
MAX_FILE_BYTES = 256 << 20
LIMITS = DecodeLimits(decoder_process.MAX_BYTES, cpu_seconds=math.inf)  # the clock limits it


def decode(data: bytes) -> bytes:
    """The file's first audio track as one channel of 16-bit little-endian samples, at `SAMPLE_RATE`."""
    return decoder_process.run(DecodeJob("audio"), data, LIMITS)[0].samples
