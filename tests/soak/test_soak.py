"""The soak passes, and each of its checks can fail."""

import asyncio
import os
from pathlib import Path

import pytest
import torch
from aiohttp import test_utils, web

from soak.client import Choice, Reply, send
from soak.mix import CHAT, Ask
from soak.rounds import MAX_GROWTH, NUDGE, Settings, Soak, find_growth, soak

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_short_soak_passes():
    assert not soak(Settings(device=DEVICE, round_requests=120, kills=1)).failures


@pytest.mark.slow
def test_each_check_finds_its_fault(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("sabotage")), prepend=os.pathsep)
    report = soak(Settings(device=DEVICE, round_requests=24, pool_tokens=32768, patience=20))
    found = {check: "\n".join(problems) for check, problems in report.failures.items()}
    assert "500" in found["status"] and "ZeroDivisionError" in found["log"]
    assert "no end after 20 s" in found["hang"]
    assert "launch_server" in found["memory"] and ("GPU" if DEVICE == "cuda" else "engine.core") in found["memory"]
    assert "in use while idle" in found["pages"]
    assert ".partial" in found["storage"]
    assert "under load" in found["equality"]
    assert "never happened: evictions" in found["coverage"]


@pytest.mark.parametrize(
    ("device", "margin", "is_equal"), [("cuda", NUDGE, True), ("cuda", 3 * NUDGE, False), ("cpu", 1e-9, False)]
)
def test_only_a_near_tie_on_a_gpu_excuses_another_token(device, margin, is_equal):
    class Toy(Soak):
        async def send(self, ask, **fields):
            biases = ask.body.get("logit_bias", {})
            return Reply(choices={0: Choice("a" if margin + biases.get("0", 0) > biases.get("1", 0) else "b")})

    toy = Toy(Settings(device=device), None, [], print)
    asyncio.run(toy.compare(Ask(CHAT, {}), Reply(choices={0: Choice("b")}), ()))
    assert (toy.counts["near-ties"], "equality" not in toy.report.failures) == (is_equal, is_equal)


def test_a_body_cut_down_to_nothing_is_sent_empty():
    async def refuse(request):
        return web.Response(status=400, text=f"{len(await request.read())} bytes")

    async def exchange():
        app = web.Application()
        app.router.add_post(CHAT, refuse)
        async with test_utils.TestClient(test_utils.TestServer(app)) as session:
            return await send(session, Ask(CHAT, {"stream": False}, "is malformed", raw=b""), "0")

    assert asyncio.run(exchange()).error == "0 bytes"


def test_a_warm_up_or_a_peak_is_no_growth():
    assert find_growth([0, 1e9, 1e9, 1e9, 2e9, 1e9]) == 0
    assert find_growth([MAX_GROWTH * step for step in range(6)]) > MAX_GROWTH
