"""`NGramEmbeddingOps` for a CPU. The kernels are in `jit/ngram_embedding.py`."""

from typing import NamedTuple

from torch import Tensor

from radixlm.kernels.cpu.arguments import Element, Floats, Ints, KernelVariant, Stored, Words
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.packing import ELEMENTS
from radixlm.kernels.ngram_embedding import GateNorms, HashedTable, NGramEmbeddingOps, NGramHashes, upload_hashes
from radixlm.kernels.operands import KVView, Rows


class LookUpNgramsArgs(NamedTuple):
    out: Floats
    table: Stored
    scales: Floats  # may be null
    hashes: Words  # from `upload_hashes`
    tokens: Ints
    slots: Ints
    positions: Ints
    tokens_stride: int
    separator: int
    max_length: int
    num_heads: int
    dim: int


class GateNgramsArgs(NamedTuple):
    out: Floats
    x: Floats
    keys_and_value: Floats
    key_norm: Floats
    query_norm: Floats
    output_norm: Floats
    eps: float
    num_streams: int
    hidden: int


class DilatedHistory(NamedTuple):
    """The convolution's inputs, in this step and in the states."""

    x: Floats
    pool: Floats
    spans: Ints
    num_past: int
    num_channels: int
    num_states: int
    part_floats: int


class DilatedConvArgs(NamedTuple):
    history: DilatedHistory
    out: Floats
    taps: Floats
    owners: Ints
    dilation: int
    adds: int


class SaveHistoryArgs(NamedTuple):
    history: DilatedHistory
    stops: Ints


class CpuNGramEmbeddingOps(NGramEmbeddingOps):
    def prepare(self, table: HashedTable) -> None:
        plain = map(KernelVariant, (GateNgramsArgs, DilatedConvArgs, SaveHistoryArgs))
        load_kernels([KernelVariant(LookUpNgramsArgs, _find_element(table)), *plain])

    def look_up(self, tokens: Tensor, rows: Rows, hashes: NGramHashes, table: HashedTable) -> Tensor:
        num_heads, dim = len(hashes.sizes), table.values.shape[1]
        out: Tensor = self.kernels.empty(len(rows.slots), num_heads * dim)
        given = (upload_hashes(hashes, out.device), tokens, rows.slots, rows.positions, tokens.stride(0))
        sizes = (len(hashes.multipliers), num_heads, dim)
        look_up = LookUpNgramsArgs(out, table.values, table.scales, *given, hashes.separator, *sizes)
        self.kernels.launch(Launch(look_up, len(out) * num_heads, _find_element(table)))
        return out

    def gate(self, x: Tensor, keys_and_value: Tensor, norms: GateNorms) -> Tensor:
        (key, query, output), (num_streams, hidden) = norms, norms.key.weight.shape
        out: Tensor = self.kernels.empty(*x.shape)
        weights = (key.weight, query.weight, output.weight, key.eps)
        gate = GateNgramsArgs(out, x, keys_and_value, *weights, num_streams, hidden)
        self.kernels.launch(Launch(gate, len(x) * num_streams))
        return out

    def convolve(self, x: Tensor, taps: Tensor, dilation: int, states: KVView, add_to: Tensor | None) -> Tensor:
        out: Tensor = self.kernels.empty(*x.shape) if add_to is None else add_to
        work, (_, num_states, part_floats) = states.work, states.pool.shape
        sizes = ((len(taps) - 1) * dilation, x.shape[1], num_states, part_floats)
        history = DilatedHistory(x, states.pool, work["spans"], *sizes)
        self.kernels.launch(
            Launch(DilatedConvArgs(history, out, taps, work["owners"], dilation, out is add_to), len(x)),
            Launch(SaveHistoryArgs(history, work["stops"]), len(work["spans"])),
        )
        return out


def _find_element(table: HashedTable) -> Element:
    return ELEMENTS[table.values.dtype] if table.scales is None else "e4m3"
