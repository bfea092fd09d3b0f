"""Reading and decoding. Every URL here names a mock that the test starts on the loopback."""

import base64
import random
import signal
import ssl
import struct
import subprocess
import sys
import threading
import time
import zlib
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from seeing import as_file, as_uri, as_video, mock_site, noise

from radixlm.cancellation import CancelScope
from radixlm.errors import EngineError
from radixlm.media import MediaError, fetch, images, video
from radixlm.media.sources import Access, Reader

RED, WHITE = (200, 30, 30), (255, 255, 255)
PNG = as_file(noise(0, 8, 8))


def read(item, kind="image", max_bytes=1 << 30, timeout=30, **access):
    return Reader(Access(timeout, **access), max_bytes).read(item, kind, is_alone=False)


def flat(mode, color):
    return Image.new(mode, (8, 8), color)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


PICTURES = {
    "jpeg": (as_file(flat("RGB", RED), "JPEG"), RED),
    "cmyk": (as_file(flat("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "webp": (as_file(flat("RGB", RED), "WEBP"), RED),
    "animation": (as_file(flat("RGB", RED), "GIF", save_all=True, append_images=[flat("RGB", WHITE)]), RED),
    "palette": (as_file(palette()), RED),
    "transparent palette": (as_file(palette(), "GIF", transparency=1, optimize=False), WHITE),
    "alpha": (as_file(flat("RGBA", (0, 0, 0, 128))), (127,) * 3),
    "grey and alpha": (as_file(flat("LA", (0, 0))), WHITE),
    "grey": (as_file(flat("L", 90), "JPEG"), (90,) * 3),
    "16 bits": (as_file(flat("I;16", 90 << 8)), (90,) * 3),
    "1 bit": (as_file(flat("1", 1)), WHITE),
}


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_look_as_in_a_viewer(name):
    data, color = PICTURES[name]
    assert images.decode(data).getpixel((4, 4)) == pytest.approx(color, abs=4)


def test_a_photograph_is_turned_upright():
    upright, exif = noise(0, 6, 10), Image.Exif()
    exif[0x0112] = 6
    data = as_file(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(images.decode(data), upright)
    assert np.array_equal(images.decode(read(images.open_header(data)).data), upright)


@pytest.mark.parametrize(
    ("width", "height", "problem"), [(12000, 12000, "pixels"), (60000, 60000, "pixels"), (1, 900, "side")]
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bomb_is_refused_by_its_header(width, height, problem):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    with pytest.raises(MediaError, match=problem):
        read(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


def test_a_jpeg_cannot_ask_for_endless_passes():
    data = as_file(flat("RGB", RED), "JPEG", progressive=True)
    assert images.decode(data).getpixel((4, 4)) == pytest.approx(RED, abs=4)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(MediaError, match="scans"):
        read(data[:-2] + last_scan * images.MAX_SCANS + data[-2:])


def test_a_damaged_picture_raises_nothing_but_a_refusal():
    rng, num_refused = random.Random(0), 0
    for data, _ in list(PICTURES.values()) * 20:
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            assert images.decode(bytes(damaged)).mode == "RGB"
        except MediaError:
            num_refused += 1
    assert num_refused > 50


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
    assert {read(spelling, folder=str(tmp_path)) for spelling in spellings} == {read(data)}


def test_the_digest_covers_shape_and_options():
    pixels = noise(0, 10, 20).tobytes()
    items = [Image.frombytes("RGB", size, pixels) for size in ((10, 20), (20, 10))] + [
        PNG,
        {"url": PNG, "detail": "low"},
    ]
    clips = [PNG, {"url": PNG, "num_frames": 2}]
    assert len({read(item).digest for item in items} | {read(clip, "video").digest for clip in clips}) == 6


@pytest.mark.parametrize(
    "item", ["", "abcde", "é", 7, [], {"uri": "x"}, {"url": PNG, "num_frames": 2}, "data:,", "a\0.png"]
)
def test_nonsense_is_refused(item):
    with pytest.raises(MediaError):
        read(item, is_unlimited=True)


def test_local_files_need_the_operators_leave(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (private := tmp_path / "private.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(private)
    for name in private, private.as_uri(), tmp_path / "absent.png", allowed / "link.png", allowed / "../private.png":
        for folder in None, str(allowed):
            with pytest.raises(MediaError, match="local files are refused"):
                read(str(name), folder=folder)
    assert read(str(private), is_unlimited=True).data == PNG


def test_which_addresses_are_public():
    private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 255.255.255.255"
    private += " :: ::1 fe80::1%1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
    assert not any(map(fetch.is_public, private.split()))
    assert all(map(fetch.is_public, ["93.184.216.34", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34", "2a00::1"]))


def test_every_hop_is_checked():
    with (
        mock_site({"/a": PNG}) as other,
        mock_site({"/a": PNG, "/in": "a", "/out": f"{other.url}/a", "/loop": "/loop"}) as site,
    ):
        assert read(f"{site.url}/in", hosts=(site.host,)).data == PNG
        for url in f"{site.url}/out", f"{other.url}/a", f"http://localhost:{other.server_port}/a":
            with pytest.raises(MediaError, match="not public"):
                read(url, hosts=(site.host,))
        assert not other.seen
        assert read(f"{site.url}/out", hosts=("127.0.0.1",)).data == PNG
        for url, problem in (
            (f"{site.url}/loop", "redirects"),
            (f"{site.url}/b", "404"),
            (f"ftp://{site.host}/a", "http"),
        ):
            with pytest.raises(MediaError, match=problem):
                read(url, hosts=(site.host,))


def test_downloads_are_bounded():
    release = threading.Event()

    def endless(prefix, chunk, pause):
        def route(handler):
            handler.wfile.write(prefix)
            while not release.wait(pause):
                handler.wfile.write(chunk)

        return route

    ok = b"HTTP/1.0 200 OK\r\n"
    routes = {"/large": endless(ok + b"\r\n", bytes(1 << 16), 0), "/silent": endless(b"", b"", 1)}
    routes |= {"/body": endless(ok + b"\r\n", b"x", 0.01), "/header": endless(ok + b"X: ", b"x", 0.01)}
    with mock_site(routes) as site:
        for path in routes:
            downloader = fetch.Downloader(lambda *_: True, *(30, 30) if path == "/large" else (0.1, 0.2))
            with pytest.raises(MediaError, match="larger than" if path == "/large" else "too long"):
                downloader.download(site.url + path, 1 << 20)
        release.set()
    with pytest.raises(MediaError, match="in all"):
        read(PNG, max_bytes=len(PNG) - 1)


def test_only_a_clients_downloads_share_a_deadline(monkeypatch):
    with mock_site({"/a": PNG}) as site:
        remote, local = (Reader(Access(30, (site.host,), is_unlimited=flag), 1 << 20) for flag in (False, True))
        monkeypatch.setattr(fetch, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
        assert local.read(f"{site.url}/a", "image", is_alone=False).data == PNG
        with pytest.raises(MediaError, match="too long"):
            remote.read(f"{site.url}/a", "image", is_alone=False)


def test_https_checks_the_certificate(monkeypatch):
    authority, tls = pytest.importorskip("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with mock_site({"/a": PNG}, tls) as site:
        with pytest.raises(MediaError, match="SSLCertVerificationError"):
            read(f"{site.url}/a", hosts=(site.host,))
        authority.configure_trust(trusting := ssl.create_default_context())
        monkeypatch.setattr(fetch, "_create_tls_context", lambda: trusting)
        assert read(f"{site.url}/a", hosts=(site.host,)).data == PNG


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
        (("libx264", "mp4", "yuv420p"), 901, video.Selection(0, 3, 3), [0, 450, 900]),  # by seeking
        (("libvpx", "webm", "yuv420p"), 25, video.Selection(2, 4, 64), [0, 6, 12, 18, 24]),
        (("mpeg4", "avi", "yuv420p"), 3, video.Selection(2, 4, 64, multiple=3), [0, 1, 2, 2, 2, 2]),
    ],
)
def test_frames_are_evenly_spaced(encoding, count, selection, expected):
    frames = pytest.importorskip("radixlm.media.frames")
    decoded = frames.decode(as_video(numbered(count), 10, *encoding), selection)
    assert [number_of(Image.frombytes("RGB", frame[:2], frame[2])) for frame in decoded.frames] == expected
    assert (*decoded.times, decoded.duration) == pytest.approx([index / 10 for index in (*expected, count)])


def test_a_videos_tags_need_not_be_utf_8():
    frames = pytest.importorskip("radixlm.media.frames")
    data = as_video(numbered(4), 4)
    assert b"Lavf" in data  # the encoder's name
    assert len(frames.decode(data.replace(b"Lavf", b"L\xe9\xff "), video.Selection(0, 2, 2)).frames) == 2


def test_a_video_cannot_last_for_ever():
    frames = pytest.importorskip("radixlm.media.frames")
    with pytest.raises(MediaError, match="days"):
        frames.decode(as_video(numbered(4), Fraction(1, 10**6), format="avi"), video.Selection(2, 4, 64))


@pytest.mark.parametrize("is_enforced", [True, False])
def test_a_video_cannot_take_all_the_memory(monkeypatch, tmp_path, is_enforced):
    """Whether or not the system enforces `RLIMIT_DATA`."""
    pytest.importorskip("av")
    if not is_enforced:
        (tmp_path / "sitecustomize.py").write_text("import resource\nresource.setrlimit = lambda *_: None")
        monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(video, "MAX_BYTES", 256 << 20)
    large = as_file(Image.new("L", (8000, 8000)), compress_level=1)
    with pytest.raises(MediaError, match="256 MiB"):
        video.decode(large, video.Selection(0, 1, 1))


def test_a_caller_who_leaves_kills_the_decoder(monkeypatch):
    def leave_and_communicate(child, *arguments):
        children.append(child)
        scope.close()
        return communicate(child, *arguments)

    pytest.importorskip("av")
    scope, children, communicate = CancelScope(), [], subprocess.Popen.communicate
    monkeypatch.setattr(subprocess.Popen, "communicate", leave_and_communicate)
    with pytest.raises(EngineError, match="aborted"):
        scope.run(video.decode, as_video(numbered(2), 2), video.Selection(0, 2, 2))
    assert [child.returncode for child in children] == [-signal.SIGKILL]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only its alarm may end it")
def test_the_decoder_does_not_outlive_its_parent():
    pytest.importorskip("av")
    command = [sys.executable, "-m", "radixlm.media.frames", "{}", str(video.MAX_BYTES)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()  # as the parent's death would, while the child has work left
        assert (child.wait(video.MAX_SECONDS), child.stderr.read()) == (1, b"")


def test_older_clients_send_frames_in_a_row():
    pytest.importorskip("av")
    media = read("video:" + base64.b64encode(b"".join(map(as_file, numbered(5)))).decode())
    assert (media.kind, media.num_frames) == ("video", 5)
    assert list(map(number_of, video.decode(media.data, video.Selection(0, 5, 5)).frames)) == [0, 1, 2, 3, 4]


def test_a_playlist_opens_nothing(tmp_path):
    pytest.importorskip("av")
    (tmp_path / "clip.mov").write_bytes(clip := as_video(numbered(2), 10))
    with mock_site({"/clip.mov": clip}) as site:
        playlists = [f"ffconcat version 1.0\nfile {name}\n" for name in (f"{site.url}/clip.mov", tmp_path / "clip.mov")]
        for data in *map(str.encode, playlists), clip[:100]:
            with pytest.raises(MediaError, match="damaged"):
                video.decode(data, video.Selection(0, 1, 1))
        assert not site.seen
