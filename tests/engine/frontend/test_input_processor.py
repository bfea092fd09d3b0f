import pytest

from radixlm import RequestError, ServerArgs
from radixlm.engine.frontend.input_processor import CallLimits, InputProcessor
from radixlm.engine.frontend.inputs import GenerateInput
from radixlm.engine.frontend.sampling_params import SamplingParams
from radixlm.engine.frontend.validation import parse
from radixlm.types import EngineInfo

READY = EngineInfo(
    model_type="llama",
    architectures=[],
    vocab_size=50,
    hidden_size=8,
    eos_token_ids=[49, 50],
    sampling_defaults={},
    context_length=10_000,
    max_length=8_000,
    num_pool_tokens=8_000,
    memory_bytes={},
    chosen={},
)


def make_processor(**settings):
    return InputProcessor(ServerArgs(model_path="m", **settings), READY, None, CallLimits(8, 50_000))


def process(fields=None, *, settings=None, **params):
    processor = make_processor(**settings or {})
    call = parse({"input_ids": [1, 2], "sampling_params": params, **(fields or {})}, GenerateInput)
    batch = call.prompts()
    return processor.process(batch, call.prompt_options(processor.resolver, len(batch.values)), call)


def request(*arguments, **options):
    (only,) = process(*arguments, **options).requests
    return only


def test_a_batch_fans_out_prompt_by_prompt():
    requests = process({"input_ids": [[1], [2]], "rid": "r"}, n=2).requests
    assert [(r.rid, r.prompt[0]) for r in requests] == [("r_0_0", 1), ("r_0_1", 1), ("r_1_0", 2), ("r_1_1", 2)]
    assert len({r.sampling.seed for r in requests}) == 4


def test_the_request_beats_the_operator_who_beats_the_protocol():
    resolver = make_processor(preferred_sampling_params={"top_k": 2, "top_p": 0.2}).resolver
    given = SamplingParams.from_dict({"top_k": 3, "top_p": None})
    sampling = resolver.with_defaults(given, top_k=1, top_p=0.1, min_p=0.1)
    assert (sampling.top_k, sampling.top_p, sampling.min_p) == (3, 0.2, 0.1)


def test_values_at_the_edge_become_safe_ones():
    sampling = request(temperature=1e-30, top_k=10**30, top_p=1e-300, sampling_seed=-1).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) == (0, 0, 1e-9, 2**63 - 1)


def test_stop_tokens_are_the_models_and_the_callers():
    assert request(stop_token_ids=[3]).stopping.token_ids == {3, 49}
    assert request(stop_token_ids=[3], ignore_eos=True).stopping.token_ids == set()


@pytest.mark.parametrize(
    ("num_tokens", "params", "expected"),
    [(2, {}, 128), (7_990, {}, 10), (2, {"max_new_tokens": None}, 7_998), (2, {"max_new_tokens": 9_998}, 7_998)],
)
def test_the_token_limit_is_cut_to_the_room_in_the_pool(num_tokens, params, expected):
    assert request({"input_ids": [2] * num_tokens}, **params).stopping.max_new_tokens == expected


def test_what_overflows_the_context_is_refused_or_truncated():
    for fields, limit in ({"input_ids": [2] * 8_000}, 1), ({}, 9_999):
        with pytest.raises(RequestError, match="context_length_exceeded"):
            request(fields, max_new_tokens=limit)
        cut = request(fields, settings={"allow_auto_truncate": True}, max_new_tokens=limit)
        assert len(cut.prompt) + cut.stopping.max_new_tokens == 8_000


def test_an_open_ended_call_shares_the_limit_on_logprobs_between_its_samples(monkeypatch):
    monkeypatch.setattr("radixlm.engine.frontend.input_processor.MIN_LOWERED_LIMIT", 1000)
    requests = process({"return_logprob": True, "token_ids_logprob": [2] * 255}, n=8, max_new_tokens=None).requests
    assert [each.stopping.max_new_tokens for each in requests] == [2**22 // 8 // 256] * 8


def test_low_priority_values_can_go_first():
    enabled = {"enable_priority_scheduling": True}
    settings = {}, enabled, {"schedule_policy": "priority"}, enabled | {"schedule_low_priority_values_first": True}
    assert [request({"priority": 3}, settings=each).priority for each in settings] == [0, 3, 3, -3]


@pytest.mark.parametrize(
    ("fields", "params", "message"),
    [
        ({"input_ids": [[2]] * 3}, {"n": 3}, "8 completions"),
        ({"input_ids": [[2] * 7_000] * 8}, {}, "50000 prompt tokens"),
        ({"return_logprob": True, "token_ids_logprob": [2] * 1_000}, {"max_new_tokens": None}, "logprobs are asked"),
        ({}, {"stop_token_ids": list(range(49)), "min_new_tokens": 1}, "no token is left"),
    ],
)
def test_the_size_of_a_call_is_bounded(fields, params, message):
    with pytest.raises(RequestError, match=message):
        process(fields, **params)
