from array import array

import pytest

from radixlm import EngineError
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.types import Abort, Finish, Output, Request

DONE = Finish("length")


def submit(router, name, *rids):
    return router.submit(name, [Request(rid, array("i", [1]), stream_interval=1) for rid in rids])


def test_outputs_that_queued_up_merge_after_the_first():
    router = EngineClient(lambda commands: None)
    job = submit(router, "a", "a")
    router.dispatch([Output("a", [1], "x"), Output("a", [2], "y"), Output("a", [3], "z", finish=DONE)])
    assert job.take() == [(0, Output("a", [1], "x")), (0, Output("a", [2, 3], "yz", finish=DONE))]
    assert job.take() == []
    assert router.is_idle


def test_closing_a_job_spares_a_later_request_with_the_same_id():
    sent = []
    router = EngineClient(sent.append)
    job = submit(router, "batch", "a", "b")
    router.dispatch([Output("a", [], "", finish=DONE)])
    submit(router, "a", "a")
    job.close()
    assert sent[-1] == [Abort("b")]


def test_a_failure_comes_after_the_outputs_before_it():
    router = EngineClient(lambda commands: None)
    job = submit(router, "a", "a")
    router.dispatch([Output("a", [1], "x"), Output("a", [], "", finish=Finish("abort", None, "broken", 500))])
    assert job.take() == [(0, Output("a", [1], "x"))]
    with pytest.raises(EngineError, match="broken"):
        job.take()
