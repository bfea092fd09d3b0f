"""Packs a checkpoint's matrices into the layouts of `formats`, and quantizes them if asked to."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.cpu.arguments import GROUP, LANES, PANEL, Element, Panels
from radixlm.kernels.cpu.formats import BIT_FIELDS, FORMATS, INT4_OFFSET, PanelFormat
from radixlm.kernels.operands import Activation, Matrix
from radixlm.kernels.quantized import CODE_BITS, VALUES, Kind, Quantized, Weight

FLOAT_TYPES: dict[Element, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
ELEMENTS = {dtype: element for element, dtype in FLOAT_TYPES.items()}
ELEMENTS |= {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
SLICE_WEIGHTS = 1 << 18  # packed at once, so that the temporaries stay in the cache
SLAB_BYTES = 1 << 28
# The levels that a group's largest weight may be mapped to. Past -8 it is clipped, which buys the rest finer steps.
INT4_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """`weight` is bytes. `bias` is float32, in the order of the panels."""

    element: Element
    num_inputs: int
    num_outputs: int  # after the gate
    num_panels: int
    plane_bytes: int
    block_groups: int

    @property
    def form(self) -> PanelFormat:
        return FORMATS[self.element]

    @property
    def num_groups(self) -> int:
        return -(-self.num_inputs // GROUP)

    @property
    def panels(self) -> Panels:
        return Panels(self.weight, self.plane_bytes, self.block_groups)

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


def choose_element(matrix: Quantized) -> Element:
    """The format that holds `matrix` exactly."""
    if matrix.kind in VALUES:
        return matrix.kind
    name = matrix.kind if matrix.zeros is None else f"affine{CODE_BITS[matrix.kind]}"
    element = f"{name}_{ELEMENTS[matrix.scales.dtype]}"
    return "q4_0" if element == "int4_float16" and matrix.rounds_inputs else element


def pack(
    parts: Sequence[Weight], bias: Tensor | None, gate: Activation | None, element: Element, slabs: WeightAllocator
) -> PackedMatrix:
    """The parts are all floats, or else come from `share_groups`."""
    form, num_rows, num_inputs = FORMATS[element], sum(map(len, parts)), parts[0].shape[1]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    floats = [part for part in parts if isinstance(part, Tensor)]
    headers = [_list_headers(part, form) for part in quantized]
    block_headers, group_headers = ([each[level] for each in headers] for level in (0, 1))
    num_outputs, per_panel = (num_rows // 2, LANES) if gate else (num_rows, PANEL)
    num_panels, num_groups = -(-num_outputs // per_panel), -(-num_inputs // GROUP)
    num_blocks = block_headers[0][0].shape[1] if form.block_scale else num_groups
    turn_groups = 1 if element in FLOAT_TYPES else form.num_planes  # that make up one entry in each plane
    num_turns, num_header_bytes = -(-num_panels * num_groups // turn_groups), num_blocks * form.block_header_bytes
    sizes = [num_turns * turn_groups * form.group_bytes, num_panels * num_header_bytes]
    planes, block_area = (weight := slabs.take(sum(sizes))).split(sizes)
    planes, block_area = planes.view(form.num_planes, num_turns, -1), block_area.view(num_panels, num_header_bytes)

    def arrange(matrices: Sequence[Tensor], panels: range) -> Tensor:
        """[panel, output, input]"""
        first, end = panels.start * per_panel, min(panels.stop * per_panel, num_outputs)
        sides = [_take_rows(matrices, first + side, end + side) for side in range(0, num_rows, num_outputs)]
        padding = (0, 0, 0, len(panels) * per_panel - (end - first))
        return torch.cat([functional.pad(side, padding).unflatten(0, (len(panels), -1)) for side in sides], dim=1)

    def group(rows: Tensor) -> Tensor:
        """[panel, group, input, output]"""
        return torch.unflatten(functional.pad(rows, (0, -num_inputs % GROUP)), 2, (-1, GROUP)).permute(0, 2, 3, 1)

    def gather(headers: Sequence[Sequence[Tensor]], panels: range, count: int) -> Tensor:
        """Each part's tables of [output, entry], as the bytes of `count` headers in each panel."""
        tables = (arrange(each, panels).mT.reshape(-1).view(torch.uint8) for each in zip(*headers, strict=True))
        return torch.cat([table.view(len(panels), count, -1) for table in tables], dim=2)

    step = max(SLICE_WEIGHTS * (4 if quantized else 1) // (PANEL * num_inputs * turn_groups), 1) * turn_groups
    for first in range(0, num_panels, step):
        panels = range(first, min(first + step, num_panels))
        out = planes[:, first * num_groups // turn_groups : -(-panels.stop * num_groups // turn_groups)]
        if element in FLOAT_TYPES:
            dealt = group(arrange(floats, panels)).unflatten(2, (-1, form.num_planes)).movedim(3, 0)
            out.view(FLOAT_TYPES[element]).view(dealt.shape).copy_(dealt)
            continue
        padded = torch.zeros(out.shape[1], form.num_planes, form.group_bytes, dtype=torch.uint8)
        groups = padded.flatten(0, 1)[: len(panels) * num_groups].view(len(panels), num_groups, -1)
        if floats:
            _encode(group(arrange(floats, panels)), element, groups)
        else:
            _transcode(arrange([part.codes for part in quantized], panels), quantized[0].kind, form, groups)
            if form.group_scale:
                groups[..., : form.group_header_bytes] = gather(group_headers, panels, num_groups)
            if form.block_scale:
                block_area[first : panels.stop] = gather(block_headers, panels, num_blocks).flatten(1)
        out.copy_(padded.transpose(0, 1))
    if bias is not None:
        bias = arrange([bias.float()[:, None]], range(num_panels)).flatten()
    shape = (num_inputs, num_outputs, num_panels, planes[0].numel(), num_groups // num_blocks)
    return PackedMatrix(weight, bias, gate, element, *shape, order=quantized[0].order if quantized else None)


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


def _encode(groups: Tensor, element: Element, out: Tensor) -> None:
    """Quantize floats [panel, group, input, output] into the groups `out`."""
    integers, scales = quantize(groups.to(torch.float32, memory_format=torch.contiguous_format), element)
    out[..., : FORMATS[element].group_header_bytes].view(torch.bfloat16).copy_(scales.squeeze(2))
    integers = integers.add_(INT4_OFFSET) if element == "int4" else integers
    packs = integers.to(torch.int8).unflatten(2, (-1, FORMATS[element].pack_inputs))
    _write_packs(torch.stack(packs.unbind(3), dim=4), FORMATS[element], out)


def _list_headers(matrix: Quantized, form: PanelFormat) -> tuple[list[Tensor], list[Tensor]]:
    """The tables of [output, entry] that go into the blocks' headers, and those that go into the groups'."""
    if not form.group_scale:
        zeros = [] if matrix.zeros is None else [matrix.zeros ^ 128 if form.bits == 8 else matrix.zeros]
        return [matrix.scales, *zeros], []
    scales = matrix.scale_bytes
    scales = functional.pad(scales, (0, 1)) if scales.shape[1] % form.num_scales else scales
    by_block = [table for table in (matrix.block_scales, matrix.block_mins) if table is not None]
    return by_block, [scales] if matrix.mins is None else [scales, matrix.mins]


def _transcode(rows: Tensor, kind: Kind, form: PanelFormat, out: Tensor) -> None:
    """Write a `Quantized`'s codes, [panel, output, byte], to the groups `out`."""
    rows = functional.pad(rows, (0, out.shape[1] * GROUP * CODE_BITS[kind] // 8 - rows.shape[2]))
    if form.levels and form.zero:
        indices = [form.levels.index(int(value / form.unit) + form.zero) for value in VALUES[kind]]
        if indices != sorted(indices):
            by_byte = torch.tensor([high << 4 | low for high in indices for low in indices], dtype=torch.uint8)
            rows = by_byte.index_select(0, rows.flatten().int()).view(rows.shape)
    if not form.is_integer:
        out.copy_(_transpose(rows).view(out.shape))
    elif form.bits == 4:  # the nibbles move to their places within a word, so that only whole words are transposed
        words, swaps = rows.view(torch.int32), [(4, 0x00F000F0), (8, 0x0000FF00)]
        for shift, mask in swaps if form.input_bits == 16 else reversed(swaps):
            swapped = (words ^ words >> shift) & mask
            words = words ^ swapped ^ swapped << shift
        out[..., form.group_header_bytes :] = _transpose(words).view(torch.uint8).view(*out.shape[:2], -1)
    else:
        packs = _transpose((rows ^ 128).view(torch.int16) if form.bits == 8 else rows.view(torch.int32))
        _write_packs(packs.view(torch.int8).view(*out.shape[:2], -1, PANEL, form.pack_inputs), form, out)


def _transpose(matrices: Tensor) -> Tensor:
    """NumPy copies in this order faster than PyTorch does."""
    return torch.from_numpy(matrices.numpy().swapaxes(1, 2).copy())


def _write_packs(codes: Tensor, form: PanelFormat, out: Tensor) -> None:
    """`codes` is int8 [panel, group, pack, output, input]. The inputs of codes below 8 bits are bytes here."""
    target = out[..., form.group_header_bytes :]
    if form.bits == 8:
        target.view(torch.int8).copy_(codes.flatten(2))
        return
    fields = BIT_FIELDS[8, form.bits]
    turns = codes.view(torch.uint8).flatten(3).unflatten(2, (-1, len(fields)))
    words = target.unflatten(2, (turns.shape[2], -1, 4 * PANEL)).zero_()
    for code, pieces in zip(turns.unbind(3), fields, strict=True):
        for word, first, size in pieces:
            piece, code = (code, code) if size == form.bits else (code & (1 << size) - 1, code >> size)
            words[:, :, :, word].add_(piece, alpha=1 << first)


def _take_rows(matrices: Sequence[Tensor], first: int, end: int) -> Tensor:
    """torch.cat(matrices)[first:end], without copying the rest."""
    pieces = []
    for matrix in matrices:
        if first < (count := matrix.shape[0]) and end > 0:
            pieces.append(matrix[max(first, 0) : end])
        first, end = first - count, end - count
    return torch.cat(pieces)
