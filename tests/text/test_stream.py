import random
from array import array

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from radixlm.text.stream import Detokenizer
from radixlm.types import Request, Stopping

SAMPLE = "one END two, naïve café 😀 日本語のテキスト. "


@pytest.fixture(scope="module")
def byte_level():
    """Its few merges leave characters spread over tokens, and tokens astride characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, special_tokens=["<eos>"])
    tokenizer.train_from_iterator([SAMPLE], trainer)
    return tokenizer


@pytest.fixture(scope="module")
def sentencepiece():
    """Decodes as Llama 2's does."""
    pieces = ["▁", "a", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def run(tokenizer, token_ids, *, skip_special_tokens=True, **stopping):
    """The chunks that a client would get, and the stop string that ended them."""
    request = Request("r", array("i", [1]), stopping=Stopping(**stopping), skip_special_tokens=skip_special_tokens)
    stream = Detokenizer(tokenizer).open(request)
    chunks = []
    for token_id in token_ids:
        chunks.append(stream.push(token_id))
        if stream.matched is not None:
            break
    return [*chunks, stream.close()], stream.matched


def split(tokenizer, *parts):
    return [token for part in parts for token in tokenizer.encode(part).ids]


def test_no_chunk_ends_inside_a_character(byte_level):
    chunks, _ = run(byte_level, split(byte_level, SAMPLE, "🎉한국어"))
    assert "".join(chunks) == SAMPLE + "🎉한국어"
    assert "" in chunks[:-1]


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_join_to_the_whole_decoding(byte_level, skip):
    rng = random.Random(0)
    for _ in range(300):
        token_ids = [rng.randrange(byte_level.get_vocab_size() + 5) for _ in range(rng.randrange(40))]
        chunks, _ = run(byte_level, token_ids, skip_special_tokens=skip)
        assert "".join(chunks) == byte_level.decode(token_ids, skip_special_tokens=skip)


def test_a_run_of_invalid_bytes_keeps_flowing(byte_level):
    continuation = split(byte_level, "한")[-1]
    chunks, _ = run(byte_level, [continuation] * 100)
    assert "".join(chunks[:-1]) == "\ufffd" * 97


def test_sentencepiece_keeps_leading_spaces_and_joins_bytes(sentencepiece):
    pieces = ["▁Hello", *(f"<0x{byte:02X}>" for byte in "😀é".encode()), "▁world"]
    chunks, _ = run(sentencepiece, map(sentencepiece.token_to_id, pieces))
    assert [chunk for chunk in chunks if chunk] == [" Hello", "😀", "é", " world"]


@pytest.mark.parametrize("cut", range(12))
@pytest.mark.parametrize(("keep_match", "expected"), [(False, "one "), (True, "one END")])
def test_a_stop_string_is_found_across_any_split(byte_level, cut, keep_match, expected):
    token_ids = split(byte_level, "one END two"[:cut], "one END two"[cut:])
    chunks, matched = run(byte_level, token_ids, strings=("END",), keep_match=keep_match)
    assert ("".join(chunks), matched) == (expected, "END")


def test_what_was_held_back_comes_out_at_the_end(byte_level):
    chunks, matched = run(byte_level, split(byte_level, "one EN"), strings=("END",))
    assert ("".join(chunks[:-1]), chunks[-1], matched) == ("one ", "EN", None)


def test_overlapping_stop_strings_agree_with_a_plain_search(byte_level):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("xy", k=12))
        stops = tuple("".join(rng.choices("xy", k=rng.randint(2, 6))) for _ in range(3))
        seen = next((text[:end] for end in range(13) if any(stop in text[:end] for stop in stops)), text)
        expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
        assert "".join(run(byte_level, split(byte_level, *text), strings=stops)[0]) == expected
