"""The parts that a reply is split into."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call", "arguments"]


class Segment(NamedTuple):
    """A part of a reply. The text of a "call" is the tool's name, and the "arguments" after it add up to JSON."""

    kind: Kind
    text: str


def joined(segments: Iterable[Segment]) -> list[Segment]:
    """Merges adjacent segments of one kind. A call always has arguments, so two calls are never adjacent."""
    runs = groupby(segments, key=lambda segment: segment.kind)
    return [Segment(kind, "".join(segment.text for segment in run)) for kind, run in runs]


def texts_of(segments: Iterable[Segment], kind: str) -> list[str]:
    return [segment.text for segment in segments if segment.kind == kind]
