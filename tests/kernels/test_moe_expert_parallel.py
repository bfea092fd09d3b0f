"""Triton's experts under expert parallelism: the ranks' results add up to the whole mixture."""

import pytest
import torch

from radixlm.distributed.partition import Partition
from radixlm.distributed.sharded_layers import ShardedExperts
from radixlm.kernels import Kernels
from radixlm.kernels.moe import MoeOps, Routing
from radixlm.layers.moe import FusedExperts, Router
from radixlm.model_loader.loader import DummyWeights


@pytest.mark.parametrize(("num_rows", "dtype", "tolerance"), [(5, torch.float32, 1e-4), (1, torch.float16, 3e-3)])
def test_teams_add_up_to_the_whole(make_triton, num_rows, dtype, tolerance):
    tuned = make_triton(dtype)
    source, whole = DummyWeights(tuned.device), FusedExperts(64, 32, 5, "silu", shared_inner=32)
    x = 8 * torch.randn(num_rows, 64, generator=torch.Generator().manual_seed(0)).to(tuned.device)

    def apply(kernels, bank):
        router = Router(64, Routing(5, 2, True, num_shared=1))
        router.load(kernels, source, ["router"])
        bank.load(kernels, source, ["experts", "shared"])
        return kernels.ops(MoeOps).apply(x.to(kernels.dtype), None, router.scorer, bank.bank, None, None)

    first, second = (apply(tuned, ShardedExperts.of(whole, Partition(rank, 2), 2)) for rank in range(2))
    assert first.any() and second.any()
    expected = apply(Kernels(tuned.device, torch.float32), whole)
    assert ((first + second - expected).norm(dim=1) < tolerance * expected.norm(dim=1)).all()
