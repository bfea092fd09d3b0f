"""The child process of `CoreProcess`. It lives only as long as the socket whose descriptor is its argument."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from radixlm.config.ranks import SHUT_DOWN
from radixlm.engine.channel import BEATS, Channel, Failed, Setup, ToCore, restore_files
from radixlm.engine.preload import import_config_validators, opening_gpu
from radixlm.engine.supervisor import Supervisor
from radixlm.errors import EngineError, MemoryShortage, StartupError
from radixlm.logs import configure_logging, download_progress, logger
from radixlm.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from radixlm.engine.core.core import EngineCore


def main(descriptor: int) -> NoReturn:
    # A supervisor may signal every process of the service. The server then drains its requests and ends this one.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor), ToCore)
    setup: Future[Setup] = Future()
    started: Future[EngineCore] = Future()
    threading.Thread(target=_listen, args=(channel, setup, started), name="radixlm-reader", daemon=True).start()
    try:
        core = _load(channel, setup)
        started.set_result(core)
        channel.send(core.ready)
        if (args := setup.result().args).num_ranks > 1:
            threading.Thread(target=_beat, args=(channel, args.rank_timeout), name="radixlm-beat", daemon=True).start()
        core.run(channel.send)
    except MemoryShortage as error:
        _leave(channel, str(error), error.num_bytes)
    except (StartupError, EngineError) as error:
        _leave(channel, str(error))
    except Exception as error:
        logger.exception("The engine failed")
        _leave(channel, f"the engine failed: {error}")
    _leave(channel, SHUT_DOWN)


def _leave(channel: Channel, reason: str, num_missing_bytes: int = 0) -> NoReturn:
    channel.send(Failed(reason, num_missing_bytes))
    logging.shutdown()
    os._exit(1)  # the reader is still blocked, and the device may be in no state to be torn down


def _load(channel: Channel, pending: Future[Setup]) -> EngineCore:
    gc.disable()  # what start-up allocates stays, so searching it for garbage is wasted, now and later
    from tokenizers import Tokenizer

    from radixlm.engine.core.startup import build_core

    setup = pending.result()
    configure_logging(setup.args.log_level, setup.args.log_format)
    detokenizer = None if setup.tokenizer is None else Detokenizer(Tokenizer.from_str(setup.tokenizer))
    with download_progress(), opening_gpu(setup.args):
        import_config_validators()
        gc.freeze()
        gc.enable()
        core = build_core(setup.args, detokenizer, Supervisor(partial(_leave, channel)))
    gc.collect()
    gc.freeze()
    return core


def _beat(channel: Channel, timeout: float) -> NoReturn:
    """Show that this process has not frozen. The other ranks would notice, but cannot tell the server."""
    while True:
        time.sleep(timeout / BEATS)
        channel.send([])


def _listen(channel: Channel, setup: Future[Setup], started: Future[EngineCore]) -> NoReturn:
    """Pass commands on, and end the process when the server has gone, whatever the main thread is doing."""
    try:
        while (message := channel.receive()) is not None:
            if isinstance(message, Setup):
                setup.set_result(message)
            else:
                started.result().send(restore_files(message))
    except Exception:
        logger.exception("The engine could not read a command")
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
