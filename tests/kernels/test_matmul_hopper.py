"""Hopper's pipelined product in 16 bits, and how its work is divided. `test_w8a8.py` has the 8-bit formats."""

import random
from dataclasses import replace

import pytest
import torch

from radixlm.kernels import Kernels
from radixlm.kernels.moe import ExpertWeights, MoeOps, RouterWeights, Routing

pytest.importorskip("triton")
from radixlm.kernels.cuda import linear_hopper, moe_matmul

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def test_split_tiles_fit_one_wave_and_every_item_has_a_step():
    rng = random.Random(0)
    for tile in list(linear_hopper.STEP_TIMES) * 200:
        room, num_rows, height, num_steps = (round(limit ** rng.random()) for limit in (150, 9000, 1200, 150))
        plan = linear_hopper.plan_items(room, tile, num_rows, 32 * height, num_steps)
        num_split = -(-num_rows // tile.block_m) * -(-32 * height // tile.block_n) - plan.num_whole
        assert 0 <= num_split * plan.num_splits == plan.num_items - plan.num_whole <= room
        assert 1 <= plan.num_splits <= num_steps


def test_each_experts_pairs_fill_its_own_tiles(make_triton):
    kernels, sizes = make_triton(torch.float16), [3, 0, 9, 4, 0]
    members = torch.arange(50, dtype=torch.int32, device=kernels.device).view(5, 10)
    pairs, experts = members.new_zeros(7, 4), members.new_zeros(8)
    kernels.launch(
        moe_matmul.list_tiles, (7, 1), members, members.new_tensor(sizes), pairs, experts, 10,
        EXPERTS=5, BLOCK_E=8, BLOCK_M=4,
    )  # fmt: skip
    assert experts[:6].tolist() == [5, 0, 2, 2, 2, 3]
    assert pairs[:5].tolist() == [[0, 1, 2, -1], [20, 21, 22, 23], [24, 25, 26, 27], [28, -1, -1, -1], [30, 31, 32, 33]]


@pytest.mark.skipif(not HAS_HOPPER, reason="Gluon cannot be interpreted")
@pytest.mark.parametrize(("gate", "held"), [("gelu_tanh", None), (None, range(2, 7))])
def test_experts_whose_sizes_are_not_whole_tiles(make_triton, gate, held):
    torch.manual_seed(0)
    kernels, routing, hidden, inner = make_triton(torch.bfloat16), Routing(7, 2, True), 448, 320
    count = len(held or range(7))
    *ups, down = (
        (torch.randn(count * height, width) / width**0.5).bfloat16()
        for height, width in [(inner, hidden)] * (2 if gate else 1) + [(hidden, inner)]
    )
    x = torch.randn(600, hidden).bfloat16()
    x[:, :7] = torch.rand(600, 7).argsort()  # the logits, without ties
    x[:, 3] = -9  # an expert without rows

    def mix(backend):
        up = replace(backend.pack(ups, None, gate), activation=None if gate else "relu2")
        bank = ExpertWeights(up, backend.pack([down]), inner, hidden, held=held)
        router = RouterWeights(routing, backend.pack([torch.eye(32, hidden)]), None, None)
        return backend.ops(MoeOps).apply(x.to(backend.device, backend.dtype), None, router, bank, None, None).float()

    expected = mix(Kernels(kernels.device, torch.float32))
    assert ((mix(kernels) - expected).norm(dim=1) <= 0.015 * expected.norm(dim=1)).all()
