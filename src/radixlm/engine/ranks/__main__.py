"""The process of a rank other than 0. Its arguments are its rank, and the descriptor of its socket."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from radixlm.engine.channel import Channel, Failed, Setup
from radixlm.engine.preload import import_config_validators, importing
from radixlm.logs import configure_logging

LINGER = 1.0  # seconds in which the other ranks hear why this one ends


def main(descriptor: int, rank: int) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the server first drains its requests
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor), Setup)
    if (setup := channel.receive()) is None:
        os._exit(0)
    threading.Thread(target=_exit_with_parent, args=(channel,), name="radixlm-reader", daemon=True).start()
    level = setup.args.log_level
    configure_logging(level if level in ("debug", "critical") else "error", setup.args.log_format)

    def leave(reason: str) -> NoReturn:
        time.sleep(LINGER)
        channel.send(Failed(reason))
        os._exit(0)  # whatever the main thread is doing

    with importing():
        from radixlm.engine.ranks.worker_loop import run_rank

        import_config_validators()
    with suppress(Exception):  # the group has the reason, and `leave` passes it on
        run_rank(setup.args, rank, lambda reason: threading.Thread(target=leave, args=(reason,)).start())
    time.sleep(2 * LINGER)
    os._exit(1)


def _exit_with_parent(channel: Channel) -> NoReturn:
    channel.receive()
    os._exit(0)


if __name__ == "__main__":
    main(rank=int(sys.argv[1]), descriptor=int(sys.argv[2]))
