from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from serving import wait_for

ENDLESS = {"temperature": 0, "max_new_tokens": None, "ignore_eos": True}
SHORT = {**ENDLESS, "max_new_tokens": 4}


@contextmanager
def paused(server, **body):
    try:
        assert server.http.post("/pause_generation", json=body or None).json()["status"] == "ok"
        yield
    finally:
        assert server.http.post("/continue_generation").json()["status"] == "ok"


def load(server):
    (load,) = server.http.get("/v1/loads").json()["loads"]
    return load


def test_a_pause_aborts_what_runs_and_holds_what_comes(server):
    with ThreadPoolExecutor() as pool, server.stream(text="Hi", sampling_params=ENDLESS) as events:
        with paused(server):
            assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
            held = pool.submit(server.generate, input_ids=[1, 2, 3], sampling_params=SHORT)
            wait_for(lambda: load(server)["num_waiting_reqs"] == 1)
            assert (server.health(), server.http.get("/ready").status_code) == (200, 503)
            assert (load(server)["num_running_reqs"], load(server)["num_total_tokens"], held.done()) == (0, 3, False)
        assert len(held.result()["output_ids"]) == 4
    assert (server.http.get("/ready").status_code, load(server)["num_total_tokens"]) == (200, 0)


@pytest.mark.parametrize(("mode", "num_running", "flush_status"), [("retract", 0, 200), ("in_place", 1, 400)])
def test_a_paused_request_goes_on_where_it_was(server, mode, num_running, flush_status):
    with server.stream(text="Hi", sampling_params=ENDLESS) as events:
        with paused(server, mode=mode):
            state = load(server)
            assert (state["num_running_reqs"], state["num_waiting_reqs"]) == (num_running, 1 - num_running)
            assert server.http.post("/flush_cache").status_code == flush_status
        count = state["num_total_tokens"] + 8
        tokens = next(event["output_ids"][:count] for event in events if len(event["output_ids"]) >= count)
    assert tokens == server.generate(text="Hi", sampling_params={**ENDLESS, "max_new_tokens": count})["output_ids"]
    wait_for(lambda: server.num_requests() == 0, seconds=20)


def test_an_unknown_mode_pauses_nothing(server):
    assert server.http.post("/pause_generation", json={"mode": "later"}).json()["param"] == "mode"
    assert server.http.get("/ready").status_code == 200
