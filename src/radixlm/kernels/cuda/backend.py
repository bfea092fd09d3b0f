"""`Kernels` for CUDA: allocates each operation's result and launches the Triton kernel or cuBLAS call that fills it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from radixlm.kernels.cuda import attention_fp8, attention_launch, matmul, matvec, rowwise, sampling
from radixlm.kernels.cuda.attention_schedule import schedule
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Aligned, Gpu, Launcher
from radixlm.kernels.cuda.linear_hopper import HopperLinear
from radixlm.kernels.cuda.quant_linear import QuantizedLinear, QuantizedMatrix
from radixlm.kernels.cuda.tiling import (
    AttentionTiling,
    MatmulTile,
    choose_carveout,
    tile_attention,
    tile_matmul,
)
from radixlm.kernels.cuda.w4a16_layout import StripMatrix, can_pack, pack_strips
from radixlm.kernels.cuda.w4a16_linear import StripLinear
from radixlm.kernels.operands import (
    Activation,
    Frequencies,
    Heads,
    Ints,
    KVView,
    Layout,
    Matrix,
    MixedMatrix,
    Norm,
    Rows,
    Tables,
    size_class,
)
from radixlm.kernels.quantized import MIN_GROUP, Quantized, Weight, share_groups
from radixlm.kernels.reference import ACTIVATIONS, Kernels, count_stored_heads, list_lookahead

SCAN_BLOCK = 2048


class CudaKernels(Kernels):
    backend = "cuda"
    can_capture = True
    is_batch_invariant = False  # whether every operation must sum in one order: see `deterministic.py`

    def __init__(self, device: torch.device, dtype: torch.dtype, launcher: Launcher | None = None) -> None:
        super().__init__(device, dtype)
        self.launch = launcher or Launcher(Gpu.of(device), device)
        self.gpu = self.launch.gpu
        # Arrival counters for `is_last`, one for each result that several programs share. Zero between kernels.
        self.counters = torch.zeros(1 << 14, dtype=torch.int32, device=device)
        self.quantized = QuantizedLinear(self)
        self.hopper = HopperLinear(self)
        self.strips = StripLinear(self)

    def pack_alike(self, parts: Sequence[Weight], bias: Tensor | None, gate: Activation | None) -> Matrix:
        if (quantized := share_groups(parts)) and parts[0].shape[1] % MIN_GROUP == 0:
            if self.gpu.has_hopper_attention and can_pack(quantized, self.dtype):
                return pack_strips(quantized, bias, gate, self.device, self.dtype)
            return self.quantized.pack(quantized, bias, gate)
        return super().pack_alike(parts, bias, gate)

    def pack_vocabulary(self, weight: Weight) -> Matrix:
        if isinstance(weight, Quantized) and weight.order is None and can_pack([weight], self.dtype):
            return self.quantized.pack([weight], None, None)  # not in strips: an embedding is read by row
        return super().pack_vocabulary(weight)

    def prepare(self, warm_up: Callable[[], None]) -> None:
        self.launch.prepare(warm_up)

    def schedule(self, layout: Layout, heads: Heads) -> dict[str, Ints]:
        tiling, lookahead = self.tile_attention(heads), list_lookahead(layout, heads)
        work = schedule(layout, heads, tiling) | lookahead
        if tiling.hopper and self.choose_cache_dtype(heads).itemsize == 1 and not (lookahead or heads.window):
            work |= attention_fp8.schedule_conversion(layout, heads)
        return work

    def tile_attention(self, heads: Heads) -> AttentionTiling:
        return tile_attention(self.gpu, heads, self.dtype.itemsize)

    def tile_matmul(self, num_rows: int, matrix: Matrix) -> MatmulTile | None:
        if self.dtype.itemsize != 2:
            return None
        return tile_matmul(self.gpu, size_class(num_rows), *matrix.weight.shape, matrix.gate is not None)

    def locate(self, tables: Tables, slots: Tensor, starts: Tensor, offsets: Tensor) -> Rows:
        token_ids, positions, horizons = (torch.empty_like(slots) for _ in range(3))
        self.launch(
            rowwise.locate, (ceil_div(len(slots), 128), 1),
            tables.tokens, tables.num_tokens, tables.num_prompt_tokens, slots, starts, offsets,
            token_ids, positions, horizons, len(slots), tables.tokens.stride(0), BLOCK=128, overlap=False,
        )  # fmt: skip
        return Rows(slots, token_ids, positions, horizons)

    def rotations(self, rows: Rows, frequencies: Frequencies) -> Tensor:
        num_choices, half = frequencies.table.shape
        out = frequencies.table.new_empty(len(rows.slots), 2 * half)
        if not half:
            return out
        self.launch(
            rowwise.rotations, (len(out), 1), rows.positions, rows.horizons, frequencies.table, out,
            frequencies.switch, num_choices - 1, frequencies.scale,
            HALF=half, BLOCK=next_power_of_2(half), num_warps=2, overlap=False,
        )  # fmt: skip
        return out

    def embed(self, token_ids: Tensor, matrix: Matrix, scale: float, add_to: Tensor | None = None) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return self.quantized.embed(token_ids, matrix, scale, add_to)
        width = matrix.weight.shape[1]
        out = matrix.weight.new_empty(len(token_ids), width) if add_to is None else add_to
        # It never starts early, so later kernels may read anything written before it without waiting: see `common.py`.
        self.launch(
            rowwise.embed, (len(out), ceil_div(width, 1024)), token_ids, matrix.weight, out, float(scale),
            WIDTH=width, ADD=add_to is not None, BLOCK=1024, overlap=False,
        )  # fmt: skip
        return out

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x) if add_to is None else add_to
        self._normalize(_aligned(x), 0, norm, out, add_to is not None, scale)
        return out

    def normalize_sum(
        self, parts: tuple[Tensor, Tensor], norms: Sequence[Norm], norm: Norm, add_to: Tensor, scale: Tensor | None
    ) -> Tensor:
        (num_rows, width), block = add_to.shape, next_power_of_2(add_to.shape[1])
        self.launch(
            rowwise.normalize_sum, (num_rows, 1), *parts, *(each.weight for each in (*norms, norm)), scale, add_to,
            *(float(each.eps) for each in (*norms, norm)),
            WIDTH=width, BLOCK=block, num_warps=min(max(block // 512, 2), 16), carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return add_to

    def multiply(self, x: Tensor, factors: Tensor, first_column: int) -> None:
        num_rows, width = x.shape
        self.launch(
            rowwise.multiply, (num_rows, 1), x, factors, first_column, WIDTH=width, STRIDE=factors.shape[1],
            BLOCK=next_power_of_2(width), num_warps=2, carveout=choose_carveout(num_rows),
        )  # fmt: skip

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if isinstance(matrix, MixedMatrix):
            return self.mixed_linear(x, matrix, norm, add_to)
        if self.hopper.suits(x.shape[0], matrix):
            return self.hopper.linear(x, matrix, norm, add_to)
        if isinstance(matrix, StripMatrix):
            return self.strips.linear(x, matrix, norm, add_to)
        if isinstance(matrix, QuantizedMatrix):
            return self.quantized.linear(x, matrix, norm, add_to)
        if tile := self.tile_matmul(x.shape[0], matrix):
            return self._fused_linear(x, matrix, norm, add_to, tile, self.dtype)
        if norm:
            x = self.normalize(x, norm)
        if add_to is not None and matrix.bias is None and not (matrix.gate or matrix.activation):
            return add_to.addmm_(x, matrix.weight.T)
        y = torch.nn.functional.linear(x, matrix.weight, matrix.bias)
        if matrix.gate:
            num_rows, width = y.shape[0], y.shape[1] // 2
            halves, y = y, y.new_empty(num_rows, width)
            grid = (num_rows * ceil_div(width, 1024), 1)
            self.launch(rowwise.gate, grid, halves, y, WIDTH=width, GATE=matrix.gate, BLOCK=1024)
        elif matrix.activation:
            y = ACTIVATIONS[matrix.activation](y)
        return y if add_to is None else add_to.add_(y)

    def mlp(self, x: Tensor, up: Matrix, down: Matrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        fuses = self.hopper.can_fuse(x.shape[0], up, down)
        return (self.hopper.mlp if fuses else super().mlp)(x, up, down, norm, add_to)

    def logits(self, x: Tensor, matrix: Matrix, norm: Norm | None, cap: float | None) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return self._cap(self.quantized.logits(_aligned(x), matrix, norm), cap)
        if tile := self.tile_matmul(x.shape[0], matrix):
            return self._cap(self._fused_linear(_aligned(x), matrix, norm, None, tile, torch.float32), cap)
        if x.is_cuda and x.dtype != torch.float32:
            x = self.normalize(x, norm) if norm else x
            return self._cap(torch.mm(x, matrix.weight.T, out_dtype=torch.float32), cap)
        return super().logits(x, matrix, norm, cap)

    def rotate_and_store(
        self,
        qkv: Tensor,
        heads: Heads,
        norms: tuple[Norm, Norm] | None,
        rotations: Tensor | None,
        rows: Rows,
        kv: KVView,
    ) -> None:
        if norms and norms[0].weight.ndim == 2:
            for first_column, norm in zip((0, heads.num_query * heads.dim), norms, strict=True):
                self._normalize(qkv, first_column, norm, qkv, False)
            norms = None
        num_pairs = 0 if rotations is None else rotations.shape[1] // 2
        gains, eps = ((norms[0].weight, norms[1].weight), float(norms[0].eps)) if norms else ((None, None), 0.0)
        gain, period, offset = heads.temperature or (None, None, None)
        block_half = next_power_of_2(heads.dim // 2)
        block_heads = min(ceil_div(1024, block_half), 32)
        grid = (qkv.shape[0] * ceil_div(qkv.shape[1] // heads.dim, block_heads), 1)
        self.launch(
            rowwise.rotate_and_store, grid, qkv, *gains, rotations if num_pairs else None,
            rows.slots, rows.positions, kv.pages, *self.view_pool(kv.pool).unbind(), eps, kv.pages.stride(0),
            *(kv.scales or (None, None)),
            HEADS=heads.num_query, KV_HEADS=count_stored_heads(qkv, heads), DIM=heads.dim, PAGE=kv.pool.shape[3],
            PAIRS=num_pairs, INTERLEAVED=heads.interleaved, CLIP=heads.clip, VALUE_EPS=heads.value_eps,
            GAIN=gain, PERIOD=period, OFFSET=offset,
            BLOCK_HEADS=block_heads, BLOCK_HALF=block_half, carveout=choose_carveout(qkv.shape[0]),
        )  # fmt: skip

    def attend(self, qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None = None) -> Tensor:
        return attention_launch.attend(self, qkv, heads, rows, kv, sinks)

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        grid = (ceil_div(logits.shape[1], SCAN_BLOCK), len(rows))
        self.launch(sampling.mask, grid, logits, rows, bits, VOCAB=logits.shape[1], BLOCK=SCAN_BLOCK, overlap=False)

    def sample(self, logits: Tensor, slots: Tensor, tables: Tables) -> Tensor:
        num_rows, vocab_size = logits.shape
        num_blocks = ceil_div(vocab_size, SCAN_BLOCK)
        summaries, winners = logits.new_empty(num_rows, num_blocks, 3), slots.new_empty(num_rows, num_blocks)
        args = (logits, slots, tables.sampling, tables.seeds, tables.num_tokens, summaries, winners)
        out = torch.empty_like(slots)
        self.launch(sampling.scan, (num_blocks, num_rows), *args, VOCAB=vocab_size, BLOCK=SCAN_BLOCK)
        self.launch(
            sampling.choose, (num_rows, 1), *args, tables.tokens, out, tables.tokens.stride(0),
            VOCAB=vocab_size, NUM_BLOCKS=num_blocks, STRIDE=8192, num_warps=16,
        )  # fmt: skip
        return out

    def view_pool(self, pool: Tensor) -> Tensor:
        """The same bytes, in a type that Triton has for this GPU."""
        return pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn and not self.gpu.has_fp8 else pool

    def _cap(self, logits: Tensor, cap: float | None) -> Tensor:
        if cap:
            num_rows, width = logits.shape
            self.launch(
                rowwise.soft_cap, (num_rows, ceil_div(width, 2048)), logits, float(cap), WIDTH=width, BLOCK=2048
            )
        return logits

    def _normalize(
        self, x: Tensor, first_column: int, norm: Norm, out: Tensor, adds: bool, scale: Tensor | None = None
    ) -> None:
        width = norm.weight.shape[-1]
        num_groups, block = norm.weight.numel() // width, next_power_of_2(width)
        self.launch(
            rowwise.normalize, (x.shape[0], num_groups), x, norm.weight, norm.bias, scale, out, float(norm.eps),
            WIDTH=width, GROUPS=num_groups, FIRST=first_column, STRIDE=x.shape[1], CENTER=norm.centered, ADD=adds,
            BLOCK=block, num_warps=min(max(block // 512, 2), 16), carveout=choose_carveout(x.shape[0]),
        )  # fmt: skip

    def _fused_linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, add_to: Tensor | None, tile: MatmulTile, dtype: torch.dtype
    ) -> Tensor:
        if norm and (tile.block_m > 1 or norm.centered):  # inside `matmul`, a norm would break the pipeline of loads
            x, norm = self.normalize(x, norm), None
        num_rows, (height, num_inputs) = x.shape[0], matrix.weight.shape
        num_outputs = height // 2 if matrix.gate else height
        out = x.new_empty(num_rows, num_outputs, dtype=dtype) if add_to is None else add_to
        num_programs = ceil_div(num_rows, tile.block_m) * ceil_div(height, tile.block_n) * tile.num_splits
        if not tile.num_stages:
            self.launch(
                matvec.preloaded_matvec, (num_programs, 1), x, matrix.weight, matrix.bias, out, num_outputs,
                Aligned(num_inputs), *((norm.weight, float(norm.eps)) if norm else (None, 0.0)),
                ADD=add_to is not None, ACTIVATION=matrix.activation, BLOCK_N=tile.block_n,
                BLOCK_K=tile.block_k, NUM_BLOCKS=ceil_div(num_inputs, tile.block_k), num_warps=tile.num_warps,
                carveout=choose_carveout(1),
            )  # fmt: skip
            return out
        launch = partial(
            self.launch, matmul.matvec if tile.block_m == 1 else matmul.matmul, (num_programs, 1),
            x, matrix.weight, matrix.bias, out, num_rows, num_outputs if num_outputs % 16 else Aligned(num_outputs),
            Aligned(num_inputs), tile.prefetch,
            GATE=matrix.gate, ADD=add_to is not None, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k,
            ACTIVATION=matrix.activation, num_warps=tile.num_warps, num_stages=tile.num_stages,
            carveout=choose_carveout(num_rows),
        )  # fmt: skip
        if tile.block_m == 1:
            launch(*((norm.weight, float(norm.eps)) if norm else (None, 0.0)))
        elif tile.num_splits == 1:
            launch(None, None, None, None, SPLITS=1)
        else:
            partials = x.new_empty(num_programs, tile.block_m, tile.block_n, dtype=torch.float32)
            launch(partials, self.counters, None, None, SPLITS=tile.num_splits)
        return out


def _aligned(x: Tensor) -> Tensor:
    """A slice of rows may begin anywhere; the kernels take every address to be a multiple of 16."""
    return x.clone() if x.data_ptr() % 16 else x
