"""Whatever a grammar lets a model write, the parser reads as what was asked for."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from replies import summary
from tokenizers import Tokenizer

from radixlm import ServerArgs
from radixlm.grammar.builder import GrammarBuilder
from radixlm.text.parsers import ReplyFormat, ReplyParser, ReplySpec, ReplyStart, Tool, choose_format, reply_grammar
from radixlm.text.parsers.formats import CALL_FORMATS, FINAL_CHANNEL, NEXT_MESSAGE

EOS = 257
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "x"]}}, "required": ["a"], "additionalProperties": False}
TOOLS = {"get": Tool("get", strict=True), "get_a": Tool("get_a", parameters=SCHEMA, strict=True)}
VALID = [("get", {}), ("get_a", {"a": 1}), ("get_a", {"a": "x"})]
THINK = choose_format("", None, "qwen3").reasoning
DIALECTS = {
    each.sign: choose_format("", name, None) if name == "gpt-oss" else ReplyFormat(THINK, each)
    for name, formats in CALL_FORMATS.items()
    for each in formats
}


class Model:
    """A tokenizer of bytes, in which a dialect's markers are special tokens, other added tokens, or spelled out."""

    def __init__(self, folder, dialect, kind):
        self.format = dialect
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if kind != "text":
            shown = f"{dialect.calls.write([('f', '')] * 2)}{dialect.reasoning.opener}{dialect.reasoning.closer}"
            pattern = r"\]<\]minimax\[>\[|.DSML.|<(?!/?.DSML)[^<>= ]+>|\[[A-Z_]+\]"
            markers = re.findall(pattern, shown + NEXT_MESSAGE)
            (self.tokenizer.add_special_tokens if kind == "special" else self.tokenizer.add_tokens)(markers)
        added = {token.content: index for index, token in self.tokenizer.get_added_tokens_decoder().items()}
        self.grammars = GrammarBuilder(ServerArgs(model_path="m"), added, frozenset([EOS]))
        self.trie = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)

    def matcher(self, outline):
        grammar = LLMatcher.grammar_from_lark(reply_grammar(outline, self.grammars, "schema"))
        matcher = LLMatcher(self.trie, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, outline, text, spelled=""):
        """Can the model write `text`, its beginning `spelled` letter by letter?"""
        matcher = self.matcher(outline)
        for part in *spelled, text.removeprefix(spelled):
            for token in self.tokenizer.encode(part).ids:
                if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
                    return False
        return matcher.is_accepting()

    def ramble(self, outline, begun, seed):
        """The reply of a model that goes on from `begun` at random."""
        matcher, tokens, chance = self.matcher(outline), self.tokenizer.encode(begun).ids, random.Random(seed)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        while not matcher.is_stopped():
            tokens.append(int(chance.choice(np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0])))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        text = self.tokenizer.decode([token for token in tokens if token != EOS], skip_special_tokens=False)
        return summary(ReplyParser(outline).feed(text, is_last=True))

    @property
    def thought(self):
        reasoning = self.format.reasoning
        return f"{reasoning.opener}hm{reasoning.closer}" + (NEXT_MESSAGE if self.format.has_channels else "\n\n")

    def answer(self, text):
        return FINAL_CHANNEL + text if self.format.has_channels else text

    def call(self, arguments='{"a": 1}'):
        return self.format.calls.write([("get_a", arguments)])


MODELS = [
    pytest.param((sign, kind), marks=[pytest.mark.slow] if kind != "special" and sign != "<tool_call>" else [])
    for sign in DIALECTS
    for kind in ("special", "added", "text")
]


@pytest.fixture(scope="module", params=MODELS, ids=str)
def model(request, tiny_llama):
    return Model(tiny_llama, DIALECTS[request.param[0]], request.param[1])


@pytest.mark.parametrize("one_call", [False, True])
def test_a_required_call(model, one_call):
    outline = ReplySpec(model.format, ReplyStart.UNDECIDED, TOOLS, must_call=True, one_call=one_call)
    replies = [model.ramble(outline, model.thought, seed) for seed in range(8)]
    for reasoning, content, calls in replies:
        assert (reasoning, content) == ("hm", "")
        assert calls and all(call in VALID for call in calls)
    assert (max(len(calls) for *_, calls in replies) == 1) == (one_call or not model.format.calls.again)
    assert model.allows(outline, model.call())
    if not model.format.has_channels:
        assert model.allows(outline, model.thought + model.call(), spelled="<think>hm</think>")
    assert not model.allows(outline, model.thought)


def test_a_schema_or_a_call(model):
    outline = ReplySpec(model.format, ReplyStart.UNDECIDED, TOOLS, schema=SCHEMA)
    for seed in range(8):
        _, content, calls = model.ramble(outline, model.thought, seed)
        assert json.loads(content)["a"] in (1, "x") if content else calls and all(call in VALID for call in calls)
        assert not (content and calls)
    for reply in model.call(), model.answer('{"a": 1}'):
        assert model.allows(outline, reply) and model.allows(outline, model.thought + reply)
    assert not model.allows(outline, model.answer("Yes"))


def test_a_strict_tool_leaves_the_text_free(model):
    outline = ReplySpec(model.format, ReplyStart.UNDECIDED, TOOLS)
    lead = "" if model.format.has_channels else "Wait. "
    for reply in model.answer("Yes < no"), model.call(), model.thought + lead + model.call():
        assert model.allows(outline, reply), reply
    for reply in model.call('{"a": 2}'), model.thought + lead + model.call("{}"):
        assert not model.allows(outline, reply), reply
    if model.format.calls.is_bare:
        for begun in "", model.thought:
            assert model.allows(outline, begun + model.call().removeprefix(model.format.calls.trigger))
            assert not model.allows(outline, begun + model.call("{}").removeprefix(model.format.calls.trigger))


def test_reasoning_goes_as_the_prompt_began_it(model):
    opened = ReplySpec(model.format, ReplyStart.REASONING, schema=SCHEMA)
    rest, answer = model.thought.removeprefix(model.format.reasoning.opener), model.answer('{"a": 1}')
    assert model.allows(opened, rest + answer) and not model.allows(opened, answer)
    closed = replace(opened, start=ReplyStart.ANSWER)
    assert model.allows(closed, '{"a": 1}') and not model.allows(closed, model.thought + answer)
