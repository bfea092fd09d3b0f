"""Products on the 8-bit tensor cores, against float32 arithmetic on the same quantized weights and inputs."""

import re
import sys
from dataclasses import replace

import pytest
import torch
from machine_code import compile_safely

from radixlm.kernels import Kernels
from radixlm.kernels.moe import ExpertWeights, MoeOps, RouterWeights, Routing
from radixlm.kernels.operands import Norm
from radixlm.tools.kernel_cases import BLOCK_FP8, W8A8_FP8, W8A8_INT8

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
# Inputs that are not rounded, or are rounded with other scales, differ by 0.03 in FP8.
TOLERANCE = 1.5e-2 if HAS_GPU else 3e-3
# For inner values that the reference leaves exact. It cannot round them as a GPU does: where the sums differ in their
# last bits, so may a group's largest value and its scale, and then all of the group rounds afresh.
ROUNDING_TOLERANCE = 4.5e-2
REFERENCE = Kernels(DEVICE, torch.float32)
CONFIGS = {"block-fp8": BLOCK_FP8, "fp8": W8A8_FP8, "int8": W8A8_INT8}


@pytest.fixture
def kernels(triton):
    torch.manual_seed(0)
    return triton(DTYPE)


def draw(num_rows, width, run):
    """Each `run` rows by 128 columns have a size of their own, so that a wrong scale shows."""
    sizes = 0.25 + torch.rand(-(-num_rows // run), width // 128, device=DEVICE)
    spread = sizes.repeat_interleave(run, 0)[:num_rows].repeat_interleave(128, 1)
    return torch.randn(num_rows, width, device=DEVICE) * spread


def make_matrix(config, height, width):
    return config.apply(draw(height, width, 64) / width**0.5, DEVICE)


def pack(kernels, *args):
    matrix = kernels.pack(*args)
    if HAS_GPU and kernels.gpu.capability not in (89, 90) and not matrix.rounds_inputs:
        pytest.skip("this GPU multiplies the format in 16 bits")
    assert matrix.rounds_inputs
    return matrix


def round_inputs(x, config):
    groups = x.float().unflatten(1, (-1, config.group_size or x.shape[1]))
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20) / (448 if config.kind == "fp8" else 127)
    scaled = groups * (1 / scales)
    return ((scaled.to(torch.float8_e4m3fn).float() if config.kind == "fp8" else scaled.round()) * scales).flatten(1)


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


# The first has half a tile at its end, and the second is long enough for split-K.
SHAPES = [(576, 384), (4096, 14336), (14336, 4096)] if HAS_GPU else [(192, 256), (64, 512)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["block-fp8", "int8"])
def test_linear(kernels, name, shape):
    config, (height, width) = CONFIGS[name], shape
    parts, bias = [make_matrix(config, *shape) for _ in range(2)], torch.randn(height, device=DEVICE).to(DTYPE)
    gated, plain = pack(kernels, parts, None, "silu"), pack(kernels, parts[:1], bias)
    norm = Norm(1 + 0.3 * torch.randn(width, device=DEVICE), 1e-5)
    for num_rows in (1, 32, 33, 128, 190, 250, 1000, 2100) if HAS_GPU else (1, 3, 33) if height == 64 else (70,):
        x, base = draw(num_rows, width, 1).to(DTYPE), torch.randn(num_rows, height, device=DEVICE).to(DTYPE)
        x[1:2, :128] = 0
        is_rounded = num_rows > 32 and (name == "int8" or num_rows <= 1024)
        is_rounded |= name == "block-fp8" and kernels.gpu.has_hopper_attention and num_rows > 1
        seen, normed = (round_inputs(y, config) if is_rounded else y for y in (x.float(), x.float() * norm.weight))
        normed = normed * (x.float().square().mean(dim=1, keepdim=True) + norm.eps).rsqrt()
        expected = REFERENCE.linear(normed, REFERENCE.pack(parts, None, "silu"))
        assert_close(kernels.linear(x, gated, norm), expected, 2 * TOLERANCE)
        expected = REFERENCE.linear(seen, REFERENCE.pack(parts[:1], bias)) + base
        assert_close(kernels.linear(x, plain, add_to=base), expected)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "block-fp8")) for n in CONFIGS])
def test_experts(kernels, name):
    config, count, (hidden, inner) = CONFIGS[name], 3, (2048, 768) if HAS_GPU else (256, 256)
    ups = [make_matrix(config, inner, hidden) for _ in range(2 * count)]
    downs = [make_matrix(config, hidden, inner) for _ in range(count)]
    bank = ExpertWeights(pack(kernels, ups, None, "silu"), pack(kernels, downs), inner, hidden)
    router = RouterWeights(Routing(count, 2, True), kernels.pack([torch.eye(32, hidden)]), None, None)
    for num_rows in (20, 64, 300, 2100) if HAS_GPU else (20,):
        x = draw(num_rows, hidden, 1).to(DTYPE)
        x[:, :count] = torch.rand(num_rows, count, device=DEVICE).argsort()  # the logits, without ties
        weights = x[:, :count].float().where(x[:, :count] > 0, -torch.inf).softmax(dim=1)
        seen, expected = round_inputs(x, config), 0
        for expert, down in enumerate(downs):
            y = REFERENCE.linear(seen, REFERENCE.pack(ups[expert::count], None, "silu")).to(DTYPE)
            inner = y.float() if HAS_GPU else round_inputs(y, config)
            expected += weights[:, expert, None] * (inner @ down.dequantize().T)
        actual = kernels.ops(MoeOps).apply(x, None, router, bank, None, None)
        assert_close(actual, expected, ROUNDING_TOLERANCE if HAS_GPU else 2 * TOLERANCE)


@pytest.mark.parametrize("gate", ["silu", None])
def test_mlp(kernels, gate):
    """On Hopper the first product quantizes its outputs for the second. The last tile of them is partly empty."""
    hidden, inner = (2048, 16512) if HAS_GPU else (128, 128)
    ups = [make_matrix(BLOCK_FP8, inner, hidden) for _ in range(2 if gate else 1)]
    down, activation = make_matrix(BLOCK_FP8, hidden, inner), None if gate else "relu2"
    up, plain = (replace(each.pack(ups, None, gate), activation=activation) for each in (kernels, REFERENCE))
    for num_rows in (40, 700) if HAS_GPU else (40,):
        x, base = draw(num_rows, hidden, 1).to(DTYPE), torch.randn(num_rows, hidden, device=DEVICE).to(DTYPE) / 8
        expected = REFERENCE.mlp(round_inputs(x, BLOCK_FP8), plain, REFERENCE.pack([down]), None, base.float())
        assert_close(kernels.mlp(x, up, pack(kernels, [down]), None, base), expected, ROUNDING_TOLERANCE)


def test_only_whole_blocks_and_symmetric_integers_are_rounded(kernels):
    blocks, rows, integers = (make_matrix(config, 192, 256) for config in CONFIGS.values())
    pack(kernels, [blocks[64:], blocks[[*range(127, 63, -1)]]])
    for args in (
        ([blocks[32:160]],),
        ([blocks[[*range(0, 128, 2)]]],),
        ([blocks[:32], blocks[64:96]],),
        ([blocks], None, "silu"),
        ([blocks, rows],),
        ([blocks.regroup(64)],),
        ([replace(integers, zeros=torch.zeros_like(integers.scales, dtype=torch.uint8))],),
    ):
        assert not kernels.pack(*args).rounds_inputs


def check_compiled(capability, shared_kib, *names):
    """At the sizes of an 8B model and of Qwen3.5's experts. The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(int(capability), 132, int(shared_kib) << 10, capability == "90"), device)
    kernels = CudaKernels(device, torch.bfloat16, launcher)

    def exercise(config):
        up, down = (config.apply(torch.empty(size, device=device), device) for size in ((14336, 2048), (57344, 512)))
        bank = ExpertWeights(kernels.pack([up, up], gate="silu"), kernels.pack([down]), 512, 2048)
        router = RouterWeights(Routing(28, 8, True), kernels.pack([kernels.empty(32, 2048)]), None, None)
        kernels.linear(kernels.empty(1024, 2048), bank.up)
        kernels.ops(MoeOps).apply(kernels.empty(1024, 2048), None, router, bank, None, None)

    for name in names:
        wanted = launcher.collect(lambda name=name: exercise(CONFIGS[name]))
        inputs = {key: getattr(key.types[0], "dtype", key.types[0]) for key in wanted}  # a tensor map has a dtype
        products = [key for key in wanted if key.name.endswith("matmul") and inputs[key].itemsize == 1]
        assert len(products) == 3 - (name == "fp8")  # whose large dense products are cuBLAS's
        for key in products:
            ptx = compile_safely(launcher, key, wanted[key]).asm["ptx"]
            instructions = set(re.findall(r"(\w*mma)\S*\.m\d+n\d+k\d+\S*\.(e4m3|s8|b?f16)\b", ptx))
            assert instructions == {("wgmma" if capability == "90" else "mma", "s8" if name == "int8" else "e4m3")}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["90 227 block-fp8 int8", "89 99 block-fp8"])
def test_compiles_to_the_8_bit_instructions(case, run_as_script):
    run_as_script(*case.split())


if __name__ == "__main__":
    check_compiled(*sys.argv[1:])
