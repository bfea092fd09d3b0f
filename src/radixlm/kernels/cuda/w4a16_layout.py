"""Packs 4-bit matrices in the order in which Hopper's tensor cores take them from registers (`w4a16_hopper.py`).

A strip is 16 rows, and a chunk is 64 columns. A gated matrix has 8 rows of each half in a strip. Lane 4 g + w of a warp
holds the strip's rows g and g + 8, and of each 16 columns the two from 2 w and the two from 8 + 2 w. These four pairs
of weights are one word of codes, and become the four registers of one matrix instruction's first operand.

    codes    int32 [strip, chunk, lane, 4]. `BITS` gives the place of each code in its word.
    scales   int32 [strip, record, g, word]. A word's lower half is for row g, and its upper half for row g + 8.
             int4 has a record for 128 columns: the scales, and then `MAGIC` + the zero points, as 16-bit floats.
             MXFP4 and NVFP4 have one for a chunk, with a byte for each scale: see `_pack_bytes`.
    factors  float32 [row], for MXFP4 and NVFP4. They multiply the sums.

The bits of an FP4 code, put in a bfloat16, are its value times 2 ** -126. The stored scales make up for most of that
and the factors for the rest, so one multiplication dequantizes a pair, exactly.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from radixlm.kernels.operands import Activation, Matrix
from radixlm.kernels.quantized import SLICE_WEIGHTS, Kind, Quantized

STRIP, CHUNK, INT4_GROUP = 16, 64, 128
MAGIC = {torch.bfloat16: 128, torch.float16: 1024}  # the lowest bits of these floats count in ones
# For each pair, where the four bits of its first code are, lowest first. Its second code's are 16 further, modulo 32.
FP4_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
BITS = {"int4": ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)), "fp4": FP4_BITS, "nvfp4": FP4_BITS}


@dataclass(frozen=True)
class StripMatrix(Matrix):
    scales: Tensor
    factors: Tensor | None
    kind: Kind

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight) * STRIP, self.weight.shape[1] * CHUNK

    @property
    def num_outputs(self) -> int:
        return self.shape[0] // 2 if self.gate else self.shape[0]


def can_pack(parts: list[Quantized], dtype: torch.dtype) -> bool:
    """For parts of one format and group size."""
    first = parts[0]
    if first.shape[1] % CHUNK or sum(map(len, parts)) % STRIP:
        return False
    if first.kind == "int4":
        return first.group_size == INT4_GROUP and dtype in MAGIC
    return first.kind in BITS and dtype == torch.bfloat16


def pack_strips(
    parts: list[Quantized], bias: Tensor | None, gate: Activation | None, device: torch.device, dtype: torch.dtype
) -> StripMatrix:
    def stack(tables: list[Tensor | None]) -> Tensor:
        return torch.cat([table.to(device) for table in tables if table is not None])

    def in_strips(rows: Tensor) -> Tensor:
        """[strip, half of the strip, g, ...]"""
        rest = rows.shape[1:]
        return rows.reshape(2, -1, 8, *rest).transpose(0, 1) if gate else rows.reshape(-1, 2, 8, *rest)

    kind, order = parts[0].kind, parts[0].order
    codes, factors = stack([part.codes for part in parts]), None
    if kind == "int4":
        zeros = stack([part.fill_zeros().zeros for part in parts]).to(dtype) + MAGIC[dtype]
        both = torch.stack([stack([part.scales for part in parts]).to(dtype), zeros], dim=2)
        scales = in_strips(both).permute(0, 3, 2, 4, 1).contiguous().view(torch.int32).squeeze(4)
    elif kind == "fp4":
        exponents = stack([part.scale_bytes for part in parts]).int()
        largest = exponents.amax(dim=1, keepdim=True)
        factors = (largest[:, 0] << 23).view(torch.float32)
        scales = _pack_bytes(in_strips((exponents - largest + 253).clamp_(min=0)), 1, 7)
    else:
        values = stack([part.scales.float() for part in parts])
        by_group = codes.unflatten(1, (values.shape[1], -1))  # the stored scales have no sign and no zero
        by_group.bitwise_xor_((values < 0).byte()[..., None] * 0x88).mul_((values != 0)[..., None])
        factors = stack([part.block_scales for part in parts]).flatten().float() * 256
        scales = _pack_bytes(in_strips((values.abs() * 2.0**118).view(torch.int32) >> 20 & 255), 2, 4)
    slices = in_strips(codes).split(max(SLICE_WEIGHTS // codes.shape[1] // STRIP, 1))
    return StripMatrix(
        torch.cat([_pack_codes(each, kind) for each in slices]), None if bias is None else bias.to(device, dtype),
        gate, scales, factors, kind, order=None if order is None else order.to(device),
    )  # fmt: skip


def _pack_codes(octets: Tensor, kind: Kind) -> Tensor:
    """From uint8 [strip, half, g, pair of columns], by a table of what each byte adds to its word."""
    places = (torch.tensor(BITS[kind]).repeat(1, 2) + torch.arange(8) // 4 * 16) % 32  # [pair, bit of the byte]
    tables = ((torch.arange(256)[:, None] >> torch.arange(8) & 1) << places[:, None]).sum(dim=2)
    pairs = octets.unflatten(3, (-1, 4, 2, 4)).permute(5, 1, 0, 3, 2, 6, 4).flatten(0, 1)
    words = [table.int().to(octets.device)[pair.int()] for table, pair in zip(tables, pairs, strict=True)]
    return torch.flatten(words[0] | words[1] | words[2] | words[3], 2, 3).contiguous()


def _pack_bytes(octets: Tensor, num_words: int, shift: int) -> Tensor:
    """From int32 [strip, half, g, group]. A word has two groups: one at bit `shift`, and the next 8 bits further."""
    first, second = (octets[:, 0, :, i::2] | octets[:, 1, :, i::2] << 16 for i in range(2))
    words = first << shift | second << shift + 8 | second >> 24 - shift
    return words.reshape(len(words), 8, -1, num_words).transpose(1, 2).contiguous()
