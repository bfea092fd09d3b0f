"""Structured output through `Engine`, on a random model, which breaks any rule that it is allowed to."""

import json
import logging
import re
import shutil
import threading

import jsonschema
import pytest
from tokenizers import Tokenizer, normalizers

from radixlm import Engine, RequestError
from radixlm.grammar import validator

SCHEMA = {
    "type": "object",
    "properties": {
        "population": {"type": "integer", "minimum": 1_000_000, "maximum": 9_999_999},
        "status": {"enum": ["pending approval", "rejected"]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-zé]{1,3}$"}, "maxItems": 2},
    },
    "required": ["population", "status", "tags"],
    "additionalProperties": False,
}
LIKES_NEWLINES = {"logit_bias": {"198": 30}}  # the byte 10, in the tiny tokenizer
SLOW = "%llguidance {}\nstart: /a/\n"


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(model_path=tiny_llama) as engine:
        yield engine


def sample(engine, n=6, **params):
    results = engine.generate("x", {"n": n, "max_new_tokens": 400, "sampling_seed": 1, **params})
    assert all(result["meta_info"]["finish_reason"]["type"] == "stop" for result in results)
    return [result["text"] for result in results]


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0}, {"ignore_eos": True, "min_new_tokens": 399}, {"top_k": 2, "top_p": 0.5}]
)
def test_replies_fit_the_schema(engine, params):
    for text in sample(engine, json_schema=json.dumps(SCHEMA), **params):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_whitespace_is_bounded(engine):
    text, _ = sample(engine, 2, json_schema={**SCHEMA, "required": [], "properties": {}}, **LIKES_NEWLINES)
    assert re.fullmatch(r"\{\n\n[ \t]*\}", text)


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"regex": r"(yes|no), \d{2}/é{1,2}!"}, r"(yes|no), [0-9]{2}/é+!"),
        (
            {"ebnf": 'root ::= item ("+" item){1,2}\nitem ::= [x-z] | "(" [0-9] ")"'},
            r"([x-z]|\(\d\))(\+([x-z]|\(\d\))){1,2}",
        ),
        ({"ebnf": "%llguidance {}\nstart: <[256]> <|im_start|> /[bc]/"}, r"(<\|im_start\|>){2}[bc]"),
        ({"regex": r"<\|im_start\|>[0-9]{1,30}", "ignore_eos": True}, r"<\|im_start\|>[0-9]+"),
    ],
)
def test_regexes_and_grammars(engine, params, pattern):
    assert all(re.fullmatch(pattern, text) for text in sample(engine, **params))


@pytest.mark.parametrize(("trigger", "token"), [("~", 93), ("<|im_start|>", 256)])
def test_a_trigger_goes_on_as_one_of_its_structures(engine, trigger, token):
    structures = [{"begin": f"{trigger}{name}=", "schema": {"const": name}, "end": ";"} for name in ("f", "g")]
    tag = {"structures": structures, "triggers": [trigger]}
    bias = {str(token): 4, "257": 3}
    text = "".join(sample(engine, structural_tag=tag, logit_bias=bias))
    calls = re.findall(re.escape(trigger) + r'([fg])="\1";', text)
    assert len(calls) == text.count(trigger) > 3


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema.*uniqueItems.*lenient"),
        ({"json_schema": {"type": "string", "format": "regex"}}, "json_schema.*format"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "json_schema.*nowhere"),
        ({"json_schema": {"enum": []}}, "json_schema.*satisf"),
        ({"json_schema": {"enum": [{"id": 2**53 + 1}]}}, "json_schema.*enum.*exactly"),
        ({"ebnf": 'start: "no tokenizer" ('}, "ebnf.*Expected"),
        ({"json_schema": "{"}, "json_schema.*cannot be read"),
        ({"json_schema": {"const": float("nan")}}, "json_schema.*not JSON"),
        ({"json_schema": '{"items":' * 900 + "{}" + "}" * 900}, "json_schema"),
        ({"regex": "(a"}, "regex.*unclosed"),
        ({"regex": "\ud800"}, "regex"),
        ({"regex": "a" * (2**20 + 1)}, "regex.*at most"),
        ({"ebnf": "root ::= missing"}, "ebnf.*missing"),
        ({"ebnf": 'start: a\na[capture, temperature=0.5]: "x"'}, "ebnf.*temperature"),
        ({"ebnf": "start: <[999]>"}, "ebnf.*999"),
        ({"ebnf": "start: r0\n" + "".join(f"r{i}: r{i + 1} 'a'\n" for i in range(20_000)).replace("'", '"')}, "ebnf"),
        ({"structural_tag": {"structures": [{"begin": "a", "end": ""}], "triggers": ["b"]}}, "structural_tag.*trigger"),
        ({"structural_tag": {"structures": [{"begin": "a", "end": ""}], "triggers": ["a", "b"]}}, "no structure"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf.*together"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_a_bad_grammar_is_refused_and_harms_nothing(engine, params, words):
    with pytest.raises(RequestError, match=words):
        engine.generate("x", params)
    assert engine.generate("x", {"regex": "ok"})["text"] == "ok"


def test_a_request_that_exhausts_its_grammar_fails_alone(engine):
    def ask(first):
        return engine.generate("x", {"regex": "b(a{1000}){1000}|c[xy]", "logit_bias": {ord(first) - 33: 100}})

    with pytest.raises(RequestError, match="part of the way"):
        ask("b")
    assert ask("c")["text"] in ("cx", "cy")


def test_a_rule_attribute_inside_a_string_is_text(engine):
    assert engine.generate("x", {"ebnf": 'start: "[temperature=1]"'})["text"] == "[temperature=1]"


def test_more_requests_than_matchers(engine):
    assert sample(engine, 300, regex="ok") == ["ok"] * 300


def test_forced_text_is_not_normalised_and_spare_tokens_are_no_obstacle(tiny_llama, tmp_path):
    tokenizer = Tokenizer.from_file(str(shutil.copytree(tiny_llama, tmp_path / "model") / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    tokenizer.add_tokens(["<beyond the model's vocabulary>"])
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    with Engine(model_path=tmp_path / "model") as engine:
        assert engine.generate("x", {"regex": "cafe\u0301!"})["text"] == "cafe\u0301!"


def test_a_grammar_that_takes_too_long_is_refused(engine, monkeypatch):
    monkeypatch.setattr(validator, "TIMEOUT", 0)
    with pytest.raises(RequestError, match="too complex"):
        engine.generate("x", {"ebnf": "root ::= " + '"a" ' * 100_000})


def test_compiling_blocks_nobody_and_can_be_aborted(engine, monkeypatch):
    has_begun, may_end, results = threading.Event(), threading.Event(), []
    monkeypatch.setattr(validator.GrammarValidator, "check", lambda _, text: (has_begun.set(), may_end.wait(), text)[2])
    waiter = threading.Thread(target=lambda: results.append(engine.generate("x", {"ebnf": SLOW}, rid="slow")))
    waiter.start()
    has_begun.wait()
    assert engine.generate("x", {"max_new_tokens": 2, "ignore_eos": True})["meta_info"]["completion_tokens"] == 2
    engine.abort_request("slow")
    waiter.join()
    may_end.set()
    assert results[0]["meta_info"]["finish_reason"]["type"] == "abort"


def test_the_lenient_flag_logs_what_it_lets_through(tiny_llama, caplog):
    schema = {"type": "array", "items": {"const": 4}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    settings = {"constrained_json_lenient": True, "constrained_json_whitespace_pattern": "\t"}
    with Engine(model_path=tiny_llama, **settings) as engine, caplog.at_level(logging.WARNING, "radixlm"):
        assert all(re.fullmatch(r"\[\t?4\t?,\t?4\t?\]", text) for text in sample(engine, json_schema=schema))
    assert "uniqueItems" in caplog.text


def run_varied(folder, **settings):
    """Whole and streamed replies that end in every way, and the number of events of the first."""
    params = [
        {"json_schema": SCHEMA, "sampling_seed": seed, "max_new_tokens": 100, "frequency_penalty": 0.3, **own}
        for seed, own in enumerate(
            [{}, {"temperature": 0}, {"stop": "sta"}, {"max_new_tokens": 7}, {"json_schema": None}]
        )
    ]
    fields = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [1, 5], "logprob_start_len": 0}
    with Engine(model_path=folder, constrained_json_disable_any_whitespace=True, **settings) as engine:
        whole = engine.generate(["Hello"] * 5, params, **fields)
        events = list(engine.generate(["Hello"] * 5, params, stream=True, **fields))
    streamed = {event["index"]: event for event in events}
    for result in (*whole, *streamed.values()):
        for name in ("id", "e2e_latency", "cached_tokens", "num_retractions"):
            del result["meta_info"][name]
    assert whole == [{k: v for k, v in streamed[index].items() if k != "index"} for index in range(5)]
    return whole, sum(event["index"] == 0 for event in events)


@pytest.fixture(scope="module")
def without_jumps(tiny_llama):
    return run_varied(tiny_llama, disable_jump_forward=True)[0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"disable_overlap_schedule": True}, {"max_total_tokens": 128, "page_size": 2, "chunked_prefill_size": 5}],
)
def test_jumping_changes_no_token_and_no_logprob(tiny_llama, settings, without_jumps):
    results, num_events = run_varied(tiny_llama, **settings)
    assert results == without_jumps
    assert results[2]["text"].endswith(', "') and results[3]["text"] == '{"popul'
    assert num_events < len(results[0]["output_ids"]) / 2


def test_a_grammar_that_is_too_slow_for_one_token_fails(engine, monkeypatch):
    monkeypatch.setattr("radixlm.grammar.matcher.MAX_MASK_SECONDS", -1)
    with pytest.raises(RequestError, match="ambiguous"):
        engine.generate("x", {"ebnf": "root ::= root root | [a-z ]", "n": 2, "min_new_tokens": 20})


def test_sequences_that_miss_the_deadline_for_grammars_give_the_same_text_later(engine, monkeypatch):
    params = {"regex": "[a-z]{3} and [0-9]{2,5}", "n": 5, "sampling_seed": 1}
    expected = engine.generate("x", params)
    for module in "scheduler.scheduler", "engine.core.grammar_masks":
        monkeypatch.setattr(f"radixlm.{module}.DEADLINE_SECONDS", 0)
    monkeypatch.setattr("radixlm.grammar.matcher.GROUP_SIZE", 2)
    results = engine.generate("x", params)
    assert [result["text"] for result in results] == [result["text"] for result in expected]
    assert sum(result["meta_info"]["num_retractions"] for result in results) > 0
