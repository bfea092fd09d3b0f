"""From what a client gives for a picture or a video to the bytes of its file."""

from __future__ import annotations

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
from radixlm.media.fetch import Downloader
from radixlm.types import Media, MediaKind

MAX_FILE_BYTES = {"image": 32 << 20, "video": 256 << 20}
MAX_PATH_LENGTH = 4096
MAX_FRAMES = 768
STALLS_PER_CALL = 10  # all the downloads of a call may take this many times the timeout
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class Source(msgspec.Struct, forbid_unknown_fields=True):
    """An item with options, as in OpenAI's `image_url`."""

    url: Any
    detail: Literal["auto", "low", "high", "original"] | None = None
    num_frames: int | None = None


@dataclass(frozen=True)
class Access:
    """What a client may name, besides public URLs."""

    timeout: float
    hosts: tuple[str, ...] = ()  # each a name or address, with or without a port
    folder: str | None = None
    is_unlimited: bool = False  # the caller's process is the engine's, and can reach whatever that can

    def trusts(self, host: str, port: int) -> bool:
        spellings = {host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}"}
        return self.is_unlimited or not spellings.isdisjoint(map(str.lower, self.hosts))


class Reader:
    """For the files of one call, which share a limit of bytes and, unless access is unlimited, a deadline."""

    def __init__(self, access: Access, max_bytes: int) -> None:
        self._access = access
        self._scope = CancelScope.current()
        seconds = access.timeout, STALLS_PER_CALL * access.timeout
        self._create_downloader = partial(Downloader, access.trusts, *seconds, self._scope)
        self._shared_downloader = None if access.is_unlimited else self._create_downloader()
        self._max_bytes = self._num_bytes_left = max_bytes
        self._lock = threading.Lock()

    def read(self, item: Any, kind: MediaKind, *, is_alone: bool) -> Media:
        self._scope.check()
        try:
            source = msgspec.convert(item, Source) if isinstance(item, dict) else Source(item)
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
        num_pixels = math.prod(images.open_header(data).size) if kind == "image" else 0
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
        # Base64 has no dots, but that of every JPEG begins like an absolute path.
        if len(value) <= MAX_PATH_LENGTH and ("." in value or (value[0] in "/~" and not value.startswith("/9j/"))):
            return self._read_file(value, kind)
        return _decode_base64(value)

    def _read_file(self, name: str, kind: MediaKind) -> bytes:
        """A refusal does not tell whether the file exists."""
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
    """In either alphabet, with or without padding and line breaks."""
    try:
        return binascii.a2b_base64(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise MediaError("expected a URL, a data: URI or base64, and this is not valid base64") from None
