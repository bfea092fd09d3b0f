"""The computations of `radixlm check-env --kernels`. Between them they launch every kernel of a backend.

A case yields its results, each [row, ...]. It runs once on the kernels under test and once on their specification, with
the same inputs. It uses only the kernels' interface, so it knows nothing of a backend's layouts.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.block_keys import BlockKeyOps
from radixlm.kernels.compressed_attention import CompressedAttentionOps, CompressedHeads
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.hyper_connections import HyperConnectionOps
from radixlm.kernels.lora import NO_LORA, LoraOps
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.mhc import MhcOps, MhcWeights
from radixlm.kernels.mla import LatentHeads, MlaOps
from radixlm.kernels.moe import ExpertWeights, MoeOps, RouterWeights, Routing
from radixlm.kernels.ngram_embedding import GateNorms, HashedTable, NGramEmbeddingOps, NGramHashes
from radixlm.kernels.operands import Frequencies, Heads, Ints, KVView, Layout, Norm, Rows
from radixlm.kernels.quantized import QuantConfig, Quantized
from radixlm.kernels.sparse_attention import IndexHeads, SparseOps
from radixlm.kernels.transfer import allocate_mapped
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.model_runner.slot_tables import create_tables
from radixlm.plan import SharedPrefix

PAGE_SIZE = 16
NUM_SLOTS = 5


class CaseSizes(NamedTuple):
    hidden: int
    row_counts: tuple[int, ...]  # of matrix products; each kind of kernel needs one
    num_heads: int  # of size 128, four to a KV head
    context: int  # a multiple of the page size, and long enough for decoding to split it and to share it
    vocab_size: int


class CaseInputs:
    """Seeded inputs on the device of `kernels`. Their values are exact in bfloat16 and float16."""

    def __init__(self, kernels: Kernels, sizes: CaseSizes) -> None:
        self.kernels, self.sizes, self.device = kernels, sizes, kernels.device
        self._generator = torch.Generator().manual_seed(0)

    def draw(self, *shape: int) -> Tensor:
        """float32 on the host, evenly spread between -2 and 2."""
        return torch.randint(-127, 128, shape, generator=self._generator, dtype=torch.float32).div_(64)

    def weight(self, num_outputs: int, num_inputs: int) -> Tensor:
        """On the host, as in a checkpoint. Its outputs are about as large as its inputs."""
        return self.draw(num_outputs, num_inputs).div_(1 << num_inputs.bit_length() // 2).bfloat16()

    def floats(self, *shape: int) -> Tensor:
        return self.draw(*shape).to(self.device)

    def activations(self, num_rows: int, width: int) -> Tensor:
        return self.kernels.empty(num_rows, width).copy_(self.draw(num_rows, width))

    def ints(self, values: object) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.int32).to(self.device)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.floats(width) / 4, 1e-5)

    def work(self, lists: dict[str, Ints]) -> dict[str, Tensor]:
        return {name: self.ints(values) for name, values in lists.items()}

    def rotations(self, rows: Rows, dim: int) -> Tensor:
        return self.kernels.rotations(rows, Frequencies(self.floats(1, dim // 2).abs() / 64))

    def create_page_table(self) -> Tensor:
        """Scattered pages. All slots but the last begin with the same context."""
        num_shared = self.sizes.context // PAGE_SIZE
        pages = torch.randperm(NUM_SLOTS * (num_shared + 4), generator=self._generator).view(NUM_SLOTS, -1)
        pages[1:-1, :num_shared] = pages[0, :num_shared]
        return self.ints(pages)

    def list_steps(self, *, shares: bool) -> Iterator[tuple[Layout, Rows]]:
        """A long prompt and a short one, then chunks that follow them, and then a token of every sequence."""
        context = self.sizes.context
        yield self.lay_out([(0, 0, context), (4, 0, 5)])
        yield self.lay_out([(0, context, 40), (1, context, 2), (2, context, 1), (4, 5, 1)])
        spans = [(slot, context + own, 1) for slot, own in enumerate((40, 2, 1, 0))] + [(4, 6, 1)]
        yield self.lay_out(spans, [SharedPrefix(context, [0, 1, 2, 3])] if shares else [])

    def lay_out(
        self, spans: list[tuple[int, int, int]], shared: list[SharedPrefix] | None = None
    ) -> tuple[Layout, Rows]:
        """Each span is a slot, a start and a length."""
        slots, starts, lengths = np.array(spans, np.int32).T
        layout = Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, shared or [], None)
        positions = self.ints(np.arange(lengths.sum()) + (starts - layout.first_rows).repeat(lengths))
        return layout, Rows(self.ints(slots.repeat(lengths)), positions, positions, positions)

    def list_recurrent_steps(self, num_floats: int, width: int) -> Iterator[tuple[Tensor, KVView]]:
        pool = torch.zeros(2, num_floats, device=self.device)
        for spans in [(0, 0, 9), (1, 0, 2)], [(1, 2, 1), (0, 9, 70)], [(0, 79, 1), (1, 3, 1)], [(1, 4, 1)]:
            layout, rows = self.lay_out(spans)
            yield self.activations(len(rows.slots), width), KVView(pool, rows.slots, self.work(schedule_states(layout)))


def embeddings_and_norms(given: CaseInputs) -> Iterator[Tensor]:
    kernels, hidden = given.kernels, given.sizes.hidden
    tables = create_tables(2, 64, 1, PAGE_SIZE, given.device)
    tables.tokens[:, :50] = given.ints(np.arange(100).reshape(2, 50)[:, ::-1].copy())
    tables.num_tokens[:] = given.ints([9, 50])
    rows = kernels.locate(tables, *map(given.ints, ([0, 1, 1], [12, 20, 20], [0, 0, 1])))
    yield from (rows.token_ids, rows.positions, given.rotations(rows, 64))
    yield (x := kernels.embed(rows.token_ids, kernels.pack_vocabulary(given.weight(128, hidden)), 1.5))
    yield kernels.select(x, given.ints([2, 0]))
    yield kernels.normalize(x, given.norm(hidden), add_to=given.activations(3, hidden))
    parts, norms = (x, given.activations(3, hidden)), (given.norm(hidden), given.norm(hidden))
    yield kernels.normalize_sum(parts, norms, given.norm(hidden), given.activations(3, hidden), None)
    y = kernels.normalize(x, replace(given.norm(hidden), bias=given.floats(hidden), centered=True))
    kernels.multiply(y, given.activations(3, 2 * hidden), hidden)
    yield y


def matrices(given: CaseInputs, config: QuantConfig | None = None, *, is_ordered: bool = False) -> Iterator[Tensor]:
    kernels, hidden = given.kernels, given.sizes.hidden
    weights = [given.weight(hidden, hidden) for _ in range(2)]
    parts = [config.apply(weight, weight.device) if config else weight for weight in weights]
    order = torch.arange(hidden, dtype=torch.int32).roll(7) if is_ordered else None
    parts = [replace(part, order=order) if isinstance(part, Quantized) else part for part in parts]
    gated, plain, norm = (
        kernels.pack(parts, gate="silu"),
        kernels.pack(parts[:1], given.draw(hidden)),
        given.norm(hidden),
    )
    for num_rows in given.sizes.row_counts:
        x = given.activations(num_rows, hidden)
        yield kernels.linear(x, gated, norm)
        yield kernels.linear(x, plain, add_to=given.activations(num_rows, hidden))
        if config and config.has_blocks:
            yield kernels.mlp(x, gated, plain, norm, given.activations(num_rows, hidden))
    if not is_ordered:
        head = kernels.pack_vocabulary(parts[0])
        yield kernels.logits(kernels.embed(given.ints([3]), head, 1.0), head, norm, 30.0)


def fp4_matrices(given: CaseInputs) -> Iterator[Tensor]:
    """MXFP4. On a GPU, the last step is long enough for the matrix to be dequantized as a whole."""
    hidden, counts = given.sizes.hidden, given.sizes.row_counts
    codes, scales = (given.draw(128, hidden // 2) * 64 + 128).byte(), given.draw(128, hidden // 32).round().exp2() / 64
    matrix = given.kernels.pack([Quantized("fp4", codes, scales.bfloat16())])
    for num_rows in counts[0], counts[1], 3 * counts[-1]:
        yield given.kernels.linear(given.activations(num_rows, hidden), matrix)


def attention(
    given: CaseInputs, dim: int = 128, window: int | None = None, *, is_fp8: bool = False
) -> Iterator[Tensor]:
    """Keys for an FP8 cache are not normalised or rotated, so that both sides round the same values."""
    kernels, num_heads, pages = given.kernels, given.sizes.num_heads, given.create_page_table()
    heads = Heads(num_heads, num_heads // 4, dim, dim**-0.5, window)
    norms = None if is_fp8 else (given.norm(dim), given.norm(dim))
    if is_fp8:
        kernels = copy(kernels)
        kernels.cache_dtype = torch.float8_e4m3fn
    pool = kernels.allocate_pool(1, pages.numel(), PAGE_SIZE, heads)[0]
    for layout, rows in given.list_steps(shares=window is None):
        qkv = given.activations(len(rows.slots), (heads.num_query + 2 * heads.num_kv) * dim)
        view = KVView(pool, pages, given.work(kernels.schedule(layout, heads)))
        kernels.rotate_and_store(qkv, heads, norms, None if is_fp8 else given.rotations(rows, dim), rows, view)
        yield kernels.attend(qkv, heads, rows, view)


def latent_attention(given: CaseInputs, num_ranks: int = 1) -> Iterator[Tensor]:
    ops, pages = given.kernels.ops(MlaOps), given.create_page_table()
    heads = LatentHeads(given.sizes.num_heads // num_ranks, min(given.sizes.hidden, 512), 128, 64, 128, 0.07)
    up = ops.pack(given.weight(heads.count * (heads.plain_dim + heads.value_dim), heads.rank), heads)
    pool, norm = ops.allocate_pool(1, pages.numel(), PAGE_SIZE, heads)[0], given.norm(heads.rank)
    for layout, rows in given.list_steps(shares=True):
        x = given.activations(len(rows.slots), heads.count * heads.query_dim + heads.cached_dim)
        view = KVView(pool, pages, given.work(ops.schedule(layout, heads)))
        yield ops.attend(x, x, heads, norm, up, given.rotations(rows, heads.rotary_dim), rows, view)


def sparse_attention(given: CaseInputs) -> Iterator[Tensor]:
    """The labels of double sparsity serve as index keys. Their scores are exact, so both sides select alike."""
    kernels, ops, pages = given.kernels, given.kernels.ops(SparseOps), given.create_page_table()
    heads = Heads(given.sizes.num_heads, given.sizes.num_heads // 4, 128, 0.09)
    index = IndexHeads(1, 32, given.sizes.context // 4, num_keys=heads.num_kv, has_relu=False)
    channels = given.ints(np.arange(heads.num_kv * index.dim).reshape(heads.num_kv, -1) % heads.dim)
    kv = KVView(kernels.allocate_pool(1, pages.numel(), PAGE_SIZE, heads)[0], pages, {})
    labels = KVView(ops.allocate_pool(1, pages.numel(), PAGE_SIZE, channels.numel())[0], pages, {})
    for _, rows in given.list_steps(shares=False):
        qkv = given.activations(len(rows.slots), (heads.num_query + 2 * heads.num_kv) * heads.dim).round_()
        kernels.rotate_and_store(qkv, heads, None, None, rows, kv)
        queries = ops.label(qkv, heads, channels, rows, kv, labels)
    selection = ops.select(queries, None, index, rows, labels, given.ints([0, 1, 3]))
    yield selection.positions.flatten(1)
    first_key = selection._replace(positions=selection.positions[:, :1].contiguous())
    yield ops.view_latents(first_key, rows, labels)[1].pages
    view = replace(kv, work=given.work(ops.schedule(len(selection.counts), heads, index)))
    yield ops.attend(qkv, heads, selection, rows, view, given.activations(len(qkv), heads.num_query * heads.dim))


def block_keys(given: CaseInputs) -> Iterator[Tensor]:
    ops, dim, pages = given.kernels.ops(SparseOps), 128, given.ints([[1, 0]])
    view, (_, rows) = KVView(ops.allocate_pool(1, 2, PAGE_SIZE, dim + 64)[0], pages, {}), given.lay_out([(0, 0, 32)])
    ops.store(given.activations(32, dim + 64), rows, view)
    given.kernels.ops(BlockKeyOps).pool(4, given.norm(dim), rows, view)
    yield view.pool.flatten(0, 1)


def compressed_attention(given: CaseInputs) -> Iterator[Tensor]:
    ops, sparse = given.kernels.ops(CompressedAttentionOps), given.kernels.ops(SparseOps)
    heads = CompressedHeads(given.sizes.num_heads, 2, min(given.sizes.hidden, 512), 128, 4)
    pages = given.ints([range(10)])
    shapes = (PAGE_SIZE, heads.dim), (PAGE_SIZE, 4 * heads.dim + 64), (PAGE_SIZE // heads.ratio, heads.dim)
    recent, inputs, entries = (KVView(sparse.allocate_pool(1, 10, *n)[0], pages, {}, None, PAGE_SIZE) for n in shapes)
    _, rows = given.lay_out([(0, 0, 150)])
    for view in recent, inputs:
        sparse.store(given.activations(150, view.pool.shape[2]), rows, view)
    pooled = ops.compress(given.floats(heads.ratio, 2 * heads.dim), given.norm(heads.dim), rows, inputs)
    sparse.store(pooled, rows, entries, heads.ratio)
    _, rows = given.lay_out([(0, 2, 2), (0, 149, 1)])
    queries, rotations = given.activations(3, heads.count * heads.dim), given.rotations(rows, 64)
    ops.rotate(queries, heads.dim, given.norm(heads.dim), rotations)
    yield from ops.attend(queries, heads, given.floats(heads.count), rotations, rows, recent, entries, None)


def experts(given: CaseInputs, config: QuantConfig | None = None) -> Iterator[Tensor]:
    """Each row has a large input for each of two experts, so that rounding cannot change its picks."""
    kernels, hidden, routing = given.kernels, given.sizes.hidden, Routing(8, 2, normalized=True, num_shared=1)
    inner = max(hidden // 8, 32)
    weights = [given.weight(routing.num_experts * n, m) for n, m in ((inner, hidden), (inner, hidden), (hidden, inner))]
    *ups, down = (config.apply(weight, weight.device) if config else weight for weight in weights)
    bank = ExpertWeights(kernels.pack(ups, gate="silu"), kernels.pack([down]), inner, hidden)
    router = RouterWeights(routing, kernels.pack_vocabulary(torch.eye(32, hidden, dtype=torch.bfloat16)), None, None)
    for num_rows in given.sizes.row_counts:
        x, rows = given.draw(num_rows, hidden), torch.arange(num_rows)
        x[rows, rows % 5], x[rows, 5 + rows % 3] = 8.0, 8.5
        x = kernels.empty(num_rows, hidden).copy_(x)
        yield kernels.ops(MoeOps).apply(x, given.norm(hidden), router, bank, None, None)


def gated_delta_rule(given: CaseInputs, gate: Literal["silu", "sigmoid"] = "silu") -> Iterator[Tensor]:
    ops, count = given.kernels.ops(GatedDeltaOps), given.sizes.num_heads // 2
    dim = min(given.sizes.hidden // 4, 128)
    heads = DeltaHeads(count // 2, count, dim, dim, num_taps=4, gate=gate)
    taps, rates, biases = given.floats(heads.num_taps, heads.num_channels), given.floats(count), given.floats(count)
    weights = DeltaWeights(taps / 2, rates.abs() / 4, biases, given.norm(heads.value_dim))
    for x, states in given.list_recurrent_steps(ops.count_state_floats(heads), sum(heads.input_sizes)):
        y = ops.mix(x, heads, weights, states)
        ops.gate(y, given.activations(*y.shape))
        yield y


def mamba(given: CaseInputs) -> Iterator[Tensor]:
    ops, num_taps = given.kernels.ops(MambaOps), 4
    heads = MambaHeads(given.sizes.num_heads, 2, *(min(given.sizes.hidden // 8, size) for size in (64, 128)))
    taps, bias = given.floats(num_taps, heads.num_channels) / 2, given.floats(heads.num_channels)
    weights = MambaWeights(taps, bias, *(given.floats(heads.count) for _ in range(3)))
    norm = Norm(given.norm(heads.num_outputs).weight.view(heads.num_groups, -1), 1e-5)
    for x, states in given.list_recurrent_steps(ops.count_state_floats(heads, num_taps), sum(heads.input_sizes)):
        yield ops.mix(x, heads, weights, norm, states)
    taps = taps[:, : heads.num_outputs].contiguous()
    for x, states in given.list_recurrent_steps(taps[1:].numel(), 3 * heads.num_outputs):
        yield ops.convolve(x, taps, None, states)


def hyper_connections(given: CaseInputs) -> Iterator[Tensor]:
    ops, hidden, num_streams = given.kernels.ops(HyperConnectionOps), given.sizes.hidden, 4
    x = given.activations(3, num_streams * hidden)
    yield ops.collapse(x, given.activations(*x.shape), num_streams)
    ops.inject(x, given.activations(3, hidden), given.activations(3, num_streams))
    yield x


def constrained_hyper_connections(given: CaseInputs) -> Iterator[Tensor]:
    ops, hidden = given.kernels.ops(MhcOps), given.sizes.hidden
    matrix, x = given.weight(24, 4 * hidden).float().to(given.device), given.activations(3, 4 * hidden)
    y, mixes = ops.read(x, MhcWeights(matrix, given.floats(24), given.floats(24), 4, 1e-6, 1e-6, 20))
    ops.write(x, given.activations(3, hidden), mixes)
    yield from (y, mixes, x)


def ngram_embeddings(given: CaseInputs) -> Iterator[Tensor]:
    ops, hidden, num_streams = given.kernels.ops(NGramEmbeddingOps), given.sizes.hidden, 2
    hashes, width = NGramHashes((2**50 + 1, 2**49 + 7, 2**48 + 3), (2, 3), (53, 59), separator=3), num_streams * hidden
    values = allocate_mapped((sum(hashes.sizes), 64), torch.bfloat16, given.device)
    table = HashedTable(values.copy_(torch.arange(values.numel()).sin().view_as(values)), None)
    yield ops.look_up(given.ints([[7, 1, 3, 4, 5, 6]]), given.lay_out([(0, 0, 6)])[1], hashes, table)

    norms = GateNorms._make(Norm(1 + given.floats(num_streams, hidden) / 4, 1e-5) for _ in GateNorms._fields)
    yield ops.gate(given.activations(3, width), given.activations(3, width + hidden), norms)
    taps, dilation = given.floats(3, width) / 2, 3
    for x, states in given.list_recurrent_steps((len(taps) - 1) * dilation * width, width):
        yield ops.convolve(x, taps, dilation, replace(states, pool=states.pool[None]), None)


def lora(given: CaseInputs) -> Iterator[Tensor]:
    ops, hidden, rank = given.kernels.ops(LoraOps), given.sizes.hidden, 16
    stack = ops.allocate(2, rank, hidden, (hidden, hidden), "silu", None)
    stack.ranks.fill_(rank)
    stack.down.copy_(given.weight(4 * rank, hidden).view_as(stack.down))
    stack.up.copy_(given.draw(*stack.up.shape) / 4)
    work = given.ints(ops.schedule(np.array([0, 1, NO_LORA, 1] * 5, np.int32), 2))
    yield ops.add_terms(given.activations(20, hidden), given.activations(20, 2 * hidden), stack, work)


def sampling(given: CaseInputs) -> Iterator[Tensor]:
    kernels, vocab_size = given.kernels, given.sizes.vocab_size
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.5, 0), (2, 5, 1, 0), (1.5, 0, 1, 0.3), (1, 40, 0.9, 0.01)]
    tables, slots = create_tables(len(filters), 16, 1, PAGE_SIZE, given.device), given.ints(range(len(filters)))
    tables.sampling[:], tables.seeds[:] = torch.tensor(filters).to(given.device), slots * 7919
    for _ in range(3):
        logits = given.floats(len(filters), vocab_size) * 3 + given.floats(len(filters), vocab_size) / 100
        kernels.mask(logits, given.ints([0, 3]), given.ints(np.full((2, vocab_size // 32), 0x12345678)))
        yield kernels.sample(logits, slots, tables)
    yield tables.tokens


class KernelCase(NamedTuple):
    compute: Callable[[CaseInputs], Iterator[Tensor]]
    min_tolerance: float = 0.0  # for kernels that round more than their dtype does


INT4, INT8, FP8 = QuantConfig("int4", 128), QuantConfig("int8"), QuantConfig("fp8")
W8A8_FP8, W8A8_INT8 = (replace(config, rounds_inputs=True) for config in (FP8, INT8))
BLOCK_FP8 = replace(W8A8_FP8, group_size=128)
CASES = {
    "embeddings and norms": KernelCase(embeddings_and_norms),
    "matrices": KernelCase(matrices),
    "attention": KernelCase(attention),
    "windowed attention": KernelCase(lambda given: attention(given, 64, window=100)),
    "sampling": KernelCase(sampling),
    "int4 matrices": KernelCase(lambda given: matrices(given, INT4)),
    "int4 matrices in act-order": KernelCase(lambda given: matrices(given, INT4, is_ordered=True)),
    "MXFP4 matrices": KernelCase(fp4_matrices),
    "int8 matrices": KernelCase(lambda given: matrices(given, INT8)),
    "FP8 matrices": KernelCase(lambda given: matrices(given, FP8)),
    "FP8 matrices and activations": KernelCase(lambda given: matrices(given, W8A8_FP8), 0.1),
    "block-FP8 matrices": KernelCase(lambda given: matrices(given, BLOCK_FP8), 0.1),
    "int8 matrices and activations": KernelCase(lambda given: matrices(given, W8A8_INT8), 0.04),
    "FP8 KV cache": KernelCase(lambda given: attention(given, is_fp8=True)),
    "experts": KernelCase(experts),
    "int4 experts": KernelCase(lambda given: experts(given, INT4)),
    "FP8 experts": KernelCase(lambda given: experts(given, W8A8_FP8), 0.1),
    "block-FP8 experts": KernelCase(lambda given: experts(given, BLOCK_FP8), 0.1),
    "int8 experts": KernelCase(lambda given: experts(given, W8A8_INT8), 0.1),
    "latent attention": KernelCase(latent_attention),
    "latent attention with few heads": KernelCase(lambda given: latent_attention(given, 2)),
    "sparse attention": KernelCase(sparse_attention),
    "block keys": KernelCase(block_keys),
    "compressed attention": KernelCase(compressed_attention),
    "gated delta rule": KernelCase(gated_delta_rule),
    "gated delta rule with a sigmoid": KernelCase(lambda given: gated_delta_rule(given, "sigmoid")),
    "Mamba-2": KernelCase(mamba),
    "hyper-connections": KernelCase(hyper_connections),
    "constrained hyper-connections": KernelCase(constrained_hyper_connections),
    "n-gram embeddings": KernelCase(ngram_embeddings),
    "LoRA": KernelCase(lora),
}
