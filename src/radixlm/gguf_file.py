"""Finds the GGUF file that a model's name stands for, and reads its metadata and its list of tensors.

A GGUF file is another source of what a checkpoint folder holds. `checkpoint/gguf_config.py` makes a config of it,
`text/gguf_tokenizer.py` a tokenizer and `model_loader/gguf_weights.py` the tensors, all in transformers' terms.
"""

import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from radixlm import hub
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, one_line

MAGIC = b"GGUF"
SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
# Files that are published beside a model, in either case. The names of the first kinds end in a type, like the model's.
TYPED_COMPANIONS = ("*mmproj*", "mtp-*")
COMPANIONS = (*TYPED_COMPANIONS, "*imatrix*")
CHECKPOINT_FILES = ("*.safetensors", "*.bin", "*.pt", "tokenizer*")  # many GGUF repositories have a config.json too
STRING_LENGTH = struct.Struct("<Q")
REQUIRED: Any = object()


class GgufTensor(NamedTuple):
    type: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # in PyTorch's order
    path: Path
    offset: int
    num_bytes: int


@dataclass(frozen=True)
class GgufFile:
    """A model's metadata, and the tensors of all of its split files."""

    path: Path
    metadata: Mapping[str, Any]  # an array is a function that decodes it, since a vocabulary is large
    tensors: Mapping[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture", str))

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """A value, checked to be of the type `kind`. A key that starts with a dot is one of the architecture's."""
        key = self.architecture + key if key.startswith(".") else key
        if (value := self.metadata.get(key)) is None:
            if default is REQUIRED:
                raise self.refuse(f"lacks {key}")
            return default
        try:
            return msgspec.convert(value() if callable(value) else value, kind)
        except msgspec.ValidationError as error:
            raise self.refuse(f"has an unfit {key} ({error})") from None

    def refuse(self, problem: str, advice: str = "convert the model again, or use its safetensors") -> StartupError:
        return StartupError(f"{self.path} {problem}; {advice}")


def open_gguf(name: str, args: ServerArgs) -> GgufFile | None:
    """None if `name` is not a GGUF file, a folder with nothing else to load, or ORG/REPO:TYPE."""
    if (path := find_gguf(name, args)) is None:
        return None
    first, *others = map(_read, paths := list_splits(path))
    tensors = {name: tensor for part in (first, *others) for name, tensor in part.tensors.items()}
    if first.get("split.count", int, 0) > len(paths):
        raise first.refuse("is one of several split files", "keep their names, which end like -00001-of-00003.gguf")
    if first.get("split.tensors.count", int, len(tensors)) != len(tensors):
        raise first.refuse("and its other split files do not belong together", "download them again")
    if (kind := first.get("general.type", str, "model")) != "model":
        raise first.refuse(f"is of the type {kind!r:.40}, and not a model", "give the model's own file")
    return GgufFile(first.path, first.metadata, tensors)


def find_gguf(name: str, args: ServerArgs) -> Path | None:
    repository, tag = hub.split_tag(name)
    if tag:
        return _fetch_tagged(repository, tag, args)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        is_checkpoint = any(any(path.glob(pattern)) for pattern in CHECKPOINT_FILES)
        return None if is_checkpoint else _choose(name, list(path.glob("*.gguf")))
    if os.path.isfile(path):  # whatever its name, since Ollama's have no suffix
        return path
    if name.lower().endswith(".gguf") and (name.count("/") != 1 or hub.is_path(name) or os.path.isdir(path.parent)):
        raise StartupError(f"the file {name!r} does not exist; check the path, or give ORG/REPO:Q4_K_M to download one")
    return None


def list_splits(path: Path) -> list[Path]:
    """All of the files that `path` is one of."""
    if not (split := SPLIT.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{split[1]}-{i:05}-of-{split[3]}.gguf") for i in range(1, max(int(split[3]), 1) + 1)]


def _fetch_tagged(repository: str, tag: str, args: ServerArgs) -> Path:
    """`tag` is a file's name, or the end of it in either case."""
    stem = tag.removesuffix(".gguf")
    stem = split[1] if (split := SPLIT.fullmatch(tag)) else stem
    ending = _ignore_case(escape(stem))
    companions = [f"{folder}{_ignore_case(name)}" for name in TYPED_COMPANIONS for folder in ("", "*/")]
    for start in "", "*[!D][-._/]", "*[-._/]":  # NAME-UD-Q4_K_M may stand beside NAME-Q4_K_M, which then is meant
        patterns = [f"{start}{ending}.gguf", f"{start}{ending}-?????-of-?????.gguf"]
        folder = hub.fetch(repository, [*patterns, ".gitattributes"], args, companions)  # the hub warns of no match
        if found := _choose(f"{repository}:{tag}", hub.list_matches(folder, patterns)):
            return found
    raise StartupError(f"{repository!r} has no GGUF file whose name ends in {tag!r}; look at its list of files")


def _ignore_case(pattern: str) -> str:
    return "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in pattern)


def _choose(name: str, paths: list[Path]) -> Path | None:
    paths = [path for path in paths if not any(fnmatchcase(path.name.lower(), each) for each in COMPANIONS)]
    models = sorted({list_splits(path)[0] for path in paths})
    if len(models) > 1:
        raise StartupError(f"{name!r} has several GGUF models; name one of {', '.join(path.name for path in models)}")
    return models[0] if models else None


def _read(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            start, found = file.read(8), os.fstat(file.fileno())
    except FileNotFoundError:
        raise StartupError(f"the split file {path} is missing; download it again") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); check its permissions") from None
    if not start.startswith(MAGIC):
        advice = "for other formats, give the checkpoint's folder"
        if path.suffix.lower() == ".gguf":
            advice = "download it again, since a web page or a Git LFS pointer may have been saved in its place"
        raise StartupError(f"{path} ({found.st_size:,} bytes) is not a GGUF file; {advice}")
    if start[4:6] == b"\0\0":
        raise StartupError(f"{path} is big-endian; convert it with gguf-convert-endian")
    return _parse(path, found.st_size, found.st_mtime_ns)


@lru_cache(maxsize=4)
def _parse(path: Path, size: int, modified: int) -> GgufFile:
    """`modified` is part of the cache's key."""
    import gguf

    class Reader(gguf.GGUFReader):
        """Checks that the file is long enough, and reads an array in one piece.

        The package makes NumPy arrays for each element, which takes many seconds for a vocabulary.
        """

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if (end := offset + np.dtype(dtype).itemsize * int(count)) > size:
                raise EOFError
            return np.asarray(self.data)[offset:end].view(dtype)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            code, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
            if (kind := gguf.GGUFValueType(code)) == gguf.GGUFValueType.STRING:
                num_bytes = _measure_strings(self.data.data[orig_offs + 12 :], count)
                values = self._get(orig_offs + 12, np.uint8, num_bytes)
            else:
                values = self._get(orig_offs + 12, self.gguf_scalar_to_np[kind], count)
            return 12 + values.nbytes, [values], [0], [gguf.GGUFValueType.ARRAY, kind]

    def decode(field: Any) -> Any:
        values = field.parts[-1].copy()  # so that the file is unmapped with the reader
        if field.types == [gguf.GGUFValueType.STRING]:
            return values.tobytes().decode(errors="replace")
        if len(field.types) == 1:  # by its shortest digits, so that 1e-5 comes back as it was written
            return float(str(values[0])) if values.dtype.kind == "f" else values.item()
        return partial(_split_strings, values.tobytes()) if gguf.GGUFValueType.STRING in field.types else values.tolist

    try:
        with np.errstate(over="raise"):
            reader = Reader(path)
        _check_layout(reader)
    except (EOFError, struct.error):
        raise StartupError(f"{path} is cut off after {size:,} bytes; download it again") from None
    except (OSError, ValueError, KeyError, IndexError, ArithmeticError) as error:
        raise StartupError(
            f"{path} is damaged, or newer than the gguf package ({one_line(error)}); download it again, or upgrade gguf"
        ) from error
    tensors = {
        each.name: GgufTensor(
            each.tensor_type.name, tuple(each.shape.tolist()[::-1]), path, each.data_offset, each.n_bytes
        )
        for each in reader.tensors
    }
    return GgufFile(path, {key: decode(field) for key, field in reader.fields.items()}, tensors)


def _check_layout(reader: Any) -> None:
    """The format has no checksum. With a damaged offset, size or type, a tensor would be read from other bytes."""
    end = reader.data_offset
    for tensor in sorted(reader.tensors, key=lambda each: each.data_offset):
        if tensor.data_offset != end or not (tensor.n_bytes and len(tensor.shape)):
            raise ValueError(f"{tensor.name!r:.100} is empty, or does not follow the tensor before it")
        end += tensor.n_bytes + -tensor.n_bytes % int(reader.alignment)


def _measure_strings(data: memoryview, count: int) -> int:
    end, read_length = 0, STRING_LENGTH.unpack_from
    for _ in range(count):
        end += 8 + read_length(data, end)[0]
    return end


def _split_strings(data: bytes) -> list[str]:
    strings, end, read_length = [], 0, STRING_LENGTH.unpack_from
    while (start := end + 8) <= len(data):
        end = start + read_length(data, end)[0]
        strings.append(data[start:end].decode(errors="replace"))
    return strings
