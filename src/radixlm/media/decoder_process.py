"""Runs Pillow and FFmpeg on clients' files in child processes, with limits on time and memory.

A small file can make a decoder crash, allocate gigabytes, or loop in Python for minutes, which would starve the event
loop or the scheduler of the GIL. So the server's own processes never parse one. A child (`decoder_main.py`) serves one
job at a time and is kept for the next, unless it passed a limit, its caller left, or it has grown.

Each message is 8 bytes of length and then its payload. A job is a `DecodeJob` and the file. A reply is a `DecodeReply`
and then each frame's RGB bytes, a strip of rows at a time, or a recording's samples.
"""

import os
import select
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from typing import IO, Any, Literal, NamedTuple

import psutil
from msgspec import Struct, msgpack
from PIL import Image

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError

MAX_SECONDS = 60  # of any job, by the clock
MAX_BYTES = 1536 << 20  # of a child's memory
MAX_KEPT_GROWTH_BYTES = 64 << 20
OUT_OF_MEMORY = 3  # a child's exit status
POLL_MILLISECONDS = 20
STRIP_ROWS = 128
DAMAGED = {
    "picture": "the picture is damaged",
    "video": "the video is damaged, or is not MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg or GIF",
    "recording": "the recording is damaged, or is not WAV, MP3, M4A, AAC, Ogg, WebM, FLAC, AMR, 3GP, CAF, AIFF or MP4",
}


class DecodeJob(Struct, frozen=True):
    kind: Literal["header", "picture", "video", "audio"]  # the first only finds a picture's size
    sampling: Any = None  # a video's `FrameSampling`


class DecodeReply(Struct):
    size: tuple[int, int] = (0, 0)
    num_frames: int = 0
    times: tuple[float, ...] = ()  # of a video's frames, in seconds
    duration: float = 0.0
    samples: bytes = b""  # of a recording; they are sent apart, which saves a copy
    error: str | None = None


class DecodeLimits(NamedTuple):
    num_bytes: int  # by which the child's resident memory may grow
    cpu_seconds: float


def run(job: DecodeJob, data: bytes, limits: DecodeLimits) -> tuple[DecodeReply, list[Image.Image]]:
    """Blocks until the file is decoded, or the current `CancelScope` closes."""
    scope, subject = CancelScope.current(), {"video": "video", "audio": "recording"}.get(job.kind, "picture")
    scope.check()
    child = _take_child()
    try:
        reply, frames = child.run(job, data, limits, scope)
    except BaseException as error:
        is_out_of_memory = child.close() == OUT_OF_MEMORY or isinstance(error, MemoryError)
        if is_out_of_memory:
            problem = f"the {subject} takes over {limits.num_bytes >> 20} MiB to decode"
        elif isinstance(error, TimeoutError):
            problem = f"the {subject} takes over {error} to decode"
        elif isinstance(error, EOFError | BrokenPipeError):
            raise MediaError(DAMAGED[subject]) from None
        else:
            raise
        raise MediaError(f"{problem}; save it again, or send a smaller one") from None
    if child.measure()[0] > child.initial_bytes + MAX_KEPT_GROWTH_BYTES or job.kind == "video":
        child.close()
    else:
        _idle.append(child)
    if reply.error is not None:
        raise MediaError(reply.error)
    return reply, frames


def send(pipe: IO[bytes], payload: bytes) -> None:
    pipe.write(len(payload).to_bytes(8))
    pipe.write(payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(prefix := pipe.read(8))
    if len(prefix) < 8 or len(payload := pipe.read(size)) < size:
        raise EOFError
    return payload


class _DecoderProcess:
    def __init__(self) -> None:
        self.process = psutil.Popen(
            [sys.executable, "-P", "-m", "radixlm.media.decoder_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        try:
            receive(self.process.stdout)  # its imports are done, and count against no job
        except EOFError:
            raise RuntimeError(f"radixlm.media.decoder_main exited at its start, with status {self.close()}") from None
        self.initial_bytes = self.measure()[0]

    def run(
        self, job: DecodeJob, data: bytes, limits: DecodeLimits, scope: CancelScope
    ) -> tuple[DecodeReply, list[Image.Image]]:
        (bytes_before, cpu_before), began = self.measure(), time.monotonic()
        send(self.process.stdin, msgpack.encode(job))
        send(self.process.stdin, data)
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        while not output.poll(POLL_MILLISECONDS):
            scope.check()
            num_bytes, cpu_seconds = self.measure()
            if num_bytes - bytes_before > limits.num_bytes:  # macOS and gVisor do not enforce the child's `RLIMIT_DATA`
                raise MemoryError
            if cpu_seconds - cpu_before > limits.cpu_seconds:
                raise TimeoutError(f"{limits.cpu_seconds:.2g} s of CPU time")
            if time.monotonic() - began > MAX_SECONDS:
                raise TimeoutError(f"{MAX_SECONDS} s")
        reply = msgpack.decode(receive(self.process.stdout), type=DecodeReply)
        if job.kind == "audio":
            reply.samples = receive(self.process.stdout)
        frames = [Image.new("RGB", reply.size) for _ in range(reply.num_frames)]
        for frame in frames:
            for top in range(0, frame.height, STRIP_ROWS):
                scope.check()
                size = frame.width, min(STRIP_ROWS, frame.height - top)
                frame.paste(Image.frombytes("RGB", size, receive(self.process.stdout)), (0, top))
        return reply, frames

    def measure(self) -> tuple[int, float]:
        """Its resident bytes and CPU seconds."""
        try:
            return self.process.memory_info().rss, sum(self.process.cpu_times()[:2])
        except psutil.Error:  # it has exited, which its pipe will report
            return 0, 0.0

    def close(self) -> int | None:
        """Returns its exit status."""
        with suppress(BrokenPipeError, psutil.NoSuchProcess), self.process:
            self.process.kill()
        return self.process.wait()


def _take_child() -> _DecoderProcess:
    with suppress(IndexError):
        while (child := _idle.pop()).process.poll() is not None:
            child.close()
        return child
    return _DecoderProcess()


_idle: deque[_DecoderProcess] = deque()  # at most one for each thread that decodes
os.register_at_fork(after_in_child=_idle.clear)  # two parents on one pipe would get each other's pictures
