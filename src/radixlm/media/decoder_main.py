"""The child process of `decoder_process.py`, which describes its messages. It exits when its parent does."""

import os
import resource
import select
import sys
import threading
from contextlib import suppress

from msgspec import convert, msgpack
from PIL import Image

from radixlm.media import MediaError, images
from radixlm.media.decoder_process import MAX_BYTES, OUT_OF_MEMORY, STRIP_ROWS, DecodeJob, DecodeReply, receive, send
from radixlm.media.video import FrameSampling


def _decode(job: DecodeJob, data: bytes) -> tuple[DecodeReply, list[Image.Image]]:
    if job.kind == "header":
        return DecodeReply(images.open_header(data).size), []
    if job.kind == "picture":
        image = images.to_rgb(images.open_header(data))
        image.thumbnail((images.MAX_SIDE, images.MAX_SIDE))
        return DecodeReply(image.size, 1), [image]
    if job.kind == "audio":
        from radixlm.media.audio_samples import read_samples  # PyAV is optional, and slow to import

        return DecodeReply(samples=bytes(read_samples(data))), []
    from radixlm.media.video_frames import sample_frames

    frames, times, duration = sample_frames(data, convert(job.sampling, FrameSampling))
    return DecodeReply(frames[0].size, len(frames), tuple(times), duration), frames


def _serve_one_job() -> None:
    job = msgpack.decode(receive(sys.stdin.buffer), type=DecodeJob)
    try:
        reply, frames = _decode(job, receive(sys.stdin.buffer))
    except MediaError as error:
        reply, frames = DecodeReply(error=str(error)), []
    samples, reply.samples = reply.samples, b""
    send(sys.stdout.buffer, msgpack.encode(reply))
    if job.kind == "audio":
        send(sys.stdout.buffer, samples)
    for frame in frames:
        for top in range(0, frame.height, STRIP_ROWS):
            send(sys.stdout.buffer, frame.crop((0, top, frame.width, min(top + STRIP_ROWS, frame.height))).tobytes())


def _exit_with_parent() -> None:
    """Even in the middle of a job: a pipe reports a hang-up once nobody is left to write to it."""
    pipe = select.poll()
    pipe.register(sys.stdin, select.POLLHUP)
    pipe.poll()
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for limit, size in (resource.RLIMIT_DATA, MAX_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError, OSError):  # a lower one is in force, or the system has none
            resource.setrlimit(limit, (size, size))
    send(sys.stdout.buffer, b"")
    try:
        while True:
            _serve_one_job()
    except MemoryError:
        os._exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main()
