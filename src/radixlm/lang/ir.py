"""The expressions that a program appends to its state. Each is a flat series of immutable steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NoReturn

from radixlm.lang.choices import ChoicesSamplingMethod

MediaKind = Literal["image", "video"]


@dataclass(frozen=True)
class GenParams:
    """The settings of one model call. The defaults are a program's."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    ignore_eos: bool = False
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: int | None = None
    return_text_in_logprobs: bool | None = None
    dtype: str | None = None
    regex: str | None = None
    json_schema: str | None = None

    def override(self, settings: Mapping[str, Any]) -> GenParams:
        """A copy with the values in `settings` that are not None."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name in given.keys() & {"stop", "stop_token_ids"}:
            given[name] = (given[name],) if isinstance(given[name], str | int) else tuple(given[name])
        return replace(self, **given)

    @property
    def is_constrained(self) -> bool:
        return any(each is not None for each in (self.dtype, self.regex, self.json_schema))


# The keywords of `run` that are settings, not arguments of the program.
RUN_SETTINGS = frozenset(each.name for each in fields(GenParams)) - {"min_new_tokens", "dtype", "regex", "json_schema"}


class Expr:
    @property
    def steps(self) -> tuple[Expr, ...]:
        return (self,)

    def __add__(self, other: Expr | str) -> ExprList:
        return ExprList(self.steps + steps_of(other))

    def __radd__(self, other: str) -> ExprList:
        return ExprList(steps_of(other) + self.steps)


def steps_of(value: object) -> tuple[Expr, ...]:
    if isinstance(value, Expr):
        return value.steps
    if isinstance(value, str):
        return (Text(value),)
    if value is None:
        raise ValueError("None cannot be appended to a program; append a string or an expression such as gen()")
    raise TypeError(f"a program takes strings and expressions, not `{type(value).__name__}`; convert it with str()")


@dataclass(frozen=True)
class ExprList(Expr):
    links: tuple[Expr, ...]

    @property
    def steps(self) -> tuple[Expr, ...]:
        return self.links


@dataclass(frozen=True)
class Text(Expr):
    text: str


@dataclass(frozen=True)
class Gen(Expr):
    name: str | None
    settings: dict[str, Any]  # those fields of `GenParams` that differ from the program's


@dataclass(frozen=True)
class Select(Expr):
    name: str | None
    choices: list[str]
    temperature: float
    method: ChoicesSamplingMethod


@dataclass(frozen=True)
class RoleBegin(Expr):
    role: str


@dataclass(frozen=True)
class RoleEnd(Expr):
    role: str


def in_role(role: str, content: Expr | str | None) -> ExprList:
    return ExprList((RoleBegin(role), *(() if content is None else steps_of(content)), RoleEnd(role)))


@dataclass(frozen=True)
class MediaExpr(Expr):
    """An image or a video that has not been read yet."""

    kind: MediaKind
    source: Any
    num_frames: int | None = None


@dataclass(frozen=True)
class LoadedMedia(Expr):
    """An image or a video as a URL or data URI, which is what a backend is sent."""

    kind: MediaKind
    url: str


@dataclass(frozen=True)
class ScopeBegin(Expr):
    pass


@dataclass(frozen=True)
class ScopeEnd(Expr):
    name: str


@dataclass(frozen=True)
class SeparateReasoning(Expr):
    name: str
    model_type: str | None


@dataclass(frozen=True)
class WarmUp(Expr):
    """Has the backend cache the text so far, for the forks that follow."""


class Placeholder(Expr):
    """In a trace, a value that is known only when the program runs. It can be appended and passed on, not read."""

    name: str

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"{self.name!r} has no value while tracing; join it to text with +, and do not branch on it")

    __format__ = __str__ = __bool__ = _refuse

    def __eq__(self, other: object) -> bool:
        self._refuse()

    __hash__ = object.__hash__
