from array import array

import pytest
from fuzzing import rounds
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from radixlm.text.detokenizer import Detokenizer, TokenTexts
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
    pieces = ["▁", "a", "▁Hello", "▁world", "é\ufffd", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module")
def wordpiece():
    pieces = ["[UNK]", "a", "one", "END", "##s", "##é", ".", ",", "'", "n't", "日", "\ufffd", "##\ufffd"]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(["[UNK]"])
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


def test_a_run_of_invalid_bytes_keeps_flowing(byte_level):
    continuation = split(byte_level, "한")[-1]
    chunks, _ = run(byte_level, [continuation] * 100)
    assert "".join(chunks[:-1]) == "\ufffd" * 100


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


def test_a_stray_byte_spoils_nothing_after_it(sentencepiece):
    pieces = [f"<0x{byte:02X}>" for byte in b"\x80\n\n\n" + "\ufffd😀".encode()]
    chunks, _ = run(sentencepiece, map(sentencepiece.token_to_id, pieces))
    assert [chunk for chunk in chunks if chunk] == list("\ufffd\n\n\n\ufffd😀")


def test_the_tokens_bytes_add_up_to_the_text(byte_level):
    text, pieces = SAMPLE + bytes(range(256)).decode("latin-1"), TokenTexts(byte_level, skip_special_tokens=False)
    assert b"".join(map(pieces.as_bytes, split(byte_level, text))) == text.encode()


def whole_text(tokenizer, token_ids, skip):
    """What the tokens add to a document. Of a run of fallback bytes, only the invalid ones are replaced."""
    if getattr(tokenizer.model, "byte_fallback", False):
        names = filter(None, map(tokenizer.id_to_token, token_ids))
        parts = (bytes.fromhex(name[3:5]) if name[:3] == "<0x" else name.replace("▁", " ").encode() for name in names)
        return b"".join(parts).decode(errors="replace")
    return tokenizer.decode([tokenizer.token_to_id("a"), *token_ids], skip)[1:]


def check_stream(rng, tokenizer):
    token_ids, skip, keep_match = [], rng.random() < 0.5, rng.random() < 0.5
    few = [rng.randrange(tokenizer.get_vocab_size() + 2) for _ in range(rng.randint(1, 12))]
    for _ in range(rng.randrange(12)):
        spelled = split(tokenizer, rng.choice([*SAMPLE.split(), "\ufffd", "\n"]))
        token_ids += rng.choice([spelled, spelled[1:], spelled[:-1], rng.choices(few, k=3)])
    text = whole_text(tokenizer, token_ids, skip)
    starts = [rng.randrange(len(text) + 1) for _ in range(rng.randrange(4))]
    stops = tuple(filter(None, (text[at : at + rng.randint(1, 8)] + rng.choice(["", "", "?"]) for at in starts)))
    stops = tuple(stop for stop in stops if stop[-1] != "\ufffd")  # the reply may end before that is known

    chunks, matched = run(tokenizer, token_ids, skip_special_tokens=skip, strings=stops, keep_match=keep_match)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(stops)), None)
    expected = None if end is None else max(filter(text[:end].endswith, stops), key=len)
    assert matched == expected, (token_ids, stops)
    assert "".join(chunks) == text[:end].removesuffix("" if keep_match else expected or ""), (token_ids, stops)
    assert len(chunks[-1].rstrip("\ufffd")) < max(map(len, stops), default=1)  # what was held back


@pytest.mark.parametrize("vocabulary", ["byte_level", "sentencepiece", "wordpiece"])
def test_any_tokens_stream_to_the_whole_text_up_to_its_first_stop(request, vocabulary):
    for rng in rounds(300):
        check_stream(rng, request.getfixturevalue(vocabulary))
