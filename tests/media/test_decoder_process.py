"""No file can take more than its limits, and a decoder process lives no longer than it is needed."""

import signal
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from seeing import as_file, noise

from radixlm.cancellation import CancelScope
from radixlm.errors import EngineError
from radixlm.media import MediaError, decoder_process, images, video
from radixlm.media.decoder_process import DecodeJob, DecodeLimits

PICTURE = noise(0, 5, 2 * decoder_process.STRIP_ROWS + 1)
PNG = as_file(PICTURE)
EMPTY_CHUNK = bytes(4) + b"abCd" + struct.pack(">I", zlib.crc32(b"abCd"))
SLOW_HEADER = PNG[:33] + EMPTY_CHUNK * 2_000_000 + PNG[33:]  # which Pillow would walk in Python for many seconds
SLOW_TRAILER = PNG[:-12] + EMPTY_CHUNK * 2_000_000 + PNG[-12:]


def last_used():
    assert np.array_equal(images.decode(PNG), PICTURE)
    return decoder_process._idle[-1].process


def test_a_process_serves_many_files_and_is_replaced_if_it_dies():
    first = last_used()
    with pytest.raises(MediaError, match="not a JPEG"):
        images.decode(b"<html>")
    assert last_used() is first
    first.kill()
    first.wait()
    assert last_used() is not first


@pytest.mark.parametrize(("decode", "data"), [(images.read_size, SLOW_HEADER), (images.decode, SLOW_TRAILER)], ids="ab")
def test_a_picture_cannot_take_much_longer_than_its_pixels_warrant(monkeypatch, decode, data):
    monkeypatch.setattr(images, "HEADER_LIMITS", images.HEADER_LIMITS._replace(cpu_seconds=0.3))
    child = last_used()
    with pytest.raises(MediaError, match=r"over 0\.3 s of CPU time"):
        decode(data)
    assert child.returncode == -signal.SIGKILL and last_used() is not child


def test_no_job_outlasts_the_deadline(monkeypatch):
    monkeypatch.setattr(decoder_process, "MAX_SECONDS", 0.05)
    with pytest.raises(MediaError, match=r"over 0\.05 s to decode"):
        decoder_process.run(DecodeJob("header"), SLOW_HEADER, DecodeLimits(1 << 30, 60))


def test_a_file_cannot_take_all_the_memory(monkeypatch):
    large = as_file(Image.new("L", (8000, 8000)), compress_level=1)
    with pytest.raises(MediaError, match="picture takes over 32 MiB"):
        decoder_process.run(DecodeJob("picture"), large, DecodeLimits(32 << 20, 60))
    pytest.importorskip("av")
    monkeypatch.setattr(video, "LIMITS", video.LIMITS._replace(num_bytes=128 << 20))
    with pytest.raises(MediaError, match="video takes over 128 MiB"):
        video.decode(large, video.FrameSampling(0, 1, 1))


def test_a_caller_who_leaves_kills_the_process(monkeypatch):
    scope, child, send = CancelScope(), last_used(), decoder_process.send
    monkeypatch.setattr(decoder_process, "send", lambda *arguments: send(*arguments) or scope.close())
    with pytest.raises(EngineError, match="aborted"):
        scope.run(decoder_process.run, DecodeJob("header"), SLOW_HEADER, DecodeLimits(1 << 30, 60))
    assert child.returncode == -signal.SIGKILL


def test_a_busy_process_does_not_outlive_its_parent():
    command = [sys.executable, "-m", "radixlm.media.decoder_main"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for message in decoder_process.msgpack.encode(DecodeJob("header")), SLOW_HEADER:
            decoder_process.send(child.stdin, message)
        child.stdin.close()  # as the parent's death would
        assert (child.wait(60), child.stdout.read()) == (0, bytes(8))  # it said that it was ready, and gave no reply
