"""Reads the bytes of a picture or video from what a request gives: base64, a URL, a path, bytes or a PIL image."""

import binascii
import hashlib
import math
import os
import re
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import msgspec
from PIL import Image

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError, images
from radixlm.media.download import Downloader
from radixlm.types import Media, MediaKind

MAX_FILE_BYTES = {"image": 32 << 20, "video": 256 << 20}
MAX_PATH_LENGTH = 4096
MAX_FRAMES = 768
STALLS_PER_CALL = 10  # all the downloads of a call may take this many times the timeout
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class MediaSource(msgspec.Struct, forbid_unknown_fields=True):
    """A file with its options, as in OpenAI's `image_url`."""

    url: Any
    detail: Literal["auto", "low", "high", "original"] | None = None
    num_frames: int | None = None


@dataclass(frozen=True)
class MediaAccess:
    """The private hosts and local files that a request may name. Public URLs are always allowed."""

    timeout: float
    hosts: tuple[str, ...] = ()  # each is a name or an address, with or without a port
    folder: str | None = None
    is_unlimited: bool = False  # for `Engine`, whose caller could read any file or URL by itself

    def trusts(self, host: str, port: int) -> bool:
        spellings = {host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}"}
        return self.is_unlimited or not spellings.isdisjoint(map(str.lower, self.hosts))


class MediaReader:
    """Reads the files of one call. They share a limit on bytes and, unless access is unlimited, a download deadline."""

    def __init__(self, access: MediaAccess, max_bytes: int) -> None:
        self._access = access
        self._scope = CancelScope.current()
        seconds = access.timeout, STALLS_PER_CALL * access.timeout
        self._create_downloader = partial(Downloader, access.trusts, *seconds, self._scope)
        self._shared_downloader = None if access.is_unlimited else self._create_downloader()
        self._max_bytes = self._num_bytes_left = max_bytes
        self._lock = threading.Lock()

    def read(self, item: Any, kind: MediaKind, *, is_alone: bool) -> Media:
        """`is_alone` becomes `Media.is_alone`."""
        self._scope.check()
        try:
            source = msgspec.convert(item, MediaSource) if isinstance(item, dict) else MediaSource(item)
        except msgspec.ValidationError as error:
            raise MediaError(f"expected {{url, detail}} ({str(error)[:200]})") from None
        value, num_frames = source.url, source.num_frames
        if isinstance(value, str) and value.startswith("video:"):  # SGLang's older clients send PNG frames in a row
            kind, data = "video", self._counted(_decode_base64(value.removeprefix("video:")))
            num_frames = data.count(PNG_SIGNATURE)
        elif isinstance(value, str) and value[:5].lower() == "data:":
            header, _, payload = value.partition(",")
            data = self._counted(_decode_base64(unquote(payload)))
            if given := re.search(r";num_frames=(\d{1,9})", header):
                num_frames = int(given[1])
        elif isinstance(value, str) and re.match(r"(?i)(?!file:)[a-z][a-z0-9+.-]{1,15}://", value):
            downloader = self._shared_downloader or self._create_downloader()
            data = downloader.download(value, MAX_FILE_BYTES[kind], self._count)
        else:
            data = self._counted(self._load(value, kind))

        if num_frames is not None and not (kind == "video" and 1 <= num_frames <= MAX_FRAMES):
            raise MediaError(f"num_frames is for videos, and must be from 1 to {MAX_FRAMES}")
        num_pixels = math.prod(images.read_size(data)) if kind == "image" else 0
        options = source.detail == "low", is_alone, num_frames
        digest = hashlib.sha256(repr((kind, *options)).encode() + hashlib.sha256(data).digest()).digest()
        return Media(digest, kind, data, *options, num_pixels)

    def _count(self, num_bytes: int) -> None:
        with self._lock:
            self._num_bytes_left -= num_bytes
            if self._num_bytes_left < 0:
                raise MediaError(f"the files of a call may hold {self._max_bytes >> 20} MiB in all; split it")
        self._scope.hold(num_bytes)

    def _counted(self, data: bytes) -> bytes:
        self._count(len(data))
        return data

    def _load(self, value: Any, kind: MediaKind) -> bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, Image.Image) and kind == "image":
            return images.serialize(value)
        if isinstance(value, os.PathLike):
            return self._read_file(os.fspath(value), kind)
        if not isinstance(value, str) or not value:
            raise MediaError(f"expected a URL, a data: URI or base64, got `{type(value).__name__}`")
        if value[:7].lower() == "file://":
            return self._read_file(unquote(urlsplit(value).path), kind)
        # Base64 has no dots. It may begin with a slash, though: every JPEG's begins with /9j/.
        if len(value) <= MAX_PATH_LENGTH and ("." in value or (value[0] in "/~" and not value.startswith("/9j/"))):
            return self._read_file(value, kind)
        return _decode_base64(value)

    def _read_file(self, name: str, kind: MediaKind) -> bytes:
        """Permission is checked first, so that a refusal does not reveal whether the file exists."""
        access, limit = self._access, MAX_FILE_BYTES[kind]
        try:
            path = Path(os.path.realpath(os.path.expanduser(name)))
            if not access.is_unlimited and not (access.folder and path.is_relative_to(os.path.realpath(access.folder))):
                raise MediaError(
                    "local files are refused; send the file as a data: URI, "
                    "or start the server with --allowed-local-media-path"
                )
            if not path.is_file():
                raise MediaError(f"there is no file {name[:200]!r}")
            if path.stat().st_size > limit:
                raise MediaError(f"the file is larger than {limit >> 20} MiB; send a smaller one")
            return path.read_bytes()
        except MediaError:
            raise
        except (OSError, ValueError) as error:
            raise MediaError(f"the file cannot be read ({type(error).__name__})") from None


def _decode_base64(text: str) -> bytes:
    """Accepts the standard and the URL-safe alphabet, with or without padding and line breaks."""
    try:
        return binascii.a2b_base64(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise MediaError("expected a URL, a data: URI or base64, and this is not valid base64") from None
