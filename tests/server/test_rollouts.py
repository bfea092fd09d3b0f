"""Trainers over HTTP: slime's calls to an external server, as its source makes them, and the OpenAI routes' fields."""

import base64
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from safetensors.torch import load_file
from serving import serve, wait_for
from tiny import make_checkpoint
from transformers import AutoTokenizer
from weight_group import trainer_group

pytestmark = pytest.mark.slow
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 32768}
    return make_checkpoint(tmp_path_factory.mktemp("moe"), "mixtral", **shape)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--dtype", "float32", "--max-total-tokens", 32768, "--enable-return-routed-experts") as server:
        yield server


def post(server, route, /, **body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json() if reply.content else None


def roll_out(server, prompt, **overrides):
    """slime's `generate`, with what its `Sample` requires of the reply. Returns the `meta_info`."""
    params = {"temperature": 1.0, "top_p": 0.9, "top_k": -1, "max_new_tokens": 6, "stop": None, "stop_token_ids": None}
    params |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
    params |= {"custom_params": {"return_top_p_token_ids": True}, "sampling_seed": 1} | overrides
    fields = {"sampling_params": params, "return_logprob": True, "return_routed_experts": True, "input_ids": prompt}
    info = post(server, "/generate", **fields)["meta_info"]
    tokens = [entry[1] for entry in info["output_token_logprobs"]]
    keys = "routed_experts", "top_p_token_ids", "top_p_token_offsets"
    experts, kept, offsets = (np.frombuffer(base64.b64decode(info[key]), "<i4") for key in keys)
    assert experts.reshape(len(prompt + tokens) - 1, 2, 2).max() < 4
    assert (len(offsets), offsets[-1]) == (len(tokens) + 1, len(kept))
    assert all(token in kept[offsets[i] : offsets[i + 1]] for i, token in enumerate(tokens))
    return info


def test_slimes_calls(server, folder):
    expected = {"enable_memory_saver": False, "host": "127.0.0.1", "port": server.port, "nnodes": 1, "node_rank": 0}
    expected |= dict.fromkeys(("gpu_id_step", "tp_size", "dp_size", "pp_size", "ep_size"), 1)
    expected |= {"base_gpu_id": 0, "enable_return_routed_experts": True}
    assert server.http.get("/health_generate").is_success
    assert expected.items() <= server.http.get("/get_server_info").json().items()
    first = roll_out(server, [5, 6, 7])

    with ThreadPoolExecutor() as threads:  # a partial rollout is aborted
        partial_rollout = threads.submit(roll_out, server, [5, 6, 7], max_new_tokens=30000, ignore_eos=True)
        wait_for(lambda: server.http.get("/get_load").json()[0]["num_tokens"] > 12)
        post(server, "/abort_request", abort_all=True)
        (load,) = server.http.get("/v1/loads?include=core,disagg,queues").json()["loads"]
        assert load["num_running_reqs"] + load["num_waiting_reqs"] == 0
        assert partial_rollout.result()["finish_reason"]["type"] == "abort"

    weights = list(load_file(folder / "model.safetensors").items())
    for action in "snapshot", "reset_tensors":
        post(server, "/weights_checker", action=action)
    assert server.http.get("/ready").status_code == 503
    update = partial(post, server, "/update_weights_from_distributed", flush_cache=False)
    with trainer_group(partial(post, server, "/init_weights_update_group"), 2, "slime-pp_0") as send:
        for version, scale in ("1", 2), ("2", 1):
            post(server, "/pause_generation")
            assert server.http.get("/flush_cache").is_success
            post(server, "/post_process_weights", restore_weights_before_load=True, post_process_quantization=False)
            for at in range(0, len(weights), 7):
                send(update, {name: scale * tensor for name, tensor in weights[at : at + 7]}, weight_version=version)
            post(server, "/post_process_weights", restore_weights_before_load=False, post_process_quantization=True)
            post(server, "/continue_generation")
            assert server.http.get("/get_weight_version").json()["weight_version"] == version
            info, is_restored = roll_out(server, [5, 6, 7]), scale == 1
            assert (info["output_token_logprobs"] == first["output_token_logprobs"]) == is_restored
            assert server.http.post("/weights_checker", json={"action": "compare"}).is_success == is_restored
        post(server, "/destroy_weights_update_group", group_name="slime-pp_0")


def test_chat_takes_ids_and_returns_them_with_the_experts(server, folder):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    asked = {"return_routed_experts": True, "routed_experts_start_len": 2, "return_prompt_token_ids": True}
    plain = server.generate(text=None, input_ids=ids, sampling_params={"temperature": 0, "max_new_tokens": 5}, **asked)
    assert plain["prompt_token_ids"] == ids
    extension = {"routed_experts": plain["meta_info"]["routed_experts"]}

    other = [{"role": "user", "content": "Not this"}]
    for fields in {"messages": HI}, {"messages": other, "input_ids": ids}:
        reply = server.http.post(CHAT, json=GREEDY | asked | fields).json()
        (choice,) = reply["choices"]
        assert (choice["prompt_token_ids"], choice["message"]["content"]) == (ids, plain["text"])
        assert reply["sglext"] == extension
    with server.stream("/v1/completions", prompt=ids, **GREEDY, **asked | {"return_prompt_token_ids": None}) as chunks:
        assert list(chunks)[-1]["sglext"] == extension


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": [258]}, "input_ids: "),
        ({"input_ids": []}, "input_ids: "),
        ({"return_routed_experts": True, "n": 2}, "use /generate"),
        ({"custom_params": {"return_top_p_token_ids": True}}, "only /generate"),
        ({"return_entropy": True}, "is a field of /generate"),
    ],
)
def test_what_chat_cannot_return_is_refused(server, fields, message):
    refusal = server.http.post(CHAT, json=GREEDY | {"messages": HI} | fields)
    assert refusal.status_code == 400 and message in refusal.json()["message"]
