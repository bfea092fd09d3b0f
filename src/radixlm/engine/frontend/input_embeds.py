"""Checks `input_embeds`: prompts that are given as vectors."""

import hashlib
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from radixlm.errors import RequestError

FIELD = "input_embeds"
MAX_MAGNITUDE = 1e4  # well inside float16
Number = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class Embedded(NamedTuple):
    num_tokens: int
    values: bytes  # float32 [position, hidden]
    digest: str  # takes the place of the tokens in the prefix cache's key


def split_embeddings(value: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    try:
        is_batch = len(value[0][0]) > 0 and not isinstance(value, str | dict)
    except (TypeError, LookupError):
        is_batch = False
    return (list(value), True) if is_batch else ([value], False)


def check_embeddings(value: Any, hidden_size: int) -> Embedded:
    problem = f"each prompt must be a list of vectors of {hidden_size} numbers, all within ±{MAX_MAGNITUDE:g}"
    try:
        rows = msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, list[list[Number]])
    except msgspec.ValidationError:
        raise RequestError(FIELD, problem) from None
    if {len(row) for row in rows} != {hidden_size}:
        raise RequestError(FIELD, problem)
    values = np.array(rows, np.float32).tobytes()
    return Embedded(len(rows), values, hashlib.sha256(values).hexdigest())
