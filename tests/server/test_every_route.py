"""What holds for a reply on every route that generates, whole or streamed, and in `Engine`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import pytest
import torch
from adapting import make_adapter
from routes import CHATS, COUNTERS, ENGINE, NATIVE, ROUTES, Client, Refused, Route
from serving import serve, wait_for
from thinking import SCHEMA, call_text, make_thinker, scripted, steered
from tiny import add_first_token, load_oracle, make_checkpoint, oracle_logprobs
from transformers import AutoTokenizer

from radixlm import Engine

# It begins with the token that the tokenizer also adds, joins strings, and writes a missing content as `None`.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.content == 'Refuse' %}{{ raise_exception('Not in this chat') }}"
    "{% elif m.content == 'Escape' %}{{ messages.__class__.__mro__[1].__subclasses__() }}"
    "{% elif m.content == 'Change' %}{{ messages.append(m) }}{% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if m.tool_calls else '' + m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ tools | map(attribute='function.name') | join if tools }}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "<think>{{ '</think>' if messages[0].content != 'Think' }}{% endif %}"
)
ASCII = list(range(94))  # the tokens of the visible characters
VISIBLE = {"logit_bias": dict.fromkeys(map(str, ASCII), 100), "max_new_tokens": 12}
GREEDY, SEEDED = VISIBLE | {"temperature": 0}, VISIBLE | {"temperature": 1, "sampling_seed": 7}
ENDLESS = VISIBLE | {"max_new_tokens": 30_000}
TOOLS = [{"type": "function", "function": {"name": "get_sky", "parameters": SCHEMA}}]
PLAIN, LOCAL = Route(NATIVE, "whole"), Route(ENGINE, "whole")

ROOMY = {"max_total_tokens": 65536, "disable_jump_forward": True, "chunked_prefill_size": 16}
CRAMPED = {"max_total_tokens": 512, "page_size": 16, "schedule_conservativeness": 0, "speculative_algorithm": "NGRAM"}
CRAMPED |= {"disable_adaptive_speculation": True, "enable_deterministic_inference": True}

every_route = pytest.mark.parametrize("route", ROUTES, ids=str)
every_chat = pytest.mark.parametrize("route", CHATS, ids=str)


class Model:
    def __init__(self, folder):
        self.folder = make_thinker(folder / "base")
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder, chat_template=TEMPLATE)
        self.tokenizer.save_pretrained(self.folder)
        self.tokenizer = AutoTokenizer.from_pretrained(add_first_token(self.folder))
        self.adapters = {name: folder / name for name in "ab"}
        self.oracles = {name: make_adapter(self.folder, folder / name, ord(name)) for name in "ab"}
        self.oracles[None] = load_oracle(self.folder)

    def render(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)

    def expect(self, messages, oracle=None, **options):
        """What transformers answers under `GREEDY`, and the length of its prompt."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        tokens, oracle = self.render(messages, **options), self.oracles.get(oracle, oracle)
        count = len(tokens)
        for _ in range(GREEDY["max_new_tokens"]):
            tokens.append(oracle_logprobs(oracle, tokens)[-1, ASCII].argmax().item())
        return self.tokenizer.decode(tokens[count:]), count

    @contextmanager
    def start(self, settings):
        settings = settings | {"device": "cpu", "max_loras_per_batch": 2, "max_running_requests": 32}
        flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in settings.items()]
        paths = [f"{name}={path}" for name, path in self.adapters.items()]
        with (
            serve(self.folder, *flags, "--enable-metrics", "--lora-paths", *paths, wait=False) as server,
            Engine(model_path=self.folder, lora_paths=self.adapters, **settings) as engine,
        ):
            wait_for(lambda: server.health() == 200)
            client = Client(server, engine, lambda messages: {"input_ids": self.render(messages)})
            client.usual = self.expect("Hi")
            yield client


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def roomy(model):
    with model.start(ROOMY) as client:
        yield client


@pytest.fixture(scope="module")
def cramped(model):
    """It also drafts, jumps, and has large pages."""
    with model.start(CRAMPED) as client:
        yield client


@pytest.fixture(params=["roomy", pytest.param("cramped", marks=pytest.mark.slow)])
def client(request):
    """Whatever a test did, nothing of it is left, and a plain request gets the usual answer."""
    yield (client := request.getfixturevalue(request.param))
    client.wait_until_idle()
    assert [gist(client.ask(route, "Hi", GREEDY)) for route in (PLAIN, LOCAL)] == [client.usual] * 2


only_roomy = pytest.mark.parametrize("client", ["roomy"], indirect=True)
only_cramped = pytest.mark.parametrize("client", [pytest.param("cramped", marks=pytest.mark.slow)], indirect=True)


def gist(answer):
    return answer.text, answer.num_prompt_tokens


def at_once(work, jobs):
    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(work, jobs))


@only_roomy
@every_route
def test_a_bad_value_is_a_400_that_names_its_field(client, route):
    faults = [
        *({"temperature": value} for value in (-1, 1e300, "hot")),
        *({"logit_bias": {token: 1}} for token in ("-1", "262", str(2**32 + 1))),
        *({"stop_token_ids": [token]} for token in (-1, 262, 2**32 + 1)),
        *({"top_p": 0}, {"top_k": 0}, {"min_p": 2}, {"repetition_penalty": 0}, {"stop": [1]}, {"regex": "("}),
    ]
    for fault in faults:
        with pytest.raises(Refused, match=f"^400 {next(iter(fault))}"):
            client.ask(route, "Hi", GREEDY | fault)
    for count in -1, 2**64:
        with pytest.raises(Refused, match=r"^400 max_\w*tokens"):
            client.ask(route, "Hi", GREEDY | {"max_new_tokens": count})
    with pytest.raises(Refused, match=r"^400 .*context_length_exceeded"):
        client.ask(route, "x" * 32768, GREEDY)


def test_as_many_adapters_as_a_batch_holds_and_the_base_model_all_finish(client, model):
    expected = {name: model.expect("Hello", name) for name in model.oracles}
    jobs = [(route, name) for route in ROUTES for name in expected]
    answers = at_once(lambda job: client.ask(job[0], "Hello", GREEDY, lora_path=job[1]), jobs)
    assert list(map(gist, answers)) == [expected[name] for _, name in jobs]
    assert len(set(expected.values())) == 3


@only_roomy
@every_route
def test_a_caller_who_leaves_is_forgotten(client, route):
    def count_running():
        if route.path == ENGINE:
            return client.engine.get_server_info()["internal_states"][0]["num_running_reqs"]
        return float(re.search(r"num_running_reqs\{.*\} (.*)", client.server.http.get("/metrics").text)[1])

    with client.leave(route, "Hi", ENDLESS):
        wait_for(lambda: count_running() == 1)
        assert client.server.health() == 200  # busy is not stuck
    wait_for(lambda: count_running() == 0, seconds=20)


@pytest.mark.slow
@only_roomy
@every_route
def test_a_caller_who_leaves_the_queue_is_forgotten(client, route):
    router = client.engine._frontend.client
    router.pause("in_place")
    client.server.http.post("/pause_generation", json={"mode": "in_place"})
    try:
        with client.leave(route, "Hi", ENDLESS):
            wait_for(client.count_requests)
        client.wait_until_idle()
    finally:
        router.resume()
        client.server.http.post("/continue_generation")


@every_route
def test_a_stop_string_is_never_shown_and_what_was_held_back_is(client, route):
    for text, shown in ("one END two", "one "), ("one EN", "one EN"), ("E🙂EN🙂 END", "E🙂EN🙂 "):
        answer = client.ask(route, "Hi", scripted(text) | {"stop": ["END"], "max_new_tokens": 30})
        assert (answer.text, answer.reason) == (shown, "stop")


@only_cramped
@every_route
def test_nothing_is_counted_past_a_stop_that_comes_before_the_limit(client, route):
    answer = client.ask(route, "ab!cde" * 3, scripted("ab!cde") | {"stop": ["!"], "max_new_tokens": 5})
    assert (answer.text, answer.reason, answer.num_new_tokens) == ("ab", "stop", 3)


@every_chat
def test_calls_and_reasoning_come_apart(client, route):
    answer = client.ask(route, "Hi", scripted(call_text('{"n": 7}')) | {"max_new_tokens": 90}, tools=TOOLS)
    assert [(name, json.loads(arguments)) for name, arguments in answer.calls] == [("get_sky", {"n": 7})]
    assert not answer.text
    answer = client.ask(route, "Think", steered() | {"json_schema": {"const": "Yes"}, "max_new_tokens": 90})
    assert (set(answer.reasoning), answer.text) == ({"a"}, '"Yes"')


@every_route
def test_the_prompt_is_the_templates_with_one_first_token(client, model, route):
    assert model.tokenizer.encode("") == model.render([{"role": "user", "content": "Hi"}])[:1]
    assert gist(client.ask(route, "Hi", GREEDY)) == client.usual


def tool_loop(content, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_sky", "arguments": arguments}}
    asking, result = {"role": "assistant", "content": content, "tool_calls": [call]}, {"tool_call_id": "call_1"}
    return [{"role": "user", "content": "Hi"}, asking, result | {"role": "tool", "content": "Clear"}]


CONVERSATIONS = {  # as a client sends each, and as the template wants it
    "parts": ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], [{"role": "user", "content": "Hi"}]),
    "tool loop": (tool_loop(None, '{"city": "\\"Bern\\""}'), tool_loop("", {"city": '"Bern"'})),
}


@only_roomy
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_takes_the_shape_that_the_template_wants(client, model, name):
    (sent, wanted), http = CONVERSATIONS[name], client.server.http
    expected = model.expect(wanted, tools=TOOLS)
    assert [gist(client.ask(route, sent, GREEDY, tools=TOOLS)) for route in CHATS] == [expected] * len(CHATS)
    tokens = http.post("/tokenize", json={"messages": sent, "tools": TOOLS}).json()["tokens"]
    assert tokens == model.render(wanted, tools=TOOLS)
    assert {client.count_tokens(path, sent, tools=TOOLS) for path in COUNTERS} == {len(tokens)}


@only_roomy
@pytest.mark.parametrize(
    ("text", "problem"), [("Refuse", "Not in this chat"), ("Escape", "unsafe"), ("Change", "unsafe")]
)
def test_a_template_that_fails_or_reaches_for_python_is_a_400(client, text, problem):
    for route in CHATS:
        with pytest.raises(Refused, match=f"^400 .*{problem}"):
            client.ask(route, text, GREEDY)
    for path in COUNTERS:
        with pytest.raises(Refused, match=f"^400 .*{problem}"):
            client.count_tokens(path, text)


@only_roomy
@every_route
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name(client, route):
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(Refused, match=r"^400 .*uniqueItems"):
        client.ask(route, "Write [4,4,4]", GREEDY | {"json_schema": unique})
    if route in CHATS:
        tools = [{"type": "function", "function": {"name": "f", "parameters": unique}}]
        with pytest.raises(Refused, match=r"^400 .*uniqueItems"):
            client.ask(route, "Write [4,4,4]", GREEDY, tools=tools, tool_choice="required")


@every_route
def test_an_object_closes_although_the_model_prefers_newlines(client, route):
    params = {"logit_bias": {"198": 50}, "temperature": 0, "max_new_tokens": 300, "json_schema": SCHEMA}
    answer = client.ask(route, "Hi", params)
    assert answer.reason == "stop" and "\n" in answer.text
    jsonschema.validate(json.loads(answer.text), SCHEMA)


@only_cramped
@every_route
def test_a_list_of_long_strings_is_no_hard_grammar(client, route):
    schema = {"type": "array", "maxItems": 15, "minItems": 1, "items": {"type": "string", "maxLength": 200}}
    params = {"logit_bias": {"1": 50, "60": 50}, "temperature": 0, "max_new_tokens": 20, "json_schema": schema}
    assert json.loads(client.ask(route, "Hi", params).text) == [""]  # the two tokens are a quote and a bracket


@every_route
def test_values_at_the_edge_give_the_greedy_answer(client, route):
    for edge in {"temperature": 1e-4}, {"temperature": 1e-30}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}:
        assert gist(client.ask(route, "Hi", SEEDED | edge)) == client.usual, edge


def test_a_seed_gives_one_answer_on_every_route_and_in_any_company(client):
    alone = client.ask(PLAIN, "Hi", SEEDED)
    assert client.ask(PLAIN, "Hi", SEEDED) == alone != client.ask(PLAIN, "Hi", SEEDED | {"sampling_seed": 8})
    others = [(route, "Another" * index, VISIBLE) for index, route in enumerate(ROUTES)]
    answers = at_once(lambda job: client.ask(*job), [(route, "Hi", SEEDED) for route in ROUTES] + others)
    assert answers[: len(ROUTES)] == [alone] * len(ROUTES)


def test_prompt_logprobs_belong_to_their_own_request(client, model):
    """The first ends in the step in which the others are scored. A cramped pool holds only some of them at once."""
    prompts = [torch.randint(256, (size,), generator=torch.manual_seed(size)).tolist() for size in (5, 200, 201, 500)]
    params = [{"max_new_tokens": count, "ignore_eos": True} for count in (1, 80, 80, 1)]
    body = {"input_ids": prompts, "sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    echoed = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = client.server.http.post("/v1/completions", json=echoed).json()["choices"]
    for prompt, choice, *replies in zip(
        prompts, choices, client.server.generate(**body), client.engine.generate(**body), strict=True
    ):
        expected = oracle_logprobs(model.oracles[None], prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
        found = [[value for value, *_ in reply["meta_info"]["input_token_logprobs"]] for reply in replies]
        for values in *found, choice["logprobs"]["token_logprobs"]:
            assert values == [None, *(pytest.approx(value, abs=1e-3) for value in expected)]


QUESTION = "A question that is long enough to fill some pages of the cache"


@only_cramped
def test_an_adapter_that_is_replaced_leaves_nothing_in_the_cache(client, model):
    for name, path in model.adapters.items():
        assert client.engine.load_lora_adapter("x", path).success
        client.server.http.post(
            "/load_lora_adapter", json={"lora_name": "x", "lora_path": str(path)}
        ).raise_for_status()
        answers = [gist(client.ask(route, QUESTION, GREEDY, lora_path="x")) for route in ROUTES]
        assert answers == [model.expect(QUESTION, name)] * len(ROUTES)


@only_cramped
def test_weights_that_are_replaced_leave_nothing_in_the_cache(client, model, tmp_path):
    other = make_checkpoint(tmp_path, vocab_size=262, max_position_embeddings=32768, initializer_range=0.3)
    expected = {folder: model.expect(QUESTION, load_oracle(folder)) for folder in (model.folder, other)}
    assert len(set(expected.values())) == 2
    for folder in model.folder, other, model.folder:
        assert client.engine.update_weights_from_disk(folder)[0]
        client.server.http.post("/update_weights_from_disk", json={"model_path": str(folder)}).raise_for_status()
        assert [gist(client.ask(route, QUESTION, GREEDY)) for route in ROUTES] == [expected[folder]] * len(ROUTES)


@only_cramped
@every_route
def test_a_request_that_outgrows_the_pool_ends_for_length(client, model, route):
    text = "x" * (500 - model.expect("")[1])
    answer = client.ask(route, text, GREEDY | {"max_new_tokens": 100, "ignore_eos": True})
    assert (answer.num_prompt_tokens, answer.reason) == (500, "length") and 0 < answer.num_new_tokens <= 12
    with pytest.raises(Refused, match=r"^400 .*too long"):
        client.ask(route, text + "x" * 12, GREEDY)


@only_cramped
def test_a_retracted_request_neither_repeats_nor_loses_text(client):
    params = SEEDED | {"max_new_tokens": 200}
    alone = client.ask(PLAIN, "Hi", params)
    crowd = client.server.generate(text=["One", "Two", "Three"], sampling_params=params)
    assert any(reply["meta_info"]["num_retractions"] for reply in crowd)
    answers = at_once(lambda route: client.ask(route, "Hi", params, cache_salt=str(route)), ROUTES)
    assert answers == [alone] * len(ROUTES)
