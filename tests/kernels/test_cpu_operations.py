"""Each CPU kernel against the PyTorch reference, on shapes that fill no vector, panel, group or tile."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ggufs import round_inputs
from turns import TURNS, rotate_and_store

from radixlm.kernels import Kernels
from radixlm.kernels.cpu import CpuKernels
from radixlm.kernels.cpu.arguments import GROUP
from radixlm.kernels.operands import Frequencies, Heads, KVView, Layout, Norm, Rows
from radixlm.model_runner.slot_tables import create_tables
from radixlm.plan import NOT_FINITE, SharedPrefix

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
slow = pytest.mark.slow
FORMATS = [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=slow), "int8", "int4"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def pack_with_reference(form, parts, bias=None, gate=None):
    """The kernels, their matrix, and the reference's matrix of the weights that theirs really holds."""
    is_quantized = isinstance(form, str)
    kernels = CpuKernels(torch.float32, form if is_quantized else None, num_threads=3)
    parts = [part.to(torch.float32 if is_quantized else form) for part in parts]
    held = [kernels.embed(ints(range(len(part))), kernels.pack([part]), 1.0) for part in parts]
    if not is_quantized:
        assert all(torch.equal(a, b.float()) for a, b in zip(held, parts, strict=True))
    return kernels, kernels.pack(parts, bias, gate), REFERENCE.pack(held, bias, gate)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("gate", [None, "silu", "gelu_tanh", "gelu"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 75), (64, 128)])
def test_linear(form, gate, outputs, inputs):
    parts = list(torch.randn(2, outputs, inputs) / inputs**0.5)
    kernels, matrix, reference = pack_with_reference(form, parts, torch.randn(2 * outputs), gate)
    norm, x = Norm(torch.randn(inputs), 1e-5), torch.randn(80, inputs)
    if form == "int4":
        norm, x = Norm(norm.weight.sign() * 0.7, 1e-5), round_inputs(x)
    tolerance = 1e-3 if form == "int8" else 2e-5  # int8 rounds its inputs to 16 bits

    whole = kernels.linear(x, matrix, norm)
    torch.testing.assert_close(whole, REFERENCE.linear(x, reference, norm), atol=tolerance, rtol=tolerance)
    for count in range(14):  # every height of tile
        assert torch.equal(kernels.linear(x[3 : 3 + count], matrix, norm), whole[3 : 3 + count])

    stream = torch.randn_like(whole)
    expected = REFERENCE.linear(x, reference, add_to=stream.clone())
    assert kernels.linear(x, matrix, add_to=stream) is stream
    torch.testing.assert_close(stream, expected, atol=tolerance, rtol=tolerance)
    capped = kernels.logits(x, matrix, norm, 1.5)
    torch.testing.assert_close(capped, REFERENCE.logits(x, reference, norm, 1.5), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("form", "bits", "error"), [("int8", 8.5, 0.006), ("int4", 4.5, 0.086)])
def test_quantized_weights_are_small_and_close(form, bits, error):
    weight = torch.randn(96, 8 * GROUP) * torch.logspace(-6, 3, 96)[:, None]
    weight[5, :GROUP] = 0
    _, matrix, reference = pack_with_reference(form, [weight])
    assert 8 * matrix.weight.nbytes == bits * weight.numel()
    assert ((reference.weight - weight).norm(dim=1) / weight.norm(dim=1)).mean() < error
    assert not reference.weight[5, :GROUP].any()


@pytest.mark.parametrize("form", [torch.bfloat16, "int4"])
def test_a_matrix_larger_than_a_slice_of_packing(form):
    parts = [torch.randn(size, 2070) / 50 for size in (170, 33, 90)]
    kernels, matrix, reference = pack_with_reference(form, parts)
    x = round_inputs(torch.randn(3, 2070))
    torch.testing.assert_close(kernels.linear(x, matrix), REFERENCE.linear(x, reference), atol=2e-5, rtol=0)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_an_activation_after_a_layer_norm(activation):
    kernels, *matrices = pack_with_reference(torch.float32, [torch.randn(37, 75) / 3], torch.randn(37))
    matrix, reference = (replace(matrix, activation=activation) for matrix in matrices)
    x, norm = 3 + torch.randn(9, 75), Norm(torch.randn(75), 1e-5, torch.randn(75), centered=True)
    torch.testing.assert_close(
        kernels.linear(x, matrix, norm), REFERENCE.linear(x, reference, norm), atol=1e-5, rtol=1e-5
    )
    torch.testing.assert_close(kernels.embed(ints(range(9)), matrix, 2.0, x.clone()), x + 2 * reference.weight[:9])


@pytest.mark.parametrize("name", TURNS)
def test_ways_to_normalise_and_rotate(name):
    torch.testing.assert_close(rotate_and_store(CpuKernels(torch.float32), name), rotate_and_store(REFERENCE, name))


def test_row_operations():
    kernels, x, norm = CpuKernels(torch.float32), torch.randn(5, 41), Norm(torch.randn(41), 1e-3)
    assert torch.equal(kernels.select(x, ints([4, 0, 4])), x[[4, 0, 4]])
    torch.testing.assert_close(kernels.normalize(x, norm), REFERENCE.normalize(x, norm))
    torch.testing.assert_close(kernels.normalize(x, norm, x * 2), REFERENCE.normalize(x, norm, x * 2))

    tables = create_tables(3, 90_000, 1, 1, CPU)
    tables.tokens.random_(1000)
    tables.num_tokens[:], tables.num_prompt_tokens[:] = ints([7, 80_000, 30]), ints([4, 10, 30])
    spans = (ints([0, 1, 2, 2]), ints([9, 79_999, 20, 20]), ints([0, 0, 0, 1]))
    rows, expected = kernels.locate(tables, *spans), REFERENCE.locate(tables, *spans)
    torch.testing.assert_close(vars(rows), vars(expected))
    frequencies = Frequencies(torch.rand(4, 10), switch=28, scale=1.2)
    torch.testing.assert_close(kernels.rotations(rows, frequencies), REFERENCE.rotations(rows, frequencies))


class Cache:
    """Three slots over a pool that starts as NaN. Slots 1 and 2 share the pages of 144 positions."""

    def __init__(self, kernels, heads, page_size, norms=None, length=240):
        self.kernels, self.heads, self.norms = kernels, heads, norms
        width = length // page_size
        self.pool = kernels.allocate_pool(1, 3 * width, page_size, heads)[0].fill_(torch.nan)
        self.pages = torch.randperm(3 * width, generator=torch.Generator().manual_seed(1)).int().view(3, width)
        self.pages[2, : 144 // page_size] = self.pages[1, : 144 // page_size]

    def step(self, qkv, spans, shared=(), sinks=None, lookahead=None):
        """`qkv` is [slot, position, feature], and a span is (slot, start, length)."""
        slots, starts, lengths = np.array(spans, np.int32).T
        layout = Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, list(shared), None)
        layout = replace(layout, lookahead=lookahead)
        work = {name: torch.from_numpy(x) for name, x in self.kernels.schedule(layout, self.heads).items()}
        positions = ints([start + i for _, start, length in spans for i in range(length)])
        rows = Rows(ints(slots.repeat(lengths)), positions, positions, positions)
        rotations = self.kernels.rotations(rows, Frequencies(torch.linspace(0.01, 1, self.heads.dim // 2)[None]))
        qkv, kv = qkv[rows.slots, positions], KVView(self.pool, self.pages, work)
        self.kernels.rotate_and_store(qkv, self.heads, self.norms, rotations, rows, kv)
        return self.kernels.attend(qkv, self.heads, rows, kv, sinks)


def random_qkv(heads, length=240):
    qkv = torch.randn(3, length, (heads.num_query + 2 * heads.num_kv) * heads.dim)
    qkv[2, :144] = qkv[1, :144]
    return qkv


HEADS = [
    Heads(9, 3, 64, 0.125),
    Heads(2, 2, 6, 0.5, window=1),
    Heads(14, 1, 40, 0.3, window=70, logit_cap=2.0),
    Heads(100, 1, 136, 0.1),
    Heads(6, 2, 8, 0.4, alibi=True),
]


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_attention(heads, page_size):
    norms = (Norm(torch.randn(heads.dim), 1e-6), Norm(torch.randn(heads.dim), 1e-2)) if page_size == 3 else None
    qkv, prompts = random_qkv(heads), [(0, 0, 5), (1, 0, 201)]
    whole = Cache(CpuKernels(torch.float32, num_threads=1), heads, page_size, norms).step(qkv, prompts)
    torch.testing.assert_close(whole, Cache(REFERENCE, heads, page_size, norms).step(qkv, prompts), atol=3e-5, rtol=0)

    cache = Cache(CpuKernels(torch.float32, num_threads=3), heads, page_size, norms)
    chunks = [cache.step(qkv, [(1, start, length)]) for start, length in ((0, 63), (63, 1), (64, 1), (65, 136))]
    assert torch.equal(torch.cat(chunks), whole[5:])


@pytest.mark.parametrize("options", [{}, {"window": 40}, {"alibi": True}, {"two_way": True}])
def test_attention_with_sinks_and_lookahead(options):
    heads, sinks = Heads(6, 2, 24, 0.2, **options), 2 + torch.randn(6)
    qkv, lookahead = random_qkv(heads), np.zeros(5 + 150, np.int32)
    lookahead[1:4], lookahead[5:15], lookahead[40:140] = range(2, -1, -1), range(9, -1, -1), range(99, -1, -1)
    results = []
    for kernels in (CpuKernels(torch.float32, num_threads=3), REFERENCE):
        cache = Cache(kernels, heads, 3)
        cache.step(qkv, [(1, 0, 60)])
        results.append(cache.step(qkv, [(0, 0, 5), (1, 60, 150)], sinks=sinks, lookahead=lookahead))
    torch.testing.assert_close(*results, atol=3e-5, rtol=0)


def test_the_references_extras_are_those_of_the_papers():
    heads, sinks = Heads(6, 6, 8, 0.3, alibi=True, two_way=True), torch.randn(6)
    cache, qkv = Cache(REFERENCE, heads, 1), random_qkv(heads)
    qkv[..., :96] = 0  # queries and keys, which leaves only the distances
    slopes, positions = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3]), torch.arange(7)
    weights = (-slopes[:, None, None] * (positions[:, None] - positions).abs()).exp()
    weights /= weights.sum(dim=2, keepdim=True) + sinks.exp()[:, None, None]
    expected = torch.einsum("hqk,khd->qhd", weights, qkv[0, :7, 96:].view(7, 6, 8)).flatten(1)
    torch.testing.assert_close(cache.step(qkv, [(0, 0, 7)], sinks=sinks), expected)


@pytest.mark.parametrize("heads", HEADS)
def test_sharing_a_prefix_changes_no_bit(heads):
    qkv, cache = random_qkv(heads), Cache(CpuKernels(torch.float32, num_threads=1), heads, 2)
    cache.step(qkv, [(0, 0, 9), (1, 0, 210), (2, 144, 5)])
    spans = [(1, 210, 1), (0, 9, 1), (2, 149, 1)] * 8
    shared = [SharedPrefix(144, [index for index, span in enumerate(spans) if span[0]])]
    assert torch.equal(cache.step(qkv, spans, shared), cache.step(qkv, spans))


@pytest.mark.parametrize("options", [{}, {"window": 300}, {"window": 384, "chunked": True}])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_threads_that_share_a_long_sequence_change_no_bit(options, has_sinks):
    heads, sinks = Heads(3, 1, 40, 0.3, **options), torch.randn(3) if has_sinks else None
    qkv, prompt = random_qkv(heads, 1100), [(1, 0, 1100)]
    whole = Cache(CpuKernels(torch.float32, num_threads=1), heads, 2, length=1100).step(qkv, prompt, sinks=sinks)
    expected = Cache(REFERENCE, heads, 2, length=1100).step(qkv, prompt, sinks=sinks)
    torch.testing.assert_close(whole, expected, atol=3e-5, rtol=0)

    for num_threads in 1, 2, 5:
        cache = Cache(CpuKernels(torch.float32, num_threads=num_threads), heads, 2, length=1100)
        cache.step(qkv, prompt)
        for positions in [0], [255], [256], [1099], [511, 512, 1023, 700]:
            spans = [(1, position, 1) for position in positions]
            shared = [SharedPrefix(330, list(range(len(spans))))] if len(spans) > 1 else []
            assert torch.equal(cache.step(qkv, spans, shared, sinks), whole[positions])


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_cache_holds_the_nearest_values(dtype):
    heads, spans = HEADS[2], [(1, 0, 100)]
    qkv, narrow, wide = (
        random_qkv(heads),
        Cache(CpuKernels(dtype), heads, 1),
        Cache(CpuKernels(torch.float32), heads, 1),
    )
    torch.testing.assert_close(narrow.step(qkv, spans), wide.step(qkv, spans), atol=3 * torch.finfo(dtype).eps, rtol=0)
    torch.testing.assert_close(narrow.pool, wide.pool.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("vocab_size", [5, 1003])
@pytest.mark.parametrize(
    "settings",
    [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.9, 0), (2, 3, 1, 0), (3, 1, 1, 0), (1, 0, 1, 0.3), (1.5, 40, 0.5, 0.01)],
)
def test_sampling_chooses_the_references_tokens(vocab_size, settings):
    logits, slots = (3 * torch.randn(64, vocab_size)).round(decimals=1) - 20, torch.randperm(64).int()  # with ties
    tables = create_tables(64, 50, 1, 1, CPU)
    tables.num_tokens.random_(50)
    tables.seeds.random_(-(2**31), 2**31)
    tables.sampling[:] = torch.tensor(settings)
    references = replace(tables, tokens=tables.tokens.clone(), num_tokens=tables.num_tokens.clone())
    assert torch.equal(
        CpuKernels(torch.float32).sample(logits, slots, tables), REFERENCE.sample(logits, slots, references)
    )
    torch.testing.assert_close(vars(tables), vars(references))


def test_sampling_reports_logits_that_are_not_finite():
    logits, tables = torch.zeros(5, 40), create_tables(5, 4, 1, 1, CPU)
    logits[0], logits[1], logits[2], logits[3, 37], logits[4, 2] = (
        torch.nan,
        -torch.inf,
        torch.inf,
        torch.nan,
        torch.inf,
    )
    tables.sampling[:] = torch.tensor([1, 2, 0.5, 0])
    for kernels in CpuKernels(torch.float32), Kernels(CPU, torch.float32):
        assert kernels.sample(logits, ints(range(5)), tables).tolist() == [NOT_FINITE] * 5
        assert tables.tokens.min() >= 0 and tables.tokens.max() < 40
