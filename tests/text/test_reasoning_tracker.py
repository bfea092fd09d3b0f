"""When reasoning is closed, for a model that follows a script wherever it is not forced."""

import random

import pytest
from replies import TOOLS, outline
from tokenizers import Tokenizer

from radixlm.text.detokenizer import Detokenizer
from radixlm.text.parsers import ReplyStart
from radixlm.text.reasoning_tracker import WINDOW_TOKENS, ReasoningTracker
from radixlm.types import ReasoningLimit

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def write(tiny_llama):
    tokenizer = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))  # a token for each byte

    def write(spec, scripts, budget=10**9, closes_loops=False):
        """After each forced closing, the model goes on with its next script."""
        blocks = tuple((opener, tuple(tokenizer.encode(closing).ids)) for opener, closing in spec.reasoning_blocks)
        limit = ReasoningLimit(budget, closes_loops, blocks, spec.reasoning_ends)
        tracker, output, free_until = ReasoningTracker(limit, Detokenizer(tokenizer).open_unfiltered()), [], 0
        for script in scripts:
            for token in tokenizer.encode(script).ids:
                if tracker.forced:
                    break
                free_until = max(free_until, len(output) + tracker.num_free)
                tracker.advance(token)
                output.append(token)
            while tracker.forced:
                assert len(output) >= free_until, "drafts could have been accepted past this token"
                output.append(tracker.forced[0])
                tracker.advance(output[-1])
        return tokenizer.decode(output)

    return write


@pytest.mark.parametrize(
    ("start", "budget", "script", "expected"),
    [
        (ReplyStart.REASONING, 3, "abcdef", "abc</think>"),
        (ReplyStart.REASONING, 0, "abcdef", "</think>"),
        (ReplyStart.REASONING, 2, "a€b", "a€</think>"),
        (ReplyStart.REASONING, 10, "a</think>a long answer", None),
        (ReplyStart.REASONING, 15, 'a<tool_call>\n{"name": "get", "arguments": {}}', None),
        (ReplyStart.REASONING, 15, "a <tool_call> is how I could", "a <tool_call> i</think>"),
        (ReplyStart.UNDECIDED, 2, "\n<think>abc", "\n<think>ab</think>"),
        (ReplyStart.UNDECIDED, 0, "<think>abc", "<think></think>"),
        (ReplyStart.UNDECIDED, 0, "Write <think> first", None),
    ],
)
def test_the_budget_counts_only_reasoning(write, start, budget, script, expected):
    assert write(outline(start=start), [script], budget) == (expected or script)


def test_channels_may_call_a_tool_next_but_not_go_on_thinking(write):
    spec, call = outline("gpt-oss", "gpt-oss", tools=TOOLS), "<|channel|>commentary to=functions.get<|message|>{}"
    assert write(spec, [ANALYSIS + "abc", call], 2) == f"{ANALYSIS}ab{NEXT}{call}"
    twice = write(spec, [ANALYSIS + "abc", ANALYSIS + "def", "Yes"], 2)
    assert twice == f"{ANALYSIS}ab{NEXT}{ANALYSIS}{NEXT}<|channel|>final<|message|>Yes"


def test_a_loop_is_closed_but_text_that_is_restated_a_few_times_is_not(write):
    rng, spec = random.Random(0), outline(start=ReplyStart.REASONING)
    lead, *phrases = ("".join(rng.choices("abcdefgh ", k=length)) for length in (700, 90, 70, 110))
    wandering = "".join(rng.choices(phrases, k=100))
    for loop in "a" * 9000, phrases[0] * 100, wandering, lead * 12:
        text = write(spec, [lead + loop], closes_loops=True)
        assert text.endswith("</think>") and len(text) < 5 * len(lead) + 2 * WINDOW_TOKENS
        assert "</think>" not in write(spec, [lead + loop])
    assert write(spec, [lead * 4], closes_loops=True) == lead * 4
