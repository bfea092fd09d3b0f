"""Reads the layouts in which checkpoints store quantized matrices. For a matrix of N outputs and K inputs:

AWQ                  qweight [K, N / 8], qzeros [group, N / 8], scales [group, N]; a word's outputs are interleaved
GPTQ                 qweight [K / per word, N], qzeros [group, N / per word], scales [group, N], g_idx [K]
compressed-tensors   weight_packed [N, K / per word], weight_scale, weight_zero_point [N / per word, group]
FP8 and int8         weight [N, K], and weight_scale or weight_scale_inv, which both multiply
MXFP4                NAME_blocks [N, K / 32, 16], and NAME_scales [N, K / 32], which are exponents
FP4 of others        weight (ModelOpt) or weight_packed (compressed-tensors) [N, K / 2], and weight_scale: [N, K / 32]
                     exponents for MXFP4, or [N, K / 16] E4M3 for NVFP4. ModelOpt's weight_scale_2 multiplies those,
                     and compressed-tensors' weight_global_scale divides them
DeepSeek V4          FP8 with scale in place of weight_scale_inv. Its experts are MXFP4, with weight typed as int8
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from radixlm.checkpoint.quantization import Scheme
from radixlm.errors import StartupError
from radixlm.kernels.quantized import BLOCK_ROWS, MIN_GROUP, NVFP4_GROUP, Kind, Quantized, join_nibbles, split_nibbles
from radixlm.model_loader.weight_files import FLOATS, WeightFiles
from radixlm.model_loader.weight_names import find_spelling

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's outputs, in order
BYTES = (torch.float8_e4m3fn, torch.int8)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # of scales that are powers of two
SCALE_TYPES = tuple(FLOATS.values())


class QuantizedWeights:
    """A `QuantizedSource`. Layers ask for a matrix by the name that it has in an unquantized checkpoint."""

    def __init__(
        self, files: WeightFiles, prefixes: Mapping[str, Sequence[str]], scheme: Scheme, device: torch.device
    ) -> None:
        """`prefixes` are those of a `WeightNames`. Codes that need repacking are repacked on `device`."""
        self.files, self._prefixes, self._scheme, self._device = files, prefixes, scheme, device
        self._fp4_types = (torch.uint8, torch.int8) if scheme.method == "fp8" else (torch.uint8,)

    def __contains__(self, name: str) -> bool:
        return any(map(self._has, (name, _beside(name, "qweight"), f"{name}_packed", f"{name}_blocks")))

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        quantized = self.read_quantized(name, shape) if len(shape) > 1 else None
        if quantized is None:
            return self.files.read(self._resolve(name), shape)
        return quantized.dequantize().cpu().view(shape)

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        if self._has(_beside(name, "qweight")) and self._scheme.method in ("awq", "gptq"):
            return self._read_words(name, *shape)
        if self._has(f"{name}_blocks"):
            return self._read_blocks(name, shape)
        codes = f"{name}_packed" if self._has(f"{name}_packed") else name
        dtype = self._find_dtype(codes)
        if dtype in self._fp4_types and not (transposed and len(shape) == 2):
            return self._read_fp4(name, codes, shape, transposed)
        if transposed and self._scheme.blocks and self._has(f"{name}_scale_inv"):
            return self._read_transposed_fp8(name, shape)
        if transposed and dtype == torch.float8_e4m3fn and self._has(f"{name}_weight_scale"):
            return self._read_bytes(name, shape, transposed)
        if transposed:  # the other layouts keep the floats' shape, so their groups would run along the outputs
            return None
        if codes != name:
            return self._read_packed(name, shape)
        return self._read_bytes(name, shape) if dtype in BYTES else None

    def read_all(self) -> Iterator[tuple[str, tuple[int, ...], Quantized]]:
        """Every quantized matrix but gpt-oss's experts, with the name and the shape that it would have as floats."""
        for stored, (dtype, shape, _) in self.files.tensors.items():
            name = stored.removesuffix("_packed").replace(".qweight", ".weight")
            if stored.endswith(".qweight"):
                num_inputs = shape[0] if self._scheme.method == "awq" else shape[0] * 32 // self._scheme.bits
                if self._has(indices := _beside(name, "g_idx")):  # right even if its bits are not the scheme's
                    num_inputs = self._peek(indices)[0]
                shape = (self._peek(_beside(name, "scales"))[-1], num_inputs)
            elif dtype in self._fp4_types and stored.endswith((".weight", "_packed")):
                shape = (*shape[:-1], 2 * shape[-1])
            elif stored.endswith("_packed"):
                shape = tuple(self._take(f"{name}_shape", (torch.int64, torch.int32), (len(shape),)).tolist())
            elif dtype not in BYTES or len(shape) < 2 or stored.endswith(("zero_point", "_scale")):
                continue
            if (matrix := self.read_quantized(name, shape)) is not None:
                yield name, shape, matrix

    def _read_words(self, name: str, num_outputs: int, num_inputs: int) -> Quantized:
        def take(member: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
            return self._take(_beside(name, member), dtypes, *shapes).to(self._device)

        num_groups, is_awq = max([1, *self._peek(_beside(name, "scales"))[:1]]), self._scheme.method == "awq"
        scales = take("scales", SCALE_TYPES, (num_groups, num_outputs)).T
        if is_awq:
            words = take("qweight", (torch.int32,), (num_inputs, num_outputs // 8))
            bits, codes = 4, join_nibbles(_split_awq(words).T).contiguous()
        else:
            words = take("qweight", (torch.int32,), *((num_inputs // n, num_outputs) for n in (8, 4)))
            bits, codes = 32 * len(words) // num_inputs, words.T.contiguous().view(torch.uint8)
        words = take("qzeros", (torch.int32,), (num_groups, num_outputs * bits // 32))
        if self._scheme.lowers_zeros:  # add to the whole word, since a zero point of 0 borrowed from its neighbour
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        zeros = _split_awq(words) if is_awq else _split(words, bits)

        matrix = Quantized(_integers(bits), codes, scales, zeros.T)
        return self._group_columns(name, matrix, _beside(name, "g_idx"), -(-num_inputs // num_groups))

    def _read_packed(self, name: str, shape: tuple[int, ...]) -> Quantized:
        *rows, num_inputs = shape
        words = self._take(f"{name}_packed", (torch.int32,), *((*rows, num_inputs // n) for n in (8, 4)))
        bits = 32 * words.shape[-1] // num_inputs
        if self._has(f"{name}_shape"):
            self._take(f"{name}_shape", (torch.int64, torch.int32), (len(shape),))
        scales, (_, size) = self._read_scales(f"{name}_scale", shape)
        zeros = None
        if self._has(zero_points := f"{name}_zero_point") or self._scheme.has_zeros:
            packed = (*rows[:-1], -(-rows[-1] * bits // 32), scales.shape[1])
            by_group = _split(self._take(zero_points, (torch.int32,), packed).mT, bits)
            zeros = by_group[..., : rows[-1]].mT.flatten(0, -2)
        matrix = Quantized(_integers(bits), words.flatten(0, -2).contiguous().view(torch.uint8), scales, zeros)
        return self._group_columns(name, matrix, f"{name}_g_idx", size)

    def _read_bytes(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized:
        values = self._take_rows(name, BYTES, shape, transposed)
        scale_name = f"{name}_scale_inv" if self._has(f"{name}_scale_inv") else self._name_scale(name)
        scales, (rows, size) = self._read_scales(scale_name, shape)
        if values.dtype == torch.int8:
            zeros = None
            if self._has(zero_points := f"{name}_zero_point") or self._scheme.has_zeros:
                zeros = self._read_scales(zero_points, shape, (torch.int8,))[0].view(torch.uint8) ^ 128
            matrix = Quantized("int8", values.view(torch.uint8) ^ 128, scales, zeros)
        else:
            matrix = Quantized("fp8", values.view(torch.uint8), scales, has_blocks=_has_blocks(rows, shape))
        matrix = replace(matrix, rounds_inputs=self._scheme.rounds_inputs)
        return self._group_columns(name, matrix, f"{name}_g_idx", size)

    def _read_transposed_fp8(self, name: str, shape: tuple[int, ...]) -> Quantized:
        """FP8 with a scale for each block, stored as [..., inputs, outputs]."""
        (*stack, num_outputs, num_inputs), (columns, rows) = shape, self._scheme.blocks[0]
        values = self._take(name, (torch.float8_e4m3fn,), (*stack, num_inputs, num_outputs)).view(torch.uint8).mT
        grid = self._take(
            f"{name}_scale_inv", SCALE_TYPES, (*stack, -(-num_inputs // columns), -(-num_outputs // rows))
        )
        scales = grid.mT.repeat_interleave(rows, dim=-2)[..., :num_outputs, :].flatten(0, -2)
        matrix = Quantized("fp8", values.contiguous().flatten(0, -2), scales, rounds_inputs=self._scheme.rounds_inputs)
        return self._group_columns(name, replace(matrix, has_blocks=_has_blocks(rows, shape)), f"{name}_g_idx", columns)

    def _read_blocks(self, name: str, shape: tuple[int, ...]) -> Quantized:
        groups = (*shape[:-1], -(-shape[-1] // 32))
        codes = self._take(f"{name}_blocks", (torch.uint8,), (*groups, 16)).flatten(-2).flatten(0, -2)
        return Quantized("fp4", codes, self._take_rows(f"{name}_scales", EXPONENTS, groups))

    def _read_fp4(self, name: str, codes_name: str, shape: tuple[int, ...], transposed: bool) -> Quantized:
        (*stack, num_outputs, num_inputs), scale_name = shape, self._name_scale(name)
        is_mx = self._find_dtype(scale_name) in EXPONENTS
        size, dtypes = (MIN_GROUP, EXPONENTS) if is_mx else (NVFP4_GROUP, (torch.float8_e4m3fn,))
        if num_inputs % size:
            raise StartupError(
                f"{name} has {num_inputs} inputs, which groups of {size} do not divide; leave it in 16 bits"
            )
        codes = self._take_rows(codes_name, self._fp4_types, (*shape[:-1], num_inputs // 2), transposed)
        scales = self._take_rows(scale_name, dtypes, (*shape[:-1], num_inputs // size), transposed)
        if is_mx:
            return Quantized("fp4", codes.view(torch.uint8), scales)
        divides = codes_name != name
        whole = self._take(f"{name}_global_scale" if divides else f"{scale_name}_2", SCALE_TYPES, (), (1,), (*stack,))
        factors = (1 / whole.float() if divides else whole.float()).view(-1, 1).expand(math.prod(stack), num_outputs)
        return Quantized("nvfp4", codes, scales, block_scales=factors.reshape(-1, 1).contiguous())

    def _read_scales(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = SCALE_TYPES + EXPONENTS
    ) -> tuple[Tensor, tuple[int, int]]:
        """Expand per-tensor, per-row or per-block scales to [row, group]. Also returns the shape of a block."""
        *stack, num_outputs, num_inputs = shape
        whole, row = (num_outputs, num_inputs), (1, num_inputs)
        sizes = {(): whole, (*stack,): whole, (*stack, 1): whole, (*stack, num_outputs): row}
        for block in (*self._scheme.blocks, whole, row):
            down, across = -(-num_outputs // block[0]), -(-num_inputs // block[1])
            sizes[*stack, down, across] = block
            if self._scheme.method == "modelopt" and block[0] > 1:
                sizes[*stack, down, 1, across, 1] = block
        scales = self._take(name, dtypes, *sizes)
        rows, columns = sizes[tuple(scales.shape)]
        grid = (scales if scales.ndim else scales.expand(stack)).reshape(math.prod(stack), -(-num_outputs // rows), -1)
        return grid.repeat_interleave(rows, dim=1)[:, :num_outputs].flatten(0, 1), (rows, columns)

    def _group_columns(self, name: str, matrix: Quantized, index_name: str, size: int) -> Quantized:
        """Make the quantization groups contiguous and equal in size.

        The tensor `index_name` (GPTQ's g_idx) gives each column's group. Without it, groups have `size` columns.
        """
        num_inputs, num_groups = matrix.shape[1], matrix.scales.shape[1]
        groups = torch.arange(num_inputs) // size
        if self._has(index_name) or (self._scheme.has_act_order and num_groups > 1):
            groups = self._take(index_name, (torch.int32, torch.int64), (num_inputs,)).long()
            if groups.min() < 0 or groups.max() >= num_groups:
                raise StartupError(f"{index_name} names groups that have no scales; download the checkpoint again")
        size = math.gcd(*groups.bincount().tolist())
        if size % MIN_GROUP and size < num_inputs:
            raise StartupError(f"{name} has groups of {size} weights; use a checkpoint with a multiple of {MIN_GROUP}")
        if (groups.diff() < 0).any():
            groups, order = groups.sort(stable=True)
            codes = replace(matrix, codes=matrix.codes.to(self._device)).unpack()[:, order]
            codes = join_nibbles(codes) if matrix.kind == "int4" else codes
            matrix = replace(matrix, codes=codes.to(matrix.scales.device), order=order.int())
        zeros = None if matrix.zeros is None else matrix.zeros[:, groups[::size]]
        return replace(matrix, scales=matrix.scales[:, groups[::size]], zeros=zeros)

    def _resolve(self, name: str) -> str:
        return find_spelling(name, self.files, self._prefixes)

    def _has(self, name: str) -> bool:
        return self._resolve(name) in self.files

    def _find_dtype(self, name: str) -> torch.dtype | str | None:
        return self.files.tensors[self._resolve(name)].dtype if self._has(name) else None

    def _name_scale(self, name: str) -> str:
        """ModelOpt names the scale of stacked experts as if they were a module. A table's shards may share one."""
        spellings = f"{name}_weight_scale", f"{name}_scale", re.sub(r"\.shard_\d+\.", ".", name) + "_scale"
        return next(filter(self._has, (*spellings, _beside(name, "scale"))), f"{name}_scale")

    def _peek(self, name: str) -> tuple[int, ...]:
        if not self._has(name):
            raise StartupError(f"the checkpoint lacks the tensor {name}; check that config.json belongs to it")
        return self.files.tensors[self._resolve(name)].shape

    def _take(self, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """A tensor of one of these dtypes and shapes. Scales that are stored as exponents come back as bfloat16."""
        shape, stored = self._peek(name), self.files.tensors[self._resolve(name)]
        if shape not in shapes or stored.dtype not in dtypes:
            raise StartupError(
                f"{name} is {stored.dtype} {list(shape)}, but {self._scheme.method} needs {dtypes[0]} "
                f"{' or '.join(str(list(each)) for each in shapes)} here; check that config.json belongs to it"
            )
        self.files.unread.discard(self._resolve(name))
        if stored.dtype in EXPONENTS and torch.float8_e8m0fnu in dtypes:
            return (stored.read().view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)
        return stored.read()

    def _take_rows(
        self, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], transposed: bool = False
    ) -> Tensor:
        """A matrix, or a stack joined by rows. If `transposed`, it is stored with its last two dimensions swapped."""
        if transposed:
            return self._take(name, dtypes, (*shape[:-2], shape[-1], shape[-2])).mT.contiguous().flatten(0, -2)
        return self._take(name, dtypes, shape).flatten(0, -2)


def _beside(name: str, member: str) -> str:
    return f"{name.removesuffix('.weight')}.{member}"


def _has_blocks(block_height: int, shape: tuple[int, ...]) -> bool:
    return block_height % BLOCK_ROWS == 0 and shape[-2] % BLOCK_ROWS == 0


def _integers(bits: int) -> Kind:
    return "int4" if bits == 4 else "int8"


def _split(words: Tensor, bits: int) -> Tensor:
    """Unpack int32 words into their 4-bit or 8-bit codes, lowest bits first."""
    octets = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return split_nibbles(octets) if bits == 4 else octets


def _split_awq(words: Tensor) -> Tensor:
    return _split(words, 4).view(len(words), -1, 8)[..., AWQ_NIBBLES].flatten(1)
