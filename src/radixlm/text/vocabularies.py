"""Tokenizers that checkpoints ship as Python classes, rebuilt from their SentencePiece or tiktoken files.

What a class adds to its file is recorded in `RECIPES`, so its code never runs.
"""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Kimi keeps Chinese apart from other letters, and starts a word at a capital.
UPPER, LOWER = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
KIMI_WORDS = (
    rf"\p{{Han}}+|(?:[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*)"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}" + WORDS.partition("DIGITS")[2]
)
GLM_MARKS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")


class TokenizerRecipe(NamedTuple):
    file: str = "tokenizer.model"
    words: str | None = None  # the pattern that splits text for a tiktoken file; None for SentencePiece
    is_composed: bool = False  # whether text is brought to NFC first
    specials: tuple[str, ...] = ()  # those that follow the file's tokens, if the class and not its config lists them
    prefix: tuple[str, ...] | None = None  # of every text; None for what the config says
    eos_token: str = "</s>"
    template: str | None = None  # the name of the chat template, if only the model's code has it
    num_reserved: int = 0  # ids after the file's tokens that are special tokens even if the config does not name them


RECIPES = {
    **dict.fromkeys(("InternLM2Tokenizer", "BaichuanTokenizer", "BaiChuanTokenizer"), TokenizerRecipe()),
    "ChatGLMTokenizer": TokenizerRecipe(specials=GLM_MARKS + GLM_ROLES, prefix=("[gMASK]", "<sop>")),
    "ChatGLM4Tokenizer": TokenizerRecipe(
        words=WORDS.replace("DIGITS", r"\p{N}{1,3}"), prefix=("[gMASK]", "<sop>"), eos_token="<|endoftext|>"
    ),
    "TikTokenTokenizer": TokenizerRecipe("tiktoken.model", KIMI_WORDS, prefix=(), eos_token="[EOS]", num_reserved=256),
    "QWenTokenizer": TokenizerRecipe(
        "qwen.tiktoken",
        WORDS.replace("DIGITS", r"\p{N}"),
        is_composed=True,
        specials=("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205))),
        prefix=(),
        eos_token="<|endoftext|>",
        template="chatml",
    ),
}


def rebuild(folder: Path, recipe: TokenizerRecipe, settings: Mapping[str, Any]) -> Any:
    """A transformers tokenizer. `settings` are those of tokenizer_config.json."""
    from transformers import PreTrainedTokenizerFast

    listed = {} if recipe.specials else settings.get("added_tokens_decoder") or {}
    added = {int(index): AddedToken(**_get_options(entry)) for index, entry in listed.items()}
    path = folder / recipe.file
    backend = (
        _read_tiktoken(path, recipe.words, recipe.is_composed) if recipe.words else _read_sentencepiece(path, added)
    )
    added |= enumerate((AddedToken(name, special=True) for name in recipe.specials), backend.get_vocab_size())
    for index in range(backend.get_vocab_size(), backend.get_vocab_size() + recipe.num_reserved):
        added.setdefault(index, AddedToken(f"<|reserved_token_{index}|>", special=True))
    backend.add_tokens([added[index] for index in sorted(added)])
    if misplaced := [token.content for index, token in added.items() if backend.token_to_id(token.content) != index]:
        raise ValueError(f"the added token {misplaced[0]!r} does not follow the tokens of {recipe.file}")

    names: dict[str, Any] = {"bos_token": "<s>", "eos_token": recipe.eos_token, "unk_token": "<unk>", "pad_token": None}
    for role, name in names.items():
        given = settings.get(role) or name
        given = given["content"] if isinstance(given, dict) else given
        names[role] = given if given and backend.token_to_id(given) is not None else None
    before = [names["bos_token"]] * settings.get("add_bos_token", True) if recipe.prefix is None else recipe.prefix
    after = [names["eos_token"]] * settings.get("add_eos_token", False)
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[(name, backend.token_to_id(name)) for name in {*before, *after}]
    )
    template = settings.get("chat_template")
    if (path := folder / "chat_template.jinja").is_file():
        template = path.read_text(encoding="utf-8")
    if isinstance(template, str):  # ChatGLM3 calls this token "sop", which would also match inside words
        template = template.replace("[gMASK]sop", "[gMASK]<sop>")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def _get_options(entry: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: entry[key] for key in ("content", "lstrip", "rstrip", "single_word", "special") if key in entry}
    return options | {"normalized": False}


def list_merges(pieces: list[str]) -> list[tuple[str, str]]:
    """Both formats rank the results of merges, here from best to worst, and allow every way to reach each."""
    known = set(pieces)
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in known and right in known]


def _read_tiktoken(path: Path, words: str, is_composed: bool) -> Tokenizer:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet, lines = bytes_to_unicode(), (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {b64decode(token).decode("latin-1").translate(alphabet): int(rank) for token, rank in lines}
    backend = Tokenizer(models.BPE(ranks, list_merges(sorted(ranks, key=ranks.__getitem__)), ignore_merges=True))
    return split_bytes(backend, [words], is_composed)


def split_bytes(backend: Tokenizer, patterns: Sequence[str], is_composed: bool) -> Tokenizer:
    """Set up a byte-level vocabulary to split a text by each of `patterns` in turn."""
    if is_composed:
        backend.normalizer = normalizers.NFC()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_sentencepiece(path: Path, added: Mapping[int, AddedToken]) -> Tokenizer:
    """`added` tokens take the places of the pieces that have their ids."""
    from transformers.convert_slow_tokenizer import import_protobuf

    try:
        schema = import_protobuf()
    except Exception:  # it prefers the sentencepiece package's, which may need a newer protobuf than is installed
        schema = import_module("transformers.utils.sentencepiece_model_pb2_new")
    model = schema.ModelProto.FromString(path.read_bytes())
    trainer, spec, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    if trainer.model_type != trainer.BPE or trainer.treat_whitespace_as_suffix or not spec.escape_whitespaces:
        raise ValueError(f"{path.name} is not a SentencePiece BPE model of the usual kind")
    vocab = {added[i].content if i in added else piece.piece: i for i, piece in enumerate(model.pieces)}
    pieces = sorted((piece for i, piece in enumerate(model.pieces) if i not in added), key=lambda piece: -piece.score)
    merges = list_merges([piece.piece for piece in pieces if piece.type == kinds.NORMAL])
    whole = sorted((piece.piece for piece in pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    fallback = {"unk_token": trainer.unk_piece, "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=bool(whole), **fallback))
    if whole:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated")

    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    backend.add_special_tokens([piece.piece for piece in pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)])
    return backend
