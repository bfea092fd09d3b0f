"""The tuned kernels of Qwen4's hyper-connections, n-gram embeddings and block keys against the PyTorch reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from machine_code import compile_safely
from operands import Operands, compare

from radixlm.kernels.block_keys import BlockKeyOps
from radixlm.kernels.hyper_connections import HyperConnectionOps
from radixlm.kernels.ngram_embedding import GateNorms, HashedTable, NGramEmbeddingOps, NGramHashes
from radixlm.kernels.operands import KVView, Layout
from radixlm.kernels.transfer import allocate_mapped
from radixlm.model_runner.cuda_graphs import as_single_rows
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.plan import StateMoves

STREAMS, HIDDEN = 2, 40
HASHES = NGramHashes((2**59 + 12345, 2**58 + 777, 2**57 + 99), (2, 3, 3), (53, 59, 61), separator=3)
# Spans as (slot, start, length), restores and saves. Every state that is written is read later.
STEPS = [
    ([(1, 0, 8), (0, 0, 1)], {}, {1: [(2, 3), (7, 4)]}),
    ([(0, 1, 1), (1, 8, 2), (2, 2, 3)], {2: 3}, {}),
    ([(0, 7, 2), (1, 10, 1), (2, 5, 1)], {0: 4}, {}),
]


def mix_streams(given):
    ops, x = given.kernels.ops(HyperConnectionOps), given.floats(3, 3 * 520)
    results = [ops.collapse(x, gates, 3) for gates in (given.floats(*x.shape), None)]
    ops.inject(x, given.floats(3, 520), given.floats(3, 3))
    return [*results, x]


def look_up(given):
    tokens = given.ints([[1, 2, 3, 4, 5, 6], [7, 3, 3, 0, 7, 1]])
    rows, results = given.rows([0] * 6 + [1] * 6, [*range(6)] * 2), []
    for dtype in torch.float16, torch.float8_e4m3fn:
        values, scales = torch.randn(sum(HASHES.sizes), 20).to(dtype), torch.rand(sum(HASHES.sizes))
        parts = (values, None) if dtype.itemsize > 1 else (values.view(torch.uint8), scales)
        mapped = (x if x is None else allocate_mapped(x.shape, x.dtype, given.kernels.device).copy_(x) for x in parts)
        results.append(given.kernels.ops(NGramEmbeddingOps).look_up(tokens, rows, HASHES, HashedTable(*mapped))[:12])
    return results


def gate(given):
    x, norms = given.floats(3, STREAMS * HIDDEN), GateNorms(*(given.norm(STREAMS, HIDDEN) for _ in range(3)))
    x[0, :HIDDEN] = 0
    return [given.kernels.ops(NGramEmbeddingOps).gate(x, given.floats(3, (STREAMS + 1) * HIDDEN), norms), x]


def convolve(given):
    """The state of 6 inputs goes on through 4 parts, which end in the middle of an input."""
    width, results = STREAMS * HIDDEN, []
    taps, pool = given.floats(3, width).float(), torch.full((4, 5, 128), torch.nan, device=given.kernels.device)
    for index, (spans, restores, saves) in enumerate(STEPS):
        slots, starts, lengths = np.array(spans, np.int32).T
        layout = Layout(slots, starts, lengths, lengths.cumsum() - lengths, [], None)
        layout, count = replace(layout, state_moves=StateMoves(restores, saves)), int(lengths.sum())
        x, add_to = (given.floats(count + 1, width)[: count + given.padding] for _ in range(2))
        if given.padding:
            layout, x[-1] = replace(as_single_rows(layout), num_padded_rows=count + 1), torch.nan
        states = KVView(pool, None, {name: given.ints(array) for name, array in schedule_states(layout).items()})
        out = given.kernels.ops(NGramEmbeddingOps).convolve(x, taps, 3, states, add_to if index else None)
        assert out.is_meta or out.isfinite().all()
        results.append(out[:count])
    return results


def pool_keys(given):
    """Blocks of 3 positions, across pages of 2. Half of a key's 24 features are rotated."""
    pool, pages = given.floats(6, 2, 24 + 12), given.ints([[4, 1, 3, 0], [5, 2, 0, 0]])
    rows = given.rows([0, 0, 0, 0, 1], [2, 3, 4, 5, 2])
    given.kernels.ops(BlockKeyOps).pool(3, given.norm(24), rows, KVView(pool, pages, {}))
    return [pool]


OPERATIONS = [mix_streams, look_up, gate, convolve, pool_keys]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_triton_matches_the_reference(make_triton, operation, dtype, tolerance):
    compare(operation, make_triton(dtype), tolerance)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_cpu_matches_the_reference(operation):
    from radixlm.kernels.cpu import CpuKernels

    compare(operation, CpuKernels(torch.float32, num_threads=3), 1e-5)


def compile_for(capability, dtype):
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(capability, 100, 64 << 10), device)
    given = Operands(CudaKernels(device, dtype, launcher), dtype)
    wanted = launcher.collect(lambda: [operation(given) for operation in OPERATIONS])
    assert len({key.name for key in wanted}) == 7
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


@pytest.mark.slow
def test_triton_compiles_for_old_and_new_gpus(run_as_script):
    run_as_script()


if __name__ == "__main__":
    compile_for(75, torch.float16)
    compile_for(90, torch.bfloat16)
