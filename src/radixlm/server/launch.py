"""`radixlm serve`: binds the port, starts the scheduler's process, and imports the HTTP stack while that loads."""

import os
import resource
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress

from radixlm.config import ServerArgs
from radixlm.config.ranks import follow_torchrun
from radixlm.engine.core_process import CoreProcess
from radixlm.engine.replicas import has_single_core, open_transport
from radixlm.engine.supervisor import host_ranks
from radixlm.errors import StartupError
from radixlm.hub import pin_revisions
from radixlm.server.tls import check_tls

BACKLOG = 4096
MAX_OPEN_FILES = 65536


def serve(args: ServerArgs) -> None:
    """Serve until a signal arrives. Raises if the engine cannot start, or stops."""
    args = follow_torchrun(args)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if args.node_rank:
        host_ranks(pin_revisions(args))
        return
    tls = check_tls(args)
    with _listen(args.host, args.port) as listener, ExitStack() as stack:
        # A single core starts to import PyTorch before the hub is asked anything.
        core = stack.enter_context(closing(CoreProcess(args))) if has_single_core(args) else None
        args = pin_revisions(args)
        transport = core.configure(args) if core else stack.enter_context(closing(open_transport(args, CoreProcess)))
        allow_many_connections()
        if not args.trust_remote_code:
            hide_torch()
        from radixlm.server.served_models import ServedModels
        from radixlm.server.service import Service

        Service(ServedModels(args), transport, tls).run_on(listener)


def serve_several(models: list[ServerArgs]) -> None:
    """Serve until a signal arrives, and load each model on demand. All have the same settings for the server."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    tls = check_tls(models[0])
    with _listen(models[0].host, models[0].port) as listener:
        allow_many_connections()
        if not any(args.trust_remote_code for args in models):
            hide_torch()
        from radixlm.server.model_pool import ModelPool
        from radixlm.server.service import Service

        Service(ModelPool(*models), None, tls).run_on(listener)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise StartupError(f"cannot listen on {host} port {port} ({cause}); choose another --port or --host") from error


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def hide_torch() -> None:
    """Make transformers work as it does without PyTorch: this process needs only its tokenizers.

    That saves seconds and hundreds of megabytes. None in `sys.modules` is Python's way to mark a module as absent.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
