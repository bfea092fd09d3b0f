"""Chooses a video's frames and decodes them with PyAV. It runs only in a decoder process."""

import math
from bisect import bisect_left
from collections.abc import Iterator

import av
from PIL import Image

from radixlm.media import MediaError
from radixlm.media.containers import open_container
from radixlm.media.images import MAX_PIXELS, check_size
from radixlm.media.video import FrameSampling, VideoClip

FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,ogg,gif,png_pipe"
MAX_FRAME_PIXELS = 1920 * 1088  # no vision encoder uses more of a frame
MAX_CLIP_PIXELS = 1 << 26
MAX_DAYS = 30  # a longer duration comes from damaged timestamps, and could overflow the position ids
MAX_THREADS = 4  # each of FFmpeg's threads holds its own frames
SEEK_FRAMES = 300  # over a shorter gap, decoding every frame is used instead of seeking


def _choose_indices(num_frames: int, duration: float, sampling: FrameSampling) -> list[int]:
    count = max(min(int(duration * sampling.fps + 1e-6), sampling.max_frames, num_frames), sampling.min_frames)
    count += -count % sampling.multiple
    if count > num_frames:
        return [min(index, num_frames - 1) for index in range(count)]
    return [round(index * (num_frames - 1) / max(count - 1, 1)) for index in range(count)]


def sample_frames(data: bytes, sampling: FrameSampling) -> VideoClip:
    with open_container(data, FORMATS) as container:  # headers often lack the number of frames, or have it wrong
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
    indices = _choose_indices(len(times), duration, sampling)

    frames, size = [], None
    for frame in _pick(data, indices, known if can_seek else []):
        image: Image.Image = frame.to_image()
        image = image.rotate(frame.rotation, expand=True) if frame.rotation else image
        if size is None:
            limit = min(MAX_FRAME_PIXELS, MAX_CLIP_PIXELS // len(indices))
            scale = min(math.sqrt(limit / (image.width * image.height)), 1)
            size = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
            check_size(*size)  # rounding may have made it too narrow
        frames.append(image.resize(size))
    return VideoClip(frames, [times[index] for index in indices], duration)


def _pick(data: bytes, indices: list[int], stamps: list[int]) -> Iterator[av.VideoFrame]:
    """The frames at `indices`. It seeks if it is given every frame's timestamp. Past the end, it repeats the last."""
    with open_container(data, FORMATS) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = MAX_THREADS
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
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
