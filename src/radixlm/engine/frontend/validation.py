"""Converts a JSON object or keyword arguments into a typed struct, with errors that name the field at fault."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from radixlm.errors import RequestError

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Label = Annotated[str, Meta(max_length=256)]
NumTop = Annotated[int, Meta(ge=0, le=128)]


def parse(fields: Mapping[str, Any], kind: type[T], *, from_text: bool = False) -> T:
    """A null stands for the field's default. If `kind` has a `prepare` method, the fields pass through it first.

    `from_text` reads numbers and booleans from strings, as a form has them.
    """
    given = {name: _plain(value) for name, value in fields.items() if value is not None}
    if prepare := getattr(kind, "prepare", None):
        given = prepare(given)
    try:
        return msgspec.convert(given, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, RequestError):
            raise error.__cause__ from None
        raise _explain(str(error), kind) from None


def per_prompt(field: str, value: Any, num_prompts: int) -> list[Any]:
    """Expands a field that holds either one value for the whole batch, or a list with one for each prompt."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(field, f"expected one value, or one for each of {num_prompts} prompts; got {len(value)}")
    return value


@contextmanager
def renaming_errors(names: Mapping[str, str]) -> Iterator[None]:
    """Errors raised inside name the field as the client did. `names` maps our names to the client's."""
    try:
        yield
    except RequestError as error:
        raise RequestError(names.get(error.field, error.field), error.problem) from None


def _plain(value: Any) -> Any:
    """Converts a NumPy scalar to Python's, and 3.0, as data frames write whole numbers, to 3."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _explain(message: str, kind: Any) -> RequestError:
    """Rewrites msgspec's message so that the field comes first."""
    problem, _, path = message.partition(" - at ")
    problem = problem[0].lower() + problem[1:200]
    if place := re.search(r"\$\.(\w+)(.*)`", path):
        return RequestError(place[1], f"{problem} at `{place[2]}`" if place[2] else problem)
    if not (field := re.search(r"field `(.*)`", problem)):
        return RequestError("request", problem)
    if problem.startswith("object missing"):
        return RequestError(field[1], "is required")
    similar = difflib.get_close_matches(field[1], kind.__struct_fields__, n=1, cutoff=0.6)
    return RequestError(field[1], "is not a known parameter" + (f"; did you mean {similar[0]}?" if similar else ""))
