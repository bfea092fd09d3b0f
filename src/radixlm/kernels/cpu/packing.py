"""Packs a checkpoint's matrices into the layout that the microkernels read, and quantizes them if asked to.

A matrix is [panel][group]: 32 outputs by 32 inputs each, with zeros where it ends early. A gated matrix has 16
outputs of each of its halves in a panel, so that the gate is applied as soon as the sums are done. A group is

    floats   [input][output]
    int8     [output] bfloat16 scales, then [pair of inputs][output][2] bytes
    int4     [output] bfloat16 scales, then [4 pairs of inputs][output][2] 16-bit words, a nibble for each pair
    affine8  [output] float32 scales, [output] int8 zeros, then as int8
    affine4  the same, then as int4
    fp8      [output] float32 scales, times 256, then [input][output] bytes
    fp4      as int4, but a nibble is an index of `FP4_LEVELS`, and the scales are halved

A core reads several streams of memory faster than it reads one. So 16-bit floats are split over four planes,
each a whole [panel][group]: plane p has the inputs p, p + 4, p + 8 and so on. The other elements have one plane.
"""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.cpu.arguments import (
    BITS,
    FP4_LEVELS,
    FP4_OFFSET,
    GROUP,
    INT4_OFFSET,
    LANES,
    PANEL,
    SCALE_TYPES,
    Element,
    count_group_bytes,
    count_header_bytes,
    count_planes,
)
from radixlm.kernels.operands import Activation, Matrix
from radixlm.kernels.quantized import FP4_VALUES, Kind, Weight, share_groups, split_nibbles

FLOAT_TYPES: dict[Element, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
KINDS: dict[Kind, Element] = {"int8": "affine8", "int4": "affine4", "fp8": "fp8", "fp4": "fp4"}
FP4_INDICES = torch.tensor([FP4_LEVELS.index(int(2 * value) + FP4_OFFSET) for value in FP4_VALUES], dtype=torch.uint8)
SLICE_WEIGHTS = 1 << 18  # packed at once, so that the temporaries stay in the cache
SLAB_BYTES = 1 << 28
# The levels that a group's largest weight may be mapped to. Past -8 it is clipped, which buys the rest finer steps.
INT4_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """`weight` is bytes: [plane, panel, group, byte]. `bias` is float32, in the order of the panels."""

    element: Element
    num_inputs: int
    num_outputs: int  # after the gate

    def locate(self, rows: Sequence[int]) -> Tensor:
        """Map rows of the unpacked matrix to their indices in the order of the panels."""
        places = torch.tensor(rows, dtype=torch.int32)
        if not self.gate:
            return places
        half, output = places // self.num_outputs, places % self.num_outputs
        return output // LANES * PANEL + half * LANES + output % LANES


class WeightAllocator:
    """Allocates weights contiguously in load order, which is their order of use, in huge pages if there are any."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        if num_bytes > len(self._rest):
            slab = mmap.mmap(-1, max(num_bytes, SLAB_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._rest = self._rest[:num_bytes], self._rest[num_bytes:]
        return taken


def pack(
    parts: Sequence[Weight], bias: Tensor | None, gate: Activation | None, element: Element, slabs: WeightAllocator
) -> PackedMatrix:
    num_rows, num_inputs = sum(map(len, parts)), parts[0].shape[1]
    num_outputs, per_panel = (num_rows // 2, LANES) if gate else (num_rows, PANEL)
    num_panels, num_groups = -(-num_outputs // per_panel), -(-num_inputs // GROUP)
    weight = slabs.take(num_panels * num_groups * count_group_bytes(element))
    weight = weight.view(count_planes(element), num_panels, num_groups, -1)

    def arrange(matrices: Sequence[Tensor], panels: range) -> Tensor:
        """[panel, output, input]"""
        first, end = panels.start * per_panel, min(panels.stop * per_panel, num_outputs)
        sides = [_take_rows(matrices, first + side, end + side) for side in range(0, num_rows, num_outputs)]
        padding = (0, 0, 0, len(panels) * per_panel - (end - first))
        return torch.cat([functional.pad(side, padding).unflatten(0, (len(panels), -1)) for side in sides], dim=1)

    def group(rows: Tensor) -> Tensor:
        """[panel, group, input, output]"""
        return torch.unflatten(functional.pad(rows, (0, -num_inputs % GROUP)), 2, (-1, GROUP)).permute(0, 2, 3, 1)

    quantized, floats = share_groups(parts), [part for part in parts if isinstance(part, Tensor)]
    codes, scales = [part.codes for part in quantized], [part.scales for part in quantized]
    zeros = [part.zeros for part in quantized if part.zeros is not None]
    step = max(SLICE_WEIGHTS * (4 if quantized else 1) // (PANEL * num_inputs), 1)
    for first in range(0, num_panels, step):
        panels, planes = range(first, min(first + step, num_panels)), weight[:, first : first + step]
        if floats:
            _encode(group(arrange(floats, panels)), element, planes)
            continue
        ours, rows = torch.arange(num_groups) * GROUP // quantized[0].group_size, arrange(codes, panels)
        headers = [arrange(each, panels).mT[:, ours] for each in (scales, zeros) if each]
        _transcode(group(split_nibbles(rows) if BITS[element] == 4 else rows), element, planes[0], *headers)
    if bias is not None:
        bias = arrange([bias.float()[:, None]], range(num_panels)).flatten()
    return PackedMatrix(
        weight, bias, gate, element, num_inputs, num_outputs, order=quantized[0].order if quantized else None
    )


def quantize(groups: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """Float32 [..., input, output] as whole numbers of that shape, times scales [..., 1, output] that fit bfloat16."""
    highest, lowest = groups.amax(dim=-2, keepdim=True), groups.amin(dim=-2, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)

    def divide(scales: Tensor, limit: int) -> Tensor:
        return (groups * scales.reciprocal().nan_to_num(0, 0, 0)).round_().clamp_(-limit, limit - 1)

    if element == "int8":
        scales = (extreme / -127.5).bfloat16().float()
        return divide(scales, 128), scales

    # For each rounding, least squares gives the best scale and how much of the squared error that removes.
    scales, best_gain = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for level in INT4_EXTREMES:
        integers = divide(extreme / level, INT4_OFFSET)
        overlap = (integers * groups).sum(dim=-2, keepdim=True)
        fitted = overlap / integers.square_().sum(dim=-2, keepdim=True).clamp_(min=1)
        scales, best_gain = fitted.where(fitted * overlap > best_gain, scales), best_gain.maximum(fitted * overlap)
    scales = scales.bfloat16().float()
    return divide(scales, INT4_OFFSET), scales


def _encode(groups: Tensor, element: Element, planes: Tensor) -> None:
    """Write [panel, group, input, output] to `planes`, which is bytes."""
    if element in FLOAT_TYPES:
        dealt = groups.unflatten(2, (-1, len(planes))).movedim(3, 0)
        planes.view(FLOAT_TYPES[element]).view(dealt.shape).copy_(dealt)
        return
    (out,) = planes
    integers, scales = quantize(groups.to(torch.float32, memory_format=torch.contiguous_format), element)
    _write_scales(scales.squeeze(2), element, out)
    _write_integers(integers.add_(INT4_OFFSET) if element == "int4" else integers, element, out)


def _transcode(codes: Tensor, element: Element, out: Tensor, scales: Tensor, zeros: Tensor | None = None) -> None:
    """The same for a `Quantized`'s codes. Its scales and zeros are [panel, group, output]."""
    _write_scales(scales.float() * {"fp8": 256, "fp4": 0.5}.get(element, 1), element, out)
    if element == "fp8":
        out[..., count_header_bytes(element) :] = codes.flatten(2)
    elif zeros is None:
        _write_integers(FP4_INDICES[codes.int()], element, out)
    else:
        sign = 128 if element == "affine8" else 0
        out[..., 4 * PANEL : 5 * PANEL] = zeros ^ sign
        _write_integers((codes ^ sign).view(torch.int8), element, out)


def _write_scales(scales: Tensor, element: Element, out: Tensor) -> None:
    dtype = FLOAT_TYPES[SCALE_TYPES[element]]
    out[..., : PANEL * dtype.itemsize].view(dtype).copy_(scales)


def _write_integers(integers: Tensor, element: Element, out: Tensor) -> None:
    if BITS[element] == 8:
        words = integers.to(torch.int8).unflatten(2, (-1, 2))
    else:
        nibbles = integers.to(torch.int16).unflatten(2, (-1, 4, 2)).unbind(3)
        words = nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12
    pairs = out[..., count_header_bytes(element) :].view(words.dtype).unflatten(2, (-1, PANEL, 2))
    pairs[..., 0], pairs[..., 1] = words.unbind(3)


def _take_rows(matrices: Sequence[Tensor], first: int, end: int) -> Tensor:
    """torch.cat(matrices)[first:end], without copying the rest."""
    pieces = []
    for matrix in matrices:
        if first < (count := matrix.shape[0]) and end > 0:
            pieces.append(matrix[max(first, 0) : end])
        first, end = first - count, end - count
    return torch.cat(pieces)
