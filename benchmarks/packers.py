"""Rounds a float32 matrix to the nearest codes of a quantized format, with no calibration.

A packer gives the stored tensors, in the layout of the format's makers, and the matrix that they decode to.
"""

import torch
from torch.nn import functional

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def fp8(weight, block):
    (height, width), (rows, columns) = weight.shape, block
    scales = functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-12) / 448
    spread = scales.repeat_interleave(rows, 0)[:height].repeat_interleave(columns, 1)[:, :width]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv" if rows > 1 else "weight_scale": scales}, codes.float() * spread


def pack_words(codes, order=range(8)):
    return (codes.long().unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def int4(weight, is_awq, group_size):
    groups = weight.unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-6).half()
    zeros = (-low / scales).round().clamp(1, 15)  # GPTQ stores each minus one
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    decoded, codes, zeros = ((codes - zeros) * scales).flatten(1), codes.flatten(1), zeros.flatten(1).T
    if is_awq:
        words = [pack_words(each, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes.T, zeros)]
    else:
        words = [pack_words(codes).T, pack_words(zeros - 1)]
    return {"qweight": words[0], "qzeros": words[1], "scales": scales.flatten(1).T}, decoded


def fp4(weight, is_mx):
    groups = weight.unflatten(1, (-1, 32 if is_mx else 16))
    needed = groups.abs().amax(2).clamp(min=1e-12) / 6
    if is_mx:
        scales = needed.log2().ceil().exp2()
        stored = {"weight_scale": (scales.log2() + 127).byte()}
    else:
        whole = needed.max() / 448
        stored = {"weight_scale": (needed / whole).clamp(2**-9, 448).to(torch.float8_e4m3fn), "weight_scale_2": whole}
        scales = stored["weight_scale"].float() * whole
    sizes = torch.bucketize(groups.abs() / scales[..., None], (E2M1[1:] + E2M1[:-1]) / 2)
    codes, decoded = (sizes + 8 * (groups < 0)).byte().flatten(1), E2M1[sizes].copysign(groups) * scales[..., None]
    return stored | {"weight": codes[:, ::2] | codes[:, 1::2] << 4}, decoded.flatten(1)
