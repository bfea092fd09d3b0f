"""Forced text under a tokenizer whose tokens reach across the places where a grammar stops forcing."""

import json

import pytest
from tiny import SPECIALS, make_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from radixlm import Engine

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "population": {"type": "integer", "maximum": 9_999_999}},
    "required": ["city", "population"],
    "additionalProperties": False,
}
MERGES = ['" :', '": Ġ', '":Ġ "', '":Ġ" P', '":Ġ 2', "c i", "ci t", "cit y", "p o", "po p", '" ,', "1 4"]
PREFERRED = {'":Ġ"P': 100, '":Ġ2': 100, "14": 50}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    merges = [tuple(merge.split()) for merge in MERGES]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPECIALS, *map("".join, merges)]
    folder = make_checkpoint(tmp_path_factory.mktemp("merging"), vocab_size=len(pieces))
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIALS[1]).save_pretrained(folder)
    return folder


def test_the_last_forced_token_is_left_open_if_it_could_merge(folder):
    tokenizer, results = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    bias = {tokenizer.token_to_id(piece): value for piece, value in PREFERRED.items()}
    for jumps in True, False:
        settings = {"disable_jump_forward": not jumps, "constrained_json_disable_any_whitespace": True}
        with Engine(model_path=folder, max_total_tokens=256, **settings) as engine:
            results.append(engine.generate("Hi", {"temperature": 0, "json_schema": SCHEMA, "logit_bias": bias}))
    assert results[0]["output_ids"] == results[1]["output_ids"]
    assert {'":Ġ"P', '":Ġ2', "city", "pop"} <= set(map(tokenizer.id_to_token, results[0]["output_ids"]))
    value = json.loads(results[0]["text"])
    assert (value["city"][0], value["population"]) == ("P", 2_141_414)
