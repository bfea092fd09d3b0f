"""A hash of the weights as they lie in memory on all ranks, for the disk tier's keys and for disaggregation.

Hashing what is loaded, rather than the checkpoint's files, covers quantization at load, sharding and weight updates.
"""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from radixlm.distributed import ProcessGroup
from radixlm.layers.weights import Weighted
from radixlm.worker.offload import WeightOffloader

SLICE_BYTES = 1 << 26  # copied from a GPU at once
NUM_THREADS = 4
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightDigest:
    """Every rank builds and updates it at the same time."""

    def __init__(self, model: object, offloader: WeightOffloader | None, ranks: ProcessGroup | None) -> None:
        self._ranks, self._offloaded = ranks, offloader.find_host_copies() if offloader else {}
        # Each layer's hash is kept, so that an update reads only the layers that it has changed.
        self._parts = list(_walk(model, set()))
        self._hashes = [b""] * len(self._parts)
        self.value = ""
        self.update(self._parts)

    def update(self, layers: Collection[object]) -> None:
        changed = set(map(id, layers))
        indices = [index for index, part in enumerate(self._parts) if id(part) in changed]
        with ThreadPoolExecutor(NUM_THREADS) as threads:
            for index, digest in zip(indices, threads.map(self._hash, (self._parts[i] for i in indices)), strict=True):
                self._hashes[index] = digest
        own = xxhash.xxh3_128_hexdigest(b"".join(self._hashes))
        self.value = "+".join(self._ranks.all_gather_values(own, str) if self._ranks else [own])

    @torch.inference_mode()
    def _hash(self, part: object) -> bytes:
        digest, seen = xxhash.xxh3_128(), {id(part)}
        pending = [part]
        while pending:
            value = pending.pop()
            if isinstance(value, Weighted):
                pending += _walk(vars(value), seen)
            elif not isinstance(value, Tensor):
                digest.update(repr(value).encode())
            elif not value.is_meta:
                digest.update(repr((value.dtype, value.shape)).encode())
                for piece in self._offloaded.get(id(value)) or _split(value):
                    digest.update(np.ascontiguousarray(piece.cpu().numpy()).data)
        return digest.digest()


def _split(tensor: Tensor) -> Sequence[Tensor]:
    """Its rows in slices, as integers, since NumPy has neither bfloat16 nor FP8."""
    rows = torch.atleast_1d(tensor.detach()).view(INTEGERS[tensor.itemsize])
    return rows.split(max(SLICE_BYTES * len(rows) // rows.nbytes, 1)) if rows.numel() else ()


def _walk(value: object, seen: set[int]) -> Iterator[object]:
    """The tensors, plain values and weight-owning layers below `value`, without looking inside those layers."""
    if value is None or isinstance(value, bool | int | float | str | Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item, seen)
    elif id(value) not in seen and not hasattr(value, "to_dict"):  # a transformers config holds paths too
        seen.add(id(value))
        if isinstance(value, Weighted):
            yield value
        elif isinstance(value, torch.nn.Module):
            yield from _walk(vars(value), seen)
        elif is_dataclass(value):
            yield from _walk([getattr(value, field.name, None) for field in fields(value)], seen)
