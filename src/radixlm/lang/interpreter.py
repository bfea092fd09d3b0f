"""`ProgramState`, the `s` of a program: the body appends expressions to it, and the caller reads results from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

from radixlm.lang import ir
from radixlm.lang.chat_template import Message
from radixlm.lang.executor import StreamExecutor, VariableSlot

GATHER, CONCATENATE = "gather_variable", "concate_and_append"


class BaseState(ABC):
    """What a body can do with `s`, whether it runs or is traced."""

    @abstractmethod
    def append(self, steps: tuple[ir.Expr, ...]) -> None: ...

    @abstractmethod
    def get_var(self, name: str) -> Any: ...

    @abstractmethod
    def set_var(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def branch(self, size: int) -> list[Self]: ...

    @abstractmethod
    def merge(self, children: Sequence[Self], mode: str) -> None: ...

    def __iadd__(self, other: ir.Expr | str) -> Self:
        self.append(ir.steps_of(other))
        return self

    def __getitem__(self, name: str) -> Any:
        return self.get_var(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.set_var(name, value)

    def system(self, expr: ir.Expr | str | None = None) -> Any:
        return self._role("system", expr)

    def user(self, expr: ir.Expr | str | None = None) -> Any:
        return self._role("user", expr)

    def assistant(self, expr: ir.Expr | str | None = None) -> Any:
        return self._role("assistant", expr)

    def var_scope(self, name: str) -> Any:
        """A `with` block whose text becomes a variable."""
        return self._between(ir.ScopeBegin(), ir.ScopeEnd(name))

    def fork(self, size: int = 1, position_ids_offset: object = None) -> ProgramStateGroup[Self]:
        """Copies of this state, which go on at the same time. As in SGLang, the offset is unused."""
        if size < 0:
            raise ValueError(f"a state cannot have {size} forks")
        return ProgramStateGroup(self.branch(size), self)

    @contextmanager
    def copy(self, position_ids_offset: object = None) -> Iterator[Self]:
        """One fork, which is joined at the end of the block."""
        forks = self.fork(1)
        yield forks[0]
        forks.join()

    def _role(self, role: str, content: ir.Expr | str | None) -> Any:
        """Append a whole message; or, without content, return a `with` block."""
        if content is None:
            return self._between(ir.RoleBegin(role), ir.RoleEnd(role))
        message = ir.in_role(role, content)
        self.append(message.steps)
        return message

    @contextmanager
    def _between(self, begin: ir.Expr, end: ir.Expr) -> Iterator[None]:
        self.append((begin,))
        yield
        self.append((end,))


S = TypeVar("S", bound=BaseState)


class ProgramStateGroup(Generic[S]):
    """The forks of one state."""

    def __init__(self, states: list[S], parent: S) -> None:
        self.states = states
        self._parent = parent

    def join(self, mode: str = GATHER) -> None:
        """Give the parent a list for each new variable; or, with "concate_and_append", each fork's new text."""
        if mode not in (GATHER, CONCATENATE):
            raise ValueError(f"mode must be {GATHER!r} or {CONCATENATE!r}, not {mode!r}")
        self._parent.merge(self.states, mode)

    def __iadd__(self, other: Any) -> Self:
        """An expression for all forks, a list with one for each, or a function of a fork's index."""
        if callable(other):
            other = [other(index) for index in range(len(self))]
        elif not isinstance(other, list | tuple):
            other = [other] * len(self)
        if len(other) != len(self):
            raise ValueError(f"{len(self)} forks need {len(self)} expressions, not {len(other)}")
        for state, steps in zip(self.states, list(map(ir.steps_of, other)), strict=True):
            state.append(steps)
        return self

    def __getitem__(self, index: Any) -> Any:
        return self.states[index]

    def __setitem__(self, index: int, state: S) -> None:
        """Python ends `forks[i] += x` with this."""
        if state is not self.states[index]:
            raise ValueError("a fork cannot be replaced; append to it with +=")

    def __iter__(self) -> Iterator[S]:
        return iter(self.states)

    def __len__(self) -> int:
        return len(self.states)


@dataclass
class BodyResult:
    """Whether a program's body is still running, and what it returned."""

    is_running: bool = False
    has_returned: bool = False
    value: Any = None


class TextDelta(NamedTuple):
    text: str
    meta_info: dict[str, Any] | None
    is_last: bool


class ProgramState(BaseState):
    def __init__(self, executor: StreamExecutor, outcome: BodyResult | None = None) -> None:
        """Only the caller's state has an `outcome`: its reads must wait for the body, and the body's own must not."""
        self.executor = executor
        self._outcome = outcome or BodyResult(has_returned=True)
        self._changed = executor.run.changed
        self._num_inherited = len(executor.transcript.entries), len(executor.transcript.text)

    def append(self, steps: tuple[ir.Expr, ...]) -> None:
        self.executor.submit(steps)

    def get_var(self, name: str) -> Any:
        """A variable's value. It waits for that variable only."""
        return self._finished(name).value

    def set_var(self, name: str, value: Any) -> None:
        self.executor.slots[name] = VariableSlot(value, is_done=True)
        self._changed.notify()

    def __contains__(self, name: str) -> bool:
        slot = self.executor.slots.get(name)
        return slot is not None and (slot.is_done or self.executor.failure is None)

    def get_meta_info(self, name: str) -> dict[str, Any] | None:
        """The backend's `meta_info` for a gen, and the scores for a select."""
        return self._finished(name).meta_info

    def text(self) -> str:
        """Everything so far, with the chat template's markup."""
        self._settle()
        return self.executor.transcript.text

    def messages(self) -> list[Message]:
        self._settle()
        return self.executor.transcript.messages()

    def sync(self) -> None:
        """Wait until all that is queued has run or been dropped."""
        self._changed.wait(self._is_over)

    def error(self) -> BaseException | None:
        """The failure that stopped the program, if any. Reading a result that it prevented raises it."""
        self.sync()
        return self.executor.failure

    @property
    def ret_value(self) -> Any:
        """What the body returned."""
        self._changed.wait(lambda: not self._outcome.is_running)
        if not self._outcome.has_returned:
            self._settle()
        return self._outcome.value

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The pieces of the whole text, or of one variable, as they come. One piece, unless the program streams."""
        poll, is_last = self._follow(var_name), False
        while not is_last:
            text, _, is_last = self._changed.wait(poll)
            if text:
                yield text
        self._check_whole(var_name)

    async def text_async_iter(self, var_name: str | None = None, return_meta_data: bool = False) -> AsyncIterator[Any]:
        """`text_iter` for an event loop. With a variable, `return_meta_data` makes each piece `(text, meta_info)`."""
        poll, is_last = self._follow(var_name), False
        with_meta = return_meta_data and var_name is not None
        while not is_last:
            text, meta_info, is_last = await self._changed.wait_async(poll)
            if text or (with_meta and meta_info):
                yield (text, meta_info) if with_meta else text
        self._check_whole(var_name)

    def branch(self, size: int) -> list[Self]:
        if self.executor.is_holding:
            raise ValueError("with num_api_spec_tokens, a chat model's reply is one call; fork before its role begins")
        if size > 1:
            self.append((ir.WarmUp(),))
        self._settle()
        return [type(self)(StreamExecutor(self.executor.run, self.executor)) for _ in range(size)]

    def merge(self, children: Sequence[Self], mode: str) -> None:
        for child in children:
            child._settle()
        if mode == CONCATENATE:
            for child in children:
                self.append(child._additions())
            return
        gathered: dict[str, list[Any]] = {}
        for child in children:
            for name in child.executor.slots:
                if name not in self.executor.slots:
                    gathered.setdefault(name, []).append(child[name])
        for name, values in gathered.items():
            self.set_var(name, values)

    def __repr__(self) -> str:
        self.sync()
        return f"ProgramState({self.executor.transcript.text})"

    def _additions(self) -> tuple[ir.Expr, ...]:
        """What this fork appended. Roles and images are kept, unless it ends in another role than it began in."""
        transcript, (num_entries, num_characters) = self.executor.transcript, self._num_inherited
        entries = tuple(transcript.entries[num_entries:])
        edges = [entry for entry in entries if isinstance(entry, ir.RoleBegin | ir.RoleEnd)]
        found = edges[0].role if edges and isinstance(edges[0], ir.RoleEnd) else None
        return entries if not edges or found == transcript.role else (ir.Text(transcript.text[num_characters:]),)

    def _is_over(self) -> bool:
        return not self._outcome.is_running and self.executor.is_idle

    def _settle(self) -> None:
        if (failure := self.error()) is not None:
            raise failure

    def _check_whole(self, name: str | None) -> None:
        """At the end of a stream, raise whatever cut it short."""
        if name is None:
            self._settle()
        else:
            self._finished(name)

    def _finished(self, name: str) -> VariableSlot:
        slots = self.executor.slots
        self._changed.wait(lambda: name in slots or not self._outcome.is_running)
        if slot := slots.get(name):
            self._changed.wait(lambda: slot.is_done or self._is_over())
        return slot if slot and slot.is_done else self._explain_absence(name)

    def _explain_absence(self, name: str) -> NoReturn:
        if self.executor.failure is not None:
            raise self.executor.failure
        if name in self.executor.slots:
            raise RuntimeError(f"with num_api_spec_tokens, {name!r} can be read only after its assistant role ends")
        raise KeyError(name)

    def _follow(self, name: str | None) -> Callable[[], Any]:
        """A function that returns the next `TextDelta`, or None while there is none."""
        executor, num_sent = self.executor, 0
        slot: VariableSlot | None = None

        def poll() -> TextDelta | None:
            nonlocal slot, num_sent
            is_last = self._is_over()  # read before the text, so that no last piece is missed
            if name is None:
                value, meta_info = executor.transcript.text, None
            elif slot := slot or executor.slots.get(name):
                is_last |= slot.is_done
                value, meta_info = slot.value, slot.meta_info
            else:
                return None if self._outcome.is_running else TextDelta("", None, name not in executor.slots)
            if not isinstance(value, str):
                return TextDelta(value, meta_info, True)
            if not is_last and (len(value) == num_sent or not executor.run.stream):
                return None
            text, num_sent = value[num_sent:], len(value)
            return TextDelta(text, meta_info, is_last)

        return poll
