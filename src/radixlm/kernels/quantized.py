"""The common form of quantized weights, between a checkpoint's layout and a backend's `pack`.

Every supported checkpoint layout converts to it without loss. It can be sharded by rows, and by whole groups of
columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

# Integers without a sign, E2M1 twice, E4M3, and those of GGUF's types that are none of these.
Kind = Literal["int4", "int8", "fp4", "nvfp4", "fp8", "q5_0", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
CODE_BITS: dict[Kind, int] = {"int4": 4, "int8": 8, "fp4": 4, "nvfp4": 4, "fp8": 8}
CODE_BITS |= {"q4_k": 4, "iq4_nl": 4, "iq4_xs": 4, "q5_0": 8, "q5_k": 8, "q6_k": 8}  # codes of 5 or 6 bits take a byte
FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# By code, for the kinds that are neither E4M3 nor have zeros.
VALUES: dict[Kind, Sequence[float]] = {
    "fp4": FP4_VALUES,
    "nvfp4": FP4_VALUES,
    "iq4_nl": IQ4_VALUES,
    "iq4_xs": IQ4_VALUES,
}
VALUES |= {"q5_0": range(-16, 16), "q4_k": range(16), "q5_k": range(32), "q6_k": range(-32, 32)}
FP8_MAX = 448.0
SLICE_WEIGHTS = 1 << 23  # quantized at once, which bounds the memory that it takes
MIN_GROUP = 32  # a group is a multiple of so many columns, or a whole row. Only NVFP4's and Q6_K's are smaller
NVFP4_GROUP = 16
BLOCK_ROWS, BLOCK_COLUMNS = 64, 128  # block-FP8's blocks have 128 rows, but shards and fused matrices may halve them
TABLES = ("scales", "zeros", "block_scales", "mins", "block_mins")  # the fields with entries for runs of columns


@dataclass(frozen=True)
class Quantized:
    """A weight is (its code's value - its group's zero) * its group's scale * its block's scale.

    A row's groups are of equal size, and so are its blocks. Scales keep the checkpoint's dtype. MXFP4 ("fp4") has
    powers of two in bfloat16 for groups of 32. NVFP4 has E4M3 for groups of 16, and one float32 for the whole row.
    GGUF's K-quants and IQ4_XS have int8 for a group and float16 for a block. Q4_K and Q5_K then subtract the group's
    minimum times its block's.
    """

    kind: Kind
    codes: Tensor  # uint8 [output, byte]; of two codes in a byte, the low one comes first
    scales: Tensor  # floats [output, group]
    zeros: Tensor | None = None  # uint8 [output, group]; without them, an integer's zero is the middle of its range
    order: Tensor | None = None  # int32 [column]: the input that each column multiplies, if not its own
    rounds_inputs: bool = False  # whether the scheme lets a backend round the inputs too, to FP8 or int8
    block_scales: Tensor | None = None  # floats [output, block]
    mins: Tensor | None = None  # like `scales`
    block_mins: Tensor | None = None  # like `block_scales`
    has_blocks: bool = False  # block-FP8: each BLOCK_ROWS rows, counted from the first, have the same `scales`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // CODE_BITS[self.kind]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def block_size(self) -> int:
        return self.shape[1] if self.block_scales is None else self._span(self.block_scales)

    @property
    def scale_bytes(self) -> Tensor:
        """Scales of one byte, as checkpoints store them: uint8 [output, group]."""
        return (self.scales.view(torch.int16) >> 7).byte() if self.kind == "fp4" else self.scales.view(torch.uint8)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | list[int] | Tensor) -> Self:
        taken = self._map_tables(self.codes[rows], lambda table: table[rows])
        if not self.has_blocks:
            return taken
        blocks = torch.arange(len(self), device=self.codes.device)[rows] // BLOCK_ROWS
        firsts = blocks[::BLOCK_ROWS].repeat_interleave(BLOCK_ROWS)[: len(blocks)]
        return replace(taken, has_blocks=torch.equal(blocks, firsts))

    def can_cut(self, num_columns: int) -> bool:
        """Whether `take_columns` may begin and end at multiples of this."""
        return self.order is None and num_columns % (self.group_size if self.scales.shape[1] > 1 else 2) == 0

    def take_columns(self, first: int, end: int) -> Self:
        assert self.can_cut(math.gcd(first, end))
        per_byte = 8 // CODE_BITS[self.kind]
        codes = self.codes[:, first // per_byte : end // per_byte]
        whole = self if self.block_size == self.shape[1] else self.split_blocks(math.gcd(self.block_size, first, end))
        return whole._map_tables(
            codes, lambda table: table[:, first // self._span(table) : -(-end // self._span(table))]
        )

    def reorder_columns(self, runs: Tensor) -> Self | None:
        """Divide the columns into equal runs, and take them in the order `runs`. None if that would divide a group."""
        if (size := self.shape[1] // len(runs)) % MIN_GROUP or size % self.group_size:
            return None

        def reorder(table: Tensor) -> Tensor:
            return table.reshape(len(table), len(runs), -1)[:, runs].flatten(1)

        return self.split_blocks(math.gcd(self.block_size, size))._map_tables(reorder(self.codes), reorder)

    def split_blocks(self, size: int) -> Self:
        """The same weights in blocks of `size`, which divides the present one."""
        if (count := self.block_size // size) == 1:
            return self
        tables = (self.block_scales, self.block_mins)
        scales, mins = (None if table is None else table.repeat_interleave(count, dim=1) for table in tables)
        return replace(self, block_scales=scales, block_mins=mins)

    def pad(self, num_rows: int, num_columns: int) -> Self:
        """Pad to that shape. New rows are zero. New columns are not, so their inputs must be."""
        rows, columns = num_rows - len(self), num_columns - self.shape[1]

        def pad_table(table: Tensor) -> Tensor:
            return functional.pad(table, (0, columns // self._span(table) if table.shape[1] > 1 else 0, 0, rows))

        return self._map_tables(
            functional.pad(self.codes, (0, columns * CODE_BITS[self.kind] // 8, 0, rows)), pad_table
        )

    def regroup(self, size: int) -> Self:
        """The same weights in groups of `size`, which divides the present one."""
        if (count := self.group_size // size) == 1:
            return self
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(count, dim=1)
        return replace(self, scales=self.scales.repeat_interleave(count, dim=1), zeros=zeros)

    def unpack(self) -> Tensor:
        """uint8 [output, column]"""
        return self.codes if CODE_BITS[self.kind] == 8 else split_nibbles(self.codes)

    def has_finite_scales(self) -> bool:
        tables = (self.scales, self.block_scales, self.block_mins)
        return all(table.float().isfinite().all() for table in tables if table is not None)

    def fill_zeros(self) -> Self:
        """The same weights, with the zeros that an integer kind may leave out."""
        if self.zeros is not None or not self.kind.startswith("int"):
            return self
        return replace(self, zeros=torch.full_like(self.scales, 1 << CODE_BITS[self.kind] - 1, dtype=torch.uint8))

    def dequantize(self) -> Tensor:
        """float32 [output, input]"""
        codes, zeros, scales = self.unpack(), self.fill_zeros().zeros, _multiply(self.scales, self.block_scales)
        if zeros is not None:
            values = codes.float().reshape(*scales.shape, -1) - zeros[..., None]
        elif self.kind == "fp8":
            values = codes.view(torch.float8_e4m3fn).float()
        else:
            values = torch.tensor(VALUES[self.kind], dtype=torch.float32, device=codes.device)[codes.int()]
        groups = values.reshape(*scales.shape, -1) * scales[..., None]
        weights = (groups if self.mins is None else groups - _multiply(self.mins, self.block_mins)[..., None]).flatten(
            1
        )
        return weights if self.order is None else weights[:, self.order.argsort()]

    def to_int8(self) -> Self:
        """The same weights with one level of scales, for a GGUF kind without minimums."""
        codes = torch.tensor([128 + value for value in VALUES[self.kind]], dtype=torch.uint8, device=self.codes.device)
        scales = self.scales if self.block_scales is None else _multiply(self.scales, self.block_scales)
        return replace(self, kind="int8", codes=codes[self.unpack().int()], scales=scales, block_scales=None)

    def to(self, device: torch.device) -> Self:
        return self._map_tables(self.codes.to(device), lambda table: table.to(device))

    def _span(self, table: Tensor) -> int:
        """The columns that one entry of a table, such as `scales`, is for."""
        return self.shape[1] // table.shape[1]

    def _map_tables(self, codes: Tensor, change: Callable[[Tensor], Tensor]) -> Self:
        tables: dict[str, Any] = {name: change(table) for name in TABLES if (table := getattr(self, name)) is not None}
        return replace(self, codes=codes, **tables)


Weight = Tensor | Quantized


def _multiply(by_group: Tensor, by_block: Tensor | None) -> Tensor:
    """float32 [output, group]"""
    if by_block is None:
        return by_group.float()
    return (by_group.float().reshape(*by_block.shape, -1) * by_block[..., None]).flatten(1)


def dequantize(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def split_nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def describe_format(part: Weight) -> object:
    """A value that is equal for matrices that can be stacked as they are: floats, or one kind and order of columns."""
    return (part.kind, None if part.order is None else part.order.tolist()) if isinstance(part, Quantized) else None


def are_alike(parts: Sequence[Weight]) -> bool:
    first = describe_format(parts[0])
    return all(describe_format(part) == first for part in parts[1:])


def share_groups(parts: Sequence[Weight]) -> list[Quantized]:
    """Give parts that are alike one size of groups and blocks, one type of scales, and zeros if any has them.

    Floats are left out.
    """
    if not (quantized := [part for part in parts if isinstance(part, Quantized)]):
        return []
    size = math.gcd(*(part.group_size for part in quantized))
    block_size = math.gcd(*(part.block_size for part in quantized))
    dtype = reduce(torch.promote_types, {part.scales.dtype for part in quantized})
    if any(part.zeros is not None for part in quantized):
        quantized = [part.fill_zeros() for part in quantized]
    return [replace(part, scales=part.scales.to(dtype)).regroup(size).split_blocks(block_size) for part in quantized]


@dataclass(frozen=True)
class QuantConfig:
    """How to quantize float weights at load: round to nearest, with no calibration."""

    kind: Literal["int4", "int8", "fp8"]
    group_size: int | None = None  # None for a whole row. Rows that it does not divide get smaller groups.
    rounds_inputs: bool = False  # int8 is then symmetric, and FP8 in groups is block-FP8
    is_per_tensor: bool = False  # one scale for the whole of an FP8 matrix

    @property
    def bytes_per_weight(self) -> float:
        return CODE_BITS[self.kind] / 8 + (4 / self.group_size if self.group_size else 0)

    @property
    def has_blocks(self) -> bool:
        return self.kind == "fp8" and self.rounds_inputs and self.group_size is not None

    def apply(self, weight: Tensor, device: torch.device) -> Weight:
        """Quantize a matrix. One whose width is not a multiple of MIN_GROUP is returned unchanged."""
        num_inputs = weight.shape[1]
        if num_inputs % MIN_GROUP:
            return weight
        size = math.gcd(self.group_size or num_inputs, num_inputs)
        least = max(abs(float(extreme)) for extreme in weight.aminmax()) if self.is_per_tensor else 0
        height = max(SLICE_WEIGHTS // num_inputs // BLOCK_ROWS, 1) * BLOCK_ROWS
        slices = (rows.to(device).float() for rows in weight.split(height))
        rounded = [self._round(rows.unflatten(1, (-1, size)), max(least, 1e-20)) for rows in slices]
        codes, scales, *zeros = (torch.cat(each).flatten(1) for each in zip(*rounded, strict=True))
        matrix = Quantized(self.kind, codes, scales, zeros[0] if zeros else None, rounds_inputs=self.rounds_inputs)
        return replace(matrix, has_blocks=self.has_blocks)

    def _round(self, groups: Tensor, least: float) -> tuple[Tensor, ...]:
        """Codes, scales and any zero points for [row, group, column]. `least` keeps the scales above zero."""
        if self.kind == "fp8":
            scales = groups.abs().amax(dim=2, keepdim=True).clamp_(min=least) / FP8_MAX
            if self.has_blocks:
                blocks = functional.pad(scales, (0, 0, 0, 0, 0, -len(scales) % BLOCK_ROWS)).unflatten(
                    0, (-1, BLOCK_ROWS)
                )
                scales = blocks.amax(dim=1).repeat_interleave(BLOCK_ROWS, dim=0)[: len(scales)]
            return (groups / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8), scales
        if self.rounds_inputs:
            scales = (groups.abs().amax(dim=2, keepdim=True) / 127).clamp_(min=least).bfloat16()
            return (groups / scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8), scales
        top = 2 ** CODE_BITS[self.kind] - 1
        low, high = groups.amin(dim=2, keepdim=True).clamp_(max=0), groups.amax(dim=2, keepdim=True).clamp_(min=0)
        scales = ((high - low) / top).clamp_(min=least).bfloat16()
        zeros = (-low / scales).round_().clamp_(0, top)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, top).to(torch.uint8)
        return join_nibbles(codes) if self.kind == "int4" else codes, scales, zeros.to(torch.uint8)
