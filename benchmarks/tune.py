"""Time candidate tiles for the CUDA kernels, beside cuBLAS and cuDNN. The rules in `tiling.py` come from this.

    python benchmarks/tune.py [--parts matmul,attention,experts,quantized,recurrent]
    python benchmarks/tune.py --parts w8a8,fp8-cache

The second command is for kernels that replace another in large steps. It times the plain path, the current choice and
other tiles, and gives each one's largest difference from the plain path in any row. Rounding the inputs to FP8 explains
about 0.07, to int8 0.02, and the others 0.01.

A figure is microseconds per call, in a CUDA graph that chains many calls over more data than the L2 cache holds.
"""

import argparse
import contextlib
import itertools
import multiprocessing
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from radixlm.kernels.cuda import CudaKernels
from radixlm.kernels.cuda.launcher import Gpu, Launcher
from radixlm.kernels.cuda.linear_hopper import STEP_TIMES, HopperLinear, HopperTile
from radixlm.kernels.cuda.moe import CudaMoeOps, MoeTile
from radixlm.kernels.cuda.quant_linear import QuantizedLinear
from radixlm.kernels.cuda.tiling import AttentionTile, MatmulTile
from radixlm.kernels.cuda.w4a16_layout import StripMatrix
from radixlm.kernels.cuda.w4a16_linear import StripLinear, StripTile, VectorTile
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.moe import ExpertWeights, RouterWeights, Routing
from radixlm.kernels.operands import Heads, KVView, Layout, Matrix, Norm, Rows
from radixlm.kernels.quant_config import QUANT_CONFIGS
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.plan import SharedPrefix
from radixlm.tools.kernel_cases import BLOCK_FP8, W8A8_FP8, W8A8_INT8

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
MODELS = [  # heads, hidden size, inner size, vocabulary
    (Heads(16, 8, 128, 128**-0.5), 1024, 3072, 151936),  # Qwen3-0.6B
    (Heads(32, 8, 128, 128**-0.5), 4096, 14336, 128256),  # Llama-3.1-8B
]
OTHER_HEADS = [
    Heads(32, 2, 128, 128**-0.5),  # Nemotron 3 Nano
    Heads(16, 2, 256, 256**-0.5),  # Qwen3.5-35B-A3B
    Heads(16, 8, 256, 256**-0.5, window=1024),  # Gemma 4 26B-A4B, with the next
    Heads(16, 2, 512, 512**-0.5),
    Heads(64, 8, 64, 64**-0.5),  # gpt-oss
]
ROW_COUNTS = (1, 16, 32, 64, 128, 192, 256, 384, 8192)
WANTED, FITS = {}, {}  # by specialisation: its kernel, and whether that compiled and fits the GPU
GRAPHS = []  # the latest, whose memory the next one reuses


class Trial(CudaKernels):
    """Uses whichever tile it is handed."""

    def __init__(self, *args):
        super().__init__(*args)
        self.choices = {}  # by a matrix's shape, by the heads, or for `compare` by "path"
        self.hopper = TrialHopper(self)

    def tile_matmul(self, num_rows, matrix):
        choice = self.choices.get(matrix.weight.shape, "current")
        return super().tile_matmul(num_rows, matrix) if choice == "current" else choice

    def tile_attention(self, heads):
        return self.choices.get(heads) or super().tile_attention(heads)


class TrialHopper(HopperLinear):
    """Stands aside for the other kernels' tiles."""

    def can_multiply(self, matrix):
        choice = self.kernels.choices.get("path") or self.kernels.choices.get(matrix.weight.shape) or "current"
        return (choice == "current" or isinstance(choice, HopperTile)) and super().can_multiply(matrix)

    def tile(self, *args):
        choice = self.kernels.choices.get("path")
        return (0, choice) if isinstance(choice, HopperTile) else super().tile(*args)


class TrialExperts(CudaMoeOps):
    def tile(self, num_rows, scorer, matrix):
        return self.kernels.choices.get(matrix.weight.shape) or super().tile(num_rows, scorer, matrix)


class TrialQuantized(QuantizedLinear):
    def tile(self, num_rows, matrix):
        choice = self.kernels.choices.get(matrix.weight.shape, "current")
        return super().tile(num_rows, matrix) if choice == "current" else choice


class TrialStrips(StripLinear):
    def choose(self, matrix, kind, current):
        choice = self.kernels.choices.get(matrix.weight.shape)
        return choice if isinstance(choice, kind) else current

    def tile(self, num_rows, matrix):
        return self.choose(matrix, StripTile, super().tile(num_rows, matrix))

    def tile_experts(self, load, matrix):
        return self.choose(matrix, StripTile, super().tile_experts(load, matrix))

    def tile_vector(self, num_strips, num_picks, matrix):
        return self.choose(matrix, VectorTile, super().tile_vector(num_strips, num_picks, matrix))


class TrialPath:
    """Of a layer whose inputs may be rounded. "plain" multiplies in 16 bits, and a tile in 8."""

    def rounds(self, *args):
        choice = self.kernels.choices["path"]
        return super().rounds(*args) if choice == "current" else choice != "plain"

    def tile(self, *args):
        choice = self.kernels.choices["path"]
        return super().tile(*args) if isinstance(choice, str) else choice


class TrialW8A8(TrialPath, QuantizedLinear):
    pass


class TrialW8A8Experts(TrialPath, CudaMoeOps):
    pass


def compile_wanted(index):
    key, kernel = list(WANTED.items())[index]
    try:
        return LAUNCHER.compile(key, kernel).metadata.shared <= LAUNCHER.gpu.shared_bytes
    except Exception as error:
        print("cannot compile", key.constants, str(error)[-200:])
        return False


def time_graph(call, count):
    graph = torch.cuda.CUDAGraph()
    call(0)
    graph.capture_begin(pool=GRAPHS[0].pool() if GRAPHS else None)
    for index in range(count):
        call(index)
    graph.capture_end()
    GRAPHS[:] = [graph]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return float(np.median([a.elapsed_time(b) for a, b in itertools.pairwise(events)])) * 1000 / count


def measure(subject, choices, bind, count):
    """(time, choice) for the choices that fit the GPU, best first. `bind()` makes the call for the current choice."""
    results = []
    for choice in choices:
        KERNELS.choices[subject] = choice
        call = bind()
        needs = LAUNCHER.collect(partial(call, 0))
        if not FITS:  # the first pass only finds out what to compile
            WANTED.update(needs)
            results.append((0.0, choice))
        elif all(FITS.get(key, True) for key in needs):
            results.append((time_graph(call, count), choice))
    return sorted(results, key=lambda result: result[0])


def matmul_tiles(num_rows, height, width):
    if num_rows == 1:
        shapes = itertools.product((2, 4, 8, 16), (256, 512, 1024, 2048), (2, 4, 8))
        tiles = [MatmulTile(1, n, k, warps, 1, 0) for n, k, warps in shapes if 512 <= n * k / warps <= 2048]
        preloaded = [MatmulTile(1, n, 256 * warps, warps, 0, 0) for n, warps in ((2, 1), (2, 4), (4, 4), (8, 4))]
        return tiles + (preloaded if height < 4096 else [])
    tiles = []
    for m, n, k, stages, splits in itertools.product(*[(16, 32, 64, 128, 256)] * 2, (64, 128, 256), (3, 5), (1, 4)):
        num_programs = -(-num_rows // m) * height // n * splits
        if num_rows > 512:
            wanted = m == 128 and n >= 128 and k == 64 and splits == 1
        else:
            wanted = num_rows / 8 <= m <= min(num_rows, 128) and m / 2 <= n <= 8 * m and num_programs >= 64
            wanted &= splits == 1 or (num_programs <= 512 and n >= 32 and m * n <= 8192 and m >= num_rows / 2)
        stages -= (m + n) * k * 2 * stages > 200 << 10
        if wanted and 30 << 10 <= (m + n) * k * 2 * stages <= 200 << 10 and width % (k * splits) == 0:
            warps = 8 if m * n >= 128 * 128 else 2 if m * n <= 256 else 4
            tiles.append(MatmulTile(m, n, k, warps, stages, 0, splits))
    return tiles


def random_matrix(height, width, gate=None):
    return Matrix(torch.randn(height, width, dtype=DTYPE, device=DEVICE) * 0.02, None, gate)


def tune_matrix(shape, num_rows, call, count):
    """Try tiles for one of the matrices that `call` uses, and keep the best."""

    def run(tiles):
        return measure(shape, tiles, lambda: call, count)

    (current,), (cublas,) = run([KERNELS.choices.get(shape, "current")]), run([None])
    results = run(matmul_tiles(num_rows, *shape))
    if num_rows <= 256:
        results += run([tile._replace(prefetch=size) for _, tile in results[:5] for size in (256, 1024, 4096)])
    results.sort(key=lambda result: result[0])
    KERNELS.choices[shape] = min([current, cublas, *results], key=lambda result: result[0])[1]
    best = "  ".join(f"{time:.1f} {','.join(str(int(v)) for v in tile)}" for time, tile in results[:10])
    print(f"rows {num_rows} {shape}: current {current[0]:.1f} cuBLAS {cublas[0]:.1f} | {best}", flush=True)


def tune_matmul(heads, hidden, inner, vocabulary):
    """Kernels overlap with their neighbours, so each matrix is tuned inside a whole layer, which is what is timed."""
    shapes = [((heads.num_query + 2 * heads.num_kv) * heads.dim, hidden), (hidden, heads.num_query * heads.dim)]
    shapes += [(2 * inner, hidden), (hidden, inner)]
    num_layers = -(-200_000_000 // (6 * inner * hidden))
    layers = [
        list(map(random_matrix, *zip(*shapes, strict=True), (None, None, "silu", None))) for _ in range(num_layers)
    ]
    head, norm = random_matrix(vocabulary, hidden), Norm(torch.ones(hidden, device=DEVICE), 1e-6)
    for num_rows in ROW_COUNTS:
        KERNELS.choices.clear()
        spans = [(min(16384 // num_rows, 400), 1)] * num_rows if num_rows <= 512 else [(0, 512)] * (num_rows // 512)
        bind_views, rows = make_cache(heads, spans, [])
        views, x = bind_views(), torch.randn(num_rows, hidden, dtype=DTYPE, device=DEVICE)
        rotations = torch.rand(num_rows, heads.dim, device=DEVICE)

        def layer(index, rows=rows, views=views, x=x, rotations=rotations):
            (to_qkv, out, gate_up, down), view = layers[index % num_layers], views[index % len(views)]
            qkv = KERNELS.linear(x, to_qkv, norm)
            KERNELS.rotate_and_store(qkv, heads, None, rotations, rows, view)
            KERNELS.linear(KERNELS.attend(qkv, heads, rows, view), out, add_to=x)
            KERNELS.linear(KERNELS.linear(x, gate_up, norm), down, add_to=x)

        count = max(num_layers, 3) if num_rows <= 512 else 1
        for index in (2, 3, 0, 1):
            tune_matrix(shapes[index], num_rows, layer, count)
        if num_rows <= 256:
            tune_matrix((vocabulary, hidden), num_rows, lambda _, x=x: KERNELS.logits(x, head, norm, None), 1)


def make_cache(heads, spans, shared):
    """A function that gives some layers' views for the current tiling, and the rows of `spans`."""
    starts, lengths = np.array(spans, np.int32).T
    width = int((starts + lengths).max()) // 16 + 1
    pages = torch.arange(len(spans) * width, dtype=torch.int32, device=DEVICE).view(-1, width)
    for num_tokens, members in shared:
        pages[members, : num_tokens // 16] = pages[members[0], : num_tokens // 16].clone()
    pools = KERNELS.allocate_pool(min(-(-4096 // pages.numel()), 28), pages.numel(), 16, heads)
    pools.copy_(torch.randn(pools.shape, dtype=DTYPE, device=DEVICE))
    slots = np.arange(len(spans), dtype=np.int32)
    padded = len(spans) if lengths.max() == 1 else None
    layout = Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, shared, None, padded)
    positions = np.concatenate([np.arange(start, start + length, dtype=np.int32) for start, length in spans])
    rows = Rows(torch.tensor(slots.repeat(lengths), device=DEVICE), None, torch.tensor(positions, device=DEVICE), None)

    def bind_views():
        work = {name: torch.tensor(items, device=DEVICE) for name, items in KERNELS.schedule(layout, heads).items()}
        return [KVView(pool, pages, work) for pool in pools]

    return bind_views, rows


def bind_attention(heads, spans, shared):
    bind_views, rows = make_cache(heads, spans, shared)
    qkv = torch.randn(len(rows.slots), (heads.num_query + 2 * heads.num_kv) * heads.dim, dtype=DTYPE, device=DEVICE)

    def bind():
        views = bind_views()
        return lambda index: KERNELS.attend(qkv, heads, rows, views[index % len(views)])

    return bind, max(len(bind_views()), 6)


def tune_attention(heads):
    rng = np.random.default_rng(0)
    base = CudaKernels.tile_attention(KERNELS, heads)
    portable, title = replace(base, hopper=None), f"{heads.num_query} heads over {heads.num_kv} of size {heads.dim}"
    wide = [
        AttentionTile(*t) for t in [(128, 64, 8, 3), (128, 128, 8, 2), (128, 128, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3)]
    ]
    extends = [base, replace(base, max_split_tiles=0), *(replace(portable, extend=tile) for tile in wide)]
    narrow = [AttentionTile(16, *t) for t in itertools.product((32, 64, 128), (2, 4), (2, 3, 4))]
    decodes = [base, *(replace(portable, decode=tile, light_decode=tile) for tile in narrow)]
    for block_n, stages in itertools.product((64, 128), (3, 5, 7)) if base.hopper else ():
        tile = replace(base.hopper.decode, block_n=block_n, num_stages=stages)
        decodes.append(replace(base, hopper=base.hopper._replace(decode=tile, lone_decode=tile)))
    waves = [n * base.num_shared_items for n in (1, 2, 4)]
    decodes += [replace(each, num_decode_items=n, num_lone_items=n) for each in decodes for n in waves]
    shares = [base, *(replace(base, shared=tile, num_shared_items=n) for tile in wide for n in waves[:2])]
    system = [SharedPrefix(1024, list(range(24)))]
    groups = [SharedPrefix(4096, list(range(first, 256, 4))) for first in range(4)]
    for name, spans, shared, choices in [
        ("2 prompts of 4096", [(0, 4096)] * 2, [], extends),
        ("8 prompts of 1024", [(0, 1024)] * 8, [], extends),
        ("64 x 64 after 4096", [(4096, 64)] * 64, [], extends),
        ("200 after 30000", [(30000, 200)], [], extends),
        ("1 at 400", [(400, 1)], [], decodes),
        ("1 at 30000", [(30000, 1)], [], decodes),
        ("8 at 1500", [(1500, 1)] * 8, [], decodes),
        ("32 at 1152", [(1152, 1)] * 32, [], decodes),
        ("64 mixed", [(n, 1) for n in rng.integers(800, 1800, 64)], [], decodes),
        ("200 mixed", [(n, 1) for n in rng.integers(300, 1300, 200)], [], decodes),
        ("24 conversations", [(n, 1) for n in rng.integers(3000, 7500, 24)], system, decodes),
        ("256 sharing 4096", [(4224, 1)] * 256, groups, shares),
        ("256 sharing 4096", [(4224, 1)] * 256, groups, decodes),
    ]:
        results = measure(heads, choices, *bind_attention(heads, spans, shared))
        print(f"{title}, {name}: current {next(t for t, c in results if c == base):.1f}", end=" |")
        for time, choice in results[:8]:
            changes = {k: v for k, v in asdict(choice).items() if v != asdict(base)[k]}
            print(f" {time:.1f}", *(tuple(v.values()) if isinstance(v, dict) else v for v in changes.values()), end=";")
        print(flush=True)
    if heads.dim > 128 or heads.window:
        return

    q, k, v = (
        torch.randn(2, 4096, count, heads.dim, dtype=DTYPE, device=DEVICE).transpose(1, 2)
        for count in (heads.num_query, heads.num_kv, heads.num_kv)
    )
    attend = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        ((time, _),) = measure(heads, [None], lambda: lambda _: attend(), 6)
    print(f"{title}, 2 prompts of 4096: cuDNN {time:.1f}")


def tune_experts(routing, hidden, inner, recipe=None, row_counts=(4, 32, 128, 256, 512, 1024, 2048, 8192)):
    """The time is the whole mixture's, with the other matrix at its best tile so far."""
    count, ops, norm = routing.num_experts, TrialExperts(KERNELS), Norm(torch.ones(hidden, device=DEVICE), 1e-6)
    scorer = RouterWeights(routing, random_matrix(count, hidden), None, None)
    matrices = [random_matrix(2 * count * inner, hidden, "silu"), random_matrix(count * hidden, inner)]
    if recipe:
        matrices = [KERNELS.pack([QUANT_CONFIGS[recipe].apply(m.weight, DEVICE)], None, m.gate) for m in matrices]
    bank = ExpertWeights(*matrices, inner, hidden)

    def mix(inputs, index):
        ops.apply(inputs[index], norm, scorer, bank, None, None)

    for num_rows in row_counts:
        load = num_rows * routing.top_k / routing.num_routed
        bind = partial(partial, mix, [torch.randn(num_rows, hidden, dtype=DTYPE, device=DEVICE) for _ in range(4)])
        tiles = [
            MoeTile(m, n, k, 8 if m * n >= 128 * 128 and m > 64 else 4, stages)
            for m, n, k, stages in itertools.product((16, 32, 64, 128), (32, 64, 128, 256), (64, 128, 256), (3, 4))
            if min(load, 128) <= m <= max(8 * load, 16)
            and m <= n <= 8 * m
            and 30 << 10 <= (m + n) * k * 2 * stages <= 200 << 10
        ]
        if recipe:  # the product is transposed
            shapes = itertools.product((16, 32, 64, 128), [(64, 4), (128, 4), (128, 8)], [(64, 4), (128, 3)])
            tiles = [MoeTile(m, n, k, w, s) for m, (n, w), (k, s) in shapes if min(load, 64) <= m <= max(4 * load, 16)]
        if isinstance(bank.up, StripMatrix):
            tiles = strip_tiles(num_rows, 2 * load, False)
        for name, matrix in ("up", bank.up), ("down", bank.down):
            results = measure(matrix.weight.shape, [None, *tiles], bind, 4)
            KERNELS.choices[matrix.weight.shape] = results[0][1]
            best = "; ".join(f"{time:.1f} {tuple(tile)}" for time, tile in results if tile)[:150]
            print(f"experts {name}, {num_rows} rows: current {next(t for t, c in results if not c):.1f} | {best}")
        KERNELS.choices.clear()


def strip_tiles(num_rows, load, can_split):
    if num_rows == 1:
        return [VectorTile(*sizes) for sizes in itertools.product((1, 2), (2, 4, 8, 16))]
    heights = [m for m in (8, 16, 32, 64, 128) if min(load / 2, 128) <= m <= max(load, 16)]
    sizes = itertools.product(heights, (64, 128), [(64, 5), (128, 4)], (1, 2, 4, 8) if can_split else (1,))
    return [StripTile(m, n, *depth, splits, m > 16) for m, n, depth, splits in sizes]


def quantized_tiles(name, num_rows):
    """None is cuBLAS. One row may also go through the tensor cores."""
    if num_rows == 1 and name == "int4":
        shapes = [(8, 4096, 4), (4, 4096, 4), (8, 2048, 2), (16, 2048, 4), (16, 2048, 8), (16, 1024, 4), (32, 1024, 4)]
        vectors = [MatmulTile(1, *shape, 1, 4096) for shape in shapes] + [MatmulTile(1, *shapes[0], 1, 0)]
        return vectors + [MatmulTile(16, 128, 128, 4, 4, 1024, splits) for splits in (2, 8)]
    if num_rows == 1:
        shapes = [(4, 2048, 4), (8, 2048, 4), (8, 1024, 4), (8, 512, 4), (4, 1024, 2), (2, 4096, 8)]
        return [MatmulTile(1, *shape, 1, 4096) for shape in shapes] + [MatmulTile(1, *shapes[0], 1, 0)]
    if num_rows == 32:
        sizes = itertools.product((64, 128), (1, 2, 4))
        return [MatmulTile(32, n, 256 if name == "fp8" else 128, 4, 4, 1024, splits) for n, splits in sizes]
    if name != "fp8":  # the codes are widened to 16 bits
        shapes = [(64, 128, 4, 3), (64, 64, 4, 4), (128, 128, 8, 3), (128, 64, 8, 4), (128, 64, 4, 4)]
        return [None] + [
            MatmulTile(m, *shape, 1024, splits)
            for m, shape, splits in itertools.product((64, 128), shapes, (1, 2, 4))
            if m <= num_rows
        ]
    return [
        None,
        MatmulTile(128, 128, 128, 8, 3, 0),
        MatmulTile(256, 128, 128, 8, 4, 0),
        MatmulTile(64, 128, 128, 4, 4, 0),
    ]


def tune_quantized(name, row_counts, hidden=4096, inner=14336, num_layers=2):
    """Each figure is for the four matrices of an 8B model's layer, with the best tiles so far for the other three."""
    KERNELS.quantized, norm = TrialQuantized(KERNELS), Norm(torch.ones(hidden, device=DEVICE), 1e-5)
    shapes = [(hidden + 2048, hidden, None), (hidden, hidden, None), (2 * inner, hidden, "silu"), (hidden, inner, None)]
    layers = [
        [
            KERNELS.pack([QUANT_CONFIGS[name].apply(random_matrix(n, k).weight, DEVICE)], None, gate)
            for n, k, gate in shapes
        ]
        for _ in range(num_layers)
    ]
    for num_rows in row_counts:
        x, attended = (torch.randn(num_rows, hidden, dtype=DTYPE, device=DEVICE) for _ in range(2))

        def call(index, x=x, attended=attended):
            qkv, out, up, down = layers[index % num_layers]
            KERNELS.linear(x, qkv, norm)
            KERNELS.linear(attended, out, add_to=x)
            KERNELS.linear(KERNELS.linear(x, up, norm), down, add_to=x)

        for matrix, shape in zip(layers[0], shapes, strict=True):
            tiles = ["current", *quantized_tiles(name, num_rows)]
            if isinstance(matrix, StripMatrix):
                tiles[1:] = strip_tiles(num_rows, num_rows, not matrix.gate)
            results = measure(matrix.weight.shape, tiles, lambda call=call: call, 1 if num_rows > 512 else 6)
            KERNELS.choices[matrix.weight.shape] = results[0][1]
            listed = "; ".join(
                f"{time:.1f} {tuple(tile) if isinstance(tile, tuple) else tile}" for time, tile in results
            )
            print(f"{name}, {num_rows} rows, {shape[:2]}: {listed}", flush=True)
        KERNELS.choices.clear()


def compare(title, tiles, bind, count):
    results, outputs = measure("path", ["plain", "current", *tiles], bind, count), {}
    if not FITS:
        return
    for _, choice in results:
        KERNELS.choices["path"] = choice
        outputs[choice] = bind()(0)
    plain, cells = outputs["plain"].float(), []
    errors = {choice: ((y - plain).norm(dim=1) / plain.norm(dim=1)).max().item() for choice, y in outputs.items()}
    for rank, (time, choice) in enumerate(results):
        if rank < 3 or isinstance(choice, str) or not errors[choice] < 0.15:
            name = choice if isinstance(choice, str) else tuple(choice)
            cells.append(f"{name} {time:.1f} ({errors[choice]:.0e}{'' if errors[choice] < 0.15 else ' WRONG'})")
    print(f"{title}: {'; '.join(cells)}", flush=True)


def compare_w8a8(name, config, shape, gate, row_counts=(16, 32, 64, 128, 256, 512, 1024, 2048, 8192)):
    """A product with its norm. Four copies of the matrix take turns, so that it does not stay in the L2 cache."""
    KERNELS.quantized, norm = TrialW8A8(KERNELS), Norm(torch.ones(shape[1], device=DEVICE), 1e-5)
    matrices = [KERNELS.pack([config.apply(random_matrix(*shape).weight, DEVICE)], None, gate) for _ in range(4)]
    shapes = [(64, 64, 4, 4), (64, 128, 4, 4), (128, 64, 4, 4), (128, 128, 8, 4), (128, 128, 8, 6)]
    shapes += [] if config.has_blocks else [(128, 128, 8, 3), (128, 256, 8, 4), (256, 128, 8, 4)]
    for num_rows in row_counts if matrices[0].rounds_inputs else ():
        x = torch.randn(num_rows, shape[1], dtype=DTYPE, device=DEVICE)
        tiles = [
            MatmulTile(m, n, 128, warps, stages, 1024 * (num_rows <= 256), splits)
            for (m, n, warps, stages), splits in itertools.product(shapes, (1, 2, 4))
            if m <= max(num_rows, 64) and (splits == 1 or -(-num_rows // m) * shape[0] // n * splits <= 528)
        ]
        tiles += list(STEP_TIMES) if HopperLinear(KERNELS).suits(num_rows, matrices[0]) else []

        def call(index, x=x):
            return KERNELS.linear(x, matrices[index % 4], norm)

        compare(f"{name} {shape}, {num_rows} rows", tiles, lambda call=call: call, 4)
    if config.has_blocks and FITS:
        time_cublas_blocks(row_counts[-1], *shape)


def time_cublas_blocks(num_rows, height, width):
    """The bare product, as a yardstick. cuBLAS has it on Hopper from CUDA 12.9."""
    x, weight = (torch.randn(n, width, device=DEVICE).to(torch.float8_e4m3fn) for n in (num_rows, height))
    scales = (
        torch.rand(width // 128, num_rows, device=DEVICE).T,
        torch.rand(height // 128, width // 128, device=DEVICE).T,
    )
    try:
        result = f"{time_graph(lambda _: torch._scaled_mm(x, weight.T, *scales, out_dtype=DTYPE), 4):.1f}"
    except (RuntimeError, ValueError) as error:
        result = str(error).partition("\n")[0]
    print(f"block-FP8 {height, width}, {num_rows} rows: cuBLAS {result}")


def compare_w8a8_experts(name, config, routing, hidden, inner, row_counts=(32, 128, 256, 512, 1024, 2048, 8192)):
    count, ops = routing.num_experts, TrialW8A8Experts(KERNELS)
    matrices = [random_matrix(2 * count * inner, hidden, "silu"), random_matrix(count * hidden, inner)]
    bank = ExpertWeights(
        *(KERNELS.pack([config.apply(m.weight, DEVICE)], None, m.gate) for m in matrices), inner, hidden
    )
    router = RouterWeights(routing, random_matrix(count, hidden), None, None)
    shapes = [(16, 128, 4, 4), (64, 64, 4, 4), (64, 128, 4, 3), (64, 128, 4, 4), (128, 128, 8, 3), (128, 128, 8, 4)]
    shapes += [] if config.has_blocks else [(128, 256, 8, 4)]
    for num_rows in row_counts if bank.up.rounds_inputs else ():
        x = torch.randn(num_rows, hidden, dtype=DTYPE, device=DEVICE)

        def call(_, x=x):
            return ops.apply(x, None, router, bank, None, None)

        tiles = [MoeTile(m, n, 128, warps, stages) for m, n, warps, stages in shapes]
        compare(f"{name} experts, {num_rows} rows", tiles, lambda call=call: call, 4)


def time_recurrent(heads, lengths):
    """A layer between its projections. Nine steps of decoding include one that writes the state."""
    lengths, ones = np.array(lengths, np.int32), torch.ones(heads.input_sizes[-1], device=DEVICE)
    layout = Layout(np.arange(len(lengths)), 0 * lengths + 1, lengths, lengths.cumsum() - lengths, [], None)
    work = {name: torch.tensor(items, device=DEVICE) for name, items in schedule_states(layout).items()}
    taps, gains = torch.randn(4, heads.num_channels, device=DEVICE), ones.new_ones(heads.num_outputs)
    if isinstance(heads, DeltaHeads):
        ops, weights = (
            KERNELS.ops(GatedDeltaOps),
            [DeltaWeights(taps, ones, -ones, Norm(gains[: heads.value_dim], 1e-6))],
        )
        size = ops.count_state_floats(heads)
    else:
        ops, norm = KERNELS.ops(MambaOps), Norm(gains.view(heads.num_groups, -1), 1e-5)
        weights, size = [MambaWeights(taps, taps[0], ones, -ones, ones), norm], ops.count_state_floats(heads, len(taps))
    pools = ones.new_zeros(2 if len(lengths) > 32 or lengths.max() > 1 else 32, len(lengths), size)
    x = torch.randn(lengths.sum(), sum(heads.input_sizes), dtype=DTYPE, device=DEVICE)

    def call(index):
        return ops.mix(x, heads, *weights, KVView(pools[index % len(pools)], None, work))

    ((time, _),) = measure("path", ["current"], lambda: call, 9 * len(pools))
    print(f"{heads}, {len(x)} rows of {len(lengths)} spans: {time:.1f}", flush=True)


def compare_fp8_cache(heads, spans):
    KERNELS.choices.clear()
    KERNELS.cache_dtype = torch.float8_e4m3fn
    bind_views, rows = make_cache(heads, spans, [])
    views, KERNELS.cache_dtype = bind_views(), DTYPE
    paths = {
        "current": views,
        "plain": [replace(view, work={n: view.work[n] for n in ("tiles", "merges")}) for view in views],
    }
    qkv = torch.randn(len(rows.slots), (heads.num_query + 2 * heads.num_kv) * heads.dim, dtype=DTYPE, device=DEVICE)

    def call(index):
        return KERNELS.attend(qkv, heads, rows, paths[KERNELS.choices["path"]][index % len(views)])

    compare(f"FP8 cache, {len(spans)} x {spans[0][1]} after {spans[0][0]}", [], lambda: call, 6)


def tune(parts):
    if "w8a8" in parts:
        for name, config in ("block-FP8", BLOCK_FP8), ("int8", W8A8_INT8):
            for shape, gate in ((6144, 4096), None), ((28672, 4096), "silu"), ((4096, 14336), None):
                compare_w8a8(name, config, shape, gate)
        for name, config in ("block-FP8", BLOCK_FP8), ("FP8", W8A8_FP8), ("int8", W8A8_INT8):
            compare_w8a8_experts(name, config, Routing(256, 8, True), 2048, 512)  # Qwen3.5-35B-A3B
    if "recurrent" in parts:  # Qwen3.5-35B-A3B, Qwen3.5-27B and Nemotron 3 Nano
        for heads in DeltaHeads(16, 32, 128, 128, 4), DeltaHeads(16, 48, 128, 128, 4), MambaHeads(64, 8, 64, 128):
            for lengths in [1], [1] * 32, [1] * 256, [4096] * 2, [1024] * 8, [1] * 200 + [1024]:
                time_recurrent(heads, lengths)
    for spans in ([(0, 256)], [(0, 1024)] * 8, [(8192, 256)], [(32768, 8192)]) if "fp8-cache" in parts else ():
        compare_fp8_cache(MODELS[1][0], spans)
    if "quantized" in parts:
        tune_quantized("int4", (1, 32, 64, 128, 192, 256))
        tune_quantized("fp8", (1, 32, 256, 8192))
        tune_experts(Routing(128, 8, True), 2048, 768, "int4", (32, 256, 512, 1024, 8192))
    if "experts" in parts:
        tune_experts(Routing(128, 8, True), 2048, 768)  # Qwen3-30B-A3B
    for heads, *sizes in MODELS:
        if "matmul" in parts:
            tune_matmul(heads, *sizes)
    for heads in [heads for heads, *_ in MODELS] + OTHER_HEADS if "attention" in parts else ():
        tune_attention(heads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", default="matmul,attention,experts")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    LAUNCHER = Launcher(Gpu.of(DEVICE), DEVICE)
    KERNELS = Trial(DEVICE, DTYPE, LAUNCHER)
    KERNELS.strips = TrialStrips(KERNELS)
    with torch.cuda.stream(torch.cuda.Stream()):
        with contextlib.redirect_stdout(None):
            tune(args.parts)
        with multiprocessing.get_context("fork").Pool() as pool:
            FITS.update(zip(WANTED, pool.map(compile_wanted, range(len(WANTED)), 1), strict=True))
        if not args.compile_only:
            tune(args.parts)
