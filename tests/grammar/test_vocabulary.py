"""What llguidance accepts. Slices of the vocabulary change how soon a mask is ready, and nothing else."""

import itertools
import json
import random

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from radixlm.grammar.gbnf import to_lark
from radixlm.grammar.json_schema import rewrite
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


def accepts(vocabulary, lark, text):
    matcher, token_ids = LLMatcher(vocabulary.trie, lark, log_level=0), vocabulary.trie.tokenize_str(text)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "text", "other"),
    [
        (r'root ::= "\u00e9ab\U0001F600\\u0041"', "éab😀\\u0041", "\ue9ab😀\\u0041"),
        (r"root ::= [\u0041-\u005a] [a\-c] [\^&&]", "B-&", "Bb&"),
        ('root ::= "\\[\t\\]" .+', "[\t]a\nb", "[\t]"),
        ('root ::= word "ing"\nword ::= [a-z]+', "going", "ing"),
        ('\ufeffroot ::= start a-b a_b\r\nstart ::= "s"\r\na-b ::= "x"\r\na_b ::= "y"', "sxy", "syx"),
        ('root ::= "(" root ")" | ""  # nested', "(())", "(()"),
    ],
)
def test_gbnf_means_what_it_says(vocabulary, grammar, text, other):
    assert accepts(vocabulary, to_lark(grammar), text) and not accepts(vocabulary, to_lark(grammar), other)


@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (2**53 + 1, 2**60 - 1), (0, 2**64 - 1)])
def test_a_bound_that_no_float_holds_is_kept(vocabulary, low, high):
    lark = "start: %json " + json.dumps(rewrite({"type": "integer", "minimum": low, "maximum": high}))
    assert [accepts(vocabulary, lark, str(n)) for n in (low - 1, 2**55, high + 1)] == [False, True, False]
