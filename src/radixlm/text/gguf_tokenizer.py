"""Builds a tokenizer, with its chat template, from the vocabulary in a GGUF file.

The file has the tokens and their merges or scores. It only names the rules that split a text into words.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from radixlm.gguf_file import GgufFile
from radixlm.text.vocabularies import WORDS, list_merges, split_bytes

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # types of tokens
PADDING = re.compile(r"\[PAD\d+\]")  # the converter's names for the embedding's spare rows
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}  # GGUF's spelling
ADVICE = "name the model's own with --tokenizer-path"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3, QWEN2 = WORDS.replace("DIGITS", r"\p{N}{1,3}"), WORDS.replace("DIGITS", r"\p{N}")
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
UPPER, LOWER = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
CASED_WORD = rf"(?:[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*)"
SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# By tokenizer.ggml.pre: the patterns that split a text, one after the other.
SPLITS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gpt-2", "roberta-bpe"), (GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", GPT2)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx"), (LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (QWEN2,)),
    "qwen35": (QWEN35,),
    "gpt-4o": (rf"{CASED_WORD}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{{N}}{{1,3}}|{SIGNS_AND_SPACES}",),
    **dict.fromkeys(("tekken", "pixtral"), (rf"{CASED_WORD}|\p{{N}}|{SIGNS_AND_SPACES}",)),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
}
# These take a word that is in the vocabulary whole, and add a BOS token unless the file says otherwise.
LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "tekken", "pixtral")


class GgufVocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.model = file, file.get("tokenizer.ggml.model", str, "none")
        if self.model not in BUILDERS:
            raise file.refuse(f"has the tokenizer {self.model!r:.40}, which is not supported", ADVICE)
        self.pre = self.get("pre", str, "default")
        self.tokens: list[str] = self.get("tokens", list[str])
        self.kinds: list[int] = self.get("token_type", list[int], [NORMAL] * len(self.tokens))
        if self.model == "bert":
            self.tokens = [_to_word_piece(*each) for each in zip(self.tokens, self.kinds, strict=True)]

    def get(self, key: str, *kind_and_default: Any) -> Any:
        return self.file.get(f"tokenizer.ggml.{key}", *kind_and_default)

    def index(self) -> dict[str, int]:
        typed = enumerate(zip(self.tokens, self.kinds, strict=True))
        return {token: index for index, (token, kind) in typed if kind == NORMAL or not PADDING.fullmatch(token)}

    def find_token(self, role: str) -> str | None:
        usual = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "bert": {"unk": 100, "bos": 101, "sep": 102}}
        index = self.get(f"{ROLES[role]}_token_id", int, usual.get(self.model, {}).get(role, -1))
        return self.tokens[index] if 0 <= index < len(self.tokens) else None

    def read_merges(self) -> list[tuple[str, str]]:
        return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in self.get("merges", list[str], [])]


def load_gguf_tokenizer(file: GgufFile) -> Any:
    """A transformers tokenizer."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = GgufVocabulary(file)
    backend = BUILDERS[vocabulary.model](vocabulary)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    names = {role: vocabulary.find_token(role) for role in ROLES}
    backend.post_processor = _frame_texts(vocabulary, backend, names)
    template: Any = file.get("tokenizer.chat_template", str, None)
    if others := file.get("tokenizer.chat_templates", list[str], []):
        named = {name: file.get(f"tokenizer.chat_template.{name}", str) for name in others}
        template = named | {"default": template} if template else named
    roles = {f"{role}_token": name for role, name in names.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def _frame_texts(vocabulary: GgufVocabulary, backend: Tokenizer, names: dict[str, str | None]) -> Any:
    """The tokens that are added around a text, and around a pair of texts."""
    is_bert, is_encoder = vocabulary.model == "bert", vocabulary.file.architecture == "bert"
    adds_bos = vocabulary.get("add_bos_token", bool, vocabulary.model == "llama" or vocabulary.pre in LIKE_LLAMA3)
    first = names["bos"] if adds_bos or is_encoder else None
    last = names["sep" if is_bert else "eos"] if is_encoder or vocabulary.get("add_eos_token", bool, False) else None
    before, after = ["first"] * bool(first), ["last"] * bool(last)
    second = ["$B:1", "last:1"] if is_bert else [*(after if is_encoder else before), "$B", *after]
    added = {key: name for key, name in (("first", first), ("last", last)) if name}
    return processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *second],
        special_tokens=[
            {"id": key, "ids": [backend.token_to_id(name)], "tokens": [name]} for key, name in added.items()
        ],
    )


def _byte_level_bpe(vocabulary: GgufVocabulary) -> Tokenizer:
    if vocabulary.pre not in SPLITS:
        raise vocabulary.file.refuse(f"has the pre-tokenizer {vocabulary.pre!r:.40}, which is not supported", ADVICE)
    model = models.BPE(vocabulary.index(), vocabulary.read_merges(), ignore_merges=vocabulary.pre in LIKE_LLAMA3)
    return split_bytes(Tokenizer(model), SPLITS[vocabulary.pre], vocabulary.get("normalizer.nfc", bool, False))


def _sentencepiece_bpe(vocabulary: GgufVocabulary) -> Tokenizer:
    if vocabulary.model == "gemma4":
        merges = vocabulary.read_merges()
    else:
        scores = vocabulary.get("scores", list[float])
        ranked = sorted(range(len(vocabulary.tokens)), key=lambda index: -scores[index])
        merges = list_merges([vocabulary.tokens[index] for index in ranked if vocabulary.kinds[index] == NORMAL])
    unknown = vocabulary.find_token("unk")
    backend = Tokenizer(models.BPE(vocabulary.index(), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = vocabulary.get("add_space_prefix", bool, vocabulary.model == "llama")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
    return backend


def _unigram(vocabulary: GgufVocabulary) -> Tokenizer:
    pieces = list(zip(vocabulary.tokens, vocabulary.get("scores", list[float]), strict=True))
    backend = Tokenizer(models.Unigram(pieces, vocabulary.get("unknown_token_id", int, 2)))
    steps: list[normalizers.Normalizer] = []
    if table := bytes(octet & 255 for octet in vocabulary.get("precompiled_charsmap", list[int], [])):
        if not _is_valid_charsmap(table):
            raise vocabulary.file.refuse("has a damaged tokenizer.ggml.precompiled_charsmap", "download it again")
        steps.append(normalizers.Precompiled(table))
    if vocabulary.get("remove_extra_whitespaces", bool, False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if vocabulary.get("add_space_prefix", bool, False) else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _is_valid_charsmap(table: bytes) -> bool:
    """Whether every index in it is in bounds. The library does not check, and panics on a text that meets a bad one.

    The table is the size of a double-array trie, its 32-bit units in blocks of 256, and then the replacements' text.
    """
    size = int.from_bytes(table[:4], "little")
    if not size or size % 1024 or 4 + size > len(table):
        return False
    units, text = np.frombuffer(table, "<u4", size // 4, 4).astype(np.int64), table[4 + size :]
    is_node, has_value = units >> 31 == 0, units & 256 != 0
    children = np.arange(len(units)) ^ (units >> 10 << ((units & 512) >> 6))
    if not is_node[0] or children[is_node].max() >= len(units) or text.decode(errors="ignore").encode() != text:
        return False
    character_starts = np.flatnonzero(np.frombuffer(text, np.uint8) & 0xC0 != 0x80)
    return bool(np.isin(units[children[is_node & has_value]] & 0x7FFFFFFF, character_starts).all())


def _word_piece(vocabulary: GgufVocabulary) -> Tokenizer:
    backend = Tokenizer(models.WordPiece(vocabulary.index(), unk_token=vocabulary.find_token("unk")))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=vocabulary.get("normalizer.lowercase", bool, True),
        strip_accents=vocabulary.get("normalizer.strip_accents", bool, None),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def _to_word_piece(token: str, kind: int) -> str:
    """GGUF marks the tokens that start a word, and WordPiece those that continue one."""
    if token.startswith("▁"):
        return token[1:]
    return token if kind != NORMAL or (token.startswith("[") and token.endswith("]")) else f"##{token}"


# By tokenizer.ggml.model.
BUILDERS: dict[str, Callable[[GgufVocabulary], Tokenizer]] = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece_bpe,
    "gemma4": _sentencepiece_bpe,
    "t5": _unigram,
    "bert": _word_piece,
}
