"""The ways in which a request may give a file."""

import base64

import pytest
from PIL import Image
from seeing import as_file, as_uri, noise, read_media

from radixlm.media import MediaError

PNG = as_file(noise(0, 8, 8))


def test_every_spelling_gives_the_same_file(tmp_path):
    data, path = as_file(noise(0, 9, 9), "JPEG"), tmp_path / "a b.jpg"
    path.write_bytes(data)
    plain = base64.b64encode(data).decode()
    spellings = [
        data,
        plain,
        plain.rstrip("="),
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode(),
    ]
    spellings += [as_uri(data), {"url": as_uri(data), "detail": "high"}, path, str(path), path.as_uri()]
    assert {read_media(spelling, folder=str(tmp_path)) for spelling in spellings} == {read_media(data)}


def test_the_digest_covers_shape_and_options():
    pixels = noise(0, 10, 20).tobytes()
    items = [Image.frombytes("RGB", size, pixels) for size in ((10, 20), (20, 10))] + [
        PNG,
        {"url": PNG, "detail": "low"},
    ]
    clips = [PNG, {"url": PNG, "num_frames": 2}]
    assert len({read_media(item).digest for item in items} | {read_media(clip, "video").digest for clip in clips}) == 6


@pytest.mark.parametrize(
    "item", ["", "abcde", "é", 7, [], {"uri": "x"}, {"url": PNG, "num_frames": 2}, "data:,", "a\0.png"]
)
def test_nonsense_is_refused(item):
    with pytest.raises(MediaError):
        read_media(item, is_unlimited=True)


def test_local_files_need_the_operators_leave(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (private := tmp_path / "private.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(private)
    for name in private, private.as_uri(), tmp_path / "absent.png", allowed / "link.png", allowed / "../private.png":
        for folder in None, str(allowed):
            with pytest.raises(MediaError, match="local files are refused"):
                read_media(str(name), folder=folder)
    assert read_media(str(private), is_unlimited=True).data == PNG
