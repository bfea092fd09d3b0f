"""Sampling frames from a video."""

import base64
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from seeing import as_file, as_video, mock_site, read_media

from radixlm.media import MediaError, video


def numbered(count):
    """Each frame shows its index, in two greys that survive compression."""
    halves = (
        np.repeat([[8 * (index // 32), 8 * (index % 32)]], 16, axis=1).repeat(16, axis=0) for index in range(count)
    )
    return [Image.fromarray(half.astype(np.uint8)).convert("RGB") for half in halves]


def number_of(frame):
    return 32 * round(frame.getpixel((4, 8))[1] / 8) + round(frame.getpixel((28, 8))[1] / 8)


@pytest.mark.parametrize(
    ("encoding", "count", "selection", "expected"),
    [
        (("libx264", "mp4", "yuv420p"), 901, video.FrameSampling(0, 3, 3), [0, 450, 900]),  # by seeking
        (("libvpx", "webm", "yuv420p"), 25, video.FrameSampling(2, 4, 64), [0, 6, 12, 18, 24]),
        (("mpeg4", "avi", "yuv420p"), 3, video.FrameSampling(2, 4, 64, multiple=3), [0, 1, 2, 2, 2, 2]),
    ],
)
def test_frames_are_evenly_spaced(encoding, count, selection, expected):
    frames = pytest.importorskip("radixlm.media.video_frames")
    decoded = frames.sample_frames(as_video(numbered(count), 10, *encoding), selection)
    assert list(map(number_of, decoded.frames)) == expected
    assert (*decoded.times, decoded.duration) == pytest.approx([index / 10 for index in (*expected, count)])


def test_a_videos_tags_need_not_be_utf_8():
    frames = pytest.importorskip("radixlm.media.video_frames")
    data = as_video(numbered(4), 4)
    assert b"Lavf" in data  # the encoder's name
    assert len(frames.sample_frames(data.replace(b"Lavf", b"L\xe9\xff "), video.FrameSampling(0, 2, 2)).frames) == 2


def test_a_video_cannot_last_for_ever():
    frames = pytest.importorskip("radixlm.media.video_frames")
    with pytest.raises(MediaError, match="days"):
        frames.sample_frames(as_video(numbered(4), Fraction(1, 10**6), format="avi"), video.FrameSampling(2, 4, 64))


def test_older_clients_send_frames_in_a_row():
    pytest.importorskip("av")
    media = read_media("video:" + base64.b64encode(b"".join(map(as_file, numbered(5)))).decode())
    assert (media.kind, media.num_frames) == ("video", 5)
    assert list(map(number_of, video.decode(media.data, video.FrameSampling(0, 5, 5)).frames)) == [0, 1, 2, 3, 4]


def test_a_playlist_opens_nothing(tmp_path):
    pytest.importorskip("av")
    (tmp_path / "clip.mov").write_bytes(clip := as_video(numbered(2), 10))
    with mock_site({"/clip.mov": clip}) as site:
        playlists = [f"ffconcat version 1.0\nfile {name}\n" for name in (f"{site.url}/clip.mov", tmp_path / "clip.mov")]
        for data in *map(str.encode, playlists), clip[:100]:
            with pytest.raises(MediaError, match="damaged"):
                video.decode(data, video.FrameSampling(0, 1, 1))
        assert not site.seen
