"""Lays a checkpoint's matrices out as the tiles read them, quantizing them on the way if asked to.

A matrix is [panel][group]: 32 outputs by 32 inputs each, with zeros where it ends early. A gated matrix has 16
outputs of each of its halves in a panel, so that the gate is applied as soon as the sums are done. A group is

    floats   [input][output]
    int8     [output] bfloat16 scales, then [pair of inputs][output][2] bytes
    int4     [output] bfloat16 scales, then [4 pairs of inputs][output][2] 16-bit words, a nibble for each pair

A core reads several runs of memory at once faster than it reads one. So 16-bit floats are dealt out over four planes,
each a whole [panel][group]: plane p has the inputs p, p + 4, p + 8 and so on. The other elements have one plane.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.cpu.arguments import GROUP, INT4_OFFSET, LANES, PANEL, Element, count_group_bytes, count_planes
from radixlm.kernels.operands import Activation, Matrix

FLOAT_TYPES: dict[Element, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
SLICE_WEIGHTS = 1 << 18  # packed at once, so that the temporaries stay in the cache
SLAB_BYTES = 1 << 28
# The levels that a group's largest weight may be mapped to. Past -8 it is clipped, which buys the rest finer steps.
INT4_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)


@dataclass(frozen=True)
class Panels(Matrix):
    """`weight` is bytes: [plane, panel, group, byte]. `bias` is float32, in the order of the panels."""

    element: Element
    num_inputs: int
    num_outputs: int  # after the gate


class Slabs:
    """Memory for weights: in the order of loading, which is the order of use, and in huge pages where there are any."""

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
    parts: Sequence[Tensor], bias: Tensor | None, gate: Activation | None, element: Element, slabs: Slabs
) -> Panels:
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

    step = max(SLICE_WEIGHTS // (PANEL * num_inputs), 1)
    for first in range(0, num_panels, step):
        rows = arrange(parts, range(first, min(first + step, num_panels)))
        groups = functional.pad(rows, (0, -num_inputs % GROUP)).unflatten(2, (-1, GROUP)).permute(0, 2, 3, 1)
        _encode(groups, element, weight[:, first : first + step])
    if bias is not None:
        bias = arrange([bias.float()[:, None]], range(num_panels)).flatten()
    return Panels(weight, bias, gate, element, num_inputs, num_outputs)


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
    out[..., : 2 * PANEL].view(torch.bfloat16).copy_(scales.squeeze(2))
    if element == "int8":
        words = integers.to(torch.int8).unflatten(2, (-1, 2))
    else:
        nibbles = integers.add_(INT4_OFFSET).to(torch.int16).unflatten(2, (-1, 4, 2)).unbind(3)
        words = nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12
    pairs = out[..., 2 * PANEL :].view(words.dtype).unflatten(2, (-1, PANEL, 2))
    pairs[..., 0], pairs[..., 1] = words.unbind(3)


def _take_rows(matrices: Sequence[Tensor], first: int, end: int) -> Tensor:
    """torch.cat(matrices)[first:end], without copying the rest."""
    pieces = []
    for matrix in matrices:
        pieces.append(matrix[max(first, 0) : max(end, 0)])
        first, end = first - len(matrix), end - len(matrix)
    return torch.cat(pieces)
