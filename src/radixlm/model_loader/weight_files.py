"""Opens a checkpoint's weight files (safetensors or PyTorch's, single or sharded) as one table of lazy tensors."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from radixlm import hub
from radixlm.checkpoint import read_json
from radixlm.config import ServerArgs
from radixlm.errors import StartupError, one_line
from radixlm.gguf_file import open_gguf

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
DTYPES |= {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
INTEGERS = (torch.int64, torch.int32)
HASH_TABLE = ".tid2eid"  # ends the name of the one tensor that layers read as integers
# For each format: its index of shards, and the pattern of the files that transformers writes.
FORMATS = {
    "safetensors": ("model.safetensors.index.json", "model*.safetensors"),
    "pt": ("pytorch_model.bin.index.json", "pytorch_model*.bin"),
}


class StoredTensor(NamedTuple):
    dtype: torch.dtype | str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class WeightFiles:
    """A `WeightSource` over files. `unread` has the tensors that no layer has asked for yet."""

    def __init__(self, paths: list[Path], *, is_trusted: bool = False, may_overlap: bool = True) -> None:
        """PyTorch's files are pickles, so they are opened only if the operator named them (`is_trusted`)."""
        self.tensors: dict[str, StoredTensor] = {}
        for path in paths:
            if not path.is_file():
                raise StartupError(f"the shard {path} is missing; download it again")
            if path.suffix != ".safetensors" and not is_trusted:
                raise StartupError(f"{path} is a pickle, which a request may not load; save it as safetensors")
            tensors = _open_safetensors(path) if path.suffix == ".safetensors" else _open_pytorch(path)
            if not may_overlap and (repeated := tensors.keys() & self.tensors.keys()):
                raise StartupError(
                    f"{min(repeated)} is in both {path} and another file, and no index says which to use; "
                    "remove the files of the other checkpoint"
                )
            self.tensors |= tensors
        self.unread = set(self.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (stored := self.tensors.get(name)) is None:
            is_bare = name.removeprefix("model.") in self.tensors
            advice = "add --is-embedding if it is an embedder" if is_bare else "check that config.json belongs to it"
            raise StartupError(f"the checkpoint lacks the tensor {name}; {advice}")
        is_table = name.endswith(HASH_TABLE)
        if stored.shape != shape or stored.dtype not in (INTEGERS if is_table else FLOATS.values()):
            kind = "integers" if is_table else "16-bit or 32-bit floats"
            raise StartupError(
                f"{name} is {stored.dtype} {list(stored.shape)}, but the config needs {kind} of "
                f"shape {list(shape)}; check that config.json belongs to this checkpoint"
            )
        self.unread.discard(name)
        return stored.read()


def open_weights(args: ServerArgs, subfolder: str = "", *, is_trusted: bool = True) -> WeightFiles:
    """The weights of the model, or of a module in one of its folders. Only one format is downloaded."""
    if file := open_gguf(args.model_path, args):
        from radixlm.model_loader.gguf_weights import GgufWeights  # which imports this module

        return GgufWeights(file)
    kinds = list(FORMATS) if args.load_format not in FORMATS else [args.load_format]

    def fetch(*patterns: str) -> Path:  # with config.json, since the hub warns if nothing matches
        within = [(Path(escape(subfolder)) / pattern).as_posix() for pattern in patterns]
        return hub.fetch(args.model_path, ["config.json", *within], args) / subfolder

    for index, pattern in (FORMATS[kind] for kind in kinds):
        folder, whole = fetch(index), pattern.replace("*", "")
        if (folder / index).is_file():
            shards = _list_shards(folder / index)
            fetch(*(escape(path.name) for path in shards))
            # When transformers saves a single file over shards, it removes them but leaves their index.
            if any(path.exists() for path in shards) or not (fetch(whole) / whole).is_file():
                return WeightFiles(shards, is_trusted=is_trusted)
        # Other files may add tensors to the main file. It is read last, so a variant such as model_ema never wins.
        if shards := sorted(fetch(pattern).glob(pattern), key=lambda path: (path.name == whole, path)):
            return WeightFiles(shards, is_trusted=is_trusted, may_overlap=shards[-1].name == whole)
    pattern = "*.pt" if args.load_format == "pt" else "*.safetensors"  # under any name, as AutoGPTQ saves them
    if shards := sorted(fetch(pattern).glob(pattern)):
        return WeightFiles(shards, is_trusted=is_trusted, may_overlap=False)
    wanted = " or ".join(Path(FORMATS[kind][1]).suffix for kind in kinds)
    raise StartupError(f"{folder} has no {wanted} weights; add them, or choose another --load-format")


def _list_shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise StartupError(f"{index} must have a weight_map from tensors to files; download it again")
    return sorted(index.parent / Path(name).name for name in set(names.values()))


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """safetensors validates the header. We keep the offsets, so as not to parse it again for each tensor."""
    try:
        with safe_open(path, "pt"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read ({error}); download it again") from error
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"]), partial(_map, path, 8 + size, entry)
        )
        for name, entry in header.items()
    }


def map_bytes(path: Path, start: int, end: int) -> Tensor:
    """The mapping is freed with the tensor, so loaded weights are not in memory twice."""
    return torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8)[start:]


def _map(path: Path, data_offset: int, entry: dict[str, Any]) -> Tensor:
    dtype, (start, end) = DTYPES[entry["dtype"]], (data_offset + offset for offset in entry["data_offsets"])
    octets = map_bytes(path, start, end)
    return (octets.clone() if start % dtype.itemsize else octets).view(dtype).view(entry["shape"])


def _open_pytorch(path: Path) -> dict[str, StoredTensor]:
    try:  # files from before PyTorch 1.6 are not archives, and cannot be mapped
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the archive's reader and the restricted loader each fail in their own ways
        if "weights_only" in str(error) and not zipfile.is_zipfile(path):
            raise StartupError(
                f"{path} cannot be read: it is damaged, or in the format before PyTorch 1.6, which newer releases "
                "do not load safely; download it again, or use safetensors weights"
            ) from error
        if "weights_only" in str(error):
            problem = "is damaged or holds objects other than tensors, which are never loaded"
            raise StartupError(f"{path} {problem}; use safetensors weights") from error
        raise StartupError(f"{path} cannot be read ({one_line(error)}); download it again") from error
    if not isinstance(state, dict):
        raise StartupError(f"{path} is not a table of tensors; save the model's state_dict")
    tensors = {str(name): tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    return {name: StoredTensor(tensor.dtype, tuple(tensor.shape), tensor.detach) for name, tensor in tensors.items()}
