"""Time candidate tiles for the CUDA kernels, beside cuBLAS and cuDNN. The rules in `tiling.py` come from this.

    python benchmarks/tune.py [matmul] [attention]

A figure is microseconds per call, in a CUDA graph that chains many calls over more data than the L2 cache holds.
"""

import itertools
import multiprocessing
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from radixlm.kernels.cuda import CudaKernels
from radixlm.kernels.cuda.launcher import Gpu, Launcher
from radixlm.kernels.cuda.tiling import MatmulTile, Tile
from radixlm.kernels.operands import Heads, KVView, Layout, Matrix, Norm, Rows
from radixlm.plan import SharedPrefix

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
# Outputs, inputs and what is fused, for the matrices of Qwen3-0.6B and Llama-3.1-8B.
MATRICES = [
    *[(4096, 1024, "norm"), (1024, 2048, "add"), (6144, 1024, "gate"), (1024, 3072, "add"), (151936, 1024, "norm")],
    *[(6144, 4096, "norm"), (4096, 4096, "add"), (28672, 4096, "gate"), (4096, 14336, "add"), (128256, 4096, "norm")],
]
GEOMETRIES = [Heads(16, 8, 128, 128**-0.5), Heads(32, 8, 128, 128**-0.5)]
PENDING = []  # what the forked compilers work on


class Trial(CudaKernels):
    """Uses whichever tile it is handed."""

    choice = None

    def tile_matmul(self, num_rows, matrix):
        return self.choice

    def tile_attention(self, heads):
        return self.choice


def compile_pending(index):
    try:
        return LAUNCHER.compile(*PENDING[index]).metadata.shared
    except Exception as error:
        print("cannot compile", PENDING[index][0].constants, str(error)[-200:])
        return float("inf")


def time_graph(call, count):
    graph = torch.cuda.CUDAGraph()
    call(0)
    graph.capture_begin()
    for index in range(count):
        call(index)
    graph.capture_end()
    times = []
    for _ in range(4):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / count)
    return float(np.median(times))


def measure(choices, bind, count, seen={}):  # noqa: B006
    """(time, choice) for the choices that fit the GPU, best first. `bind()` makes the call for the current choice."""
    calls, needs = {}, {}
    for KERNELS.choice in choices:
        calls[KERNELS.choice] = bind()
        needs[KERNELS.choice] = LAUNCHER.collect(partial(calls[KERNELS.choice], 0))
    PENDING[:] = {key: kernel for wanted in needs.values() for key, kernel in wanted.items() if key not in seen}.items()
    if PENDING:
        with multiprocessing.get_context("fork").Pool(min(len(PENDING), 15)) as pool:
            seen.update(zip(dict(PENDING), pool.map(compile_pending, range(len(PENDING)), 1), strict=True))
    results = []
    for KERNELS.choice, call in calls.items():
        if all(seen[key] <= LAUNCHER.gpu.shared_bytes for key in needs[KERNELS.choice]):
            results.append((time_graph(call, count), KERNELS.choice))
    return sorted(results, key=lambda result: result[0])


def matmul_tiles(num_rows, form):
    if num_rows == 1:
        shapes = itertools.product((2, 4, 8, 16), (256, 512, 1024, 2048), (2, 4, 8))
        tiles = [MatmulTile(1, n, k, warps, 1, 0, True) for n, k, warps in shapes if 512 <= n * k / warps <= 2048]
        return [*tiles, *matmul_tiles(16, form)]
    tiles = []
    for m in {min(max(num_rows // parts, 16), 128) for parts in (1, 2, 4)}:
        for n, k, stages in itertools.product((16, 32, 64, 128, 256), (64, 128, 256), (3, 4, 6)):
            fits = 32 << 10 <= (m + n) * k * 2 * stages <= 200 << 10
            if fits and m / 2 <= n <= 8 * m and (num_rows <= 512 or n >= 128):
                warps = 8 if m * n >= 128 * 128 else 2 if n == 16 else 4
                fusing = (True, False) if form != "add" and m == num_rows <= 32 else (False,)
                tiles += [MatmulTile(m, n, k, warps, stages, 0, fuses) for fuses in fusing]
    return tiles


def tune_matmul():
    for height, width, form in MATRICES:
        weights = torch.randn(-(-150_000_000 // (2 * height * width)), height, width, dtype=DTYPE, device=DEVICE) * 0.02
        matrices = [Matrix(weight, None, "silu" if form == "gate" else None) for weight in weights]
        norm = None if form == "add" else Norm(torch.ones(width, device=DEVICE), 1e-6)
        for num_rows in (1, 16, 32, 64, 128, 256, 512, 8192)[: 6 if height > 100_000 else None]:
            x = torch.randn(num_rows, width, dtype=DTYPE, device=DEVICE)
            add_to = x.new_zeros(num_rows, height) if form == "add" else None

            def call(index, x=x, matrices=matrices, norm=norm, add_to=add_to):
                KERNELS.linear(x, matrices[index % len(matrices)], norm, add_to)

            count = max(len(matrices), 2 if height * num_rows > 4_000_000 or height > 100_000 else 8)
            run = partial(measure, bind=lambda call=call: call, count=count)
            results = run(matmul_tiles(num_rows, form))
            if num_rows <= 256:
                results += run([tile._replace(prefetch=size) for _, tile in results[:3] for size in (1024, 4096)])
            results.sort()
            best = "  ".join(f"{time:.1f} {','.join(str(int(v)) for v in tile)}" for time, tile in results[:6])
            print(f"{height}x{width} {form} rows {num_rows}: cuBLAS {run([None])[0][0]:.1f} | {best}", flush=True)


def bind_attention(heads, spans, shared):
    starts, lengths = np.array(spans, np.int32).T
    width = int((starts + lengths).max()) // 16 + 1
    pages = torch.arange(len(spans) * width, dtype=torch.int32, device=DEVICE).view(-1, width)
    for num_tokens, members in shared:
        pages[members, : num_tokens // 16] = pages[members[0], : num_tokens // 16].clone()
    pools = KERNELS.allocate_pool(min(-(-4096 // pages.numel()), 28), pages.numel(), 16, heads).normal_()
    slots = np.arange(len(spans), dtype=np.int32)
    padded = len(spans) if lengths.max() == 1 else None
    layout = Layout(slots, starts, lengths, lengths.cumsum(dtype=np.int32) - lengths, shared, None, padded)
    positions = np.concatenate([np.arange(start, start + length, dtype=np.int32) for start, length in spans])
    rows = Rows(torch.tensor(slots.repeat(lengths), device=DEVICE), None, torch.tensor(positions, device=DEVICE), None)
    qkv = torch.randn(len(positions), (heads.num_query + 2 * heads.num_kv) * heads.dim, dtype=DTYPE, device=DEVICE)

    def bind():
        work = {name: torch.tensor(items, device=DEVICE) for name, items in KERNELS.schedule(layout, heads).items()}
        return lambda index: KERNELS.attend(qkv, heads, rows, KVView(pools[index % len(pools)], pages, work))

    return bind, max(len(pools), 6)


def tune_attention():
    rng = np.random.default_rng(0)
    for heads in GEOMETRIES:
        base = CudaKernels.tile_attention(KERNELS, heads)
        wide = [Tile(*t) for t in [(128, 64, 8, 3), (128, 128, 8, 2), (128, 128, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3)]]
        narrow = [Tile(16, *t) for t in itertools.product((32, 64, 128), (2, 4), (2, 3, 4))]
        extends = [base, *(replace(base, extend=tile, is_pipelined=False) for tile in wide)]
        decodes = [replace(base, decode=tile, num_decode_items=n) for tile in narrow for n in (16, 33, 66, 132)]
        shares = [replace(base, shared=tile, num_shared_items=n) for tile in wide for n in (16, 33)]
        groups = [SharedPrefix(4096, list(range(first, 256, 4))) for first in range(4)]
        for name, spans, shared, choices in [
            ("2 prompts of 4096", [(0, 4096)] * 2, [], extends),
            ("8 prompts of 1024", [(0, 1024)] * 8, [], extends),
            ("64 x 64 after 4096", [(4096, 64)] * 64, [], extends),
            ("1 at 400", [(400, 1)], [], decodes),
            ("1 at 30000", [(30000, 1)], [], decodes),
            ("8 at 1500", [(1500, 1)] * 8, [], decodes),
            ("32 at 1152", [(1152, 1)] * 32, [], decodes),
            ("64 mixed", [(n, 1) for n in rng.integers(800, 1800, 64)], [], decodes),
            ("200 mixed", [(n, 1) for n in rng.integers(300, 1300, 200)], [], decodes),
            ("256 sharing 4096", [(4224, 1)] * 256, groups, shares),
            ("256 sharing 4096", [(4224, 1)] * 256, groups, decodes),
        ]:
            results = measure(choices, *bind_attention(heads, spans, shared))
            print(f"{heads.num_query} heads, {name}: current {next(t for t, c in results if c == base):.1f}", end=" |")
            for time, choice in results[:8]:
                changes = {k: v for k, v in vars(choice).items() if v != getattr(base, k)}
                print(
                    f" {time:.1f}",
                    *(tuple(vars(v).values()) if isinstance(v, Tile) else v for v in changes.values()),
                    end=";",
                )
            print(flush=True)

        q, k, v = (
            torch.randn(2, 4096, count, 128, dtype=DTYPE, device=DEVICE).transpose(1, 2)
            for count in (heads.num_query, heads.num_kv, heads.num_kv)
        )
        attend = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            print(f"{heads.num_query} heads, 2 prompts of 4096: cuDNN {time_graph(lambda _, f=attend: f(), 6):.1f}")


if __name__ == "__main__":
    LAUNCHER = Launcher(Gpu.of(DEVICE), DEVICE)
    KERNELS = Trial(DEVICE, DTYPE, LAUNCHER)
    with torch.cuda.stream(torch.cuda.Stream()):
        for part in sys.argv[1:] or ["matmul", "attention"]:
            {"matmul": tune_matmul, "attention": tune_attention}[part]()
