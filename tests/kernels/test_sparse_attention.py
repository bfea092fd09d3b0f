"""Selection, and attention over a selection, on each backend. The oracle sorts one row's scores, and masks the rest."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from machine_code import compile_safely

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Heads, KVView, Rows
from radixlm.kernels.sparse_attention import IndexHeads, SparseOps

HAS_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SMALL = Heads(4, 2, 12, 0.3, logit_cap=4.0)
# How to select, whether the queries have weights, the page size, and the length of each row's context.
CASES = {
    "weighted": (IndexHeads(5, 20, 7), True, 2, [1, 7, 8, 70]),
    "blocks": (IndexHeads(3, 40, 3, block=4), False, 16, [3, 15, 16, 1101]),
    "labels": (IndexHeads(1, 5, 6, num_keys=2, has_relu=False, max_dense=20), False, 1, [9, 20, 21, 90]),
}
LARGE = Heads(32, 8, 128, 0.09)
REAL_CASES = {
    "deepseek": (IndexHeads(64, 128, 2048), True, 16, [100, 2049, 100_000]),
    "qwen4": (IndexHeads(16, 256, 512, block=4), False, 16, [100, 2053, 30_002]),
    "labels": (IndexHeads(1, 32, 256, num_keys=8, has_relu=False, max_dense=4095), False, 16, [4095, 32_000] * 9),
}


def create(backend, make_triton):
    from radixlm.kernels.cpu import CpuKernels

    if backend == "triton":
        return make_triton(torch.float16)
    return CpuKernels(torch.float32, None, 2) if backend == "cpu" else Kernels(torch.device("cpu"), torch.float32)


def choose(index, queries, weights, keys):
    """The positions for one index key, from queries [query, dim] and keys [position, dim]."""
    lasts = range(index.block - 1, len(keys), index.block)
    if len(lasts) <= max(index.top_k, index.max_dense):
        return list(range(len(keys)))
    products = keys @ queries.T
    scores = ((products.relu() if index.has_relu else products) @ weights).tolist()
    best = sorted(sorted(lasts, key=lambda last: -scores[last])[: index.top_k])
    return [last - i for last in best for i in reversed(range(index.block))] + list(range(lasts[-1] + 1, len(keys)))


def check(kernels, heads, index, has_weights, page_size, lengths):
    """Each row is a sequence. Scores are small integers: exact in any order, and often tied. The unread is NaN."""
    torch.manual_seed(0)
    ops, device, count = kernels.ops(SparseOps), kernels.device, len(lengths)
    activations = torch.float32 if kernels.backend == "cpu" else kernels.dtype
    num_padding = 2 * (kernels.backend == "cuda")

    def ints(values):
        return torch.tensor(np.asarray(values), dtype=torch.int32, device=device)

    def draw(*shape):
        return torch.randint(-2, 3, shape, device=device).to(activations)

    num_pages, width = count * -(-max(lengths) // page_size), index.num_keys * index.dim
    is_labelled = index.num_keys > 1
    views = [
        KVView(pool[0].fill_(torch.nan), torch.randperm(num_pages, device=device).int().view(count, -1), {})
        for pool in (
            kernels.allocate_pool(1, num_pages, page_size, heads),
            ops.allocate_pool(1, num_pages, page_size, width + 3 * (not is_labelled)),
        )
    ]
    kv, keys = views
    contexts = [draw(length, 2, heads.num_kv, heads.dim) for length in lengths]
    channels = torch.rand(heads.num_kv, heads.dim, device=device).argsort()[:, : index.dim].int().contiguous()
    all_keys = [
        each[:, 0].gather(2, channels.long().expand(len(each), -1, -1)).flatten(1)
        if is_labelled
        else draw(len(each), width + 3)
        for each in contexts
    ]
    for slot, (context, own) in enumerate(zip(contexts, all_keys, strict=True)):
        n = torch.arange(len(context), device=device)
        for half in range(2):
            kv.pool[half][kv.pages[slot, n // page_size], :, n % page_size] = context[:, half].to(kv.pool.dtype)
        keys.pool[keys.pages[slot, n[:-1] // page_size], n[:-1] % page_size] = own[:-1].to(keys.pool.dtype)

    rows = Rows(ints([*range(count), *[-1] * num_padding]), None, ints([*lengths, *[1] * num_padding]) - 1, None)
    qkv = draw(count + num_padding, (heads.num_query + 2 * heads.num_kv) * heads.dim)
    q = qkv[:, : heads.num_query * heads.dim].float().unflatten(1, (heads.num_kv, -1, heads.dim))
    weights, wanted = draw(len(qkv), index.num_query) if has_weights else None, list(range(count))
    if is_labelled:  # and only some rows select
        queries, wanted = ops.label(qkv, heads, channels, rows, kv, keys), wanted[:0:-1]
        assert torch.equal(queries.float(), q.sum(dim=2).gather(2, channels.long().expand(len(q), -1, -1)).flatten(1))
        listed, out = ints(wanted + [-1] * num_padding), qkv.new_zeros(len(qkv), q[0].numel())
    else:
        queries, listed, out = draw(len(qkv), index.num_query * index.dim), None, None
        ops.store(torch.stack([own[-1] for own in all_keys] + [all_keys[0][0] + 1] * num_padding), rows, keys)
    assert keys.pool[:, :, 0].isfinite().sum() == sum(lengths)
    selection = ops.select(queries, weights, index, rows, keys, listed)
    work = {name: ints(items) for name, items in ops.schedule(len(selection.counts), heads, index).items()}
    actual = ops.attend(qkv, heads, selection, rows, replace(kv, work=work), out).float().view(q.shape)

    for at, row in enumerate(wanted):
        own_queries = queries[row].float().view(index.num_keys, -1, index.dim)
        own_weights = weights[row].float() if has_weights else torch.ones(index.num_query, device=device)
        for head in range(heads.num_kv):
            key = head % index.num_keys
            own_keys = all_keys[row][:, key * index.dim : (key + 1) * index.dim].float()
            chosen = choose(index, own_queries[key], own_weights, own_keys)
            assert selection.positions[at, key, : selection.counts[at]].tolist() == chosen
            k, v = contexts[row][chosen, :, head].float().unbind(1)
            scores = q[row, head] @ k.T * heads.scale
            scores = heads.logit_cap * (scores / heads.logit_cap).tanh() if heads.logit_cap else scores
            assert torch.allclose(actual[row, head], scores.softmax(dim=1) @ v, atol=TOLERANCE[kernels.dtype])
    assert not is_labelled or not actual[sorted({*range(len(qkv))} - {*wanted})].any()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_selects_and_attends(backend, case, make_triton, monkeypatch):
    kernels = create(backend, make_triton)
    if backend == "triton":  # so that rows take turns
        monkeypatch.setattr("radixlm.kernels.cuda.sparse_attention.MAX_SCORES", 400)
    check(kernels, SMALL, *CASES[case])


def check_selections(kernels, index, slots, lengths, spread):
    """Against the specification. The first channel of a key spreads the scores, which are exact in any order."""
    torch.manual_seed(0)
    device, num_pages = kernels.device, -(-max(lengths) // 16)
    pool = torch.randint(-3, 4, (3 * num_pages, 16, index.dim), device=device).to(kernels.dtype)
    pool[:, :, 0] *= (torch.randn(pool.shape[:2], device=device) * spread).round()
    keys = KVView(pool, torch.randperm(len(pool), device=device).int().view(3, -1), {})
    rows = Rows(torch.tensor(slots, device=device).int(), None, torch.tensor(lengths, device=device).int() - 1, None)
    queries = torch.randint(-3, 4, (len(slots), index.num_query * index.dim), device=device).to(kernels.dtype)
    actual = kernels.ops(SparseOps).select(queries, None, index, rows, keys)
    expected = Kernels(device, torch.float32).ops(SparseOps).select(queries, None, index, rows, keys)
    assert torch.equal(actual.counts, expected.counts)
    is_listed = torch.arange(index.width, device=device) < actual.counts[:, None, None]
    assert torch.equal(actual.positions * is_listed, expected.positions)


@pytest.mark.parametrize(("block", "spread"), [(1, 0), (3, 200)])
def test_triton_splits_a_long_context(block, spread, make_triton, monkeypatch):
    """The interpreter's GPU has room for 2 programs a row, so those of the longest row exceed their registers."""
    monkeypatch.setattr("radixlm.kernels.cuda.sparse_attention.CHUNK", 1024)
    index = IndexHeads(2, 8, 150, block)
    check_selections(make_triton(torch.float16), index, [0, 2, 1], [1201 * block - 1, 2500 * block, 9], spread)


def test_triton_scores_the_rows_of_prompts_together(make_triton, monkeypatch):
    monkeypatch.setattr("radixlm.kernels.cuda.sparse_attention.MAX_FEW_ROWS", 4)
    lengths = [*range(4, 11), 150, *range(125, 135)]
    check_selections(make_triton(torch.float16), IndexHeads(3, 8, 6), [1] * 7 + [2] + [0] * 10, lengths, 5)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -0.0, 1e-7])
def test_any_scores_give_k_valid_positions(backend, value, make_triton):
    kernels, index = create(backend, make_triton), IndexHeads(1, 1, 5, has_relu=False)
    ops, device = kernels.ops(SparseOps), kernels.device
    pool, pages = ops.allocate_pool(1, 40, 1, 1)[0].fill_(value), torch.arange(40, dtype=torch.int32, device=device)
    pool[::17] = 1
    rows = Rows(pages[:1], None, pages[39:].clone(), None)
    positions, counts, _ = ops.select(pool[0].clone(), None, index, rows, KVView(pool, pages[None], {}))
    assert counts.tolist() == [5] and positions.unique().tolist() == positions.flatten().tolist()
    assert positions.min() >= 0 and positions.max() < 40


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("case", REAL_CASES)
def test_triton_at_real_sizes(case, make_triton):
    check(make_triton(torch.bfloat16), LARGE, *REAL_CASES[case])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("lengths", [[300_000], range(70_000, 70_600)])
def test_triton_selects_at_real_sizes(lengths, make_triton):
    slots = [row // 250 for row in range(len(lengths))]
    check_selections(make_triton(torch.bfloat16), IndexHeads(32, 128, 2048), slots, list(lengths), 100)


@pytest.mark.slow
def test_compiles_within_shared_memory(run_as_script):
    run_as_script()


def compile_all(capability, shared_kib, dtype, cache_dtype):
    """The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(capability, 100, shared_kib << 10), device)
    kernels = CudaKernels(device, dtype, launcher)
    ops, kernels.cache_dtype, ints = kernels.ops(SparseOps), cache_dtype, torch.empty(9, 9, device=device).int()

    def exercise():
        rows, x = Rows(*[ints[0]] * 4), torch.empty(9, 48 * 128, dtype=dtype, device=device)
        kv = KVView(kernels.allocate_pool(1, 4, 16, LARGE)[0], ints, {})
        for index, has_weights, *_ in REAL_CASES.values():
            keys = KVView(ops.allocate_pool(1, 4, 16, index.num_keys * index.dim)[0], ints, {})
            listed = ints[0] if index.num_keys > 1 else None
            ops.label(x, LARGE, ints.new_empty(8, 32), rows, kv, keys)
            selection = ops.select(x, x if has_weights else None, index, rows, keys, listed)
            ops.attend(x, LARGE, selection, rows, kv, None if listed is None else x)
        ops.view_latents(selection, rows, keys)
        many = x.new_empty(1000, 1)
        ops.select(many, many, REAL_CASES["deepseek"][0], rows, replace(keys, pages=ints.new_empty(9, 9000)))

    wanted = launcher.collect(exercise)
    assert {"score_blocks", "select_top", "attend_selected", "merge_selected", "list_places", "fence"} <= {
        key.name for key in wanted
    }
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


if __name__ == "__main__":
    compile_all(90, 227, torch.bfloat16, torch.float8_e4m3fn)
    compile_all(75, 64, torch.float16, torch.float16)
