"""Runs the steps that a program appends to one state, in order and in the background.

A step that needs no model runs at once if nothing is queued before it. The rest run on a pool thread, which is then the
transcript's only writer. The first failure drops every later step.
"""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from radixlm.lang import ir, media, reasoning
from radixlm.lang.api_speculation import Lookahead, fill_pattern
from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.thread_pool import CallPool, Signal
from radixlm.lang.transcript import Transcript

FAILURE_NOTE = "This failure stopped a program; its state's error() returns it."
INSTANT = (ir.Text, ir.RoleBegin, ir.RoleEnd, ir.ScopeBegin, ir.ScopeEnd)


@dataclass(frozen=True)
class RunContext:
    """The settings that a program's state shares with its forks."""

    backend: BaseBackend
    defaults: ir.GenParams
    workers: CallPool | None  # without them, steps run on the body's thread
    stream: bool = False
    num_api_spec_tokens: int | None = None
    changed: Signal = field(default_factory=Signal)


@dataclass
class VariableSlot:
    """A variable's future value. It is created when the step that sets it is queued."""

    value: Any = ""
    meta_info: dict[str, Any] | None = None
    is_done: bool = False

    def finish(self, value: Any, meta_info: dict[str, Any] | None = None) -> None:
        self.value, self.meta_info, self.is_done = value, meta_info, True


class QueuedStep(NamedTuple):
    step: ir.Expr
    slots: tuple[VariableSlot, ...]


def is_failure(error: BaseException) -> bool:
    """Whether an exception came from one of a state's steps, and not from the program's own code."""
    return FAILURE_NOTE in getattr(error, "__notes__", ())


class StreamExecutor:
    def __init__(self, run: RunContext, parent: StreamExecutor | None = None) -> None:
        """A fork copies its `parent`, which must be idle."""
        self.run = run
        self.transcript: Transcript = parent.transcript.copy() if parent else Transcript(run.backend.chat_template)
        self.slots: dict[str, VariableSlot] = dict(parent.slots) if parent else {}
        self.role: str | None = parent.role if parent else None  # the role that will be open once the queue has run
        self.failure: BaseException | None = None
        self.is_idle = True
        self._lock = threading.Lock()
        self._queue: deque[QueuedStep] = deque()
        self._scope_starts: list[int] = []
        self._held: list[QueuedStep] | None = None  # an assistant's steps, until one speculative call serves them all
        self._holds_replies = bool(run.num_api_spec_tokens) and run.backend.is_chat_model
        self._lookahead = Lookahead(run.backend, run.num_api_spec_tokens) if run.num_api_spec_tokens else None

    @property
    def is_holding(self) -> bool:
        return self._holds_replies and self.role == "assistant"

    def submit(self, steps: tuple[ir.Expr, ...]) -> None:
        self.role = _role_after(self.role, steps)
        tasks = [QueuedStep(step, self._reserve(step)) for step in steps]
        with self._lock:
            if self.failure is not None:
                return
            self._queue += tasks
            was_idle, self.is_idle = self.is_idle, False
        if was_idle:
            self._drain(self.run.workers)

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error
            self._queue.clear()
        self.run.changed.notify()

    def _reserve(self, step: ir.Expr) -> tuple[VariableSlot, ...]:
        """Create the variables that a step will fill. `separate_reasoning` first gets the one that it reads."""
        if isinstance(step, ir.SeparateReasoning) and not self.run.stream:
            return self.slots[step.name], self._slot(step.name), self._slot(f"{step.name}_reasoning_content")
        return (self._slot(step.name),) if isinstance(step, ir.Gen | ir.Select | ir.ScopeEnd) else ()

    def _slot(self, name: str | None) -> VariableSlot:
        slot = VariableSlot()
        if name is not None:
            self.slots[name] = slot
        return slot

    def _drain(self, workers: CallPool | None = None) -> None:
        """Run the queue. Given `workers`, hand it over to them at the first step that may take time."""
        while True:
            with self._lock:
                if not self._queue:
                    self.is_idle = True
                    break
                is_slow = self._held is not None or not isinstance(self._queue[0].step, INSTANT)
                if workers is None or not is_slow:
                    task = self._queue.popleft()
            if workers is not None and is_slow:
                workers.submit(self._drain)
                return
            self._attempt(task)
            self.run.changed.notify()
        self.run.changed.notify()

    def _attempt(self, task: QueuedStep) -> None:
        try:
            self._perform_or_hold(task)
        except Exception as error:
            if not is_failure(error):
                error.add_note(FAILURE_NOTE)
            with suppress(Warning):  # where warnings are errors, reading a result raises anyway
                warnings.warn(f"a program stopped: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=1)
            self.fail(error)
        except BaseException as interrupt:  # Ctrl-C, on the body's own thread
            self.is_idle = True
            self.fail(interrupt)
            raise

    def _perform_or_hold(self, task: QueuedStep) -> None:
        if self._held is None:
            self._perform(task)
            if self._holds_replies and isinstance(task.step, ir.RoleBegin) and task.step.role == "assistant":
                self._held = []
        elif not isinstance(task.step, ir.RoleEnd):
            self._held.append(task)
        else:
            tasks, self._held = [*self._held, task], None
            pattern = list(self._pattern(each.step for each in tasks))
            replies = iter(fill_pattern(self.run.backend, self.transcript, pattern, self.run.num_api_spec_tokens or 0))
            for each in tasks:
                self._perform(each, next(replies) if isinstance(each.step, ir.Gen) else None)

    def _pattern(self, steps: Iterable[ir.Expr]) -> Iterator[str | ir.GenParams]:
        for step in steps:
            if isinstance(step, ir.Gen):
                yield self.run.defaults.override(step.settings)
            elif isinstance(step, ir.Text) and step.text:
                yield step.text

    def _perform(self, task: QueuedStep, reply: BackendReply | None = None) -> None:
        """Run one step. A gen's `reply` is given if API speculation has produced it already."""
        transcript, backend = self.transcript, self.run.backend
        match step := task.step:
            case ir.Text() | ir.LoadedMedia() | ir.RoleBegin() | ir.RoleEnd():
                transcript.add(step)
            case ir.MediaExpr():
                transcript.add(media.read(step))
            case ir.Gen():
                self._generate(self.run.defaults.override(step.settings), task.slots[0], reply)
            case ir.Select():
                chosen = backend.select(transcript, step.choices, step.temperature, step.method)
                transcript.add(ir.Text(chosen.decision))
                task.slots[0].finish(chosen.decision, chosen.meta_info)
            case ir.ScopeBegin():
                self._scope_starts.append(len(transcript.text))
            case ir.ScopeEnd():
                task.slots[0].finish(transcript.text[self._scope_starts.pop() :])
            case ir.SeparateReasoning():
                if task.slots:
                    self._separate(step, *task.slots)
            case ir.WarmUp():
                backend.warm_up(transcript)
            case _:
                raise TypeError(f"{step!r} belongs to a trace, and cannot be appended to a running program")

    def _generate(self, sampling: ir.GenParams, slot: VariableSlot, reply: BackendReply | None) -> None:
        transcript, is_free = self.transcript, not sampling.is_constrained
        if self.run.stream and sampling.n == 1:
            for delta in self.run.backend.stream(transcript.copy(), sampling):
                transcript.add(ir.Text(delta.texts[0]), is_free=is_free)
                slot.meta_info, slot.value = delta.meta_info, slot.value + delta.texts[0]
                self.run.changed.notify()
            slot.is_done = True
            return
        reply = reply or (self._lookahead or self.run.backend).generate(transcript, sampling)
        transcript.add(ir.Text(reply.texts[0]), is_free=is_free)
        slot.finish(reply.texts if sampling.n > 1 else reply.texts[0], reply.meta_info)

    def _separate(
        self, step: ir.SeparateReasoning, whole: VariableSlot, answer: VariableSlot, thoughts: VariableSlot
    ) -> None:
        transcript, is_list = self.transcript, isinstance(whole.value, list)
        texts = whole.value if is_list else [whole.value]
        prompt = transcript.prompt(is_free=True).removesuffix(texts[0])
        source = getattr(transcript.template, "source", "")
        reasonings, answers = zip(*(reasoning.split(t, prompt, source, step.model_type) for t in texts), strict=True)
        if transcript.role == "assistant":
            transcript.rewrite_role(answers[0])
        answer.finish(list(answers) if is_list else answers[0], whole.meta_info)
        thoughts.finish(list(reasonings) if is_list else reasonings[0], whole.meta_info)


def _role_after(role: str | None, steps: Iterable[ir.Expr]) -> str | None:
    for step in steps:
        if isinstance(step, ir.RoleBegin):
            if role is not None:
                raise ValueError(f"roles do not nest: end the {role} role before the {step.role} role begins")
            role = step.role
        elif isinstance(step, ir.RoleEnd):
            if role != step.role:
                raise ValueError(f"the {step.role} role cannot end: {f'the {role}' if role else 'no'} role is open")
            role = None
    return role
