"""The tuned kernels of DeepSeek V4's attention and hyper-connections against the PyTorch reference."""

from dataclasses import replace

import pytest
import torch
from machine_code import compile_safely
from operands import Operands, compare

from radixlm.kernels.compressed_attention import CompressedAttentionOps, CompressedHeads
from radixlm.kernels.mhc import MhcOps, MhcWeights
from radixlm.kernels.operands import KVView
from radixlm.kernels.sparse_attention import IndexHeads, SparseOps

PAGE_SIZE, NUM_PAGES = 6, 14


def view(given, width, per_page=PAGE_SIZE, dtype=None):
    """Of two sequences, with random contents."""
    pool = given.floats(2 * NUM_PAGES, per_page, width)
    pages = given.ints(torch.randperm(2 * NUM_PAGES).view(2, -1).tolist())
    return KVView(pool.to(dtype or pool.dtype), pages, {}, page_size=PAGE_SIZE)


def mix_streams(given, count=3, hidden=520):
    ops, x, results = given.kernels.ops(MhcOps), given.floats(3, count * hidden), []
    for size in count, count * (2 + count):
        matrix, scales, biases = (given.floats(*shape).float() for shape in ((size, count * hidden), (size,), (size,)))
        results += ops.read(x, MhcWeights(matrix / 32, scales, biases, count, 0.1, 0.01, 3))
    ops.write(x, given.floats(3, hidden), results[-1])
    return [*results, x]


def rotate(given, dim=24, rotary_dim=10):
    results = [given.floats(2, count * dim) for count in (18, 1)]
    for x, norm in zip(results, (None, given.norm(dim)), strict=True):
        given.kernels.ops(CompressedAttentionOps).rotate(x, dim, norm, given.floats(2, rotary_dim).float())
    return results


def compress(given, dim=24, rotary_dim=10):
    """The first block has none before it to overlap with. Only rows that complete a block store an entry."""
    rows, results = given.rows([0, 0, 1, 1, 1], [3, 11, 9, 18, 19]), []
    for ratio, width in (4, 2 * dim), (10, dim):
        inputs, entries = view(given, 2 * width + rotary_dim), view(given, dim, -(-PAGE_SIZE // ratio))
        biases = given.floats(ratio, width).float()
        pooled = given.kernels.ops(CompressedAttentionOps).compress(biases, given.norm(dim), rows, inputs)
        given.kernels.ops(SparseOps).store(pooled, rows, entries, ratio)
        results += [pooled[:5], entries.pool]
    return results


def attend(given, dim=24, rotary_dim=10, cache_dtype=None):
    """With no entries, with all of them, and with a selection. The first row has no complete block."""
    ops, heads = given.kernels.ops(CompressedAttentionOps), CompressedHeads(18, 3, dim, 35, 2)
    rows, keys, index = given.rows([0, 0, 1], [0, 9, 80]), view(given, 16, 3), IndexHeads(1, 16, 5, 2, has_relu=False)
    queries, rotations, wanted = (given.floats(4, n)[: len(rows.slots)] for n in (heads.count * dim, rotary_dim, 16))
    recent, entries = view(given, dim, dtype=cache_dtype), view(given, dim, 3, cache_dtype)
    selection = given.kernels.ops(SparseOps).select(wanted, None, index, rows, keys)
    shared = queries, heads, given.floats(heads.count).float(), rotations.float() / 2, rows, recent
    results = [ops.attend(*shared, *rest) for rest in ((None, None), (entries, None), (entries, selection))]
    assert all(out.is_meta or out.isfinite().all() for out in results)
    return [out[:, :3] for out in results]


def attend_in_fp8(given, **sizes):
    recent, rows = view(given, 24, dtype=torch.float8_e4m3fn), given.rows([0, 1], [3, 8])
    given.kernels.ops(SparseOps).store(200 * given.floats(3, 24)[: len(rows.slots)].round(), rows, recent)
    return [recent.pool.float(), *attend(given, cache_dtype=torch.float8_e4m3fn, **sizes)]


OPERATIONS = [mix_streams, rotate, compress, attend, attend_in_fp8]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_triton_matches_the_reference(make_triton, operation, dtype, tolerance):
    kernels = make_triton(dtype)
    kernels.gpu = replace(kernels.gpu, num_multiprocessors=12 if operation is attend else 4)  # splits a row, or not
    if not torch.cuda.is_available():  # the interpreter rounds to FP8 wrongly, so it gets the conversions of older GPUs
        kernels.gpu = replace(kernels.gpu, capability=80)
    compare(operation, kernels, tolerance)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn])
def test_triton_attends_in_the_tiles_of_a_prompt(make_triton, cache_dtype, monkeypatch):
    monkeypatch.setattr("radixlm.kernels.cuda.compressed_attention.MAX_FEW_ROWS", 0)
    compare(lambda given: attend(given, 512, 64, cache_dtype), make_triton(torch.bfloat16), 2e-2)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_cpu_matches_the_reference(operation):
    from radixlm.kernels.cpu import CpuKernels

    compare(operation, CpuKernels(torch.float32, num_threads=3), 1e-5)


def compile_for(capability, shared_kib, dtype):
    """At the published widths."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device, sizes = torch.device("meta"), {"dim": 512, "rotary_dim": 64}
    launcher = Launcher(Gpu(capability, 100, shared_kib << 10), device)
    given = Operands(CudaKernels(device, dtype, launcher), dtype)
    wanted = launcher.collect(lambda: [mix_streams(given, 4, 4096), *(each(given, **sizes) for each in OPERATIONS[1:])])
    assert len({key.name for key in wanted}) == 10
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


@pytest.mark.slow
def test_triton_compiles(run_as_script):
    run_as_script()


if __name__ == "__main__":
    compile_for(90, 227, torch.bfloat16)
