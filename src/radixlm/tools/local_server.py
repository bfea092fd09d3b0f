"""Starts a server for a command that was given a model instead of a URL, and stops it afterwards."""

from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from radixlm.config import ServerArgs
from radixlm.config.options import flag
from radixlm.errors import StartupError
from radixlm.tools.client import Client
from radixlm.tools.flags import read_launch_options, resolve_args


@contextmanager
def connect(options: Namespace, url: str | None, used: Collection[str] = ()) -> Iterator[Client]:
    """A client of the server at `url`, or else of one that is started from the launch flags.

    Launch flags cannot change a running server, so with a `url` they are refused, except those that the command has
    `used`.
    """
    if url is None:
        with launched(resolve_args(options, log_level="warning")) as client:
            yield client
        return
    given = read_launch_options(options)
    if idle := given.keys() - {"api_key", *used}:
        raise StartupError(f"remove {flag(min(idle))}: it is for starting a server, and that one is running already")
    with Client(url, given.get("api_key")) as client:
        yield client


@contextmanager
def launched(args: ServerArgs) -> Iterator[Client]:
    from radixlm.lang.backend.runtime import Runtime

    with Runtime(**asdict(args)) as runtime, Client(runtime.url, args.admin_api_key or args.api_key) as client:
        yield client
