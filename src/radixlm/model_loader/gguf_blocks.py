"""Decodes GGUF's blocks of quantized weights into `Quantized`, without loss. The gguf package widens the other types.

A row is a run of blocks, of 32 weights each or, in the K-quants and IQ4_XS, of 256. In the comments, d and m are a
block's float16 scale and minimum. Where a run of n bytes holds several codes each, the lowest bits of all n come first.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from typing import Any

import gguf
import torch
from torch import Tensor

from radixlm.kernels.quantized import Kind, Quantized

SLICE_BYTES = 1 << 19  # decoded at once, so that the temporaries stay in the cache


@cache
def can_widen(name: str) -> bool:
    try:
        widen(name, torch.zeros(1, _count_block_bytes(name), dtype=torch.uint8))
    except NotImplementedError:
        return False
    return True


def widen(name: str, rows: Tensor) -> Tensor:
    """Rows of blocks of the type `name`, as float32."""
    if matrix := decode(name, rows):
        return matrix.dequantize()
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[name]))


def decode(name: str, rows: Tensor) -> Quantized | None:
    """None if no kernel holds the type `name`."""
    if name not in DECODERS:
        return None
    blocks = rows.unflatten(1, (-1, _count_block_bytes(name)))
    parts = [DECODERS[name](part) for part in blocks.split(max(SLICE_BYTES // rows.shape[1], 1))]
    tables = (field.name for field in fields(Quantized) if isinstance(getattr(parts[0], field.name), Tensor))
    joined: dict[str, Any] = {key: torch.cat([getattr(part, key).flatten(1) for part in parts]) for key in tables}
    return replace(parts[0], **joined)


def _count_block_bytes(name: str) -> int:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks.view(torch.float16)[..., offset // 2]


def _spread(octets: Tensor, run: int, bits: int) -> Tensor:
    """A byte for each code of `bits` bits, from runs of `run` bytes."""
    runs = octets.contiguous().unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-2).flatten(-3)


def _pair_nibbles(octets: Tensor, run: int) -> Tensor:
    """The same as joining the nibbles of `_spread(octets, run, 4)` again, in half of the time."""
    words = octets.clone(memory_format=torch.contiguous_format).view(torch.int16).unflatten(-1, (-1, run // 2))
    halves = (words & 15 | words >> 4 & 240, words >> 4 & 15 | words >> 8 & 240)
    return torch.stack([half.to(torch.uint8) for half in halves], dim=-2)


def _five_bits(octets: Tensor) -> Tensor:
    """4 bytes with each code's fifth bit, then 16 with the rest."""
    fifths = FIFTH_BITS.index_select(0, octets[..., :4].flatten().int()).view(torch.uint8)
    return _spread(octets[..., 4:], 16, 4) | fifths.view(*octets.shape[:-1], 32)


def _with_minimum(kind: Kind, codes: Tensor, blocks: Tensor) -> Quantized:
    """A weight of Q4_1 or Q5_1 is d * code + m. That is a K-quant whose blocks have one group."""
    ones = torch.ones(blocks.shape[:-1], dtype=torch.int8)
    return Quantized(kind, codes, ones, mins=-ones, block_scales=_half(blocks, 0), block_mins=_half(blocks, 2))


def _k_quant(kind: Kind, codes: Tensor, blocks: Tensor) -> Quantized:
    """d, m, and then 12 bytes with a 6-bit scale and minimum for each of 8 groups."""
    scales, mins, rest = blocks[..., 4:16].movedim(-1, 0).contiguous().split(4)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4]).movedim(0, -1).to(torch.int8)
    mins = torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4]).movedim(0, -1).to(torch.int8)
    return Quantized(kind, codes, scales, mins=mins, block_scales=_half(blocks, 0), block_mins=_half(blocks, 2))


def _q5_k(blocks: Tensor) -> Quantized:
    codes = _spread(blocks[..., 48:], 32, 4) | _spread(blocks[..., 16:48], 32, 1) << 4
    return _k_quant("q5_k", codes, blocks)


def _q6_k(blocks: Tensor) -> Quantized:
    """The codes' low 4 bits, their high 2, a signed scale for each 16 weights, and d."""
    codes = _spread(blocks[..., :128], 64, 4) | _spread(blocks[..., 128:192], 32, 2) << 4
    return Quantized("q6_k", codes, blocks[..., 192:208].view(torch.int8), block_scales=_half(blocks, 208))


def _q3_k(blocks: Tensor) -> Quantized:
    """The codes' third bits, their low 2, a 6-bit scale for each 16 weights, and d. It is held as Q6_K."""
    codes = _spread(blocks[..., 32:96], 32, 2) | _spread(blocks[..., :32], 32, 1) << 2
    scales = _spread(blocks[..., 96:104], 8, 4) | _spread(blocks[..., 104:108], 4, 2) << 4
    return Quantized("q6_k", codes + 28, scales.view(torch.int8) - 32, block_scales=_half(blocks, 108))


def _iq4_xs(blocks: Tensor) -> Quantized:
    """d, the high 2 bits of each group's scale, their low 4, and the codes."""
    scales = (_spread(blocks[..., 4:8], 1, 4) | _spread(blocks[..., 2:4], 1, 2) << 4).view(torch.int8) - 32
    return Quantized("iq4_xs", _pair_nibbles(blocks[..., 8:], 16), scales, block_scales=_half(blocks, 0))


def _mxfp4(blocks: Tensor) -> Quantized:
    """The scale's exponent, and the codes."""
    return Quantized("fp4", _pair_nibbles(blocks[..., 1:], 16), (blocks[..., 0].short() << 7).view(torch.bfloat16))


# For each byte, its bits as 8 bytes of 0 or 16.
FIFTH_BITS = (_spread(torch.arange(256, dtype=torch.uint8), 1, 1) << 4).view(torch.int64)
# Each takes [row, block, byte]. Its result's tables are flattened later.
DECODERS: dict[str, Callable[[Tensor], Quantized]] = {
    "Q4_0": lambda b: Quantized("int4", _pair_nibbles(b[..., 2:], 16), _half(b, 0), rounds_inputs=True),
    "Q4_1": lambda b: _with_minimum("q4_k", _pair_nibbles(b[..., 4:], 16), b),
    "Q5_0": lambda b: Quantized("q5_0", _five_bits(b[..., 2:]), _half(b, 0)),
    "Q5_1": lambda b: _with_minimum("q5_k", _five_bits(b[..., 4:]), b),
    "Q8_0": lambda b: Quantized("int8", b[..., 2:] ^ 128, _half(b, 0)),
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _k_quant("q4_k", _pair_nibbles(b[..., 16:], 32), b),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: Quantized("iq4_nl", _pair_nibbles(b[..., 2:], 16), _half(b, 0)),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
