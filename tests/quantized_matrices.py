"""Random quantized matrices of every format, for the kernels' tests."""

import torch
from ggufs import make_blocks

from radixlm.kernels.quantized import CODE_BITS, Quantized
from radixlm.model_loader.gguf_blocks import decode

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# A kind, the columns in a group (None for all), and what else.
FORMATS = {
    "int4": ("int4", 128, ""),
    "int4-ordered": ("int4", 32, "ordered"),
    "int8": ("int8", None, ""),
    "int8-groups": ("int8", 64, ""),
    "fp8": ("fp8", None, "rounded"),
    "fp8-blocks": ("fp8", 128, ""),
    "fp4": ("fp4", 32, ""),
    "nvfp4": ("nvfp4", 16, ""),
    "int4-symmetric": ("int4", 32, "narrow"),
}
GGUF_TYPES = ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_0", "Q5_1"]


def make_matrix(name, num_outputs, num_inputs, device=DEVICE, order_seed=0):
    """Of every code there is. Its outputs are about as large as its inputs."""
    if name in (*GGUF_TYPES, "Q4_0"):
        count = min(num_outputs, 256)  # so that a large matrix costs little
        matrix = decode(name, torch.from_numpy(make_blocks(name, (count, num_inputs), int(torch.randint(999, ())))))
        return matrix.to(device)[torch.arange(num_outputs, device=device) % count]
    kind, size, extra = FORMATS[name]
    shape = (num_outputs, num_inputs // (size or num_inputs))
    codes = torch.randint(256, (num_outputs, num_inputs * CODE_BITS[kind] // 8), dtype=torch.uint8, device=device)
    if kind == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 1)  # NaN
    spread = {"int4": 8, "int8": 128, "fp8": 128, "fp4": 4, "nvfp4": 4}[kind] * num_inputs**0.5
    scales = ((0.5 + torch.rand(shape, device=device)) / spread).half().float()
    zeros = torch.randint(2 ** CODE_BITS[kind], shape, dtype=torch.uint8, device=device) if "int" in kind else None
    order = torch.randperm(num_inputs, generator=torch.Generator().manual_seed(order_seed), dtype=torch.int32)
    scales = scales.log2().round().exp2().bfloat16() if kind == "fp4" else scales
    if kind == "nvfp4":
        whole = (1 + torch.rand(num_outputs, 1, device=device)) / spread / 200
        return Quantized(kind, codes, (scales / whole).to(torch.float8_e4m3fn), block_scales=whole)
    if extra == "narrow":
        return Quantized(kind, codes, scales.half())
    return Quantized(kind, codes, scales, zeros, order if extra == "ordered" else None, extra == "rounded")
