"""A vocabulary that is written as llama.cpp's converter writes it gives the ids of the tokenizer that it came from."""

import io
import json
import random
import string

import pytest
import sentencepiece
from ggufs import write_gguf
from tokenizers import BertWordPieceTokenizer, Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter, import_protobuf

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.text import tokenizer as ours
from radixlm.text.messages import Message

TEXTS = [
    *("", " ", "Hello world", " Hello  world ", "it's WE'LL I'M", "12345 3.14 x2", "a\n\n b\r\n\tc   \n"),
    *(
        "naïve café e\u0301",
        "Привет, мир",
        "你好。世界",
        "🦙👩‍👩‍👧",
        "def f(x):\n    return x**2  # ok",
        "a\u00a0b\u200bc",
    ),
]
CORPUS = [*TEXTS[:-3], "the quick brown fox jumps over the lazy dog"] * 3


def load(tmp_path, architecture="llama", extra=None, **entries):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in entries.items()} | (extra or {})
    path = write_gguf(tmp_path / "m.gguf", {"general.architecture": architecture} | metadata)
    return ours.Tokenizer(ServerArgs(model_path=path))


def test_byte_level_bpe_with_its_special_tokens_and_templates(tmp_path):
    source = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")  # Llama 3's
    source.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    source.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    model = json.loads(source.to_str())["model"]
    count, added = len(model["vocab"]), ["<|start|>", "<think>", "[PAD999]"]
    templates = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    templates |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    found = load(
        tmp_path, extra=templates, model="gpt2", pre="llama-bpe", merges=[" ".join(pair) for pair in model["merges"]],
        tokens=[*sorted(model["vocab"], key=model["vocab"].get), *added], token_type=[1] * count + [3, 4, 5],
        bos_token_id=count,
    )  # fmt: skip
    for text, ids in zip(TEXTS, found.encode(TEXTS), strict=True):
        assert ids == [count, *source.encode(text).ids]
        assert found.decode(ids, skip_special_tokens=True) == text
    assert next(found.encode(["<think><|start|>"], add_special_tokens=False)) == [count + 1, count]
    assert found.decode([count, count + 1, count + 2], skip_special_tokens=True) == "<think>"
    assert found.chat.render([Message("user", "hi")]) == "<|start|>hi"
    assert found.info["chat_template"]["tool_use"] == "tools"


@pytest.mark.parametrize(("model", "adds_space"), [("llama", True), ("llama", False), ("t5", True)])
def test_sentencepiece(tmp_path, model, adds_space):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 380}
    options = options if model == "llama" else {"vocab_size": 70, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(stored := io.BytesIO()), add_dummy_prefix=adds_space,
        remove_extra_whitespaces=model == "t5", minloglevel=2, num_threads=1, **options,
    )  # fmt: skip
    source = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    ids, spec = range(source.vocab_size()), import_protobuf().ModelProto.FromString(stored.getvalue())
    found = load(
        tmp_path, model=model, tokens=list(map(source.id_to_piece, ids)), scores=list(map(source.get_score, ids)),
        token_type=[piece.type for piece in spec.pieces], add_space_prefix=adds_space, unknown_token_id=0,
        remove_extra_whitespaces=model == "t5", precompiled_charsmap=list(spec.normalizer_spec.precompiled_charsmap),
    )  # fmt: skip
    assert list(found.encode(TEXTS)) == source.encode(TEXTS, add_bos=model == "llama")


def test_a_damaged_normalization_table_is_refused_or_does_no_harm(tmp_path):
    (rules := tmp_path / "rules.tsv").write_text("41\tE9\n65 301\tE9\nA0\t20\n4F60\t597D\n")
    table = sentencepiece.SentencePieceNormalizer(rule_tsv=str(rules)).serialized_normalizer_spec()
    table, rng = import_protobuf().NormalizerSpec.FromString(table).precompiled_charsmap, random.Random(0)
    places = [*range(8), *range(len(table) - 12, len(table)), *rng.sample(range(len(table)), 40)]
    damaged = [table[:at] + rng.randbytes(1) + table[at + 1 :] for at in places]
    vocabulary = {"model": "t5", "tokens": ["a", "é", "<unk>"], "scores": [0.0] * 3}
    assert next(load(tmp_path, **vocabulary, precompiled_charsmap=list(table)).encode(["A"])) == [1]
    num_refused = 0
    for index, each in enumerate([b"\1", bytes(4), table[:100], table[:-12], *damaged]):
        (folder := tmp_path / str(index)).mkdir()
        try:
            list(load(folder, **vocabulary, precompiled_charsmap=list(each)).encode([*TEXTS, string.printable]))
        except StartupError as error:
            assert "precompiled_charsmap" in str(error)
            num_refused += 1
    assert num_refused > 10


def test_word_pieces_and_pairs(tmp_path):
    source = BertWordPieceTokenizer()
    source.train_from_iterator(CORPUS, vocab_size=150, show_progress=False)
    source = BertWordPieceTokenizer(vocabulary := source.get_vocab())
    pieces = sorted(vocabulary, key=vocabulary.get)
    tokens = [*pieces[:5], *(piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces[5:])]
    roles = {"unknown": "[UNK]", "bos": "[CLS]", "seperator": "[SEP]"}
    ids = {f"{role}_token_id": vocabulary[name] for role, name in roles.items()}
    found = load(tmp_path, "bert", model="bert", tokens=tokens, token_type=[3] * 5 + [1] * len(tokens[5:]), **ids)
    for text in TEXTS:
        pair, expected = found.backend.encode("the fox", text), source.encode("the fox", text)
        assert (pair.ids, pair.type_ids) == (expected.ids, expected.type_ids)
