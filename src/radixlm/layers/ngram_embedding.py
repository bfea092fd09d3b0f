"""Qwen4's hashed n-gram embeddings, which some blocks add to the residual streams. Its config calls them PLE."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.hardware import GIB, measure_host_memory
from radixlm.kernels import Kernels
from radixlm.kernels.ngram_embedding import GateNorms, HashedTable, NGramEmbeddingOps, NGramHashes
from radixlm.kernels.quantized import Quantized, Weight
from radixlm.kernels.transfer import allocate_mapped
from radixlm.layers.batch import Batch
from radixlm.layers.caches import ExtraState
from radixlm.layers.hyper_connections import StreamNorm
from radixlm.layers.linear import Linear
from radixlm.layers.weights import Part, Weighted, WeightSource, read_matrix


@dataclass(eq=False)
class NGramTable(Weighted):
    """It may be larger than all other weights together, and a token reads a few rows, so it stays in host memory."""

    hashes: NGramHashes
    dim: int
    num_stored_rows: int  # with padding, and with the heads of other ranks
    num_shards: int  # the tensors that it is cut into, unless the checkpoint has it as one
    first_row: int = 0  # of this rank's heads
    table: HashedTable = field(init=False, repr=False)
    _device_bytes: int = field(init=False, default=0)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        end_row, table = self.first_row + sum(self.hashes.sizes), None
        for start, shard in self._read_shards(source, str(parts[0]), kernels.dtype):
            codes = shard.codes if isinstance(shard, Quantized) else shard
            table = table or self._allocate(codes.dtype, kernels.device)
            if codes.dtype != table.values.dtype:
                raise StartupError(f"the shards of {parts[0]} differ in type; save them all in one")
            rows = slice(max(self.first_row - start, 0), max(end_row - start, 0))
            own = slice(first := max(start - self.first_row, 0), first + len(codes[rows]))
            table.values[own] = codes[rows]
            if isinstance(shard, Quantized) and table.scales is not None:
                table.scales[own] = shard.scales[rows, 0]
        assert table
        self.table, self._device_bytes = table, table.values.nbytes if kernels.device.type == "cpu" else 0
        kernels.ops(NGramEmbeddingOps).prepare(table)

    def count_host_weights(self) -> int:
        return sum(self.hashes.sizes) * self.dim

    def count_bytes(self) -> int:
        return self._device_bytes

    def take_heads(self, heads: range) -> Self:
        whole, own = self.hashes, slice(heads.start, heads.stop)
        hashes = replace(whole, lengths=whole.lengths[own], sizes=whole.sizes[own])
        return replace(self, hashes=hashes, first_row=whole.first_rows[heads.start])

    def _read_shards(self, source: WeightSource, module: str, dtype: torch.dtype) -> Iterator[tuple[int, Weight]]:
        """Each one's first row and values. Of the quantized types, only FP8 with one scale for a row stays so."""
        is_cut, total = f"{module}.shard_0.weight" in source, self.num_stored_rows
        step = -(-total // self.num_shards) if is_cut else total
        for index, start in enumerate(range(0, total, step)):
            shard = read_matrix(source, module + f".shard_{index}" * is_cut, min(step, total - start), self.dim)
            if isinstance(shard, Quantized) and (shard.kind != "fp8" or shard.scales.shape[1] > 1):
                shard = shard.dequantize().to(dtype)
            yield start, shard

    def _allocate(self, dtype: torch.dtype, device: torch.device) -> HashedTable:
        num_rows = sum(self.hashes.sizes)
        if (needed := num_rows * self.dim * dtype.itemsize) > (free := measure_host_memory()[0]):
            raise StartupError(
                f"the n-gram table needs {needed / GIB:.1f} GiB of host memory, and {free / GIB:.1f} GiB are free; "
                "free some, or use an FP8 checkpoint"
            )
        scales = allocate_mapped((num_rows,), torch.float32, device) if dtype == torch.uint8 else None
        return HashedTable(allocate_mapped((num_rows, self.dim), dtype, device), scales)


@dataclass(eq=False)
class NGramEmbedding:
    """Projects the embeddings of each token's n-grams to a key for each stream, and one value."""

    table: NGramTable
    projection: Linear

    def __call__(self, x: Tensor, batch: Batch, add_to: None) -> Tensor:
        """It has the form of a sublayer, so that ranks can divide it like one."""
        assert batch.tokens is not None
        kernels, table = batch.kernels, self.table
        embeddings = kernels.ops(NGramEmbeddingOps).look_up(batch.tokens, batch.rows, table.hashes, table.table)
        return kernels.linear(embeddings, self.projection.matrix)


@dataclass(eq=False)
class DilatedConvolution(ExtraState):
    """Causal and depthwise, with SiLU after it."""

    num_channels: int
    num_taps: int
    dilation: int
    taps: Tensor = field(init=False, repr=False)

    @property
    def num_state_floats(self) -> int:
        return (self.num_taps - 1) * self.dilation * self.num_channels

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        stored = source.read(f"{parts[0]}.weight", (self.num_channels, 1, self.num_taps))
        self.taps = stored[:, 0].T.to(kernels.device, torch.float32).clone(memory_format=torch.contiguous_format)

    def __call__(self, x: Tensor, batch: Batch, layer: int, add_to: Tensor | None) -> Tensor:
        states = batch.caches[layer, self.INDEX]
        return batch.kernels.ops(NGramEmbeddingOps).convolve(x, self.taps, self.dilation, states, add_to)


@dataclass(eq=False)
class NGramGate:
    """Adds an `NGramEmbedding`'s value to the streams: gated by their keys, and once more through a convolution."""

    key_norm: StreamNorm
    query_norm: StreamNorm
    conv_norm: StreamNorm
    conv: DilatedConvolution

    def __call__(self, x: Tensor, keys_and_value: Tensor, batch: Batch, layer: int) -> None:
        norms = GateNorms(self.key_norm.norm, self.query_norm.norm, self.conv_norm.norm)
        self.conv(batch.kernels.ops(NGramEmbeddingOps).gate(x, keys_and_value, norms), batch, layer, x)
