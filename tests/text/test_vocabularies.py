"""Tokenizers that ship as code, against SentencePiece and tiktoken on vocabularies trained here."""

import argparse
import json
import random
import shutil
import unicodedata
from base64 import b64encode
from pathlib import Path

import pytest
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.grammar.vocabulary import Vocabulary
from radixlm.text.messages import Message
from radixlm.text.tokenizer import Tokenizer

CORPUS = Path(argparse.__file__).read_text().splitlines()[:800]
ODDITIES = " |  |\n|\n\n|\t|people|philosophy|2024|7|e\u0301|你好|🙂|<b>|'S|a"
CODE = "import transformers\nopen({!r}, 'w').close()\nclass Own(transformers.PreTrainedTokenizerFast): ...\n"


def list_texts():
    rng = random.Random(0)
    return ["".join(rng.choices(ODDITIES.split("|") + rng.sample(CORPUS, 5), k=rng.randrange(6))) for _ in range(300)]


def load(folder, kind, *, trust=False, **settings):
    settings |= {"tokenizer_class": kind, "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(CODE.format(str(folder / "ran")))
    tokenizer = Tokenizer(ServerArgs(model_path=folder, trust_remote_code=trust))
    assert (folder / "ran").exists() == trust
    return tokenizer


def train_sentencepiece(folder, **options):
    library = pytest.importorskip("sentencepiece")
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False} | options
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_prefix=folder / "tokenizer", model_type="bpe", vocab_size=900,
        byte_fallback=True, allow_whitespace_only_pieces=True, minloglevel=2, num_threads=1, **options,
    )  # fmt: skip
    return library.SentencePieceProcessor(str(folder / "tokenizer.model"))


def train_tiktoken(path, digits, pattern=None):
    library = pytest.importorskip("tiktoken")
    bpe, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    bpe.pre_tokenizer = level(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=level.alphabet(), show_progress=False)
    bpe.train_from_iterator(CORPUS + ["2024", "a你好", "aBc"] * 99, trainer)
    octets = {letter: octet for octet, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(octets.get, piece)): rank for piece, rank in bpe.get_vocab().items()}
    path.write_bytes(b"".join(b"%s %d\n" % (b64encode(piece), rank) for piece, rank in ranks.items()))
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
    words += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return library.Encoding("test", pat_str=pattern or words, mergeable_ranks=ranks, special_tokens={})


def assert_alike(tokenizer, oracle, prefix, prepare=str):
    texts = list_texts()
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert ids == prefix + oracle.encode(prepare(text)), text
        assert tokenizer.decode(ids, skip_special_tokens=True) == oracle.decode(ids[len(prefix) :])
    trie = Vocabulary(tokenizer.backend, tokenizer.backend.get_vocab_size(), [tokenizer.eos_token_id]).trie
    assert trie.decode_str(trie.tokenize_str("a <b> 你好")) == "a <b> 你好"  # grammars can work with it


@pytest.mark.parametrize(
    "options",
    [
        {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "\n\n"]},
        {"user_defined_symbols": ["<b>"], "split_digits": True},
        {"remove_extra_whitespaces": True},
    ],
)
def test_baichuan(tmp_path, options):
    oracle = train_sentencepiece(tmp_path, **options)
    tokenizer = load(tmp_path, "BaichuanTokenizer", add_bos_token=False, eos_token={"content": "</s>"})
    assert_alike(tokenizer, oracle, [])
    assert tokenizer.eos_token_id == 2


def test_internlm2_renames_unused_pieces(tmp_path):
    oracle = train_sentencepiece(tmp_path, add_dummy_prefix=False, user_defined_symbols=["[UNUSED_TOKEN_145]"])
    added = {"3": {"content": "<|im_end|>", "special": True}, "900": {"content": "<|more|>", "special": True}}
    tokenizer = load(tmp_path, "InternLM2Tokenizer", added_tokens_decoder=added)
    assert_alike(tokenizer, oracle, [1])
    assert next(tokenizer.encode(["<|im_end|>a<|more|></s>"])) == [1, 3, *oracle.encode("a"), 900, 2]
    with pytest.raises(StartupError, match="does not follow the tokens"):
        load(tmp_path, "InternLM2Tokenizer", added_tokens_decoder={"999": added["900"]})


def test_kimi(tmp_path):
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    before, after = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    words = [r"[\p{Han}]+", f"{before}{upper}*{lower}+{after}", f"{before}{upper}+{lower}*{after}", r"\p{N}{1,3}"]
    words += [r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    oracle = train_tiktoken(tmp_path / "tiktoken.model", None, "|".join(words))
    added = {"901": {"content": "[EOS]", "special": True}, "1155": {"content": "[PAD]", "special": True}}
    tokenizer = load(tmp_path, "TikTokenTokenizer", added_tokens_decoder=added)
    assert_alike(tokenizer, oracle, [])
    assert next(tokenizer.encode(["[PAD]<|reserved_token_902|>"])) == [1155, 902] and tokenizer.eos_token_id == 901


def test_chatglm3(tmp_path):
    oracle = train_sentencepiece(tmp_path)
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    tokenizer = load(tmp_path, "ChatGLMTokenizer", chat_template=template)
    assert_alike(tokenizer, oracle, [901, 903])
    prompt = tokenizer.chat.render([Message(role="user", content="sop")])
    expected = [901, 903, 906, *oracle.encode("\n"), *oracle.encode("sop"), 907]
    assert next(tokenizer.encode([prompt], add_special_tokens=False)) == expected


def test_glm4(tmp_path):
    oracle = train_tiktoken(tmp_path / "tokenizer.model", "{1,3}")
    names = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>"]
    added = {str(index): {"content": name, "special": True} for index, name in enumerate(names, 900)}
    assert_alike(load(tmp_path, "ChatGLM4Tokenizer", added_tokens_decoder=added), oracle, [902, 904])


def test_qwen(tmp_path):
    oracle = train_tiktoken(tmp_path / "qwen.tiktoken", "")
    tokenizer = load(tmp_path, "QWenTokenizer")
    assert_alike(tokenizer, oracle, [], lambda text: unicodedata.normalize("NFC", text))
    assert next(tokenizer.encode(["<|endoftext|><|im_end|><|extra_204|>"])) == [900, 902, 1107]
    assert tokenizer.chat.render([Message(role="user", content="a")]).endswith("a<|im_end|>\n<|im_start|>assistant\n")


def test_other_code_runs_only_when_trusted(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(StartupError, match="Own is code from the checkpoint; add --trust-remote-code"):
        load(tmp_path, "Own")
    shutil.copy(tiny_llama / "tokenizer.json", tmp_path)
    assert [next(load(tmp_path, "Own", trust=trust).encode(["<|im_end|>"])) for trust in (False, True)] == [[257]] * 2


def test_a_config_that_ships_as_code_and_a_processors_template(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "own.Own"}}))
    (folder / "own.py").write_text("raise SystemExit")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    assert Tokenizer(ServerArgs(model_path=folder)).chat.render([Message(role="user", content="a")]) == "a!"


def test_a_byte_level_vocabulary_that_names_llamas_class(tiny_llama, tmp_path):
    """As DeepSeek-R1-Distill-Llama's and DeepSeek-Coder's do."""
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    oracle = tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    tokenizer, text = Tokenizer(ServerArgs(model_path=path.parent)), "two words\n你好"
    assert next(tokenizer.encode([text])) == oracle.encode(text).ids
    assert tokenizer.decode(oracle.encode(text).ids, skip_special_tokens=True) == text
