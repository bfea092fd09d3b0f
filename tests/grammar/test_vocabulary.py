"""Slices of the vocabulary change how soon a mask is ready, and nothing else."""

import itertools
import random

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from radixlm.grammar.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def vocabulary():
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += ["".join(letters) for length in range(2, 6) for letters in itertools.product('aZĠ1"', repeat=length)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return Vocabulary(tokenizer, len(pieces) + 1, [len(pieces)])


@pytest.mark.parametrize(
    ("rule", "is_sliced"),
    [
        ('%json {"type": "string", "pattern": "^[a-z ]{24}$"}', True),
        ("/[A-Za-z0-9]{3,9}( [a-z]+)*1/", True),
        ('"[z-a a-z]+" /.{20}/', False),
        ('%json {"type": "string"}', False),
    ],
)
def test_masks_are_the_same(vocabulary, rule, is_sliced):
    lark, rng = LLMatcher.grammar_from_lark(f"start: {rule}"), random.Random(0)
    assert (vocabulary.choose_trie(lark) is not vocabulary.trie) == is_sliced
    for _ in range(5):
        plain, chosen = LLMatcher(vocabulary.trie, lark), LLMatcher(vocabulary.choose_trie(lark), lark)
        for _ in range(20):
            mask = plain.compute_bitmask()
            assert chosen.compute_bitmask() == mask
            token = int(rng.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]))
            assert plain.consume_token(token) and chosen.consume_token(token)
            if plain.is_stopped():
                break
