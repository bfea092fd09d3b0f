"""`--cpu-offload-gb`: the matrices of some blocks live in host memory, and pass through two buffers on the device.

A block's matrices always have the same addresses, in one of the buffers. While it and the blocks after it compute, the
next offloaded block is copied into the other, on a stream of its own. The blocks are spread evenly, so that each copy
has as much computing as possible to hide behind.
"""

import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.hardware import GIB, measure_host_memory
from radixlm.kernels.operands import Matrix, MixedMatrix
from radixlm.kernels.transfer import Fence, SideStream
from radixlm.layers import Decoder
from radixlm.layers.weights import Weighted, find_weighted
from radixlm.models.transformers_backend import TransformersDecoder

logger = logging.getLogger(__name__)
BLOCK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is taken in pieces of one
ALIGNMENT = 512  # as PyTorch's own allocations on a GPU


class OffloadedTensor(NamedTuple):
    """A field of a matrix. Meanwhile that holds a tensor without memory."""

    matrix: Matrix
    name: str
    pieces: list[Tensor]  # its bytes on the host


@dataclass(eq=False)
class OffloadedBlock:
    moved: list[OffloadedTensor] = field(default_factory=list)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # to the buffer, from the host
    fence: Fence | None = None  # while the buffer holds it, or is about to


class WeightOffloader:
    def __init__(self, model: Decoder, num_bytes: float, bytes_per_weight: float, device: torch.device) -> None:
        """Chooses the fewest blocks that make up `num_bytes`, or all."""
        if isinstance(model, TransformersDecoder):
            raise StartupError("--cpu-offload-gb does not cover transformers' layers; leave it out for this model")
        if device.type == "cpu":
            logger.warning("--cpu-offload-gb only costs time and memory on a CPU")
        layers = [[layer for _, layer in find_weighted(block)] for block in model.blocks]
        sizes = [int(sum(layer.count_weights() for layer in some) * bytes_per_weight) for some in layers]
        for count in range(1, len(sizes) + 1):
            chosen = [(2 * i + 1) * len(sizes) // (2 * count) for i in range(count)]
            if sum(sizes[index] for index in chosen) >= num_bytes:
                break
        self.host_bytes = sum(sizes[index] for index in chosen)  # estimated, until the weights are loaded
        self.buffer_bytes = sum(max((sizes[index] for index in chosen[side::2]), default=0) for side in (0, 1))
        if self.host_bytes > (free := measure_host_memory()[0]):
            raise StartupError(f"the host has {free / 10**9:.1f} GB free; lower --cpu-offload-gb")
        self._blocks = [OffloadedBlock() for _ in chosen]
        self._places = {index: place for place, index in enumerate(chosen)}
        self._owners = {id(layer): self._blocks[self._places[index]] for index in chosen for layer in layers[index]}
        self._device, self._stream = device, SideStream(device)
        self._held: dict[int, OffloadedBlock] = {}  # by buffer
        self._unused = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    @property
    def saved_bytes(self) -> int:
        """Of the device's memory."""
        return self.host_bytes - self.buffer_bytes

    def take(self, layer: Weighted) -> None:
        """Move a layer to the host if it is one of the chosen, as soon as it is loaded. For any thread."""
        block = self._owners.get(id(layer))
        for matrix in _find_matrices(layer) if block else ():
            for name, tensor in list(vars(matrix).items()):
                if block and isinstance(tensor, Tensor) and not tensor.is_meta and tensor.is_contiguous():
                    pieces = self._allocate(tensor.nbytes)
                    for piece, part in zip(pieces, _cut(tensor.flatten().view(torch.uint8), pieces), strict=True):
                        piece.copy_(part)
                    block.moved.append(OffloadedTensor(matrix, name, pieces))
                    vars(matrix)[name] = tensor.to("meta")

    def connect(self) -> None:
        """Once all is loaded, give the matrices their places in the buffers."""
        self.host_bytes = self.buffer_bytes = 0
        for blocks in self._blocks[0::2], self._blocks[1::2]:
            size = max((sum(_align(moved.pieces) for moved in block.moved) for block in blocks), default=0)
            buffer = torch.zeros(size, dtype=torch.uint8, device=self._device)
            self.buffer_bytes += size
            for block in blocks:
                rest = buffer
                for matrix, name, pieces in block.moved:
                    blank = vars(matrix)[name]
                    place, rest = rest[: blank.nbytes], rest[_align(pieces) :]
                    vars(matrix)[name] = place.view(blank.dtype).view(blank.shape)
                    block.copies += zip(_cut(place, pieces), pieces, strict=True)
                    self.host_bytes += blank.nbytes
        logger.info("%d blocks stay in %.2f GiB of host memory", len(self._blocks), self.host_bytes / GIB)

    def find_host_copies(self) -> dict[int, list[Tensor]]:
        """By the id of an offloaded tensor, whose memory it shares with others: its bytes on the host."""
        return {id(vars(matrix)[name]): pieces for block in self._blocks for matrix, name, pieces in block.moved}

    def __call__(self, layer: int, x: Tensor) -> None:
        """One of `Batch.taps`: block `layer` comes next."""
        if (place := self._places.get(layer)) is None:
            return
        fence, upcoming = self._fetch(place), (place + 1) % len(self._blocks)
        if upcoming % 2 != place % 2:
            self._fetch(upcoming)
        fence.hold_back(self._device)

    def _fetch(self, place: int) -> Fence:
        block = self._blocks[place]
        if block.fence is None:
            if previous := self._held.get(place % 2):
                previous.fence = None
            with self._stream.follow():  # so whatever reads the buffer has ended
                for target, source in block.copies:
                    target.copy_(source, non_blocking=True)
                self._held[place % 2], block.fence = block, Fence(self._device)
        return block.fence

    def _allocate(self, num_bytes: int) -> list[Tensor]:
        pieces = []
        with self._lock:
            while num_bytes:
                if not len(self._unused):
                    self._unused = torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
                pieces.append(self._unused[:num_bytes])
                self._unused = self._unused[num_bytes + -num_bytes % ALIGNMENT :]
                num_bytes -= len(pieces[-1])
        return pieces


def _find_matrices(value: object) -> Iterator[Matrix]:
    if isinstance(value, MixedMatrix):
        yield from value.pieces
    elif isinstance(value, Matrix):
        yield value
    elif isinstance(value, list | tuple) or (is_dataclass(value) and not isinstance(value, type)):
        for item in value if isinstance(value, list | tuple) else vars(value).values():
            yield from _find_matrices(item)


def _cut(values: Tensor, pieces: list[Tensor]) -> list[Tensor]:
    return list(values.split([len(piece) for piece in pieces]))


def _align(pieces: list[Tensor]) -> int:
    return -(-sum(map(len, pieces)) // ALIGNMENT) * ALIGNMENT
