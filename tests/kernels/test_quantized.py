"""Quantized matrices and the FP8 cache on both backends, against float32 arithmetic on the dequantized weights."""

import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ggufs import round_inputs
from machine_code import compile_safely
from quantized_matrices import DEVICE, FORMATS, GGUF_TYPES, make_matrix

from radixlm.kernels import Kernels
from radixlm.kernels.moe import Routing
from radixlm.kernels.operands import CacheScales, Heads, KVView, Layout, Norm, Rows
from radixlm.kernels.quantized import CODE_BITS
from radixlm.layers.moe import FusedExperts, MoE, Router
from radixlm.plan import SharedPrefix

HAS_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
SCALES = CacheScales(2.0**-7, 4.0)


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def quantize_rows(x):
    scales = x.abs().amax(dim=1, keepdim=True) / 448
    return (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales


def check_linear(kernels, name, shape, row_counts, dtype, tolerance):
    """A gate after a norm, and a residual with a bias."""
    device, (num_outputs, num_inputs) = kernels.device, shape
    reference, norm = Kernels(device, torch.float32), Norm(1 + 0.3 * torch.randn(num_inputs, device=device), 1e-5)
    parts = [make_matrix(name, *shape, device) for _ in range(2)]
    bias = torch.randn(num_outputs, device=device).to(dtype)
    gated, plain = ((kernels.pack(*args), reference.pack(*args)) for args in ((parts, None, "silu"), (parts[:1], bias)))
    assert plain[0].nbytes < (CODE_BITS[parts[0].kind] + 2) / 8 * (num_outputs + -num_outputs % 32) * num_inputs
    for num_rows in row_counts:
        x, base = (torch.randn(num_rows, width, device=device).to(dtype) for width in (num_inputs, num_outputs))
        is_rounded = getattr(plain[0], "rounds_inputs", False) and num_rows > 1
        seen, bound = (quantize_rows, max(tolerance, 0.02)) if is_rounded else (lambda x: x, tolerance)
        expected = reference.linear(seen(reference.normalize(x.float(), norm)), gated[1])
        assert_close(kernels.linear(x, gated[0], norm), expected, 2 * bound)
        expected = reference.linear(seen(x.float()), plain[1], add_to=base.float().clone())
        assert kernels.linear(x, plain[0], add_to=base) is base
        assert_close(base, expected, bound)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@cache
def make_cpu(cache_dtype=None):
    from radixlm.kernels.cpu import CpuKernels

    return CpuKernels(torch.float32, num_threads=2, cache_dtype=cache_dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", FORMATS)
def test_triton_linear(triton, name, dtype):
    kernels = triton(dtype)
    if HAS_GPU and dtype == torch.bfloat16:
        check_linear(kernels, name, (4096, 14336), (1, 32, 60, 128, 190, 250, 300), dtype, TOLERANCE[dtype])
        check_linear(kernels, name, (14336, 4096), (1, 32, 60, 128, 190, 250, 300), dtype, TOLERANCE[dtype])
    check_linear(
        kernels, name, *(((48, 640), (1, 5, 300)) if HAS_GPU else ((16, 256), (1, 5))), dtype, TOLERANCE[dtype]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("int4", torch.float32), ("fp8", torch.float16)], ids=["int4", "fp8"])
def test_triton_long_rows_odd_heights_and_many_rows(triton, name, dtype):
    kernels = triton(dtype)
    check_linear(kernels, name, (3, 4608), (1, 3) if HAS_GPU else (1,), dtype, TOLERANCE[dtype])
    check_linear(kernels, name, (16, 128), (260,), dtype, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
@pytest.mark.parametrize("name", FORMATS)
def test_cpu_linear(name):
    kernels = make_cpu()
    check_linear(kernels, name, (70, 384), (1, 5, 30), torch.float32, 2e-4)
    matrix, x = kernels.pack([make_matrix(name, 40, 128)]), torch.randn(20, 128)
    assert torch.equal(kernels.linear(x[:1], matrix), kernels.linear(x, matrix)[:1])


def check_gguf(kernels, name, dtype, tolerance, row_counts, bits):
    """A gated layer and an embedding, whole and as a shard that cuts a block in two."""
    device, reference = kernels.device, Kernels(kernels.device, torch.float32)
    count = 128 if HAS_GPU else 16  # among hundreds of rows of 16 outputs, the gate shuts one, and rounding then shows
    whole = make_matrix(name, 2 * count, 512, device)
    for matrix, most in (whole, bits), (whole.take_columns(128, 512), bits + 0.13):
        table, gated = kernels.pack_vocabulary(matrix), ([matrix[:count], matrix[count:]], None, "silu")
        assert table.nbytes <= 2 * count * matrix.shape[1] * most / 8
        ids = torch.arange(2 * count, dtype=torch.int32, device=device)
        assert_close(kernels.embed(ids, table, 1.0), whole.dequantize()[:, -matrix.shape[1] :], tolerance)
        for num_rows in row_counts:
            x = round_inputs(torch.randn(num_rows, matrix.shape[1], device=device)).to(dtype)
            expected = reference.linear(x.float(), reference.pack(*gated))
            assert_close(kernels.linear(x, kernels.pack(*gated)), expected, 2 * tolerance)


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
@pytest.mark.parametrize(
    ("name", "bits"), [*zip(GGUF_TYPES, (4.63, 5.63, 6.57, 4.32, 5.5, 6.5), strict=True), ("Q4_0", 4.5)]
)
def test_cpu_gguf_types(name, bits):
    kernels = make_cpu()
    check_gguf(kernels, name, torch.float32, 2e-4, (1, 2, 3, 4, 5, 30), bits)

    matrix, x = make_matrix(name, 32, 256), torch.randn(9, 256)
    assert_close(kernels.linear(x, kernels.pack([matrix])), x @ matrix.dequantize().T, 0.02)
    matrix.codes[0::2], matrix.codes[1::2] = matrix.codes.max(), 0  # the largest sums, which must not overflow
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert_close(kernels.linear(x, kernels.pack([matrix])), x @ matrix.dequantize().T, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), list(zip(GGUF_TYPES, (4.63, 8.63, 10, 9, 8.5, 9.5), strict=True)))
def test_triton_gguf_types(triton, name, bits):
    dtype = torch.bfloat16 if HAS_GPU else torch.float16
    check_gguf(triton(dtype), name, dtype, TOLERANCE[dtype], (1, 5, 60, 300) if HAS_GPU else (1, 5), bits)
    if name == "Q4_K":
        check_mixture(triton(dtype), name, name, dtype, 2 * TOLERANCE[dtype], 256)


def check_vocabulary(kernels, name, dtype, tolerance, row_counts):
    """A quantized embedding and output head. Its width leaves NVFP4's scales half a word."""
    device, reference = kernels.device, Kernels(kernels.device, torch.float32)
    weight, norm = make_matrix(name, 37, 96, device), Norm(1 + torch.rand(96, device=device), 1e-5)
    ours, theirs = kernels.pack_vocabulary(weight), reference.pack_vocabulary(weight)
    assert ours.nbytes < 64 * 128 * (CODE_BITS[weight.kind] + 1) / 8  # with a CPU's padding
    for num_rows in row_counts:
        ids, x = torch.randint(37, (num_rows,), device=device).int(), torch.randn(num_rows, 96, device=device).to(dtype)
        assert_close(kernels.embed(ids, ours, 9.0), reference.embed(ids, theirs, 9.0), tolerance)
        assert_close(kernels.embed(ids, ours, 9.0, x.clone()), x + reference.embed(ids, theirs, 9.0), tolerance)
        logits = kernels.logits(x, ours, norm, 3.0)
        assert logits.dtype == torch.float32
        assert_close(logits, reference.logits(x.float(), theirs, norm, 3.0), tolerance)


def check_mixed_formats(kernels, dtype, tolerance):
    """A fused matrix holds each part as it is stored."""
    device, reference = kernels.device, Kernels(kernels.device, torch.float32)
    parts = [make_matrix("nvfp4", 32, 128, device), make_matrix("fp8-blocks", 32, 128, device)]
    parts += [torch.randn(3, 128, device=device).bfloat16() / 8 for _ in "ab"]
    x, norm = torch.randn(3, 128, device=device).to(dtype), Norm(1 + torch.rand(128, device=device), 1e-5)
    for args in (parts, torch.randn(70, device=device).to(dtype)), (parts[:2], None, "silu"):
        matrix = kernels.pack(*args)
        assert matrix.nbytes < 32 * 128 * (5 + 8.5 + 16) / 8
        assert_close(
            kernels.linear(x, matrix, norm), reference.linear(x.float(), reference.pack(*args), norm), tolerance
        )


@pytest.mark.parametrize(
    ("name", "dtype", "num_rows"), [("fp8", torch.float16, 1), ("nvfp4", torch.float32, 33)], ids=str
)
def test_triton_vocabulary(triton, name, dtype, num_rows):
    check_vocabulary(triton(dtype), name, dtype, TOLERANCE[dtype], (1, 33, 300) if HAS_GPU else (num_rows,))


def test_triton_mixed_formats(triton):
    check_mixed_formats(triton(torch.float16), torch.float16, TOLERANCE[torch.float16])


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
def test_cpu_vocabulary_and_mixed_formats():
    for name in "nvfp4", "int4-symmetric":
        check_vocabulary(make_cpu(), name, torch.float32, 2e-4, (1, 20))
    check_mixed_formats(make_cpu(), torch.float32, 2e-4)


class Mixed:
    """Routed experts in one format and the shared MLP in another, the same each time. Each has an order of its own."""

    def __init__(self, routed, shared, device):
        self.names, self.device = {"routed": routed, "shared": shared}, device

    def __contains__(self, name):
        return True

    def read(self, name, shape):
        return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(len(name))) / 64

    def read_quantized(self, name, shape, transposed):
        torch.manual_seed(sum(name.encode()))
        owner, form = name.rsplit(".", 2)[0], self.names[name.partition(".")[0]]
        return form and make_matrix(form, *shape, "cpu", sum(owner.encode()))


def check_mixture(kernels, routed, shared, dtype, tolerance, width=128):
    def run(kernels, x):
        routing = Routing(3, 2, True, num_shared=2, gates_shared=routed != "int8")
        mixture = MoE(Router(width, routing), FusedExperts(width, width, 3, "silu", 2 * width))
        for layer in mixture.router, mixture.experts:
            layer.load(kernels, Mixed(routed, shared, kernels.device), ["routed", "shared"])
        assert (mixture.experts.apart is None) == (routed == shared)
        batch = SimpleNamespace(kernels=kernels, output_rows=())
        return mixture(x, batch, Norm(torch.ones(width, device=kernels.device), 0.0), x)

    for count in (1, 40, 200, 2000) if HAS_GPU else (1, 3) if routed == "fp8-blocks" else (3,):
        x = torch.randn(count, width, device=kernels.device).sign() / 64
        errors = run(kernels, x.to(dtype, copy=True)) - (expected := run(Kernels(kernels.device, torch.float32), x))
        assert (errors.norm(dim=1) / expected.norm(dim=1) > tolerance).sum() <= count // 20  # picks can tie


MIXTURES = [
    ("int4-ordered", "int4-ordered"),
    ("fp8-blocks", "fp8-blocks"),
    ("fp4", None),
    ("int8", "int4"),
    ("nvfp4", "nvfp4"),
]


@pytest.mark.parametrize(("routed", "shared"), MIXTURES)
def test_triton_experts(triton, routed, shared):
    dtype = torch.bfloat16 if HAS_GPU else torch.float16
    check_mixture(triton(dtype), routed, shared, dtype, 2 * TOLERANCE[dtype])


@pytest.mark.skipif(not HAS_GPU, reason="only a long loop on a GPU overlaps its turns")
@pytest.mark.parametrize("name", ["int4", "int8", "fp4", "nvfp4", "fp8-blocks"])
def test_wide_triton_experts(triton, name):
    check_mixture(triton(torch.bfloat16), name, name, torch.bfloat16, 2 * TOLERANCE[torch.bfloat16], 2048)


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
@pytest.mark.parametrize(("routed", "shared"), [MIXTURES[0], ("int4", None), MIXTURES[-1]])
def test_cpu_experts(routed, shared):
    check_mixture(make_cpu(), routed, shared, torch.float32, 1e-3)


def attend(kernels, qkv, heads, lengths, start, scales=None):
    """Spans that begin at `start`, and share the pages before it. Returns the result and the pool."""
    device, count = kernels.device, len(lengths)
    pool = kernels.allocate_pool(1, 32 + 32 * count, 16, heads)[0]
    pool.view(torch.uint8).fill_(255)  # NaN
    pages = torch.arange(32, 32 + 32 * count, dtype=torch.int32).view(count, 32).clone()
    pages[:, : start // 16] = torch.arange(start // 16)

    def step(qkv, lengths, start, shared):
        lengths = np.array(lengths, np.int32)
        slots, firsts = np.arange(len(lengths), dtype=np.int32), (lengths.cumsum() - lengths).astype(np.int32)
        work = kernels.schedule(Layout(slots, slots * 0 + start, lengths, firsts, shared, None), heads)
        positions = torch.cat([start + torch.arange(n, dtype=torch.int32) for n in lengths.tolist()]).to(device)
        rows = Rows(torch.from_numpy(slots.repeat(lengths)).to(device), positions, positions, positions)
        work = {name: torch.from_numpy(a).to(device) for name, a in work.items()}
        view = KVView(pool, pages.to(device), work, scales)
        kernels.rotate_and_store(qkv, heads, None, qkv.new_empty(len(qkv), 0, dtype=torch.float32), rows, view)
        return kernels.attend(qkv, heads, rows, view)

    first = step(qkv[:start].clone(), [start], 0, [])
    return torch.cat([first, step(qkv[start:].clone(), lengths, start, [SharedPrefix(start, [0, 1])])]), pool


def check_cache(kernels, dtype, tolerance, scales):
    heads, reference = Heads(4, 2, 128 if HAS_GPU else 32, 0.1), Kernels(kernels.device, torch.float32)
    reference.cache_dtype, start = kernels.cache_dtype, 256 if HAS_GPU else 64
    qkv = torch.randn(start + 7, 8, heads.dim, device=kernels.device)
    qkv[:, 6:] *= torch.logspace(-6, 3, heads.dim, device=kernels.device)  # values from zero to past the largest
    qkv[0, 7, -1] = -60000
    qkv = qkv.flatten(1).to(dtype)
    (actual, ours), (expected, theirs) = (
        attend(k, x, heads, [1, 1, 5], start, scales) for k, x in ((kernels, qkv), (reference, qkv.float()))
    )
    assert ours.itemsize == 1 and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
def test_triton_fp8_cache(triton, cache_dtype):
    dtype = torch.bfloat16 if HAS_GPU else torch.float16
    kernels = triton(dtype)
    kernels.cache_dtype = cache_dtype
    check_cache(kernels, dtype, TOLERANCE[dtype], SCALES if cache_dtype == torch.float8_e4m3fn else None)


@pytest.mark.parametrize("page_size", [16, pytest.param(5, marks=pytest.mark.slow)])
def test_triton_converts_an_fp8_cache_for_hoppers_prefill(triton, monkeypatch, page_size):
    """The interpreter cannot run Hopper's kernel, so the portable one reads the converted pages in its place."""
    from radixlm.kernels.cuda import attention_fp8

    kernels, reference = triton(torch.float16), Kernels(DEVICE, torch.float32)
    if not HAS_GPU:
        kernels.gpu = replace(kernels.gpu, has_hopper_attention=True)
        monkeypatch.setattr(attention_fp8, "MIN_QUERIES_PER_KEY", 8)
        monkeypatch.setattr("radixlm.kernels.cuda.attention_launch.suits_hopper", lambda pool: False)
    elif not kernels.gpu.has_hopper_attention:
        pytest.skip("needs Hopper")
    heads, kernels.cache_dtype = Heads(4, 2, 128 if HAS_GPU else 64, 0.1), torch.float8_e4m3fn
    spans = [(37, 1), (20, 3), (0, 17), (50, 1), (2000, 700) if HAS_GPU else (30, 21)]
    (starts, lengths), slots = np.array(spans, np.int32).T, np.arange(5, dtype=np.int32)[::-1].copy()
    pages = torch.randperm(5 * (sum(spans[-1]) // page_size + 1), device=DEVICE).int().view(5, -1)
    pool = kernels.allocate_pool(1, pages.numel(), page_size, heads)[0]
    pool.copy_(torch.randn(pool.shape))
    positions = torch.cat([torch.arange(start, start + n, dtype=torch.int32, device=DEVICE) for start, n in spans])
    rows = Rows(torch.from_numpy(slots.repeat(lengths)).to(DEVICE), None, positions, None)
    layout = Layout(slots, starts + 19, lengths, lengths.cumsum(dtype=np.int32) - lengths, [], None)  # a host ahead
    qkv, results = torch.randn(len(positions), 8 * heads.dim, device=DEVICE).half(), []
    for each in kernels, reference:
        work = {name: torch.from_numpy(a).to(DEVICE) for name, a in each.schedule(layout, heads).items()}
        assert ("runs" in work) == (each is kernels)
        results.append(each.attend(qkv.to(each.dtype), heads, rows, KVView(pool, pages, work, SCALES)))
    assert_close(*results, TOLERANCE[torch.float16])
    for unfit in replace(layout, starts=starts + (1 << 20)), replace(layout, lengths=lengths.clip(max=3)):
        assert "runs" not in kernels.schedule(unfit, heads)


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
def test_cpu_fp8_cache():
    for scales in None, SCALES:
        check_cache(make_cpu(torch.float8_e4m3fn), torch.float32, 1e-4, scales)


def compile_all(capability, shared_kib, dtype, row_counts, names):
    """At an 8B model's sizes. The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher
    from radixlm.kernels.moe import ExpertWeights, MoeOps, RouterWeights

    device = torch.device("meta")
    launcher = Launcher(Gpu(capability, 100, shared_kib << 10), device)
    kernels, norm = CudaKernels(device, dtype, launcher), Norm(torch.empty(4096, device=device), 0.1)

    def exercise():
        for name in names:
            up = kernels.pack([make_matrix(name, 28672, 4096, device)], gate="silu")
            for num_rows in row_counts:
                x = torch.empty(num_rows, 4096, dtype=dtype, device=device)
                kernels.linear(x, up, norm)
        head = kernels.pack_vocabulary(make_matrix(name, 151_936, 4096, device))
        kernels.logits(kernels.embed(x.new_empty(len(x), dtype=torch.int32), head, 1.0), head, norm, None)
        down = kernels.pack([make_matrix(name, 32768, 1792, device)])
        scorer = RouterWeights(Routing(8, 2, True), kernels.pack([x.new_empty(32, 4096)]), None, None)
        kernels.ops(MoeOps).apply(x, norm, scorer, ExpertWeights(up, down, 1792, 4096), None, x)
        kernels.cache_dtype = torch.float8_e5m2 if capability == 80 else torch.float8_e4m3fn
        attend(
            kernels, x.new_empty(71, 1024), Heads(4, 2, 128, 0.1), [1, 1, 5], 64, SCALES if capability == 90 else None
        )

    ours = ("quant_matvec", "quant_matmul", "expand", "quantize_rows", "rescale", "reorder", "grouped_matmul")
    for key, kernel in launcher.collect(exercise).items():
        if key.name in (*ours, "quant_embed", "rotate_and_store", "decode") or (
            key.name == "extend" and len(names) > 3
        ):
            compile_safely(launcher, key, kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "75 64 float16 1 fp8",
        "90 227 bfloat16 1,32,512 fp8,int4",
        "90 227 bfloat16 32 nvfp4",
        "90 227 bfloat16 1 Q6_K,Q4_K",
    ],
)
def test_compiles(case, run_as_script):
    run_as_script(*case.split())


if __name__ == "__main__":
    sm, kib, floats, counts, formats = sys.argv[1:]
    compile_all(int(sm), int(kib), getattr(torch, floats), list(map(int, counts.split(","))), formats.split(","))
