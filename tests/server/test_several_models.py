"""Several models on one port. The policy runs over engines that are stand-ins, and one slow test runs real ones."""

import asyncio
import json
import random
import time
from types import SimpleNamespace

import httpx
import ollama
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import serve, wait_for
from tiny import make_checkpoint

from radixlm import StartupError
from radixlm.cancellation import CancelScope
from radixlm.cli import main, parse
from radixlm.config.model_list import resolve_models
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.errors import EngineError, MemoryShortage
from radixlm.model_runner.sizing import WorkerSizes, share_memory
from radixlm.server import model_pool
from radixlm.server.app import create_app
from radixlm.server.model_pool import ModelPool
from radixlm.types import EngineInfo


class Machine:
    """It has 10 bytes of memory. A model's path is the number that its weights take, or else it is broken."""

    def __init__(self, monkeypatch, models, **shared):
        self.loaded, self.loads = {}, []
        monkeypatch.setattr(model_pool, "open_transport", lambda *_: SimpleNamespace(close=lambda: None))
        monkeypatch.setattr(model_pool, "pin_revisions", lambda args: args)
        monkeypatch.setattr(model_pool, "Frontend", self._load)
        entries = {name: {"model_path": str(path)} for name, path in models.items()}
        self.pool = ModelPool(*resolve_models({"models": entries, **shared})[0])

    def _load(self, args, transport, limits):
        name, client = args.served_model_name, EngineClient(lambda commands: None)
        self.loads.append(name)
        if not args.model_path.isdecimal():
            raise StartupError("it has no config.json")
        if (missing := int(args.model_path) + sum(self.loaded.values()) - 10) > 0:
            raise MemoryShortage("the weights need more", missing)
        self.loaded[name] = int(args.model_path)
        ready = EngineInfo("llama", [], 9, 8, [], {}, 64, 64, 64, {"weight": self.loaded[name]}, {"device": "cpu"})

        def close():
            client.stop("closed")
            del self.loaded[name]

        return SimpleNamespace(args=args, client=client, ready=ready, tokenizer=None, close=close)

    async def hold(self, name):
        await self.pool.hold(self.pool.find(name), scope := CancelScope())
        return scope

    async def use(self, *names):
        for name in names:
            (await self.hold(name)).close()


def run(test):
    asyncio.run(asyncio.wait_for(test(), 30))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_the_least_recently_used_idle_model_makes_room(monkeypatch):
    machine = Machine(monkeypatch, {"a": 3, "b": 3, "c": 3, "d": 1, "big": 7, "huge": 11}, max_loaded_models=3)

    async def test():
        await machine.hold("a")
        await machine.use("b", "c", "b", "d")
        assert machine.loaded.keys() == {"a", "b", "d"}
        await machine.use("big")
        assert machine.loaded.keys() == {"a", "big"}
        with pytest.raises(EngineError, match="'huge' could not be loaded: the weights need more"):
            await machine.use("huge")
        assert machine.loaded.keys() == {"a", "big"}

    run(test)


def test_a_busy_model_finishes_first_and_later_requests_wait_their_turn(monkeypatch):
    machine = Machine(monkeypatch, {"a": 8, "b": 8})

    async def test():
        first, other = await machine.hold("a"), asyncio.create_task(machine.hold("b"))
        await until(lambda: machine.pool._states[machine.pool.find("a")].unloading)
        later = asyncio.create_task(machine.hold("a"))
        await asyncio.sleep(0.01)
        assert machine.loaded.keys() == {"a"} and not (other.done() or later.done())
        first.close()
        scope = await other
        assert machine.loaded.keys() == {"b"} and not later.done()
        scope.close()
        await later

    run(test)


def test_no_request_loses_its_model_or_waits_for_ever(monkeypatch):
    models = {"a": 6, "b": 5, "c": 2, "d": 1, "broken": "x"}
    machine, rng = Machine(monkeypatch, models, max_loaded_models=2, model_idle_timeout=0.002), random.Random(0)

    async def client():
        for name in rng.choices(list(models), k=12):
            scope = CancelScope()
            if leaves := rng.random() < 0.2:
                asyncio.get_running_loop().call_later(rng.random() / 500, scope.close)
            try:
                await machine.pool.hold(machine.pool.find(name), scope)
            except EngineError:
                assert leaves or name == "broken"
            else:
                await asyncio.sleep(rng.random() / 500)
                assert leaves or (name in machine.loaded and len(machine.loaded) <= 2)
            scope.close()

    async def test():
        await asyncio.gather(*(client() for _ in range(8)))
        await until(lambda: not machine.loaded)

    run(test)
    assert machine.loads.count("broken") == 1


def test_a_model_that_stops_is_loaded_again_unless_it_was_changed(monkeypatch):
    machine = Machine(monkeypatch, {"a": 1, "b": 1}, max_loaded_models=1)
    model = machine.pool.find("a")

    async def crash():
        model.frontend.client.stop("it was killed")
        await until(lambda: not model.frontend)

    async def test():
        await machine.use("a")
        await crash()
        await machine.use("a")
        model.is_pinned = True
        with pytest.raises(EngineError, match="/unload_model"):
            await machine.use("b")
        await crash()
        with pytest.raises(EngineError, match=r"it was killed.*/unload_model"):
            await machine.use("a")
        await machine.pool.unload(model)
        await machine.use("a", "b")

    run(test)
    assert machine.loads == ["a", "a", "a", "b"]


def test_unloading_waits_for_no_request_that_cannot_end(monkeypatch):
    machine = Machine(monkeypatch, {"a": 1})
    model, app = machine.pool.find("a"), create_app(machine.pool.all[0].args, machine.pool)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    async def post(path, **body):
        return (await asyncio.create_task(http.post(f"{path}?model=a", json=body))).raise_for_status()

    async def test():
        scope, unloading = await machine.hold("a"), asyncio.create_task(post("/unload_model"))
        await until(lambda: not machine.pool.is_serving(model))
        await post("/abort_request", rid="long")
        assert (await post("/api/generate", keep_alive=0)).json()["done_reason"] == "unload"
        scope.close()
        await unloading
        assert machine.loads == ["a"]

        scope, client = await machine.hold("a"), model.frontend.client
        client.pause("in_place")
        unloading = asyncio.create_task(post("/unload_model"))
        await until(client.stopped.is_set)
        scope.close()
        await unloading

    run(test)


def test_a_model_is_not_loaded_to_flush_its_cache_or_abort_its_requests(monkeypatch):
    machine = Machine(monkeypatch, {"a": 1})
    app = create_app(machine.pool.all[0].args, machine.pool)

    async def test():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        for path in "/abort_request", "/flush_cache":
            assert (await http.post(f"{path}?model=a", json={"abort_all": True})).status_code == 200
            assert (await http.post(f"{path}?model=b")).status_code == 404
            assert machine.loads == []

    run(test)


def test_a_request_that_is_refused_or_only_looks_loads_nothing(monkeypatch):
    machine = Machine(monkeypatch, {"a": 1, "a:8b": 1}, api_key="user", admin_api_key="admin", enable_metrics=True)
    app = create_app(machine.pool.all[0].args, machine.pool)
    assert [machine.pool.find(name).name for name in ("a:latest", "a:8b")] == ["a", "a:8b"]

    async def test():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        for path, status in {"/health": 200, "/ready": 200, "/metrics": 200, "/model_info": 401}.items():
            assert (await http.get(path, params={"model": "a"})).status_code == status
        http.headers["x-api-key"] = "user"
        for path, body, status in [
            ("/generate", {"text": "Hi"}, 400),
            ("/generate", {"model": 1}, 400),
            ("/generate?model=a:latest", {}, 404),
            ("/v1/embeddings", {"model": "/etc"}, 404),
            ("/v1/messages", {"model": "a:adapter"}, 404),
            ("/pause_generation?model=a", {}, 403),
            ("/unload_model?model=a", {}, 403),
        ]:
            assert (await http.post(path, json=body)).status_code == status, path
        assert [card["id"] for card in (await http.get("/v1/models")).json()["data"]] == ["a", "a:8b"]
        assert (await http.get("/live?model=a:8b")).json()["model"] == "a:8b"

    run(test)
    assert not machine.loads


def test_ollamas_keep_alive_loads_and_unloads(monkeypatch):
    machine = Machine(monkeypatch, {"a": 1, "b": 1})
    transport = httpx.ASGITransport(create_app(machine.pool.all[0].args, machine.pool))
    client = ollama.AsyncClient("http://localhost", transport=transport)

    async def test():
        for name, keep_alive, reason in ("a:latest", "2h", "load"), ("b", 0, "unload"):
            assert (await asyncio.create_task(client.generate(name, keep_alive=keep_alive))).done_reason == reason
        (loaded,) = (await client.ps()).models
        assert (loaded.model, round((loaded.expires_at.timestamp() - time.time()) / 3600)) == ("a", 2)
        await asyncio.create_task(client.chat("a", keep_alive=0))
        await until(lambda: not machine.loaded)
        assert (await client.show("a")).details.family == "llama"
        with pytest.raises(ollama.ResponseError, match=r"'a', 'b'.*404"):
            await client.show("c")

    run(test)
    assert machine.loads == ["a"]


def test_a_share_of_memory_holds_a_whole_context_if_it_can():
    sizes = WorkerSizes(99, 1, 4, 16, [])
    assert [share_memory(free, 4, [(10, None)], sizes) for free in (500, 2000, 8000)] == [500, 1000, 2000]


def test_a_models_flags_go_over_the_shared_ones(tmp_path):
    path = tmp_path / "models.yaml"
    path.write_text("page-size: 2\nmodels:\n  org/a:\n  b:8b: 1.10\n  c: {model: x, page_size: 4, revision: 1.10}")
    models, _ = resolve_models(parse(["serve", "--config", str(path), "--port", "1"])[1])
    found = [(args.served_model_name, args.model_path, args.page_size, args.port, args.revision) for args in models]
    assert found == [("org/a", "org/a", 2, 1, None), ("b:8b", "1.10", 2, 1, None), ("c", "x", 4, 1, "1.10")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: [a, b]", "`NAME: MODEL` lines"),
        ("models:\n  a: x\n  a: y", "'a' a second time on line 3"),
        ("models:\n  a: {api-key: k}", "'a': --api-key is the whole server's"),
        ("models:\n  a: {tp: 0}", "'a': --tp-size must be at least 1"),
        ("model: m\nmodels: {a: x}", "--model-path cannot be given beside"),
        ("model: m\nmodel-idle-timeout: 1", "needs `models`"),
    ],
)
def test_a_faulty_list_is_refused(tmp_path, content, message):
    (tmp_path / "models.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        main(["serve", "--config", str(tmp_path / "models.yaml")])


@pytest.mark.slow
def test_real_models_share_a_port(tiny_llama, tmp_path):
    other = make_checkpoint(tmp_path / "other", "qwen3")
    models = {"chat": str(tiny_llama), "embed": {"model": str(other), "is-embedding": True}, "broken": str(tmp_path)}
    (tmp_path / "models.yaml").write_text(json.dumps({"models": models, "enable-metrics": True}))
    with serve(None, "--config", tmp_path / "models.yaml", has_children=False, wait=False) as server:
        wait_for(lambda: "ready to roll" in server.log())
        client, http, children = server.openai, server.http, psutil.Process(server.process.pid).children
        ask = {"model": "chat", "prompt": "Hi", "max_tokens": 4, "temperature": 0}
        text = client.completions.create(**ask).choices[0].text
        (chat_process,) = children()
        session = http.post("/open_session", json={"model": "chat"}).json()
        with pytest.raises(openai.InternalServerError, match=r"config\.json"):
            client.completions.create(**ask | {"model": "broken"})
        with pytest.raises(openai.NotFoundError, match="'chat', 'embed'"):
            client.completions.create(**ask | {"model": "gpt-4"})

        # A batch loads its model.
        lines = [{"custom_id": name, "body": {"model": name, "input": "Hi"}} for name in ("typo", "embed")]
        file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")
        batch = wait_for(lambda: (now := client.batches.retrieve(batch.id)).status == "completed" and now)
        assert (batch.model, batch.request_counts.completed, batch.request_counts.failed) == ("embed", 1, 1)

        mixed = "\n".join(json.dumps({"custom_id": name, "body": {"model": name}}) for name in ("chat", "embed"))
        file = client.files.create(file=mixed.encode(), purpose="batch")
        with pytest.raises(openai.BadRequestError, match="a batch has one model"):
            client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")

        chat_process.kill()
        wait_for(lambda: "Unloaded chat" in server.log())
        assert len(client.embeddings.create(model="embed", input="Hi").data[0].embedding) == 64
        assert client.completions.create(**ask).choices[0].text == text
        server.generate(model="chat", text="Hi", session_params={"id": session}, sampling_params={"max_new_tokens": 1})
        assert http.post("/update_weight_version?model=chat", json={"new_version": "2"}).status_code == 200
        versions = [http.get(f"/weight_version?model={name}").json()["weight_version"] for name in ("chat", "embed")]
        assert versions == ["2", "default"]

        assert http.post("/unload_model?model=embed").status_code == 200
        assert len(children()) == 1
        families = list(text_string_to_metric_families(http.get("/metrics").text))
        values = {each.name: {x.labels.get("model_name"): x.value for x in each.samples} for each in families}
        assert len(values) == len(families)
        assert values["sglang:num_requests"] == {"chat": 3, "embed": 2, "broken": 0}
        assert values["sglang:num_replicas"] == {"chat": 1, "embed": 0, "broken": 0}
        (last,) = children()
        server.process.terminate()
        assert server.process.wait(20) == 0
        wait_for(lambda: not last.is_running() or last.status() == psutil.STATUS_ZOMBIE, 20)
