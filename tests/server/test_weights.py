"""Adapters and updates over HTTP."""

import base64
import json
from pathlib import Path

import pytest
import torch
from adapting import assert_matches, make_adapter
from safetensors.torch import load_file, save
from serving import serve
from tiny import load_oracle

from radixlm.utils import serialize_tensors

pytestmark = pytest.mark.slow
PROMPT = [5, 6, 7, 8]
NAME = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return str(folder), make_adapter(tiny_llama, folder)


@pytest.fixture(scope="module")
def server(tiny_llama, adapter):
    flags = ["--served-model-name", "tiny", "--dtype", "float32", "--max-total-tokens", 1024, "--enable-memory-saver"]
    with serve(tiny_llama, *flags, "--lora-paths", f"a={adapter[0]}") as server:
        yield server


def ask(server, **fields):
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    return server.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **fields)


def test_every_protocol_can_name_an_adapter(server, adapter):
    assert_matches(ask(server, lora_path="a"), PROMPT, adapter[1])
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    routes = {
        "/v1/completions": ({"prompt": PROMPT, "max_tokens": 8}, lambda reply: reply["choices"]),
        "/v1/chat/completions": (chat, lambda reply: reply["choices"]),
        "/v1/messages": (chat, lambda reply: reply["content"]),
        "/v1/responses": ({"input": "Hi", "max_output_tokens": 8}, lambda reply: reply["output"][0]["content"]),
        "/v1/score": ({"items": ["Hi"], "label_token_ids": [1]}, lambda reply: reply["scores"]),
    }
    for path, (body, read) in routes.items():
        choices = [{"model": "tiny"}, {"model": "tiny:a"}, {"model": "any:a"}, {"model": "a"}, {"lora_path": "a"}]
        greedy = body if path == "/v1/score" else body | {"temperature": 0}
        base, *adapted = (read(server.http.post(path, json=greedy | choice).json()) for choice in choices)
        assert adapted == adapted[:1] * 4 and base != adapted[0]
        refusal = server.http.post(path, json=body | {"model": "tiny:b"})
        assert refusal.status_code == 400 and "no adapter is called 'b'" in refusal.text


def test_load_and_unload(server, adapter):
    reply = server.http.post("/load_lora_adapter", json={"lora_name": "b", "lora_path": adapter[0]}).json()
    assert reply == {"success": True, "error_message": "", "loaded_adapters": dict.fromkeys("ab", adapter[0])}
    assert [card.id for card in server.openai.models.list()] == ["tiny", "a", "b"]
    assert_matches(ask(server, lora_path="b"), PROMPT, adapter[1])
    statuses = [server.http.post("/unload_lora_adapter", json={"lora_name": "b"}).status_code for _ in range(2)]
    assert statuses == [200, 400]
    for path in "/no/such/folder", "/\0", "/" + "x" * 300, "", 5:
        assert server.http.post("/load_lora_adapter", json={"lora_name": "c", "lora_path": path}).status_code == 400


def test_an_adapter_from_tensors(server, adapter):
    route, folder = "/load_lora_adapter_from_tensors", Path(adapter[0])
    tensors, config = load_file(folder / "adapter_model.safetensors"), (folder / "adapter_config.json").read_text()
    body = {"lora_name": "t", "config_dict": json.loads(config)}
    pickled = server.http.post(route, json=body | {"serialized_named_tensors": ["gARdlC4="]})
    assert pickled.status_code == 400 and "radixlm.utils.serialize_tensors" in pickled.json()["error_message"]

    first = server.http.post(route, json=body | {"serialized_named_tensors": [serialize_tensors(tensors, True)] * 2})
    query, headers = {"lora_name": "t", "config_dict": config}, {"Content-Type": "application/octet-stream"}
    second = server.http.post(route, content=serialize_tensors(tensors), params=query, headers=headers)
    assert_matches(ask(server, lora_path="t"), PROMPT, adapter[1])
    kept = [Path(reply.json()["loaded_adapters"]["t"]) for reply in (first, second)]
    assert [path.exists() for path in kept] == [False, True]
    assert server.http.post("/unload_lora_adapter", json={"lora_name": "t"}).is_success and not kept[1].exists()


def test_updates(server, tiny_llama):
    def post(path, **body):
        return server.http.post(path, json=body)

    def upload(content, **query):
        headers = {"Content-Type": "application/octet-stream"}
        return server.http.post("/update_weights_from_tensor", content=content, params=query, headers=headers)

    oracle, ones = load_oracle(tiny_llama), torch.ones(32, 64)
    for content in b"\x80\x04]\x94.", save({NAME: ones})[:-1], b"":  # the first is a pickled list
        encoded = [base64.b64encode(content).decode()]
        for reply in upload(content), post("/update_weights_from_tensor", serialized_named_tensors=encoded):
            assert reply.status_code == 400 and "radixlm.utils.serialize_tensors" in reply.json()["message"]
    assert post("/update_weights_from_tensor", serialized_named_tensors=["é"]).status_code == 400
    shared = {"name": NAME, "dtype": "float32", "shape": [32, 64], "handle": "ab" * 64, "offset": 0}
    for change in {}, {"offset": -4}, {"handle": "ab"}:
        refusal = post("/update_weights_from_tensor", cuda_tensors=[{"gpu": "none", "tensors": [shared | change]}])
        assert refusal.status_code == 400 and "cuda_tensors" in refusal.text
    assert "either" in post("/update_weights_from_tensor").text
    assert_matches(ask(server), PROMPT, oracle)

    encoded = [base64.b64encode(save({NAME: ones})).decode()]
    assert post("/update_weights_from_tensor", serialized_named_tensors=encoded).json()["success"]
    assert post("/get_weights_by_name", name=NAME, truncate_size=2).json() == ones[:2].tolist()
    assert upload(save({NAME: ones / 16}), weight_version="2").json()["success"]
    oracle.state_dict()[NAME].copy_(ones / 16)
    assert_matches(ask(server), PROMPT, oracle)
    assert server.openai.completions.create(model="tiny", prompt="a").metadata == {"weight_version": "2"}

    assert [post(f"/{verb}_memory_occupation").json() for verb in ("release", "resume")] == [None, None]
    reply = post("/update_weights_from_disk", model_path=str(tiny_llama)).json()
    assert (reply["success"], reply["num_paused_requests"]) == (True, 0)
    assert post("/update_weight_version", new_version="3").json()["success"]
    assert server.http.get("/get_weight_version").json() == {"weight_version": "3"}
    assert_matches(ask(server), PROMPT, load_oracle(tiny_llama))
    for reply in post("/get_weights_by_name", name="x"), post("/destroy_weights_update_group"):
        assert reply.status_code == 400
    assert server.http.get("/get_weights_by_name", params={"name": "model.norm.weight"}).status_code == 200
