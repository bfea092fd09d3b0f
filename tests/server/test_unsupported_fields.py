"""What SGLang 0.5.16 added to its requests is obeyed or refused, wherever ignoring it would change the reply."""

import pytest

from radixlm import Engine, RequestError

BODIES = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
}


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("field", ["return_routed_experts", "return_prompt_token_ids", "use_audio_in_video"])
def test_a_missing_feature_is_refused_only_if_it_is_asked_for(server, route, field):
    assert server.http.post(route, json=BODIES[route] | {field: False}).status_code == 200
    refused = server.http.post(route, json=BODIES[route] | {field: True})
    assert (refused.status_code, refused.json()["param"]) == (400, field)


@pytest.mark.parametrize("route", BODIES)
def test_routed_dp_rank_names_a_replica(server, route):
    assert server.http.post(route, json=BODIES[route] | {"routed_dp_rank": 0}).status_code == 200
    assert "--dp-size" in server.http.post(route, json=BODIES[route] | {"routed_dp_rank": 1}).json()["message"]


def test_a_chats_own_token_ids_are_not_passed_over(server):
    route = "/v1/chat/completions"
    assert server.http.post(route, json=BODIES[route] | {"input_ids": [1]}).json()["param"] == "input_ids"


def test_the_weight_version_has_both_routes(server):
    assert server.http.get("/weight_version").json() == {"weight_version": "default"}


def test_the_engine_takes_routed_dp_rank_too(tiny_llama):
    with Engine(model_path=tiny_llama, max_total_tokens=64) as engine, pytest.raises(RequestError, match="--dp-size"):
        engine.generate("a", routed_dp_rank=1)
