"""Latent attention on each backend, against the paper's equations, which expand every key and value."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from families import list_cases
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from machine_code import compile_safely

from radixlm.kernels import Kernels
from radixlm.kernels.mla import LatentHeads, MlaOps
from radixlm.kernels.operands import KVView, Layout, Norm, Rows
from radixlm.plan import SharedPrefix
from radixlm.types import LogprobQuery

HAS_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227}
ODD = LatentHeads(3, 20, 12, 6, 10, 0.25)
TINY = LatentHeads(4, 32, 16, 8, 12, 0.2)
LITE, V3 = (LatentHeads(count, 512, 128, 64, 128, 0.11) for count in (16, 128))
FLASH = LatentHeads(20, 512, 192, 64, 256, 0.06)
MINICPM3 = LatentHeads(40, 256, 64, 32, 64, 0.1)

# Spans are (start, length). On a GPU the first has parts to merge, and those of 256 or more are expanded.
MIXED = [(300, 1), (0, 1), (37, 23), (0, 2), (70, 257)] + ([(0, 1000), (3000, 100), (9000, 1)] if HAS_GPU else [])
SHARING = [(1088 + own, 1) for own in (0, 5, 150, 70, 1)] + [(40, 1)]
PREFIXES = [SharedPrefix(1088, [0, 1, 2, 3, 4])]
PAIR = [SharedPrefix(8192, [1, 4])]


def rotate(x, angles):
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def by_the_paper(heads, weight, queries, cached):
    """The last rows of one sequence, whose queries are rotated already."""
    latents, rotary_keys = cached.split([heads.rank, heads.rotary_dim], dim=1)
    keys, values = (latents @ weight.T).unflatten(1, (heads.count, -1)).split([heads.plain_dim, heads.value_dim], dim=2)
    keys = torch.cat([keys, rotary_keys[:, None].expand(-1, heads.count, -1)], dim=2)
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * heads.scale
    is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(len(cached) - len(queries) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill_(is_later, -torch.inf).softmax(dim=2), values).flatten(1)


def check(kernels, heads, page_size, spans, shared=(), padding=0, num_spare_pages=0, tolerance=None):
    """Returns the result and the work lists. Whatever the kernels should not read is NaN."""
    torch.manual_seed(0)
    ops, device, (starts, lengths) = kernels.ops(MlaOps), kernels.device, np.array(spans, np.int32).T

    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape, device=device)).to(kernels.dtype).float()

    def ints(values):
        return torch.tensor(np.asarray(values), dtype=torch.int32, device=device)

    width = -(-int((starts + lengths).max()) // page_size)
    pages = (num_spare_pages + torch.randperm(len(spans) * width, device=device).int()).view(-1, width)
    for num_tokens, members in shared:
        pages[members, : num_tokens // page_size] = pages[members[0], : num_tokens // page_size].clone()
    places = (pages[:, :, None].long() * page_size + torch.arange(page_size, device=device)).flatten(1)
    pool = ops.allocate_pool(1, num_spare_pages + pages.numel(), page_size, heads)[0].fill_(torch.nan)
    flat = pool.flatten(0, 1)
    for slot, start in enumerate(starts.tolist()):
        flat[places[slot, :start]] = normal(start, heads.cached_dim).to(flat)

    slots, first_rows = np.arange(len(spans), dtype=np.int32), lengths.cumsum(dtype=np.int32) - lengths
    positions = np.concatenate([np.arange(start, start + length) for start, length in spans])
    both = normal(len(positions) + padding, heads.count * heads.query_dim + heads.cached_dim)
    weight = normal(heads.count * (heads.plain_dim + heads.value_dim), heads.rank, scale=heads.rank**-0.5)
    angles, norm = normal(len(both), heads.rotary_dim // 2), Norm(1 + normal(heads.rank, scale=0.3), 1e-2)

    queries, latents, keys = both.split([heads.count * heads.query_dim, heads.rank, heads.rotary_dim], dim=1)
    plain, rotary = queries.unflatten(1, (heads.count, -1)).split([heads.plain_dim, heads.rotary_dim], dim=2)
    queries = torch.cat([plain, rotate(rotary, angles[:, None])], dim=2)
    latents = latents * (latents.square().mean(dim=1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    new, expected = torch.cat([latents, rotate(keys, angles)], dim=1), []
    new = new.to(pool.dtype).float() if pool.itemsize == 1 else new
    for slot, (first, (start, length)) in enumerate(zip(first_rows, spans, strict=True)):
        cached = torch.cat([flat[places[slot, :start]].float(), new[first : first + length]])
        expected.append(by_the_paper(heads, weight, queries[first : first + length], cached))
    expected, num_cached = torch.cat(expected), int(flat[:, 0].float().isfinite().sum()) + len(positions)

    upper_bounds = starts + np.int32(3) * (starts > 0)
    layout = Layout(slots, upper_bounds, lengths, first_rows, list(shared), None, len(both) if padding else None)
    work = ops.schedule(layout, heads)
    rows = Rows(ints([*slots.repeat(lengths), *[-1] * padding]), None, ints([*positions, *[0] * padding]), None)
    view = KVView(pool, pages, {name: ints(items) for name, items in work.items()})
    given = both.to(torch.float32 if kernels.backend == "cpu" else kernels.dtype, copy=True)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    actual = ops.attend(given, given, heads, norm, ops.pack(weight, heads), rotations, rows, view)

    errors = (actual[: len(expected)].float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (tolerance or TOLERANCE[kernels.dtype])
    assert actual.isfinite().all() and flat[:, 0].float().isfinite().sum() == num_cached
    return actual, work


def test_reference():
    check(Kernels(torch.device("cpu"), torch.float32), ODD, 2, MIXED[:5])


def test_cpu_results_do_not_depend_on_the_threads():
    from radixlm.kernels.cpu import CpuKernels

    heads = replace(ODD, count=8, rank=70, plain_dim=36, rotary_dim=34, value_dim=33)
    for page_size, spans, shared in [(1, MIXED[:5], []), (16, SHARING, PREFIXES), (2, [(200, 1)], [])]:
        one, many = (check(CpuKernels(torch.float32, None, n), heads, page_size, spans, shared)[0] for n in (1, 3))
        assert torch.equal(one, many)


def test_cpu_results_do_not_depend_on_the_batch_or_the_chunks(tmp_path):
    list_cases()["deepseek-v3"](tmp_path)
    prompts = [random_tokens(0, 140) + random_tokens(seed, 9 * seed) for seed in (1, 2, 3)]
    requests = [request(i, prompt, 12, logprobs=ALL_LOGPROBS) for i, prompt in enumerate(prompts)]
    outputs = LogprobQuery(num_top=3, token_ids=ALL_LOGPROBS.token_ids)
    settings = {"device": "cpu", "enable_deterministic_inference": True, "max_total_tokens": 1024}
    with Harness(tmp_path, disable_radix_cache=True, **settings) as engine:
        alone = [engine.run(one)[0] for one in requests]
    with Harness(tmp_path, chunked_prefill_size=13, enable_mixed_chunk=True, page_size=2, **settings) as engine:
        assert engine.run(*requests) == alone
        cached = engine.run(*(request(i, prompt, 12, logprobs=outputs) for i, prompt in enumerate(prompts)))
    assert [reply.logprobs for reply in cached] == [reply.logprobs for reply in alone]
    assert all(reply.num_cached_tokens >= 140 for reply in cached)


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "tolerance"), [(None, None), ("int8", 0.03)])
def test_cpu_at_real_sizes(quantization, tolerance):
    from radixlm.kernels.cpu import CpuKernels

    check(CpuKernels(torch.bfloat16, quantization, 2), LITE, 1, MIXED[:4], tolerance=tolerance)


CASES = {"odd": (ODD, 2, "float32"), "tiny": (TINY, 16, "float16")}
if HAS_GPU:
    CASES |= {
        "lite": (LITE, 16, "bfloat16"),
        "lite-page-1": (LITE, 1, "float16"),
        "v3": (V3, 16, "bfloat16"),
        "glm-flash": (FLASH, 16, "bfloat16"),
        "minicpm3": (MINICPM3, 16, "bfloat16"),
    }


@pytest.mark.parametrize("name", CASES)
def test_triton(make_triton, name):
    heads, page_size, dtype = CASES[name]
    spans = MIXED if HAS_GPU or name == "tiny" else MIXED[:4]
    _, work = check(make_triton(getattr(torch, dtype)), heads, page_size, spans)
    assert work["merges"][:, 0].max() > 1 and "tiles" in work and ("expanded" in work or len(spans) == 4)


@pytest.mark.parametrize("name", CASES if HAS_GPU else ["tiny"])
def test_triton_with_a_shared_prefix_and_padding(make_triton, name):
    heads, page_size, dtype = CASES[name]
    _, work = check(make_triton(getattr(torch, dtype)), heads, page_size, SHARING, PREFIXES, padding=2)
    assert "shared" in work or heads.count > 16


@pytest.mark.parametrize("backend", ["reference", "triton", pytest.param("cpu", marks=pytest.mark.slow)])
def test_an_fp8_cache(make_triton, backend, monkeypatch):
    from radixlm.kernels.cpu import CpuKernels

    heads, spans, e4m3 = TINY, MIXED[:4], torch.float8_e4m3fn
    if backend == "triton":
        kernels, heads, spans = make_triton(torch.float16), LITE if HAS_GPU else TINY, MIXED if HAS_GPU else MIXED[1:4]
        monkeypatch.setattr("radixlm.kernels.cuda.mla.MIN_EXPANDED_SPAN", 256 if HAS_GPU else 20)
        kernels.gpu = kernels.gpu if HAS_GPU else replace(kernels.gpu, capability=80)  # the interpreter rounds wrongly
    else:
        kernels = (
            CpuKernels(torch.float32, None, 2, e4m3)
            if backend == "cpu"
            else Kernels(torch.device("cpu"), torch.float32)
        )
    kernels.cache_dtype = e4m3
    assert kernels.ops(MlaOps).allocate_pool(1, 1, 16, heads).nbytes == 16 * heads.cached_dim
    check(kernels, heads, 16, spans)


@pytest.mark.slow
def test_triton_with_many_heads(make_triton):
    check(make_triton(torch.float16), replace(TINY, count=70), 16, [(70, 1)])


@pytest.mark.slow
def test_triton_with_many_rows_and_parts(make_triton):
    from radixlm.kernels.cuda.tiling import tile_merge

    _, work = check(make_triton(torch.float16), replace(TINY, count=1), 16, [(900, 1), *[(3, 1)] * 8, (0, 60)])
    assert work["merges"][0, 0] > tile_merge(TINY.rank, is_lone=False).block_p


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_pool_past_2_to_the_31_elements(make_triton):
    spans = [(5000, 700), (5000, 100)] + [(4096 + own, 1) for own in range(150)]
    shared = [SharedPrefix(4096, list(range(2, 152)))]
    _, work = check(make_triton(torch.bfloat16), LITE, 16, spans, shared, num_spare_pages=240_000)
    assert {"expanded", "tiles", "shared"} <= work.keys()


def make_layout(spans, shared=(), num_padded_rows=None):
    (starts, lengths), slots = np.array(spans, np.int32).T, np.arange(len(spans), dtype=np.int32)
    return Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, list(shared), None, num_padded_rows)


def test_padded_work_lists_have_one_shape(make_triton):
    ops, rng, shapes = make_triton(torch.float16).ops(MlaOps), np.random.default_rng(0), set()
    for count in rng.integers(1, 33, 50):
        spans = [(start, 1) for start in 4200 + rng.integers(0, 10 ** rng.integers(1, 6), count)]
        shared = [SharedPrefix(4200, list(range(count)))] if count % 2 == 0 else []
        work = ops.schedule(make_layout(spans, shared, 32), LITE)
        shapes.add(tuple((name, items.shape) for name, items in work.items()))
    assert len(shapes) == 2  # with a shared prefix, and without


def test_expanded_contexts_are_bounded(make_triton):
    ops = make_triton(torch.float16).ops(MlaOps)
    work = ops.schedule(make_layout([(20_000, 256), (9000, 1), (20_000, 256), (0, 256), (9000, 1)], PAIR), LITE)
    assert work["absorbed"].tolist() == [*range(256, 513), 769]
    assert work["members"][:, 0].tolist() == [256, 769]


def compile_all(capability, dtype, *all_heads, cache_dtype=None):
    """Yields each kernel's specialisation and what it compiled to. The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(capability, 100, SHARED_KIB[capability] << 10), device)
    ops = CudaKernels(device, dtype, launcher).ops(MlaOps)
    ops.kernels.cache_dtype = cache_dtype or dtype

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device=device)

    def exercise():
        for heads in all_heads:
            for length in (2, 100):
                layout = make_layout([(0, 300), (9000, 1), (0, length), (0, 2), (9000, 1)], PAIR)
                work = {name: empty(*items.shape) for name, items in ops.schedule(layout, heads).items()}
                view, rows = KVView(ops.allocate_pool(1, 4, 16, heads)[0], empty(5, 9), work), Rows(*[empty(9)] * 4)
                x, floats = empty(9, heads.count * heads.query_dim, dtype=dtype), empty(9, dtype=torch.float32)
                up = ops.pack(empty(9, heads.rank, dtype=dtype), heads)
                ops.attend(x, empty(9, heads.cached_dim, dtype=dtype), heads, Norm(floats, 0.1), up, floats, rows, view)

    for key, kernel in launcher.collect(exercise).items():
        compile_safely(launcher, key, kernel)
        yield key.name


@pytest.mark.slow
def test_compiles_within_shared_memory(run_as_script):
    run_as_script()


TARGETS = [
    (90, torch.bfloat16, LITE, V3, FLASH),
    (90, torch.float32, TINY),
    (89, torch.bfloat16, LITE, V3, FLASH),
    (80, torch.bfloat16, V3, FLASH),
    (75, torch.float16, V3),
]

if __name__ == "__main__":
    for target in TARGETS:
        assert set(compile_all(*target)) >= {"extend", "decode", "attend"}
    assert "decode" in set(compile_all(90, torch.bfloat16, LITE, cache_dtype=torch.float8_e4m3fn))
