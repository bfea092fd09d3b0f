"""Reads the tensors that a caller hands to `Engine`, and saves them for an engine core in another process."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from radixlm.errors import RequestError, first_line
from radixlm.utils import serialize_tensors
from radixlm.worker.weight_sources import view_bytes

Pairs = list[tuple[str, Any]]


def list_pairs(field: str, given: Any, load_format: str | None) -> Pairs:
    """From pairs, a mapping, or SGLang's flattened bucket. Work that is queued on their GPUs is finished first."""
    if load_format == "flattened_bucket":
        given = _split_bucket(field, given)
    pairs = list(given.items() if isinstance(given, Mapping) else given)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
        raise RequestError(field, "expected (name, tensor) pairs")
    for device in {tensor.device for _, tensor in pairs if isinstance(tensor, torch.Tensor) and tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # the engine reads them on another thread's stream
    return pairs


def find_obstacle(pairs: Pairs) -> str | None:
    """Why they cannot be saved, if so."""
    is_plain = all(isinstance(tensor, torch.Tensor) and not tensor.is_meta for _, tensor in pairs)
    return None if is_plain and len(dict(pairs)) == len(pairs) else "each name must come once, with a torch.Tensor"


@contextmanager
def saved(pairs: Pairs) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="radixlm-") as folder:
        path = Path(folder, "update.safetensors")
        path.write_bytes(serialize_tensors(pairs))
        yield path


def _split_bucket(field: str, bucket: Any) -> Pairs:
    try:
        octets = bucket["flattened_tensor"]
        entries = [entry if isinstance(entry, Mapping) else vars(entry) for entry in bucket["metadata"]]
        return [(e["name"], view_bytes(octets[e["start_idx"] : e["end_idx"]], e["dtype"], e["shape"])) for e in entries]
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        expected = "flattened_tensor, and metadata with each name, dtype, shape, start_idx and end_idx"
        raise RequestError(field, f"a flattened bucket needs {expected} ({first_line(error)})") from None
