"""Each Triton kernel against the PyTorch reference, which computes in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from turns import TURNS, rotate_and_store

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Frequencies, Heads, KVView, Layout, Norm, Rows
from radixlm.model_runner.slot_tables import create_tables
from radixlm.plan import NOT_FINITE, SharedPrefix

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
REFERENCE = Kernels(DEVICE, torch.float32)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(params=[pytest.param("float32", marks=[pytest.mark.slow] * (not HAS_GPU)), "float16", "bfloat16"])
def kernels(request, make_triton):
    torch.manual_seed(0)
    return make_triton(getattr(torch, request.param))


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def random_norm(*shape, centered=False):
    return Norm(1 + 0.3 * normal(*shape), 1e-5, normal(*shape) if centered else None, centered)


def assert_close(actual, expected, dtype):
    """Row by row, so that one wrong row cannot hide among many right ones."""
    assert actual.shape == expected.shape
    errors = (actual.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < TOLERANCE[dtype]


def test_positions_come_from_the_device(kernels):
    tables = create_tables(4, 300, 1, 16, DEVICE)
    tables.tokens.random_(50)
    tables.num_tokens[:], tables.num_prompt_tokens[:] = ints([200, 9, 31, 1]), ints([200, 5, 31, 1])
    slots, starts, offsets = ints([1, *[0] * 150, 3, -1]), ints([12, *[20] * 150, 0, 0]), ints([0, *range(150), 0, 0])
    rows, expected = kernels.locate(tables, slots, starts, offsets), REFERENCE.locate(tables, slots, starts, offsets)
    assert rows.positions[0] == 8 and rows.token_ids[-1] == 0
    for name in ("token_ids", "positions", "horizons"):
        assert torch.equal(getattr(rows, name)[:-1], getattr(expected, name)[:-1])

    frequencies = Frequencies(normal(3, 10).abs(), switch=8, scale=1.2)
    assert_close(kernels.rotations(rows, frequencies), REFERENCE.rotations(rows, frequencies), torch.float32)
    weight = normal(50, 1100, dtype=kernels.dtype)
    embedded = kernels.embed(rows.token_ids[:5], kernels.pack([weight]), 1.5)
    assert_close(embedded, REFERENCE.embed(rows.token_ids[:5], REFERENCE.pack([weight]), 1.5), kernels.dtype)
    expected = REFERENCE.embed(ints(range(5)), REFERENCE.pack([weight]), 1.0, embedded.float().clone())
    assert_close(kernels.embed(ints(range(5)), kernels.pack([weight]), 1.0, embedded), expected, kernels.dtype)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("centered", [False, True])
def test_normalize(kernels, adds, centered):
    x, base = 1 + normal(3, 600, dtype=kernels.dtype), normal(3, 600, dtype=kernels.dtype)
    norm = random_norm(600, centered=centered)
    expected = REFERENCE.normalize(x.float(), norm, base.float().clone() if adds else None)
    assert_close(kernels.normalize(x, norm, base if adds else None), expected, kernels.dtype)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_normalize_sum(kernels, is_scaled):
    a, b, base = (size * normal(3, 600, dtype=kernels.dtype) for size in (0.1, 5, 1))
    *norms, last = (replace(random_norm(600), eps=eps) for eps in (0.01, 9.0, 1.0))
    scale = normal(1) if is_scaled else None
    expected = REFERENCE.normalize_sum((a.float(), b.float()), norms, last, base.float().clone(), scale)
    assert_close(kernels.normalize_sum((a, b), norms, last, base, scale), expected, kernels.dtype)


def test_scale_after_a_norm_and_multiply(kernels):
    x, base, factors = (normal(3, width, dtype=kernels.dtype) for width in (40, 40, 200))
    norm, scale = random_norm(40), normal(1)
    expected = REFERENCE.normalize(x.float(), norm, base.float().clone(), scale) * factors[:, 80:120]
    kernels.multiply(kernels.normalize(x, norm, base, scale), factors, 80)
    assert_close(base, expected, kernels.dtype)


SHAPES = [(96, 1280), (70, 60)] + (
    [(4096, 1024), (1024, 3072), (14336, 4096), (4096, 14336), (128, 2816)] if HAS_GPU else []
)
ROW_COUNTS = [1, 2, 13, 32, 50, 128, 150, 200, 350, 512, 3000] if HAS_GPU else [1, 5, 40, 130]


@pytest.mark.parametrize("form", ["normed", "added", "silu", "gelu_tanh", "logits"])
def test_linear(kernels, form):
    dtype, gate = kernels.dtype, form if form in ("silu", "gelu_tanh") else None
    for num_outputs, num_inputs in SHAPES:
        parts = [normal(num_outputs, num_inputs, dtype=dtype) / num_inputs**0.5 for _ in range(2 if gate else 1)]
        bias = normal(num_outputs * len(parts), dtype=dtype) if form in ("normed", "gelu_tanh") else None
        ours, theirs, norm = kernels.pack(parts, bias, gate), REFERENCE.pack(parts, bias, gate), random_norm(num_inputs)
        for num_rows in ROW_COUNTS:
            x, base = 3 * normal(num_rows, num_inputs, dtype=dtype), normal(num_rows, num_outputs, dtype=dtype)
            if form == "logits":
                expected, actual = REFERENCE.logits(x.float(), theirs, norm, 2.0), kernels.logits(x, ours, norm, 2.0)
                assert actual.dtype == torch.float32
            elif form == "added":
                expected, actual = REFERENCE.linear(x.float(), theirs, add_to=base.float().clone()), base
                kernels.linear(x, ours, add_to=base)
            else:
                expected, actual = REFERENCE.linear(x.float(), theirs, norm), kernels.linear(x, ours, norm)
            assert_close(actual, expected, dtype)


@pytest.mark.parametrize("gate", [None, "gelu"])
def test_exact_gelu_after_a_layer_norm(kernels, gate):
    dtype = kernels.dtype
    for num_outputs, num_inputs in [(32, 128), (70, 60)]:
        parts = [normal(2 * num_outputs, num_inputs, dtype=dtype) / num_inputs**0.5]
        bias, norm = normal(2 * num_outputs, dtype=dtype), random_norm(num_inputs, centered=True)
        ours, theirs = (
            replace(k.pack(parts, bias, gate), activation=None if gate else "gelu") for k in (kernels, REFERENCE)
        )
        for num_rows in (1, 5):
            x = 1 + normal(num_rows, num_inputs, dtype=dtype)
            assert_close(kernels.linear(x, ours, norm), REFERENCE.linear(x.float(), theirs, norm), dtype)


@pytest.mark.parametrize("name", TURNS)
def test_ways_to_normalise_and_rotate(kernels, name):
    expected = rotate_and_store(REFERENCE, name, kernels.dtype)
    for ours, theirs in zip(rotate_and_store(kernels, name, kernels.dtype), expected, strict=True):
        assert_close(ours, theirs, kernels.dtype)


def test_no_rows(kernels):
    """A chunk in the middle of a prompt leaves none for the last layer's feed-forward network."""
    matrix = kernels.pack([normal(64, 128)] * 2, gate="silu")
    assert kernels.linear(normal(0, 128, dtype=kernels.dtype), matrix, random_norm(128)).shape == (0, 64)


def check_attention(kernels, heads, page_size, spans, shared=(), padding=0, num_spare_pages=0, sinks=None, runs=()):
    """`spans` are (start, length), and `runs` are rows that see each other. What must not be read is NaN."""
    dtype, (starts, lengths) = kernels.dtype, np.array(spans, np.int32).T
    width = -(-int((starts + lengths).max()) // page_size)
    pages = (num_spare_pages + torch.randperm(len(spans) * width, device=DEVICE).int()).view(-1, width)
    for num_tokens, members in shared:
        pages[members, : num_tokens // page_size] = pages[members[0], : num_tokens // page_size].clone()
    pool = kernels.allocate_pool(1, num_spare_pages + pages.numel(), page_size, heads)[0].fill_(torch.nan)
    for slot, start in enumerate(starts.tolist()):
        past = torch.arange(max(start - (heads.window or start + 1) + 1, 0), start, device=DEVICE)
        for half in pool:
            half[pages[slot, past // page_size], :, past % page_size] = normal(
                len(past), heads.num_kv, heads.dim, dtype=dtype
            )

    slots, first_rows = np.arange(len(spans), dtype=np.int32), lengths.cumsum(dtype=np.int32) - lengths
    positions = np.concatenate([np.arange(start, start + length) for start, length in spans])
    rows = Rows(ints(slots.repeat(lengths)), None, ints(positions), None)
    upper_bounds = starts + 3 * (lengths == 1)
    layout = Layout(slots, upper_bounds.astype(np.int32), lengths, first_rows, list(shared), None)
    if runs:
        layout = replace(layout, lookahead=np.zeros(len(positions), np.int32))
        for rows_of_run in runs:
            layout.lookahead[rows_of_run] = range(len(rows_of_run))[::-1]
    qkv = normal(len(positions) + padding, (heads.num_query + 2 * heads.num_kv) * heads.dim, dtype=dtype)
    angles = normal(len(qkv), heads.dim // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = (random_norm(heads.dim), random_norm(heads.dim)) if heads.num_kv % 2 == 0 else None

    def run(backend, qkv, rows, pool, pages, layout):
        work = {name: ints(items) for name, items in backend.schedule(layout, heads).items()}
        view = KVView(pool, pages, work)
        backend.rotate_and_store(qkv, heads, norms, rotations[: len(qkv)], rows, view)
        backend.attend(qkv, heads, rows, view, sinks)  # the second call shows that the first left nothing behind
        if heads.value_eps or heads.chunked:  # as in a layer that shares another's cache
            qkv = qkv[:, : heads.num_query * heads.dim].contiguous()
        return backend.attend(qkv, heads, rows, view, sinks)[: len(positions)], work

    reference_pool = pool[:, num_spare_pages:].float().clone()
    expected, _ = run(
        REFERENCE, qkv[: len(positions)].float().clone(), rows, reference_pool, pages - num_spare_pages, layout
    )
    if padding:
        layout = replace(layout, num_padded_rows=len(qkv))
        rows = Rows(ints([*slots, *[-1] * padding]), None, ints([*positions, *[0] * padding]), None)
    actual, work = run(kernels, qkv, rows, pool, pages, layout)
    assert_close(actual, expected, dtype)
    assert torch.equal(pool[:, num_spare_pages:].isnan(), reference_pool.isnan())
    return work


def geometry(num_query, num_kv, dim, **rest):
    return Heads(num_query, num_kv, dim, dim**-0.5, **rest)


GEOMETRIES = {
    "gqa-3": (geometry(3, 1, 64), 16),
    "mha-page-1": (geometry(2, 2, 20), 1),
    "window-cap": (geometry(4, 2, 32, window=150, logit_cap=2.0), 2),
    "short-window": (geometry(1, 1, 16, window=5), 16),
    "chunks": (geometry(2, 1, 16, window=160, chunked=True), 4),
}
if HAS_GPU:
    GEOMETRIES |= {
        "llama": (geometry(32, 8, 128), 16),
        "qwen3": (geometry(16, 8, 128), 16),
        "gqa-7-page-64": (geometry(28, 4, 128), 64),
        "mqa-20-dim-96": (geometry(20, 1, 96), 16),
        "gemma2": (geometry(16, 8, 256, window=200, logit_cap=50.0), 16),
        "qwen3.5": (geometry(24, 4, 256), 16),
        "nemotron": (geometry(32, 2, 128), 16),
        "gemma4-sliding": (geometry(16, 8, 256, window=200, value_eps=1e-6), 16),
        "gemma4-global": (geometry(16, 2, 512, value_eps=1e-6), 16),
        "llama4-chunks": (geometry(40, 8, 128, window=160, chunked=True), 16),
    }


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in ("mha-page-1", "window-cap"))) for name in names]


@pytest.mark.parametrize("name", marked(GEOMETRIES))
def test_attention(kernels, name):
    heads, page_size = GEOMETRIES[name]
    work = check_attention(kernels, heads, page_size, [(700, 1), (0, 1), (0, 140), (37, 1), (301, 70), (63, 2)])
    assert name == "short-window" or work["decode"][:, 0].max() > 1, "no context was cut into parts"


@pytest.mark.parametrize("name", marked(name for name, (heads, _) in GEOMETRIES.items() if not heads.window))
def test_shared_prefix_attention(kernels, name):
    heads, page_size = GEOMETRIES[name]
    spans = [(1088 + own, 1) for own in (0, 5, 900, 70, 1)] + [(40, 1)] + [(192 + own, 1) for own in range(3)]
    shared = [SharedPrefix(1088, [0, 1, 2, 3, 4]), SharedPrefix(192, [8, 6, 7])]
    assert "shared" in check_attention(kernels, heads, page_size, spans, shared, padding=3)


@pytest.mark.parametrize("name", ["gqa-3", *(["gqa-7-page-64", "qwen3.5", "gemma4-global"] if HAS_GPU else [])])
def test_a_short_span_splits_its_long_context(kernels, name, monkeypatch):
    monkeypatch.setattr("radixlm.kernels.cuda.attention_schedule.MIN_TILE_PART_TOKENS", 128)
    heads, page_size = GEOMETRIES[name]
    sinks = torch.linspace(7, 1, heads.num_query, device=DEVICE) if name == "gqa-3" else None
    length = kernels.tile_attention(heads).extend.block_m * 2 // 5  # many tiles would fill the GPU without a split
    work = check_attention(kernels, heads, page_size, [(300, 1), (600, length), (0, 3), (290, 2)], sinks=sinks)
    assert len(work["tiles"][:, 6].unique()) > 1 and work["decode"][:, 0].max() > 1


def test_work_lists_fit_their_buffers_and_are_balanced():
    from radixlm.kernels.cuda.attention_schedule import count_parts, schedule
    from radixlm.kernels.cuda.launcher import Gpu
    from radixlm.kernels.cuda.tiling import tile_attention

    rng, shapes = np.random.default_rng(0), {}
    for _ in range(300):
        heads = geometry(*[(32, 8, 128), (24, 4, 256), (16, 2, 512)][rng.integers(3)])
        tiling = tile_attention(Gpu(90, 132, 227 << 10, True), heads, 2)
        size, is_padded = int(rng.choice([1, 4, 24, 200])), rng.random() < 0.5
        slots = np.arange(rng.integers(size // 2, size) + 1, dtype=np.int32)
        starts = (rng.random(len(slots)) ** rng.integers(1, 9) * 10 ** rng.integers(2, 6)).astype(np.int32)
        lengths = np.where(is_padded | (slots > 1), 1, rng.integers(1, 500, len(slots))).astype(np.int32)
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        work = schedule(
            Layout(slots, starts, lengths, first_rows, [], None, size if is_padded else None), heads, tiling
        )
        counts, _, first_parts = work["merges"].T
        used = [part for first, count in zip(first_parts, counts, strict=True) for part in range(first, first + count)]
        assert len(set(used)) == len(used) and max(used, default=0) < count_parts(work, heads, tiling)
        if is_padded:
            shape = [items.shape for items in work.values()]
            assert shapes.setdefault((heads, size), shape) == shape
            num_parts, _, row = work["decode"][work["decode"][:, 0] > 0, :3].T
            wave = tiling.num_lone_items if size == 1 else tiling.num_decode_items
            assert ((starts[row] + 1) / num_parts).max() <= max(1.35 * (starts + 1).sum() / wave, 1024)


DIM = 64  # which the pipelined kernels would take
EXTRAS = {
    "sinks": (geometry(6, 2, DIM), True, ()),
    "sinks-window": (geometry(3, 1, DIM, window=128), True, ()),
    "alibi": (geometry(3, 1, DIM, alibi=True), False, ()),
    "two-way": (geometry(2, 1, DIM, two_way=True), False, ()),
    "two-way-window": (geometry(2, 1, DIM, two_way=True, window=45), False, ()),
    "runs": (geometry(2, 1, DIM), False, (range(2, 9), range(30, 135), range(141, 150))),
    "runs-window": (geometry(2, 1, DIM, window=70), False, (range(2, 9), range(30, 135), range(141, 150))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTRAS)
def test_attention_extras(kernels, name):
    if kernels.dtype != torch.float16 and not HAS_GPU:
        pytest.skip("the interpreter is slow")
    heads, has_sinks, runs = EXTRAS[name]
    sinks = torch.linspace(7, 1, heads.num_query, device=DEVICE) if has_sinks else None
    work = check_attention(kernels, heads, 16, [(300, 1), (0, 140), (201, 20), (0, 1)], sinks=sinks, runs=runs)
    assert not has_sinks or work["decode"][:, 0].max() > 1, "no context was cut into parts"
    if name in ("sinks", "alibi"):
        spans, shared = [(2112 + own, 1) for own in (0, 5, 300)], [SharedPrefix(2112, [0, 1, 2])]
        assert ("shared" in check_attention(kernels, heads, 16, spans, shared, padding=1, sinks=sinks)) == has_sinks


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_attention_in_a_pool_past_2_to_the_31_elements(make_triton):
    spans = [(4096 + own, 1) for own in range(150)] + [(5000, 700)]
    shared = [SharedPrefix(4096, list(range(150)))]
    check_attention(make_triton(torch.bfloat16), geometry(32, 8, 128), 16, spans, shared, num_spare_pages=140_000)


def test_mask(make_triton):
    torch.manual_seed(0)
    logits, rows = normal(4, 4500), ints([3, 0])
    bits = torch.randint(-(2**31), 2**31, (2, 141), dtype=torch.int32, device=DEVICE)
    expected, tokens = logits.clone(), torch.arange(4500, device=DEVICE)
    expected[rows] = expected[rows].where(bits[:, tokens // 32] >> tokens % 32 & 1 == 1, -torch.inf)
    for backend in (make_triton(torch.float32), REFERENCE):
        backend.mask(masked := logits.clone(), rows, bits)
        assert torch.equal(masked, expected)


def sample_with(backend, logits, settings):
    tables = create_tables(len(logits) + 1, 100, 1, 16, DEVICE)
    slots = ints(range(len(logits), 0, -1))
    tables.sampling[slots] = torch.tensor(settings, dtype=torch.float32, device=DEVICE)
    tables.seeds[slots], tables.num_tokens[slots] = ints(np.arange(len(logits)) * 77_777 - 99), slots % 90
    chosen = backend.sample(logits, slots, tables)
    assert torch.equal(tables.tokens[slots, slots % 90][chosen >= 0], chosen[chosen >= 0])
    assert tables.tokens.min() >= 0 and tables.tokens.max() < logits.shape[1]
    assert torch.equal(tables.num_tokens[slots], slots % 90 + 1)
    return chosen


SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 0, 0.5, 0),
    (2, 5, 1, 0),
    (1.5, 0, 1, 0.3),
    (1, 40, 0.1, 0.01),
    (1e-6, 0, 1, 0),
]


@pytest.mark.parametrize("vocab_size", [151_936, 258] if HAS_GPU else [4500])
def test_sampling_picks_the_token_that_a_sort_would(make_triton, vocab_size):
    torch.manual_seed(0)
    settings = SETTINGS * (30 if HAS_GPU else 4)
    logits = 2 * normal(len(settings), vocab_size)
    logits[-len(SETTINGS) :, : vocab_size - 5] = -torch.inf  # as a grammar leaves them
    logits[0] = logits[0].round()  # ties go to the first
    assert torch.equal(
        sample_with(make_triton(torch.float32), logits, settings), sample_with(REFERENCE, logits, settings)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_sampling_reports_logits_that_are_not_finite(make_triton, poison):
    logits = normal(2 * len(SETTINGS), 2100)
    logits[: len(SETTINGS)], logits[:, 7] = poison, poison
    chosen = sample_with(make_triton(torch.float32), logits, SETTINGS * 2)
    assert (chosen == NOT_FINITE).tolist() == [True] * len(SETTINGS) + [poison != -torch.inf] * len(SETTINGS)
