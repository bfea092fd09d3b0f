"""Reads MMMU's questions and pictures, for both the benchmarks and the eval."""

import ast
import base64
import io
from typing import NamedTuple

from msgspec import Struct, field

from radixlm.tools.data_files import DataRecord

REPOSITORY = "MMMU/MMMU"


class Problem(NamedTuple):
    question: str
    options: list[str]  # none if the question is open
    answers: list[str]  # any of which is right
    images: list[str]  # data URIs


class _Row(Struct):
    question: str
    options: str = "[]"
    answer: str = ""


class _Picture(Struct):
    data: bytes = field(name="bytes")


def read_problem(record: DataRecord) -> Problem:
    row = record.read(_Row)
    pictures = (
        record._replace(fields=value) for name, value in record.fields.items() if name[:6] == "image_" and value
    )
    try:
        images = [image_uri(picture.read(_Picture).data) for picture in pictures]
    except OSError:
        raise record.fault("one of its pictures cannot be read") from None
    return Problem(row.question, _as_list(row.options), _as_list(row.answer), images)


def image_uri(data: bytes) -> str:
    """Raises `OSError` if it is not a picture."""
    from PIL import Image

    with Image.open(io.BytesIO(data)) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def _as_list(text: str) -> list[str]:
    """The data set writes lists as Python does."""
    try:
        value = ast.literal_eval(text) if text.startswith(("['", '["', "[]")) else [text]
    except (ValueError, SyntaxError):
        value = [text]
    return [str(item) for item in value]
