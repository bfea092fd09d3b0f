"""The variants of `rotate_and_store`, for every backend's tests."""

import torch

from radixlm.kernels.operands import Heads, KVView, Norm, Rows, Temperature

# The width of the rotations, the shapes of the norms' weights, whether they are centered, and options of the heads.
TURNS = {
    "none": (None, [(40,), (40,)], False, {}),
    "no-width": (0, None, False, {"clip": 0.7}),
    "partial": (12, [(40,), (40,)], False, {"clip": 1.1}),
    "interleaved-head-norms": (40, [(6, 40), (2, 40)], True, {"interleaved": True}),
    "interleaved-partial": (36, [(40,), (40,)], False, {"interleaved": True}),
    "projection-norms": (40, [(1, 240), (1, 80)], False, {"clip": 1.1}),
    "value-norm": (40, [(40,), (40,)], False, {"value_eps": 0.1}),
    "temperature": (40, None, False, {"temperature": Temperature(0.5, 2, 1)}),
}


def rotate_and_store(kernels, name, dtype=torch.float32):
    """The queries, keys and values of three rows, from random numbers that `dtype` can hold."""
    width, shapes, centered, options = TURNS[name]
    heads, generator = Heads(6, 2, 40, 1.0, **options), torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(kernels.device)

    qkv = (0.5 + normal(3, 400)).to(dtype).to(kernels.dtype)
    norms = shapes and tuple(Norm(normal(*shape), 1e-5, centered=centered) for shape in shapes)
    positions = torch.arange(3, dtype=torch.int32, device=kernels.device)
    rows, pool = Rows(0 * positions, None, positions, None), kernels.allocate_pool(1, 3, 1, heads)[0]
    rotations = None if width is None else normal(3, width)
    kernels.rotate_and_store(qkv, heads, norms, rotations, rows, KVView(pool, positions[None], {}))
    return qkv[:, :240], *pool
