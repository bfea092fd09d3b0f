"""The child process of `video.decode`: a file on standard input, its chosen frames on standard output."""

from __future__ import annotations

import io
import math
import os
import resource
import select
import signal
import sys
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
import psutil
from av.container import InputContainer
from msgspec import json, msgpack
from PIL import Image

from radixlm.media import MediaError
from radixlm.media.images import MAX_PIXELS, check_size
from radixlm.media.video import MAX_SECONDS, OUT_OF_MEMORY, Decoded, Selection

# Playlists and the like name other files and URLs, which FFmpeg would open.
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,gif,png_pipe",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
MAX_FRAME_PIXELS = 1920 * 1088  # no tower takes more of a frame
MAX_CLIP_PIXELS = 1 << 26
MAX_DAYS = 30  # a longer time comes of damaged stamps, and could overflow positions
MAX_THREADS = 4  # each holds frames of its own
WATCH_MILLISECONDS = 10
SEEK_FRAMES = 300  # a shorter gap is decoded through


def choose_indices(num_frames: int, duration: float, selection: Selection) -> list[int]:
    count = max(min(int(duration * selection.fps + 1e-6), selection.max_frames, num_frames), selection.min_frames)
    count += -count % selection.multiple
    if count > num_frames:
        return [min(index, num_frames - 1) for index in range(count)]
    return [round(index * (num_frames - 1) / max(count - 1, 1)) for index in range(count)]


def decode(data: bytes, selection: Selection) -> Decoded:
    with _open(data) as container:  # headers often lack the number of frames, or have it wrong
        stream = container.streams.video[0]
        check_size(stream.codec_context.width, stream.codec_context.height)
        stamps = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        known = sorted(stamp for stamp in stamps if stamp is not None)
        known = known if len(set(known)) == len(stamps) else []
        if len(known) > 1 and stream.time_base:
            times = [float((stamp - known[0]) * stream.time_base) for stamp in known]
        else:
            times = [index / float(stream.guessed_rate or 25) for index in range(len(stamps))]
        can_seek = container.format.name.startswith(("mov", "matroska"))
    duration = times[-1] * len(times) / (len(times) - 1) if len(times) > 1 else 1.0
    if duration > MAX_DAYS * 86400:
        raise MediaError(f"the video claims to last more than {MAX_DAYS} days; save it again")
    indices = choose_indices(len(times), duration, selection)

    frames, size = [], None
    for frame in _pick(data, indices, known if can_seek else []):
        image: Image.Image = frame.to_image()
        image = image.rotate(frame.rotation, expand=True) if frame.rotation else image
        if size is None:
            limit = min(MAX_FRAME_PIXELS, MAX_CLIP_PIXELS // len(indices))
            scale = min(math.sqrt(limit / (image.width * image.height)), 1)
            size = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
            check_size(*size)  # rounding may have made it too narrow
        frames.append((*size, image.resize(size).tobytes()))
    return Decoded(frames, [times[index] for index in indices], duration)


def _pick(data: bytes, indices: list[int], stamps: list[int]) -> Iterator[av.VideoFrame]:
    """With the time stamps of all frames, it seeks. Should the frames run out, the last stands in."""
    with _open(data) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = MAX_THREADS
        stream.codec_context.options = {"max_pixels": OPTIONS["max_pixels"]}
        frames = container.decode(stream)
        frame, at = next(frames), 0
        for index in indices:
            if stamps and index - at > SEEK_FRAMES:
                container.seek(stamps[index], stream=stream)
                frames = container.decode(stream)
            while at < index and (following := next(frames, None)):
                frame = following
                at = bisect_left(stamps, frame.pts) if stamps and frame.pts is not None else at + 1
            yield frame


def _open(data: bytes) -> InputContainer:
    # Tags need not be UTF-8. PyAV 19 allows that by itself, and no longer has the option.
    leniency: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    container: InputContainer = av.open(io.BytesIO(data), "r", options=OPTIONS, **leniency)
    return container


def _watch(max_bytes: int) -> None:
    """Exit once the parent has gone, or too much memory is resident: macOS and gVisor do not enforce `RLIMIT_DATA`."""
    output, process = select.poll(), psutil.Process()
    output.register(sys.stdout, select.POLLERR)  # a pipe reports an error once nobody is left to read it
    while not output.poll(WATCH_MILLISECONDS):
        if process.memory_info().rss > max_bytes:
            os._exit(OUT_OF_MEMORY)
    os._exit(1)


def main() -> None:
    max_bytes = int(sys.argv[2])
    threading.Thread(target=_watch, args=(max_bytes,), daemon=True).start()
    signal.alarm(2 * MAX_SECONDS)  # on a system whose pipes do not tell
    for limit, size in (resource.RLIMIT_DATA, max_bytes), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError, OSError):  # a lower one is in force, or the system has none
            resource.setrlimit(limit, (size, size))
    try:
        output = msgpack.encode(decode(sys.stdin.buffer.read(), json.decode(sys.argv[1], type=Selection)))
    except MediaError as error:
        output = msgpack.encode(str(error))
    except MemoryError:
        sys.exit(OUT_OF_MEMORY)
    sys.stdout.buffer.write(output)


if __name__ == "__main__":
    main()
