"""Loads a checkpoint's tokenizer. transformers assembles it; the `tokenizers` library then does the work."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.gguf_file import open_gguf
from radixlm.hub import fetch, is_path, report_no_config
from radixlm.pools import FEW_THREADS, PoolsBySize
from radixlm.text.chat_renderer import ChatRenderer
from radixlm.text.detokenizer import TokenTexts
from radixlm.text.gguf_tokenizer import load_gguf_tokenizer
from radixlm.text.named_templates import NAMED, TemplateSource, read_template
from radixlm.text.vocabularies import RECIPES, rebuild

T = TypeVar("T")
Row = str | tuple[str, str]

FILES = (
    "config.json",
    "tokenizer*",
    "vocab.*",
    "*.tiktoken",
    "tiktoken.model",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
# Encodings are far larger than their ids, and a caller may refuse the first, so only so much is tokenised at a time.
TEXTS_PER_CALL = 64
BYTES_PER_CALL = 1 << 19
# The library takes up to about 150 bytes for each byte of text, and cannot be interrupted. So calls with more than a
# little text share a few threads, and a caller who leaves does not wait for its call to end.
MAX_INLINE_BYTES = 1 << 16
_pools = PoolsBySize("tokenizer", {1 << 20: FEW_THREADS, math.inf: 1})


class Tokenizer:
    """Safe to share between threads: nothing changes its settings after loading."""

    def __init__(self, args: ServerArgs) -> None:
        template = read_template(args.chat_template) if args.chat_template else None
        name = args.tokenizer_path or args.model_path
        source = open_gguf(name, args) or fetch(name, (*FILES, "*.py") if args.trust_remote_code else FILES, args)
        advice = "name another with --tokenizer-path, or send token ids with --skip-tokenizer-init"
        if isinstance(source, Path) and name.upper().endswith("-GGUF") and not is_path(name):
            advice = f"for GGUF give a type, as in {name}:Q4_K_M"
        try:
            if isinstance(source, Path):
                loaded, fallback = _load(source, trust_remote_code=args.trust_remote_code)
            else:
                loaded, fallback = load_gguf_tokenizer(source), None
        except StartupError:
            raise
        except Exception as error:  # each file format fails in its own way
            if name == args.model_path and isinstance(source, Path) and not any(source.glob("*config.json")):
                raise report_no_config(name) from None
            cause = " ".join(str(error).split())[:300]
            raise StartupError(f"the tokenizer of {name!r} could not be loaded; {advice} ({cause})") from error
        if not hasattr(loaded, "backend_tokenizer"):
            raise StartupError(f"the tokenizer of {name!r} has no form that the tokenizers library can run; {advice}")
        self.backend = loaded.backend_tokenizer
        template = template or (None if loaded.chat_template else fallback)
        if self.backend.get_vocab_size() <= len(self.backend.get_added_tokens_decoder()):
            # Given a config and no vocabulary, transformers makes up an empty tokenizer.
            raise StartupError(f"{name!r} has no tokenizer files; {advice}")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_token_id: int | None = loaded.eos_token_id
        self.info: dict[str, Any] = {
            **{name: getattr(loaded, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
            "chat_template": template.source if template else loaded.chat_template,
            "tokenizer_class": type(loaded).__name__,
            "vocab_size": self.backend.get_vocab_size(),
        }
        self.token_texts = TokenTexts(self.backend, skip_special_tokens=False)
        added = self.backend.get_added_tokens_decoder().values()
        self.special_tokens: tuple[str, ...] = tuple(token.content for token in added if token.special)
        self.chat = ChatRenderer(loaded, template, args.tool_call_parser, args.reasoning_parser)

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> Iterator[list[int]]:
        """The ids of each text. Other threads run meanwhile."""
        return (encoding.ids for encoding in encode_in_groups(self.backend, texts, add_special_tokens))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        """A whole document's text. Other threads run meanwhile."""
        text: str = _call(len(token_ids), self.backend.decode_batch, [list(token_ids)], skip_special_tokens)[0]
        return text

    def count_decoded_chars(self, token_ids: Iterable[int]) -> int:
        """About the length of these tokens' text, found without decoding them."""
        return sum(len(self.backend.id_to_token(token) or "") * count for token, count in Counter(token_ids).items())


def encode_in_groups(backend: Any, rows: Sequence[Row], add_special_tokens: bool = True) -> Iterator[Any]:
    """The library's `Encoding` of each text, or pair of texts."""
    encode = partial(backend.encode_batch_fast, add_special_tokens=add_special_tokens)
    for group, num_bytes in _group(rows):
        yield from _call(num_bytes, encode, group)


def count_bytes(row: Row) -> int:
    """In UTF-8."""
    if not isinstance(row, str):
        return sum(map(count_bytes, row))
    return len(row) if row.isascii() else len(row.encode(errors="replace"))


def _group(rows: Iterable[Row]) -> Iterator[tuple[list[Row], int]]:
    """The runs of rows to tokenise together, each with its size in bytes. A very long row goes alone."""
    group: list[Row] = []
    total = 0
    for row in rows:
        size = count_bytes(row)
        if len(group) == TEXTS_PER_CALL or (group and total + size > BYTES_PER_CALL):
            yield group, total
            group, total = [], 0
        group.append(row)
        total += size
    if group:
        yield group, total


def _call(size: int, work: Callable[..., T], *arguments: Any) -> T:
    scope = CancelScope.current()
    if size <= MAX_INLINE_BYTES:
        return scope.run(work, *arguments)
    return scope.wait(_pools.submit(size, lambda: scope.run(work, *arguments)))


def load_auto(folder: Path, *, trust_remote_code: bool) -> Any:
    """`AutoTokenizer`'s choice, unless that is `mistral_common`, which it prefers if installed, or is wrong."""
    import transformers

    loaded = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=trust_remote_code, mistral_format=False
    )
    # DeepSeek's Llamas name this class for a byte-level vocabulary, with which it would drop every space. Older
    # releases of transformers correct that only by the model's id, which a folder does not have.
    if type(loaded) is transformers.LlamaTokenizer:
        decoder = _read_settings(folder / "tokenizer.json").get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return loaded


def _load(folder: Path, *, trust_remote_code: bool) -> tuple[Any, TemplateSource | None]:
    """transformers' tokenizer, and the chat template to use if it has none."""
    import transformers

    settings = _read_settings(folder / "tokenizer_config.json")
    kind = str(settings.get("tokenizer_class") or _read_settings(folder / "config.json").get("tokenizer_class"))
    recipe = RECIPES.get(kind.removesuffix("Fast"))
    if recipe and (folder / recipe.file).is_file():
        return rebuild(folder, recipe, settings), NAMED[recipe.template] if recipe.template else None

    code = settings.get("auto_map") or {}
    if trust_remote_code or not (isinstance(code, list) or "AutoTokenizer" in code) or hasattr(transformers, kind):
        loaded = load_auto(folder, trust_remote_code=trust_remote_code)
    elif (folder / "tokenizer.json").is_file():
        loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    else:
        raise StartupError(f"the tokenizer {kind} is code from the checkpoint; add --trust-remote-code to let it run")
    # A vision-language model's processor may have a template of its own.
    loaded.chat_template = _read_settings(folder / "chat_template.json").get("chat_template") or loaded.chat_template
    return loaded, None


def _read_settings(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
