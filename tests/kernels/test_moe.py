"""The tuned mixtures of experts against the PyTorch reference, which computes in float32."""

import sys

import pytest
import torch
from machine_code import compile_safely

from radixlm.kernels import Kernels
from radixlm.kernels.moe import ClampedGate, HashedPicks, MoeOps, RouterWeights, Routing
from radixlm.kernels.operands import Norm
from radixlm.layers.gemma4 import Gemma4Router
from radixlm.layers.moe import Expert, FusedExperts, Router, read_per_expert

HAS_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# Routing, hidden size, inner size, and the clamped gate, which comes with biases.
MIXTURES = {
    "plain": (Routing(4, 2, True), 128, 64, None),
    "odd": (Routing(5, 2, False, num_shared=1, gates_shared=True), 72, 40, ClampedGate(1.0, 1.7, 1.0)),
    "groups": (Routing(6, 2, False, scale=2.0, num_groups=3, top_groups=1), 64, 32, None),
    "sigmoid": (Routing(12, 3, True, "sigmoid", 2.5, 4, 2, num_shared=2), 64, 32, None),
    "llama4": (Routing(4, 2, False, "sigmoid", num_shared=1, scales_inputs=True), 64, 32, None),
    "gemma4": (Routing(6, 2, True), 64, 32, None),
    "hashed": (Routing(6, 2, True, "sqrtsoftplus", 1.5, num_shared=1), 64, 32, ClampedGate(0.5)),
    "ungated": (Routing(4, 2, True, num_shared=1), 64, 96, None),
}
if HAS_GPU:
    MIXTURES["large"] = (Routing(128, 8, True), 2048, 768, None)


class Seeded:
    """Weights that 16 bits hold exactly."""

    def __init__(self, device):
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)

    def __contains__(self, name):
        return True

    def read(self, name, shape):
        steps = torch.randint(-127, 128, shape, generator=self.generator, device=self.device)
        return steps / (64 << (shape[-1].bit_length() // 2))


def read_biased(source, module, count, hidden, inner):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return [
        Expert(*(source.read("", shape) for shape in shapes), tuple(source.read("", shape[:1]) for shape in shapes))
        for _ in range(count)
    ]


def make_mixture(kernels, name):
    routing, hidden, inner, clamped = MIXTURES[name]
    router = Router(hidden, routing, bias=bool(clamped), choice_bias=routing.scoring == "sigmoid")
    router = Gemma4Router(hidden, routing, eps=0.0) if name == "gemma4" else router
    bank = FusedExperts(hidden, inner, routing.num_routed, "silu", routing.num_shared * inner, clamped=clamped)
    if clamped:
        bank.num_routed, bank.shared_inner, bank.read = routing.num_experts, 0, read_biased
    source, parts = Seeded(kernels.device), ["routed", "shared"]
    if name == "ungated":
        bank.gate, bank.is_gated, bank.read = "relu2", False, read_per_expert(("up", "down"))
        parts.append("shared down")
    for layer in router, bank:
        layer.load(kernels, source, parts)
    norm = Norm(torch.ones(hidden, device=kernels.device), 0.0)
    table = torch.tensor([[4, 1], [0, 5], [1, 2]], dtype=torch.int32, device=kernels.device)

    def apply(x, slots=None, add_to=None, picks=None):
        token_ids = torch.arange(len(x), dtype=torch.int32, device=x.device) % len(table)
        hashed = HashedPicks(table, token_ids) if name == "hashed" else None
        return kernels.ops(MoeOps).apply(x, norm, router.scorer, bank.bank, slots, add_to, picks, hashed=hashed)

    return apply


def make_rows(count, name, device):
    """Of signs only, which the norm leaves exact, so that every precision picks the same experts but for ties."""
    return torch.randn(count, MIXTURES[name][1], generator=torch.Generator().manual_seed(count)).sign().to(device)


def assert_close(actual, expected, dtype, num_ties=0):
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors < TOLERANCE[dtype]).sum() >= len(errors) - num_ties


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", MIXTURES)
def test_triton_matches_the_reference(make_triton, name, dtype):
    kernels = make_triton(getattr(torch, dtype))
    tuned, reference = make_mixture(kernels, name), make_mixture(Kernels(kernels.device, torch.float32), name)
    interpreted = (1, 40) if name == "plain" else (2,) if dtype == "float16" else (9,)  # the interpreter is slow
    for count in (1, 2, 40, 300, 5000) if HAS_GPU else interpreted:
        x = make_rows(count, name, kernels.device)
        total = x.to(kernels.dtype) / 8
        assert tuned(x.to(kernels.dtype), add_to=total) is total
        assert_close(total, x / 8 + reference(x), kernels.dtype, count // 100)


def test_triton_keeps_the_picks_that_the_reference_does(make_triton):
    kernels, routing, found = make_triton(torch.float32), MIXTURES["plain"][0], []
    for own in kernels, Kernels(kernels.device, torch.float32):
        width, picks = own.ops(MoeOps).count_columns(routing), torch.zeros(256, dtype=torch.int32, device=own.device)
        make_mixture(own, "plain")(make_rows(3, "plain", own.device), picks=picks)
        found.append(picks[: 3 * width].view(3, width)[:, : routing.top_k].sort().values.tolist())
    assert found[0] == found[1] and found[0][0] != found[0][1]


def test_triton_skips_padding_rows_and_survives_bad_ones(make_triton):
    kernels = make_triton(torch.float32)
    tuned, x = make_mixture(kernels, "plain"), make_rows(6, "plain", kernels.device)
    expected = tuned(x[:3])
    x[3:] = torch.nan
    slots = torch.tensor([0, 1, 2, 3, -1, -1], dtype=torch.int32, device=kernels.device)
    assert_close(tuned(x, slots)[:3], expected, torch.float32)


@pytest.mark.parametrize("name", MIXTURES)
def test_triton_routes_scores_that_are_not_finite_to_distinct_experts(make_triton, name):
    """The later kernels index memory by these ids."""
    kernels, routing = make_triton(torch.float32), MIXTURES[name][0]
    logits = torch.randn(6, routing.num_routed + 1, device=kernels.device)
    for row, value in enumerate((torch.nan, torch.inf, -torch.inf)):
        logits[row], logits[3 + row, ::2] = value, value
    picks, _ = kernels.ops(MoeOps).route(logits, RouterWeights(routing, None, None, None), None)
    for row in picks[:, : routing.num_picks].tolist():
        assert len(set(row) & set(range(routing.num_experts))) == routing.num_picks


@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
@pytest.mark.parametrize("name", MIXTURES)
def test_cpu_matches_the_reference_whatever_the_batch(name):
    from radixlm.kernels.cpu import CpuKernels

    kernels = CpuKernels(torch.float32)
    tuned, x = make_mixture(kernels, name), make_rows(200, name, "cpu")
    together = tuned(x)
    assert_close(together, make_mixture(Kernels(kernels.device, torch.float32), name)(x), torch.float32, 1)
    x[5] = torch.nan
    assert torch.equal(tuned(x[:1]), together[:1]) and torch.equal(tuned(x[:9])[6:], together[6:9])


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the host's kernels")
def test_cpu_experts_can_be_quantized():
    from radixlm.kernels.cpu import CpuKernels

    x = make_rows(50, "plain", "cpu")
    exact, rounded = (make_mixture(CpuKernels(torch.float32, bits), "plain")(x) for bits in (None, "int8"))
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.02


def compile_all(capability, shared_kib):
    """At DeepSeek-V3's sizes. The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher
    from radixlm.kernels.moe import ExpertWeights

    launcher = Launcher(Gpu(capability, 100, shared_kib << 10), torch.device("meta"))
    with torch.device("meta"):
        kernels = CudaKernels(torch.device("meta"), torch.float16, launcher)
        routing = Routing(256, 8, True, "sigmoid", 2.5, 8, 4, num_shared=1)
        scorer = RouterWeights(routing, kernels.pack([torch.empty(256, 7168)]), None, torch.empty(256))
        up, down = torch.empty(257 * 2048, 7168), torch.empty(257 * 7168, 2048)
        bank = ExpertWeights(kernels.pack([up, up], gate="silu"), kernels.pack([down]), 2048, 7168)
        inputs, norm = [torch.empty(n, 7168).half() for n in (1, 512, 1024, 8192)], Norm(torch.empty(7168), 1e-6)
        wanted = launcher.collect(lambda: [kernels.ops(MoeOps).apply(x, norm, scorer, bank, None, x) for x in inputs])
    assert {"route", "sort_by_expert", "grouped_matmul", "combine"} <= {key.name for key in wanted}
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [(75, 64), (89, 99), (90, 227)], ids=str)
def test_compiles(gpu, run_as_script):
    run_as_script(*gpu)


if __name__ == "__main__":
    compile_all(*map(int, sys.argv[1:]))
