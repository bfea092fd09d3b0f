"""A group ends, and leaves nothing behind, whatever rank 0 is doing."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from ranks import other_ranks
from serving import wait_for

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.config.ranks import SHUT_DOWN
from radixlm.distributed import ModelSharding, ProcessGroup
from radixlm.engine.core_thread import CoreThread
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.errors import EngineError
from radixlm.worker.worker import Worker

SETTINGS = {"tp_size": 2, "device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 64}


def is_first():
    return threading.current_thread().name == "radixlm-core"


@pytest.mark.parametrize(
    "place", [(ModelSharding, "add_collectives"), (Worker, "forward")], ids=["starting", "serving"]
)
def test_a_failure_is_reported_while_rank_0_is_stuck(place, tiny_llama, monkeypatch):
    """As it would be in NCCL."""
    released, method, stuck = threading.Event(), getattr(*place), []

    def wait_or_fail(*given):
        if not is_first():
            raise ZeroDivisionError
        stuck.append(threading.current_thread())
        released.wait()
        return method(*given)

    monkeypatch.setattr("radixlm.engine.supervisor.GRACE", 0.1)
    monkeypatch.setattr(*place, wait_or_fail)

    def generate(settings):
        with Engine(model_path=tiny_llama, **settings) as engine:
            engine.generate("Hello")

    with other_ranks(tiny_llama, **SETTINGS) as settings, ThreadPoolExecutor() as threads:
        try:
            with pytest.raises(EngineError, match="rank 1 failed: ZeroDivisionError"):
                threads.submit(generate, settings).result(50)
        finally:
            released.set()
    for thread in stuck:
        thread.join()


def test_the_connections_are_closed_only_after_the_graphs_are_freed(tiny_llama, monkeypatch):
    """NCCL would wait for them for ever."""
    runners, left, create = weakref.WeakSet(), [], Worker.__init__

    def note(runner, *rest):
        create(runner, *rest)
        runners.update([runner] * is_first())

    monkeypatch.setattr(Worker, "__init__", note)
    monkeypatch.setattr(ProcessGroup, "disconnect", lambda _: left.append(len(runners)))
    with other_ranks(tiny_llama, **SETTINGS) as settings, Engine(model_path=tiny_llama, **settings):
        assert runners
    assert left == [0]


def test_the_ranks_end_if_the_start_was_interrupted(tiny_llama):
    reasons = []
    with other_ranks(tiny_llama, reasons, **SETTINGS) as settings:
        transport = CoreThread(ServerArgs(model_path=tiny_llama, **settings))
        transport.close()  # what Ctrl-C does; the loading goes on
        transport.start(None, EngineClient(transport.send))
        wait_for(partial(len, reasons), 50)
        transport.close()
    assert reasons == [SHUT_DOWN]
