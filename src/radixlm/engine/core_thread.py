"""Runs the engine core on a background thread of the caller's process."""

from __future__ import annotations

import gc
import logging
import sys
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from radixlm.config import ServerArgs
from radixlm.engine.channel import restore_files
from radixlm.engine.frontend.engine_client import Sink
from radixlm.engine.preload import importing, opening_gpu
from radixlm.engine.supervisor import Supervisor
from radixlm.errors import EngineError
from radixlm.text.detokenizer import Detokenizer
from radixlm.types import Command, EngineInfo, Shutdown

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from radixlm.engine.core.core import EngineCore

logger = logging.getLogger(__name__)

EXIT_TIMEOUT = 60.0  # seconds to wait for the step in flight; a thread cannot be killed


class CoreThread:
    def __init__(self, args: ServerArgs) -> None:
        self._args = args
        self._core: EngineCore | None = None
        self._thread: threading.Thread | None = None
        self._closed = False
        self._early = ExitStack()
        self._early.enter_context(opening_gpu(args))  # while the caller loads the tokenizer

    def start(self, tokenizer: Tokenizer | None, router: Sink) -> EngineInfo:
        ready: Future[EngineInfo] = Future()
        detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        self._thread = threading.Thread(
            target=self._main, args=(detokenizer, router, ready), name="radixlm-core", daemon=True
        )
        self._thread.start()
        try:
            return ready.result()
        except KeyboardInterrupt:
            self._stop()  # loading cannot be interrupted, but nothing need outlast it
            raise

    def send(self, commands: list[Command]) -> None:
        if (core := self._core) is not None:
            core.send(restore_files(commands))

    def close(self) -> None:
        self._stop()
        self._early.close()
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join(EXIT_TIMEOUT)

    def _stop(self) -> None:
        self._closed = True
        self.send([Shutdown()])

    def _main(self, detokenizer: Detokenizer | None, router: Sink, ready: Future[EngineInfo]) -> None:
        def give_up(reason: str) -> None:
            self._thread = None  # nobody is to wait for it
            with suppress(InvalidStateError):
                ready.set_exception(EngineError(reason, 503))
            router.stop(reason)

        supervisor = Supervisor(give_up)
        try:
            with self._early.pop_all():
                with importing():
                    from radixlm.engine.core.startup import build_core
                self._core = build_core(self._args, detokenizer, supervisor)
            ready.set_result(self._core.ready)
            if self._closed:  # while it loaded. Running it is what ends its ranks and closes its ports
                self._core.send([Shutdown()])
            self._core.run(router.dispatch)
        except BaseException as error:
            if ready.done() and isinstance(error, EngineError):
                logger.error("The engine stopped: %s", error)
                router.stop(str(error))
            elif ready.done():
                logger.exception("The engine failed")
                router.stop(f"the engine failed: {error}")
            else:
                ready.set_exception(error)
        self._core = None
        gc.collect()
        supervisor.close()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()  # does nothing where CUDA was never used
