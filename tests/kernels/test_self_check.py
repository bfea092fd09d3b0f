"""The cases of `radixlm check-env --kernels`: they pass on right kernels, and fail on wrong ones."""

import pytest
import torch

from radixlm.kernels import Kernels
from radixlm.tools.kernel_cases import CaseSizes
from radixlm.tools.kernel_check import SIZES, check_kernels, load_default_kernels

SMALL = CaseSizes(hidden=128, row_counts=(1, 5), num_heads=4, context=32, vocab_size=256)


def test_a_wrong_kernel_fails_its_own_cases():
    class Faulty(Kernels):
        def attend(self, qkv, heads, *rest):
            out = super().attend(qkv, heads, *rest)
            out[-1, : heads.dim] *= 1.01 if heads.window else 1  # one head of one row
            return out

        def multiply(self, x, factors, first_column):
            x[0, 0] = torch.nan

        def mask(self, logits, rows, bits):
            raise RuntimeError("out of resources")

    verdicts = check_kernels(Faulty(torch.device("cpu"), torch.float32), SMALL)
    failed = {name: detail for name, is_right, detail in verdicts if not is_right}
    assert list(failed) == ["embeddings and norms", "windowed attention", "sampling"]
    assert failed["sampling"] == "out of resources"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_passes():
    verdicts = list(check_kernels(load_default_kernels(), SIZES["cuda"]))
    assert verdicts and all(verdict.is_right for verdict in verdicts), verdicts
