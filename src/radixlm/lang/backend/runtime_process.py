"""The server process of a `Runtime`. It reads its settings from standard input, and stops when that closes."""

import json
import os
import signal
import sys
import threading

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, StartupError
from radixlm.logs import configure_logging
from radixlm.server.launch import serve


def main() -> None:
    args = ServerArgs(**json.loads(sys.stdin.readline()))
    configure_logging(args.log_level, args.log_format)
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        serve(args)
    except (StartupError, EngineError) as error:
        print(error)  # the parent raises it
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _follow_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
