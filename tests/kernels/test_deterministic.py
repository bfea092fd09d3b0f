"""The deterministic CUDA backend, operation by operation: a row's bits must not depend on the step around it.

On a GPU this tests the hardware and the compiler. The interpreter gets a product that ignores the tile's shape, as
the tensor cores' should, and so tests everything else: the cuts, the masks and the order of folding.
"""

import random
import re
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from machine_code import compile_safely

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.mla import LatentHeads, MlaOps
from radixlm.kernels.moe import ExpertWeights, MoeOps, RouterWeights, Routing
from radixlm.kernels.operands import CacheScales, Heads, KVView, Layout, Matrix, Norm, Rows
from radixlm.kernels.sparse_attention import SparseOps
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.sampling import Readout
from radixlm.tools.kernel_cases import BLOCK_FP8, INT4, INT8, W8A8_FP8, W8A8_INT8
from radixlm.types import LogprobQuery, Sampling

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
TOLERANCE = 1.5e-2 if HAS_GPU else 2e-3
REFERENCE = Kernels(DEVICE, torch.float32)
ROW_COUNTS = (1, 30, 64, 200, 2100) if HAS_GPU else (1, 70)
WIDTH = 1024 if HAS_GPU else 48
PAGE = 16
FP8_VALUES = torch.arange(256).byte().view(torch.float8_e4m3fn).double().numpy()
QUANT_CONFIGS = {"int4": INT4, "int8": INT8, "fp8": W8A8_FP8, "block-fp8": BLOCK_FP8, "w8a8": W8A8_INT8}


@pytest.fixture
def kernels(triton, monkeypatch):
    from triton.runtime import interpreter

    from radixlm.kernels.cuda import deterministic

    def dot(builder, a, b, c, *options):
        y, (a, b) = c.data, (FP8_VALUES[x.data] if x.dtype.is_fp8() else x.data.astype(np.float64) for x in (a, b))
        for k in range(0, len(b), 16):  # in float64, 16 products of halves add up all but exactly
            y = (y + a[:, k : k + 16] @ b[k : k + 16]).astype(y.dtype)
        return interpreter.TensorHandle(y, c.dtype.scalar)

    if not HAS_GPU:
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    torch.manual_seed(0)
    return triton(DTYPE, deterministic.DeterministicKernels)


def normal(*shape, scale=1.0, dtype=DTYPE):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype)


def on_device(array):
    return torch.tensor(array, dtype=torch.int32, device=DEVICE)


def widen(matrix):
    return replace(matrix, weight=matrix.weight.float(), bias=None if matrix.bias is None else matrix.bias.float())


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def run_all(kernels, calls):
    if HAS_GPU:  # compile in parallel
        kernels.prepare(lambda: [call() for call in calls.values()])
    return {name: call() for name, call in calls.items()}


def assert_rows_agree(kernels, compute, x):
    """The last rows of x, computed in steps of several sizes. Returns the result for all."""
    results = run_all(kernels, {count: partial(compute, x[-count:].clone()) for count in ROW_COUNTS})
    whole = results[len(x)]
    differences = {count: int((y != whole[-count:]).sum()) for count, y in results.items()}
    assert not any(differences.values()), f"values that differ, by number of rows: {differences}"
    return whole


@pytest.mark.parametrize("kind", ["logits", "gated", "residual"])
def test_products(kernels, kind):
    x, norm = normal(ROW_COUNTS[-1], WIDTH), Norm(1 + normal(WIDTH, scale=0.3, dtype=torch.float32), 1e-5)
    height = {"logits": 4 * WIDTH + 3, "gated": 4 * WIDTH, "residual": WIDTH}[kind]
    bias = normal(height) if kind == "residual" else None
    matrix = Matrix(normal(height, WIDTH, scale=WIDTH**-0.5), bias, "gelu_tanh" if kind == "gated" else None)

    def compute(backend, matrix, x):
        if kind == "logits":  # float32, in which no difference is rounded away
            return backend.logits(x, matrix, norm, 30.0)
        return backend.linear(x, matrix, norm, x.clone() if kind == "residual" else None)

    assert_close(
        assert_rows_agree(kernels, partial(compute, kernels, matrix), x), compute(REFERENCE, widen(matrix), x.float())
    )


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "block-fp8")) for n in QUANT_CONFIGS]
)
def test_quantized_products(kernels, name):
    width = max(WIDTH, 256)
    weight = QUANT_CONFIGS[name].apply(normal(8 * WIDTH if HAS_GPU else 128, width, scale=width**-0.5), DEVICE)
    x, norm = normal(ROW_COUNTS[-1], width), Norm(1 + normal(width, scale=0.3, dtype=torch.float32), 1e-5)
    matrix = kernels.pack([weight], gate="silu")
    found = assert_rows_agree(kernels, partial(kernels.linear, matrix=matrix, norm=norm), x)
    expected = REFERENCE.linear(x.float(), REFERENCE.pack([weight], gate="silu"), norm)
    assert_close(found, expected, 0.1 if weight.rounds_inputs else TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, *(QUANT_CONFIGS if HAS_GPU else ["block-fp8"])])
def test_experts(kernels, name):
    count, inner, hidden = 16 if HAS_GPU else 4, 256 if HAS_GPU else 32, max(WIDTH, 64)
    inner, hidden = (max(inner, 128), max(hidden, 256)) if name else (inner, hidden)
    scorer = RouterWeights(Routing(count, 2, True), Matrix(normal(32, hidden, scale=0.1), None, None), None, None)
    up = Matrix(normal(2 * count * inner, hidden, scale=hidden**-0.5), None, "silu")
    down = Matrix(normal(count * hidden, inner, scale=inner**-0.5), None, None)
    if name:
        up, down = (kernels.pack([QUANT_CONFIGS[name].apply(m.weight, DEVICE)], gate=m.gate) for m in (up, down))
    bank = ExpertWeights(up, down, inner, hidden)
    norm = Norm(torch.ones(hidden, device=DEVICE), 1e-5)
    mix = partial(kernels.ops(MoeOps).apply, norm=norm, router=scorer, experts=bank, slots=None, add_to=None)
    assert assert_rows_agree(kernels, mix, normal(ROW_COUNTS[-1], hidden)).any()


HEADS = {
    "plain": Heads(32, 8, 128, 0.09) if HAS_GPU else Heads(2, 1, 16, 0.25),
    "window and sinks": Heads(14, 2, 64, 0.12, window=700) if HAS_GPU else Heads(3, 1, 24, 0.2, window=150),
    "chunks": Heads(4, 2, 512, 0.05, 600, chunked=True) if HAS_GPU else Heads(2, 1, 16, 0.2, 150, chunked=True),
    "cap and slopes": Heads(4, 2, 256 if HAS_GPU else 16, 0.1, logit_cap=5.0, alibi=True),
    "fp8 cache": Heads(32, 8, 128, 0.09) if HAS_GPU else Heads(2, 1, 16, 0.25),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(("cap", "plain", "fp8"))) for n in HEADS]
)
def test_attention(kernels, name, monkeypatch):
    """One sequence's last positions: in one chunk, in several, alone, among batch mates, and padded as in a graph."""
    from radixlm.kernels.cuda import deterministic

    heads, (length, count) = HEADS[name], (9000, 600) if HAS_GPU else (1200 if name == "plain" else 330, 24)
    if not HAS_GPU:
        monkeypatch.setattr(deterministic, "PART", 64)
    first, num_pages = length - count, -(-length // PAGE)
    qkv = normal(length, (heads.num_query + 2 * heads.num_kv) * heads.dim, scale=1.5)
    pool, pages = normal(2, num_pages, heads.num_kv, PAGE, heads.dim), torch.randperm(num_pages).int().to(DEVICE)
    sinks = normal(heads.num_query, scale=3, dtype=torch.float32) if "sinks" in name else None
    unread = [*range(length, num_pages * PAGE), *range(first - heads.window + 1 if heads.window else 0)]
    unread = torch.tensor(unread, dtype=torch.long, device=DEVICE)
    pool[:, pages[unread // PAGE].long(), :, unread % PAGE] = torch.nan
    pool, scales = (pool.to(torch.float8_e4m3fn), CacheScales(1.0, 2.0)) if "fp8" in name else (pool, None)

    def attend(spans, padded=None, lag=0, backend=kernels):
        starts, lengths = np.array(spans, np.int32).T
        slots, first_rows = np.zeros_like(starts), lengths.cumsum(dtype=np.int32) - lengths
        layout = Layout(slots, starts + lag, lengths, first_rows, [], None, padded)
        work = {key: on_device(items) for key, items in backend.schedule(layout, heads).items()}
        positions = on_device([p for start, size in spans for p in range(start, start + size)])
        view = KVView(pool, pages[None], work, scales)
        rows = Rows(torch.zeros_like(positions), None, positions, None)
        return positions.long() - first, backend.attend(qkv[positions].to(backend.dtype), heads, rows, view, sinks)

    rng = random.Random(0)
    cuts = [first, *sorted(rng.sample(range(first + 1, length), 8 if HAS_GPU else 1)), length]
    singles = [(p, 1) for p in (range(first, length) if HAS_GPU else range(first, length, 8))]
    steps = {
        "one chunk": partial(attend, [(first, count)]),
        "chunks": partial(attend, [(a, b - a) for a, b in pairwise(cuts)]),
        "alone, divided among programs": partial(attend, [(length - 1, 1)]),
        "padded, with the host ahead": partial(attend, singles[:2], padded=4, lag=5),
        "a program each": partial(attend, singles if HAS_GPU else singles * 2),
    }
    if not HAS_GPU:  # few enough programs that some rows get only one
        tiling = replace(kernels.tile_attention(heads), num_decode_items=5, min_part_tokens=16)
        monkeypatch.setattr(kernels, "tile_attention", lambda heads: tiling)
    results = run_all(kernels, steps)
    _, whole = results["one chunk"]
    assert_close(whole, attend([(first, count)], backend=REFERENCE)[1])
    differences = {step: int((y != whole[rows]).sum()) for step, (rows, y) in results.items()}
    assert not any(differences.values()), f"values that differ from one chunk's: {differences}"


def assert_chunks_agree(compute, length):
    """`compute` takes spans, as (slot, start, length), of sequences that all have the same inputs."""
    whole, cut = compute([(0, 0, length)]), length - 4
    first = compute([(1, 0, 1), (2, 0, cut)])
    rest = [compute([(2, cut, 1)]), compute([(2, cut + 1, 1), (1, 1, 2)])[:1], compute([(2, cut + 2, 2)])]
    assert whole.any() and torch.equal(torch.cat([first[1:], *rest]), whole)
    return whole


def lay_out(spans):
    slots, starts, lengths = np.array(spans, np.int32).T
    positions = on_device([p for _, start, size in spans for p in range(start, start + size)])
    layout = Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, [], None)
    return layout, Rows(on_device(slots.repeat(lengths)), None, positions, None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_recurrent_layers(kernels, kind):
    count, dim, floats = *((32, 128) if HAS_GPU else (1, 16)), partial(normal, dtype=torch.float32)
    heads = DeltaHeads(count, count, dim, dim, 4) if kind == "delta" else MambaHeads(count, 1, dim, dim)
    x, taps = normal(300 if HAS_GPU else 66, sum(heads.input_sizes)), floats(4, heads.num_channels)
    ops, vectors = kernels.ops(GatedDeltaOps if kind == "delta" else MambaOps), [floats(count).abs() / 9 for _ in "abc"]
    size = ops.count_state_floats(heads) if kind == "delta" else ops.count_state_floats(heads, len(taps))
    pool = torch.zeros(3, size, device=DEVICE)

    def compute(spans):
        layout, rows = lay_out(spans)
        states = KVView(pool, None, {name: on_device(items) for name, items in schedule_states(layout).items()})
        if kind == "delta":
            weights = DeltaWeights(taps, *vectors[:2], Norm(torch.ones(dim, device=DEVICE), 1e-6))
            return ops.mix(x[rows.positions], heads, weights, states)
        return ops.mix(x[rows.positions], heads, MambaWeights(taps, None, *vectors), None, states)

    assert_chunks_agree(compute, len(x))
    assert torch.equal(pool[0], pool[2])


@pytest.mark.slow
@pytest.mark.parametrize("count", [16, 128] if HAS_GPU else [2])
def test_latent_attention(kernels, count):
    heads = LatentHeads(count, 512, 128, 64, 128, 0.07) if HAS_GPU else LatentHeads(count, 32, 16, 16, 16, 0.2)
    length, norm = 704 if HAS_GPU else 48, Norm(torch.ones(heads.rank, device=DEVICE), 1e-6)
    x, angles = (
        normal(length, count * heads.query_dim + heads.cached_dim),
        normal(length, heads.rotary_dim // 2).float(),
    )
    weight = normal(count * (heads.plain_dim + heads.value_dim), heads.rank, scale=heads.rank**-0.5)
    pages = torch.randperm(3 * length // PAGE).int().view(3, -1).to(DEVICE)

    def bind(backend):
        ops = backend.ops(MlaOps)
        pool, up = ops.allocate_pool(1, pages.numel(), PAGE, heads)[0].fill_(torch.nan), ops.pack(weight, heads)

        def compute(spans):
            layout, rows = lay_out(spans)
            view = KVView(pool, pages, {name: on_device(items) for name, items in ops.schedule(layout, heads).items()})
            given, turns = x[rows.positions].to(backend.dtype), angles[rows.positions]
            return ops.attend(given, given, heads, norm, up, torch.cat([turns.cos(), turns.sin()], dim=1), rows, view)

        return compute

    assert_close(assert_chunks_agree(bind(kernels), length), bind(REFERENCE)([(0, 0, length)]), 1.5 * TOLERANCE)


@pytest.mark.parametrize("vocab_size", [300, 50257, 151936] if HAS_GPU else [300, 5003])
def test_logprobs_and_their_ties(vocab_size):
    logits = normal(40, vocab_size, scale=4, dtype=torch.float32)
    logits[::2] = (logits[::2] / 4).round()

    def read(first, last, counts):
        queries = [LogprobQuery(num_top=count) for count in counts]
        readout = Readout(logits[first:last].clone(), on_device([7] * len(queries)), queries)
        if HAS_GPU:
            torch.cuda.synchronize()
        return readout.collect()

    counts = [1, 2, 3, 5, 40] * 8
    together = read(0, 40, counts)
    assert together == [read(row, row + 1, [count])[0] for row, count in enumerate(counts)]
    for row in range(0, 40, 2):
        expected = logits[row].sort(descending=True, stable=True).indices[: counts[row]]
        assert [token_id for _, token_id in together[row].top] == expected.tolist()


def test_refuses_what_is_not_exact(kernels, make_triton):
    with pytest.raises(StartupError, match="sparse attention"):
        kernels.ops(SparseOps)
    with pytest.raises(StartupError, match="16 divides"):
        kernels.pack([normal(32, 72)])
    with pytest.raises(StartupError, match="bfloat16 or float16"):
        make_triton(torch.float32, type(kernels))


EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT |= {"num_key_value_heads": 4, "head_dim": 16}
FAMILIES = {"qwen3_moe": EXPERTS, "qwen3_next": EXPERTS | DELTA, "deepseek_v3": LATENT}


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"quantization": "int4"}),
        ("qwen3_next", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        ("deepseek_v3", {}),
    ],
    ids=str,
)
def test_whole_model(tmp_path, family, more):
    from harness import Harness, random_tokens, request
    from tiny import make_checkpoint

    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128, "max_position_embeddings": 2048}
    folder = make_checkpoint(tmp_path, family, dtype=DTYPE, **sizes | FAMILIES[family])
    query = LogprobQuery(num_top=3)
    requests = [
        request(i, random_tokens(0, 200) + random_tokens(i, 9 * i), 150, Sampling(top_p=0.9, seed=i), logprobs=query)
        for i in range(1, 13)
    ]
    settings = {"max_total_tokens": 2048, "max_running_requests": 16, "chunked_prefill_size": 100} | more
    with Harness(folder, enable_deterministic_inference=True, schedule_conservativeness=0, **settings) as engine:
        alone = [engine.run(one)[0] for one in requests]
        together = engine.run(*requests)
    assert any(reply.num_retractions for reply in together)
    assert [reply.logprobs for reply in together] == [reply.logprobs for reply in alone]


def check_compiled(capability, shared_kib):
    from radixlm.kernels.cuda.deterministic import DeterministicKernels, DeterministicLauncher
    from radixlm.kernels.cuda.launcher import Gpu

    device, heads = torch.device("meta"), Heads(32, 8, 128, 0.1)
    launcher = DeterministicLauncher(Gpu(capability, 100, shared_kib << 10), device)
    kernels, empty = DeterministicKernels(device, DTYPE, launcher), partial(torch.empty, device=device, dtype=DTYPE)

    def exercise():
        slots, index = np.arange(2, dtype=np.int32), empty(2, 2, dtype=torch.int32)
        work = dict.fromkeys(kernels.schedule(Layout(slots, slots, slots + 1, slots, [], None), heads), index)
        view = KVView(kernels.allocate_pool(1, 4, PAGE, heads)[0], index, work)
        for pool in [view.pool] + [view.pool.to(torch.float8_e4m3fn)] * (
            capability == 90
        ):  # which has two instructions
            kernels.attend(empty(3, 48 * 128), heads, Rows(*[index] * 4), replace(view, pool=pool))
        for count in 1, 8192:
            kernels.linear(empty(count, 4096), Matrix(empty(28672, 4096), None, "gelu_tanh"))

    for key, kernel in launcher.collect(exercise).items():
        compiled = compile_safely(launcher, key, kernel)
        ptx = compiled.asm["ptx"]
        assert not re.search(r"\b(add|sub|mul)(\.ftz)?\.f32", ptx), "without .rn, the assembler may fuse these"
        assert set(re.findall(r"mma\S*\.m\d+n\d+k(\d+)", ptx)) == {"16"}, key
        assert set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])) <= {"2"}, "the inputs would be permuted"
        if key.name.startswith("invariant"):  # each asynchronous product is waited for before a branch reads it
            steps = re.findall(r"warp_group_dot_wait|warp_group_dot|scf\.if", compiled.asm["ttgir"])
            assert "warp_group_dot scf.if" not in " ".join(steps), key

    for config in INT4, BLOCK_FP8:
        matrix, instructions = kernels.pack([config.apply(empty(4096, 4096), device)]), []
        wanted = launcher.collect(lambda matrix=matrix: [kernels.linear(empty(n, 4096), matrix) for n in (1, 8192)])
        for key in (key for key in wanted if key.name.endswith("matmul")):
            code = compile_safely(launcher, key, wanted[key]).asm
            found = re.findall(r"(\w*mma)\S*\.m\d+n\d+k(\d+)", code["ptx"]) + re.findall(r"kWidth = \d+", code["ttgir"])
            instructions.append((set(found), dict(key.constants)["BLOCK_K"]))
        few, many = instructions
        assert few == many


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["90 227", "89 99"])
def test_compiled_code_keeps_the_order(gpu, run_as_script):
    run_as_script(*gpu.split())


if __name__ == "__main__":
    check_compiled(*map(int, sys.argv[1:]))
