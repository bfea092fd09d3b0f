"""A group whose ranks are threads of this process. Each counts as a machine, and they meet over gloo as usual."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from radixlm.config import ServerArgs
from radixlm.engine.ranks.worker_loop import run_rank
from radixlm.errors import EngineError, StartupError


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


@contextmanager
def other_ranks(folder, reasons=None, **settings):
    """Yields the settings for rank 0. `reasons` collects why the others ended."""
    count = settings.get("tp_size", 1) * settings.get("pp_size", 1)
    settings |= {"nnodes": count, "dist_init_addr": free_address(), "dist_timeout": 60, "rank_timeout": 60}
    args, reasons = ServerArgs(model_path=str(folder), **settings), [] if reasons is None else reasons

    def run(rank):
        with suppress(EngineError, StartupError, ZeroDivisionError):
            run_rank(replace(args, node_rank=rank), rank, reasons.append)

    threads = [threading.Thread(target=run, args=(r,), name=f"rank-{r}", daemon=True) for r in range(1, count)]
    for thread in threads:
        thread.start()
    yield settings
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def assert_alike(replies, expected, tolerance=1e-3):
    """Of two lists of `harness.Reply`. Returns the largest difference of a logprob."""
    ours, theirs = (
        [entry.value for reply in some for entry in reply.prompt_logprobs + reply.logprobs]
        for some in (replies, expected)
    )
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert ours and ours == pytest.approx(theirs, abs=tolerance)
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
