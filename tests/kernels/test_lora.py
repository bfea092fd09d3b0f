"""The tuned adapters against the PyTorch reference, which computes in float32."""

import numpy as np
import pytest
import torch
from machine_code import compile_safely

from radixlm.kernels import Kernels
from radixlm.kernels.lora import LoraOps
from radixlm.kernels.operands import Norm

HAS_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
NUM_SLOTS = 3
# Inputs, the parts' sizes, the largest rank, the gate and the activation.
SMALL = {
    "parts": (72, (264, 24, 7), 32, None, None),
    "gated": (64, (48, 48), 32, "silu", None),
    "activated": (640, (32,), 16, None, "gelu"),
}
LLAMA = {
    "qkv": (4096, (4096, 1024, 1024), 16, None, None),
    "gate_up": (4096, (14336, 14336), 16, "silu", None),
    "down": (14336, (4096,), 16, None, None),
}
CASES = [(name, "float32") for name in SMALL] + [("gated", "float16")]
if HAS_GPU:
    CASES = [("parts", "float32"), ("gated", "float16"), *((name, "bfloat16") for name in ("activated", *LLAMA))]


def make_layer(kernels, name):
    """A function of rows and their slots. Whatever lies past a slot's ranks is NaN, and the rest fits any 16 bits."""
    num_inputs, sizes, rank, gate, activation = (SMALL | LLAMA)[name]
    generator, ops = torch.Generator(kernels.device).manual_seed(0), kernels.ops(LoraOps)

    def draw(*shape):
        steps = torch.randint(-63, 64, shape, generator=generator, device=kernels.device)
        return steps / (32 << (shape[-1].bit_length() // 2))

    matrix = kernels.pack([draw(sum(sizes), num_inputs)])
    stack = ops.allocate(NUM_SLOTS, rank, num_inputs, sizes, gate, activation)
    stack.down.fill_(torch.nan), stack.up.fill_(torch.nan)
    for slot in range(NUM_SLOTS):
        for part, up in enumerate(stack.up[slot].split(sizes, dim=1)):
            stack.ranks[slot, part] = own = (rank, 16, 0)[(slot + part) % 3]
            stack.down[slot, part, :own], up[:own] = draw(own, num_inputs), draw(up.shape[1], own).T
    norm = Norm(torch.ones(num_inputs, device=kernels.device), 0.0)

    def apply(x, slots):
        work = torch.from_numpy(ops.schedule(slots, NUM_SLOTS)).to(kernels.device)
        add_to = None if gate or activation else x.new_ones(len(x), sum(sizes))
        return ops.linear(x, matrix, stack, work, norm, add_to)

    return apply


def make_rows(count, name, device):
    """Of signs only, which the norm leaves exact."""
    rng = np.random.default_rng(count)
    x = torch.from_numpy(rng.choice(np.float32([-1, 1]), (count, (SMALL | LLAMA)[name][0]))).to(device)
    return x, rng.choice(np.int32([0, 0, 0, 1, 2, -1]), count)


def assert_close(actual, expected, dtype):
    assert ((actual.float() - expected).norm(dim=1) < TOLERANCE[dtype] * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_triton_matches_the_reference(make_triton, name, dtype):
    kernels = make_triton(getattr(torch, dtype))
    tuned, reference = make_layer(kernels, name), make_layer(Kernels(kernels.device, torch.float32), name)
    for count in (32, 600) if HAS_GPU else (1, 40):
        x, slots = make_rows(count, name, kernels.device)
        assert_close(tuned(x.to(kernels.dtype), slots), reference(x, slots), kernels.dtype)


def test_tiles_hold_each_row_once_in_a_fixed_shape(make_triton):
    ops, rng = make_triton(torch.float32).ops(LoraOps), np.random.default_rng(0)
    for count in range(100):
        choices = [rng.integers(-1, high, count, np.int32) for high in range(9)]
        choices.append(np.int32([*range(8), *[-1] * count][:count]))
        lists = [ops.schedule(slots, 8) for slots in choices]
        assert len({tiles.shape for tiles in lists}) == 1
        for slots, tiles in zip(choices, lists, strict=True):
            found = sorted((row, slot) for slot, *rows in tiles.tolist() for row in rows if row >= 0)
            assert found == list(enumerate(slots))


@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
@pytest.mark.parametrize("name", SMALL)
def test_cpu_matches_the_reference_whatever_the_batch(name):
    from radixlm.kernels.cpu import CpuKernels

    kernels = CpuKernels(torch.float32)
    tuned, (x, slots) = make_layer(kernels, name), make_rows(60, name, "cpu")
    together = tuned(x, slots)
    assert_close(together, make_layer(Kernels(kernels.device, torch.float32), name)(x, slots), torch.float32)
    x[5] = torch.nan
    assert torch.equal(tuned(x[:1], slots[:1]), together[:1]) and torch.equal(tuned(x, slots)[6:], together[6:])


def compile_all(capability, shared_kib, dtype):
    """The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(capability, 100, shared_kib << 10), device)
    ops = CudaKernels(device, dtype, launcher).ops(LoraOps)

    def exercise():
        for num_inputs, sizes, rank, *rest in LLAMA.values() if capability == 90 else [SMALL["gated"], LLAMA["qkv"]]:
            x, y = (torch.empty(32, width, dtype=dtype, device=device) for width in (num_inputs, sum(sizes)))
            work = torch.empty(10, 17, dtype=torch.int32, device=device)
            ops.add_terms(x, y, ops.allocate(8, rank, num_inputs, sizes, *rest), work)

    wanted = launcher.collect(exercise)
    assert {key.name for key in wanted} == {"shrink", "expand"}
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


@pytest.mark.slow
def test_compiles(run_as_script):
    run_as_script()


if __name__ == "__main__":
    for gpu in (75, 64, torch.float16), (89, 99, torch.float32), (90, 227, torch.bfloat16):
        compile_all(*gpu)
