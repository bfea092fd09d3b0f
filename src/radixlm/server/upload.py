"""Parses an upload's multipart form as it arrives.

Starlette's parser would first copy the file to the system's temporary folder, which the storage limit does not cover.
"""

import logging

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from radixlm.errors import RequestError

MAX_FORM_BYTES = 64 << 10  # of all but the file's content

logging.getLogger("python_multipart").addHandler(logging.NullHandler())  # or it also prints each error that it raises


class UploadForm:
    def __init__(self, content_type: str, other_part: str) -> None:
        """`other_part` is named, beside the file, in the advice for a malformed body."""
        self._advice = f"expected multipart/form-data with the parts file and {other_part}"
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise RequestError("body", self._advice)
        self.parts: list[tuple[str, bytearray]] = []  # all but the file, by name
        self._filename: str | None = None
        self._is_complete = False
        self._header = bytearray()  # the one being read, as its name followed by its value
        self._disposition = b""
        self._content = bytearray()  # of the file, since the last `feed`
        self._target = bytearray()  # where the current part's bytes go
        self._num_form_bytes = 0
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise RequestError("body", f"{self._advice} ({error})") from None

    def feed(self, chunk: bytes) -> bytes:
        """Returns the part of the file's content that this chunk of the body holds."""
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise RequestError("body", f"{self._advice} ({error})") from None
        content = bytes(self._content)
        self._content.clear()
        return content

    def check_complete(self) -> str:
        """Call it after the last chunk. Returns the file's name."""
        if not self._is_complete:
            raise RequestError("body", "the multipart form ends before its closing boundary; send all of it")
        if self._filename is None:
            raise RequestError("file", "send the content as a part named file, with a filename")
        return self._filename

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._count(end - start)
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = bytes(self._header[len(name) :])
        self._header.clear()

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        if b"name" not in options:
            raise RequestError("body", f"{self._advice} (a part has no name)")
        name = options[b"name"].decode(errors="replace")
        if b"filename" not in options:
            self._target = bytearray()
            self.parts.append((name, self._target))
        elif name == "file" and self._filename is None:
            self._target, self._filename = self._content, options[b"filename"].decode(errors="replace")
        else:
            raise RequestError("file", "send one file, as a part named file")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._target is not self._content:
            self._count(end - start)
        self._target += data[start:end]

    def _on_end(self) -> None:
        self._is_complete = True

    def _count(self, num_bytes: int) -> None:
        self._num_form_bytes += num_bytes
        if self._num_form_bytes > MAX_FORM_BYTES:
            problem = f"the form's other parts are over {MAX_FORM_BYTES >> 10} KiB"
            raise RequestError("file", f"{problem}; send the content as a part named file, with a filename")
