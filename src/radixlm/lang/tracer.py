"""Runs a body with placeholders for its arguments and variables, and records its steps as a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, Self

from radixlm.lang import ir
from radixlm.lang.chat_template import ChatTemplate
from radixlm.lang.interpreter import GATHER, BaseState
from radixlm.lang.transcript import Transcript


@dataclass(frozen=True, eq=False)
class Argument(ir.Placeholder):
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Variable(ir.Placeholder):
    name: str
    node: TraceNode  # the one that sets it

    def __repr__(self) -> str:
        return f"Variable(%{self.node.number}.{self.name})"


@dataclass(frozen=True)
class ProgramStart(ir.Expr):
    """A program begins: the traced one, or one that it calls."""

    settings: dict[str, Any]
    backend: Any
    num_api_spec_tokens: int | None


@dataclass(frozen=True)
class Fork(ir.Expr):
    size: int


@dataclass(frozen=True)
class ForkItem(ir.Expr):
    index: int


@dataclass(frozen=True)
class JoinForks(ir.Expr):
    mode: str


@dataclass(frozen=True)
class Assign(ir.Expr):
    name: str
    value: Any


@dataclass(frozen=True, eq=False)
class TraceNode:
    number: int
    step: ir.Expr
    after: tuple[TraceNode, ...]  # the step before it in its state; for a join, also each fork's last
    reads: tuple[Variable, ...]


class _EndOfPrefix(BaseException):
    """Not an `Exception`, so that a body's own handlers let it pass."""


class Trace:
    def __init__(self, *, only_prefix: bool) -> None:
        self.nodes: list[TraceNode] = []
        self._only_prefix = only_prefix

    def record(self, step: ir.Expr, after: Sequence[TraceNode]) -> TraceNode:
        is_constant = isinstance(step, ir.Text | ir.RoleBegin | ir.RoleEnd | ir.ScopeBegin | ir.ScopeEnd | Assign)
        if self._only_prefix and self.nodes and not is_constant:
            raise _EndOfPrefix
        self.nodes.append(TraceNode(len(self.nodes), step, tuple(after), tuple(_variables_in(step))))
        return self.nodes[-1]

    def enter(self, call: Callable[[TracedState], Any], start: ProgramStart) -> TracedState:
        state = TracedState(self, self.record(start, ()), {})
        token = current_trace.set(self)
        try:
            state.ret_value = call(state)
        finally:
            current_trace.reset(token)
        return state


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class TracedState(BaseState):
    def __init__(self, trace: Trace, first: TraceNode, variables: dict[str, Any]) -> None:
        self.ret_value: Any = None
        self._trace = trace
        self._last = first
        self._variables = variables

    def flatten_nodes(self) -> list[TraceNode]:
        """Every step of the program, its forks and the programs that it calls, in the order of the body."""
        return list(self._trace.nodes)

    def append(self, steps: tuple[ir.Expr, ...]) -> None:
        for step in steps:
            self._record(step)
            self._variables |= {name: Variable(name, self._last) for name in names_set_by(step)}

    def get_var(self, name: str) -> Any:
        return self._variables[name]

    def set_var(self, name: str, value: Any) -> None:
        self._record(Assign(name, value))
        self._variables[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    def sync(self) -> None:
        """There is nothing to wait for."""

    def branch(self, size: int) -> list[Self]:
        self._record(Fork(size))
        firsts = (self._trace.record(ForkItem(index), [self._last]) for index in range(size))
        return [type(self)(self._trace, first, dict(self._variables)) for first in firsts]

    def merge(self, children: Sequence[Self], mode: str) -> None:
        self._record(JoinForks(mode), *(child._last for child in children))
        if mode == GATHER:
            new = [name for child in children for name in child._variables if name not in self]
            self._variables |= {name: [child[name] for child in children if name in child] for name in new}

    def _record(self, step: ir.Expr, *others: TraceNode) -> None:
        self._last = self._trace.record(step, [self._last, *others])


def trace(call: Callable[[TracedState], Any], start: ProgramStart) -> TracedState:
    return Trace(only_prefix=False).enter(call, start)


def constant_prefix(call: Callable[[TracedState], Any], template: ChatTemplate) -> Transcript:
    """The state up to the first step that is not the same in every run."""
    recorded, transcript = Trace(only_prefix=True), Transcript(template)
    with suppress(_EndOfPrefix, Exception):  # a body may fail in any way on a placeholder
        recorded.enter(call, ProgramStart({}, None, None))
    for node in recorded.nodes:
        if isinstance(node.step, ir.Text | ir.RoleBegin | ir.RoleEnd):
            transcript.add(node.step)
    return transcript


def names_set_by(step: ir.Expr) -> list[str]:
    if isinstance(step, ir.SeparateReasoning):
        return [step.name, f"{step.name}_reasoning_content"]
    return [step.name] if isinstance(step, ir.Gen | ir.Select | ir.ScopeEnd) and step.name is not None else []


def _variables_in(value: Any) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, ir.Expr):
        yield from _variables_in([getattr(value, each.name) for each in fields(value)])  # type: ignore[arg-type]
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _variables_in(each)
