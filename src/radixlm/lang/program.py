"""`SglFunction`, which `@function` returns. It runs a program once or as a batch, and traces or compiles it."""

from __future__ import annotations

import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import update_wrapper
from typing import Any

from radixlm.global_config import global_config
from radixlm.lang.backend.base_backend import BaseBackend
from radixlm.lang.backend.resolve import find_backend
from radixlm.lang.compiler import Replay, describe
from radixlm.lang.executor import RunContext, StreamExecutor, is_failure
from radixlm.lang.interpreter import BodyResult, ProgramState
from radixlm.lang.ir import RUN_SETTINGS, GenParams
from radixlm.lang.thread_pool import CallPool, Signal, shared_pool
from radixlm.lang.tracer import Argument, ProgramStart, TracedState, constant_prefix, current_trace, trace

Body = Callable[..., Any]
Call = Callable[[Any], Any]  # a body with its arguments

MIN_PREFIX_LENGTH = 64  # characters; a prefix must be longer to be worth a request
BACKLOG = 8  # programs of a lazy batch that may be ahead of its reader, for each thread


class SglFunction:
    def __init__(
        self, func: Body, num_api_spec_tokens: int | None = None, bound: Mapping[str, Any] | None = None
    ) -> None:
        update_wrapper(self, func)
        self.func = func
        self.num_api_spec_tokens = num_api_spec_tokens
        self._bound = dict(bound or {})
        self._signature = inspect.signature(func)
        if next(iter(self._signature.parameters), None) != "s":
            raise ValueError("a program's first parameter must be named s: it is the state")
        if inspect.iscoroutinefunction(func) or inspect.isgeneratorfunction(func):
            raise TypeError("a program's body must be a plain function, with no async or yield")

    def bind(self, **arguments: Any) -> SglFunction:
        """This program with some arguments fixed. They override the arguments of a call."""
        self._signature.bind_partial(None, **arguments)
        return SglFunction(self.func, self.num_api_spec_tokens, self._bound | arguments)

    def run(self, *args: Any, stream: bool = False, backend: Any = None, use_thread: bool = True, **kwargs: Any) -> Any:
        """Run the body and return its state, whose model calls may still be under way.

        Keywords such as `temperature` and `max_new_tokens` are the defaults of every gen; the rest go to the body.
        """
        settings = {name: kwargs.pop(name) for name in RUN_SETTINGS.intersection(kwargs)}
        call = self._call(args, kwargs)
        if outer := current_trace.get():
            return outer.enter(call, ProgramStart(settings, backend, self.num_api_spec_tokens))
        if stream and self.num_api_spec_tokens:
            raise ValueError("a program with num_api_spec_tokens cannot stream; drop one of them")
        workers = shared_pool if use_thread else None
        defaults = GenParams().override(settings)
        return _start(call, RunContext(find_backend(backend), defaults, workers, stream, self.num_api_spec_tokens))

    __call__ = run

    def run_batch(
        self,
        batch_kwargs: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        backend: Any = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        generator_style: bool = False,
        **settings: Any,
    ) -> Any:
        """Run the program for each item, a dict or a list of arguments. Returns the finished states, in order."""
        if unknown := settings.keys() - RUN_SETTINGS:
            raise TypeError(f"run_batch() has no argument {min(unknown)!r}; a program's own go in each item")
        if current_trace.get():
            raise TypeError("a batch cannot be traced; call the program once for each item")
        calls = [self._call_of(item) for item in batch_kwargs]
        if not calls:
            return []
        num_threads = min(_count_threads(num_threads), len(calls))
        workers = shared_pool if num_threads <= shared_pool.limit else CallPool(num_threads)
        defaults = GenParams().override(settings)
        run = RunContext(find_backend(backend), defaults, workers, False, self.num_api_spec_tokens)
        if len(calls) > 1 and global_config.enable_precache_with_tracing:
            with suppress(Exception):  # if the backend is at fault, each program will say so
                self.cache(run.backend)
        window = BACKLOG * num_threads if generator_style else len(calls)
        states = _run_all(calls, run, num_threads, window, progress_bar)
        return states if generator_style else list(states)

    def trace(self, backend: Any = None, **arguments: Any) -> TracedState:
        """Record the program's steps without calling a model. Arguments that are not given are placeholders."""
        call = self._call((), self._placeholders() | arguments)
        return trace(call, ProgramStart({}, backend, self.num_api_spec_tokens))

    def cache(self, backend: Any = None) -> None:
        """Have the backend compute the constant text that the program begins with."""
        found: BaseBackend = find_backend(backend)
        if found.has_cache:
            prefix = constant_prefix(self._call((), self._placeholders()), found.chat_template)
            if len(prefix.prompt(is_free=True)) > MIN_PREFIX_LENGTH:
                found.warm_up(prefix)

    def compile(self, backend: Any = None) -> CompiledFunction:
        """Trace the body once, into a graph of steps that later runs follow in its place."""
        return CompiledFunction(self, backend)

    def _placeholders(self) -> dict[str, Any]:
        _, *parameters = self._signature.parameters.values()
        named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        return {each.name: Argument(each.name) for each in named}

    def _call_of(self, item: object) -> Call:
        if isinstance(item, Mapping):
            return self._call((), item)
        if isinstance(item, list | tuple):
            return self._call(item, {})
        raise TypeError(f"an item of a batch is a dict or a list of arguments, not `{type(item).__name__}`")

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Check the arguments now, before any work begins."""
        given = self._arguments(args, kwargs)
        return lambda state: self.func(state, *given.args[1:], **given.kwargs)

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        named = self._bound.keys() & self._signature.parameters.keys()
        keywords = {name: value for name, value in {**kwargs, **self._bound}.items() if name not in named}
        given = self._signature.bind_partial(None, *args, **keywords)
        given.arguments.update({name: self._bound[name] for name in named})
        return self._signature.bind(*given.args, **given.kwargs)


class CompiledFunction(SglFunction):
    """Each step starts as soon as those that it depends on have run, whatever the order of the body's lines."""

    def __init__(self, source: SglFunction, backend: Any) -> None:
        super().__init__(source.func, source.num_api_spec_tokens, source._bound)
        self._source = source
        self._backend = backend
        self._traced = source.trace()

    def print_graph(self) -> None:
        print(describe(self._traced.flatten_nodes()))

    def run(self, *args: Any, backend: Any = None, **kwargs: Any) -> Any:
        if current_trace.get():
            return self._source.run(*args, backend=backend or self._backend, **kwargs)
        return super().run(*args, backend=backend or self._backend, **kwargs)

    __call__ = run

    def run_batch(self, batch_kwargs: Iterable[Any], *, backend: Any = None, **options: Any) -> Any:
        return super().run_batch(batch_kwargs, backend=backend or self._backend, **options)

    def trace(self, backend: Any = None, **arguments: Any) -> TracedState:
        return self._source.trace(backend=backend, **arguments)

    def cache(self, backend: Any = None) -> None:
        self._source.cache(backend or self._backend)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        given = self._arguments(args, kwargs)
        given.apply_defaults()
        return lambda state: Replay(self._traced, given.arguments, state).run()


def _start(call: Call, run: RunContext) -> ProgramState:
    """Run a program's body on this thread, or on a new one if it streams."""
    executor, outcome = StreamExecutor(run), BodyResult(is_running=True)
    state = ProgramState(executor, outcome)

    def perform() -> None:
        own = ProgramState(executor)
        try:
            outcome.value, outcome.has_returned = call(own), True
        except BaseException as error:
            executor.fail(error)
            if not run.stream and not is_failure(error):
                raise
        finally:
            outcome.is_running = False
            run.changed.notify()
        if global_config.verbosity >= 2 and own.error() is None:
            print(own.text())

    if run.stream:
        threading.Thread(target=perform, name="radixlm-program", daemon=True).start()
    else:
        perform()
    return state


def _run_all(
    calls: list[Call], run: RunContext, num_threads: int, window: int, progress_bar: bool
) -> Iterator[ProgramState]:
    def finish(call: Call) -> ProgramState:
        state = _start(call, replace(run, changed=Signal()))
        state.sync()  # so that a thread has one program in flight
        if bar is not None:
            with counting:
                bar.update()
        return state

    with ExitStack() as stack:
        bar, counting = None, threading.Lock()
        if progress_bar:
            from tqdm import tqdm

            bar = stack.enter_context(tqdm(total=len(calls), unit="program"))
        threads = ThreadPoolExecutor(num_threads, thread_name_prefix="radixlm-program")
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        started: deque[Future[ProgramState]] = deque()
        for call in calls:
            if len(started) == window:
                yield started.popleft().result()
            started.append(threads.submit(finish, call))
        while started:
            yield started.popleft().result()


def _count_threads(num_threads: int | str) -> int:
    if num_threads == "auto":
        return min(max(96, 16 * (os.cpu_count() or 1)), shared_pool.limit)
    if not isinstance(num_threads, int) or num_threads < 1:
        raise ValueError(f'num_threads must be "auto" or a whole number above 0, not {num_threads!r}')
    return num_threads
