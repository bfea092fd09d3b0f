"""A hybrid model's cache hits, on the turns that leave an earlier prompt in its middle."""

import pytest
from models.cases.hybrid import HYBRID, ROPE
from tiny import make_checkpoint
from transformers import AutoTokenizer

import radixlm as sgl

# Reasoning is shown only after the user's last message. Earlier replies get EMPTY in its place.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}"
    "{% if messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}EMPTY"
    "{% else %}<think>{{ m.reasoning_content }}</think>{% endif %}{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
SYSTEM = {"role": "system", "content": "Answer with care. " * 5}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    make_checkpoint(folder, "qwen3_5_text", **HYBRID, rope_parameters=ROPE, vocab_size=260)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    with sgl.Engine(model_path=str(folder), device="cpu", max_total_tokens=2048, page_size=1) as engine:
        yield engine, tokenizer


def count_missed(served, first, second, empty=""):
    """How many of the tokens that two conversations have in common the second computes again."""
    engine, tokenizer = served
    options = {"chat_template": TEMPLATE.replace("EMPTY", empty), "add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(messages, **options) for messages in (first, second)]
    engine.flush_cache()
    _, reply = (engine.generate(input_ids=ids, sampling_params={"max_new_tokens": 1}) for ids in prompts)
    num_common = next(index for index, (a, b) in enumerate(zip(*prompts, strict=False)) if a != b)
    return num_common - reply["meta_info"]["cached_tokens"]


def test_the_second_chat_hits_a_shared_system_prompt(served):
    chats = ([SYSTEM, {"role": "user", "content": question * 20}] for question in ("Why? ", "How? "))
    assert count_missed(served, *chats) == len("|\n|user\n")


@pytest.mark.parametrize("empty", ["", "<think>\n\n</think>"])
def test_a_turn_that_drops_the_earlier_reasoning_hits(served, empty):
    user, result = {"role": "user", "content": "Mend the fence, please."}, {"role": "tool", "content": "Done. " * 4}
    reply = {"role": "assistant", "content": "On it.", "reasoning_content": "First the posts."}
    loop = [SYSTEM, user, reply, user, reply, result, reply, result]
    assert count_missed(served, loop, [*loop, reply, user], empty) == bool(empty)
