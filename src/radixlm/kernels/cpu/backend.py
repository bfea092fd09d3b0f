"""`Kernels` for a CPU. Each operation adds launches to a `CpuGraph`, which runs at once or is kept for replay.

Activations and arithmetic are float32. `dtype` is the weights' type if it has 16 bits, and by default the cache's.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.cpu import arguments, attention_schedule, packing
from radixlm.kernels.cpu.arguments import GATES, GROUP, LANES, PANEL, SEGMENT, TILES_PER_TASK, Element, KernelVariant
from radixlm.kernels.cpu.cores import count_cores
from radixlm.kernels.cpu.formats import FLOAT_ELEMENTS, FORMATS
from radixlm.kernels.cpu.graph import ActivationArena, CpuGraph
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.packing import ELEMENTS
from radixlm.kernels.cpu.target import TARGET
from radixlm.kernels.cpu.thread_pool import CpuThreadPool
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
)
from radixlm.kernels.quantized import Weight, share_groups
from radixlm.kernels.reference import Kernels, alibi_slopes, count_stored_heads, list_lookahead

MATRIX_KERNELS = (arguments.MatmulArgs, arguments.StageArgs, arguments.EmbedArgs)
CACHE_KERNELS = (arguments.AttendArgs, arguments.RotateArgs)
PLAIN_KERNELS = (
    arguments.SelectArgs,
    arguments.SampleArgs,
    arguments.LocateArgs,
    arguments.WorkArgs,
    arguments.RotationsArgs,
    arguments.NormalizeArgs,
)
# For each byte of a mask, what to add to its eight logits.
MASK_OFFSETS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Launch(NamedTuple):
    arguments: tuple[Any, ...]
    num_tasks: int
    stored: Element = "float32"
    scratch_floats: int = 0


class CpuKernels(Kernels):
    backend = "cpu"
    can_record = True

    def __init__(
        self,
        dtype: torch.dtype,
        quantization: Element | None = None,
        num_threads: int | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """Loads or compiles the kernels, and raises if that fails."""
        super().__init__(torch.device("cpu"), dtype)
        self.cache_dtype = cache_dtype or dtype
        self.bytes_per_weight = FORMATS[quantization].group_bytes / (PANEL * GROUP) if quantization else 2
        self._quantization = quantization
        load_kernels(_list_variants(ELEMENTS[dtype], ELEMENTS[self.cache_dtype], quantization))
        self.thread_pool = CpuThreadPool(num_threads or count_cores())
        self._slabs = packing.WeightAllocator()
        self._arena = ActivationArena()
        self._recording: CpuGraph | None = None

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._recording = graph = CpuGraph()
        try:
            result = compute()
        finally:
            self._recording = None

        def replay() -> Tensor:
            self.thread_pool.run(graph)
            return result

        return replay

    def host_callback(self, action: Callable[..., None], *tensors: Tensor) -> None:
        if self._recording is None:
            action(*tensors)
        else:
            self._recording.add_callback(action, tensors)

    def share_device(self, num_users: int) -> None:
        self.thread_pool = CpuThreadPool(max(self.thread_pool.num_threads // num_users, 1))

    def pack_alike(self, parts: Sequence[Weight], bias: Tensor | None, gate: Activation | None) -> Matrix:
        if not (quantized := share_groups(parts)):
            return self._pack(cast(list[Tensor], parts), bias, gate, self._quantization)
        element = packing.choose_element(quantized[0])
        needed = [KernelVariant(arguments.MatmulArgs, element), KernelVariant(arguments.StageArgs, element)]
        load_kernels(needed if quantized[0].order is None else [*needed, KernelVariant(arguments.ReorderArgs)])
        return packing.pack(quantized, bias, gate, element, self._slabs)

    def pack_vocabulary(self, weight: Weight) -> Matrix:
        """These matrices lose far more accuracy at 4 bits than the others do, so --quantization leaves them 8."""
        if isinstance(weight, Tensor):
            return self._pack([weight], None, None, self._quantization and "int8")
        matrix = super().pack_vocabulary(weight)
        assert isinstance(matrix, packing.PackedMatrix)
        load_kernels([KernelVariant(arguments.EmbedArgs, matrix.element)])
        return matrix

    def view_floats(self, matrix: Matrix) -> Tensor | None:
        assert isinstance(matrix, packing.PackedMatrix)
        dtype = packing.FLOAT_TYPES.get(matrix.element)
        return matrix.weight.view(dtype) if dtype else None

    def read_rows(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        if not isinstance(matrix, packing.PackedMatrix) or matrix.element not in (
            *FLOAT_ELEMENTS,
            self._quantization,
            "int8",
        ):
            return None
        return self.embed(matrix.locate(rows), matrix, 1.0)

    def read_bias(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        if not isinstance(matrix, packing.PackedMatrix) or matrix.bias is None:
            return None
        return matrix.bias[matrix.locate(rows)]

    def allocate_pool(self, num_layers: int, num_pages: int, page_size: int, heads: Heads) -> Tensor:
        """In memory a head's positions follow each other, each with its key and its value side by side."""
        shape = (num_layers, heads.num_kv, num_pages, page_size, 2, heads.dim)
        return torch.empty(shape, dtype=self.choose_cache_dtype(heads)).permute(0, 4, 2, 1, 3, 5)

    def schedule(self, layout: Layout, heads: Heads) -> dict[str, Ints]:
        return attention_schedule.schedule(layout, heads, self.thread_pool.num_threads) | list_lookahead(layout, heads)

    def locate(self, tables: Tables, slots: Tensor, starts: Tensor, offsets: Tensor) -> Rows:
        found = self.empty(3, len(slots), dtype=torch.int32).unbind()
        given = (slots, starts, offsets, tables.tokens, tables.num_tokens, tables.num_prompt_tokens)
        self.launch(Launch(arguments.LocateArgs._make((*found, *given, tables.tokens.stride(0), len(slots))), 1))
        return Rows(slots, *found)

    def embed(self, token_ids: Tensor, matrix: Matrix, scale: float, add_to: Tensor | None = None) -> Tensor:
        assert isinstance(matrix, packing.PackedMatrix)
        out = self.empty(len(token_ids), matrix.num_inputs) if add_to is None else add_to
        embed = arguments.EmbedArgs(out, token_ids, matrix.panels, matrix.num_inputs, scale, out is add_to)
        self.launch(Launch(embed, len(out), matrix.element, LANES))
        return out

    def select(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(len(rows), x.shape[1]) if out is None else out
        self.launch(Launch(arguments.SelectArgs(out, x, rows, x.shape[1], x.shape[1]), len(out)))
        return out

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self.empty(len(parts[0]), sum(widths))
        for target, part in zip(out.split(widths, dim=1), parts, strict=True):
            self.launch(Launch(arguments.SelectArgs(target, part, None, part.shape[1], out.shape[1]), len(out)))
        return out

    def rotations(self, rows: Rows, frequencies: Frequencies) -> Tensor:
        num_rows, half = frequencies.table.shape
        out = self.empty(len(rows.slots), 2 * half)
        given = (frequencies.table, num_rows - 1, half, frequencies.switch, frequencies.scale)
        self.launch(Launch(arguments.RotationsArgs(out, rows.positions, rows.horizons, *given), len(out)))
        return out

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        out = self.empty(*x.shape) if add_to is None else add_to
        self.launch(_normalize(x, norm, out, out is add_to, scale))
        return out

    def multiply(self, x: Tensor, factors: Tensor, first_column: int) -> None:
        self.launch(Launch(arguments.MultiplyArgs(x, factors[:, first_column:], x.shape[1], factors.shape[1]), len(x)))

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, MixedMatrix):
            return self._multiply(x, matrix, norm, add_to, None, adds=add_to is not None)
        if matrix.gate or matrix.activation or add_to is not None:
            return self.mixed_linear(x, matrix, norm, add_to)
        widths = [cast(packing.PackedMatrix, piece).num_outputs for piece in matrix.pieces]
        out = self.empty(len(x), sum(widths))
        for piece, columns in zip(matrix.pieces, out.split(widths, dim=1), strict=True):
            self._multiply(x, piece, norm, columns, None)
        return out

    def logits(self, x: Tensor, matrix: Matrix, norm: Norm | None, cap: float | None) -> Tensor:
        return self._multiply(x, matrix, norm, None, cap)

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
            keys = qkv[:, heads.num_query * heads.dim :]
            self.launch(_normalize(qkv, norms[0], qkv, False), _normalize(keys, norms[1], keys, False))
            norms = None
        query, key = (_norm_args(norm) for norm in norms or (None, None))
        turns = (rotations, 0 if rotations is None else rotations.shape[1] // 2, heads.interleaved, heads.clip or 0)
        shape = (heads.num_query, count_stored_heads(qkv, heads), heads.dim)
        scaling = (heads.value_eps or 0, *(heads.temperature or (0, 1, 0)), *(kv.scales or (1, 1)))
        rotate = arguments.RotateArgs._make((qkv, *turns, *query, *key, cache_args(rows, kv), *shape, *scaling))
        self.launch(Launch(rotate, len(qkv), ELEMENTS[kv.pool.dtype]))

    def attend(self, qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None = None) -> Tensor:
        out = self.empty(len(qkv), heads.num_query * heads.dim)
        self.launch(*self.attention_launches(out, qkv, heads, cache_args(rows, kv), kv, heads.dim, heads.dim, sinks))
        return out

    def attention_launches(
        self, out: Tensor, qkv: Tensor, heads: Heads, cache: arguments.PagedKV, kv: KVView,
        value_offset: int, value_dim: int, sinks: Tensor | None = None,
    ) -> list[Launch]:  # fmt: skip
        work, value_scale = kv.work, kv.scales.value if kv.scales else 1
        lists = (work["tiles"], work["members"], num_tiles := len(work["tiles"]))
        scoring = (heads.scale, heads.window or attention_schedule.EVERY_POSITION, heads.chunked, heads.logit_cap or 0)
        extras = (work.get("lookahead"), sinks, alibi_slopes(heads, self.device) if heads.alibi else None)
        shape = (heads.num_query, heads.num_kv, heads.dim, qkv.shape[1] // heads.dim, value_offset, value_dim)
        given: tuple[Any, ...] = (out, qkv, *lists, *scoring, *extras, cache, *shape, value_scale)
        scratch_floats, num_tasks = attention_schedule.count_scratch_floats(heads), num_tiles * heads.num_kv
        launch = partial(Launch, stored=ELEMENTS[kv.pool.dtype], scratch_floats=scratch_floats)
        num_segments = -(-kv.pages.shape[1] * cache.page_size // SEGMENT)
        num_splits = min(attention_schedule.count_splits(num_tasks, self.thread_pool.num_threads), num_segments)
        if num_splits <= 1 or num_tiles != len(out):
            return [launch(arguments.AttendArgs(*given), num_tasks)]
        partials = self.empty(num_tasks * num_segments, attention_schedule.count_state_floats(heads))
        split = arguments.AttendArgs._make((*given, partials, num_segments, num_splits))
        return [launch(split, num_tasks * num_splits), launch(split._replace(num_splits=0), num_tasks)]

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """In NumPy, since PyTorch would wake its own threads for every row."""
        scores = logits.numpy()
        for row, octets in zip(rows.tolist(), bits.numpy().view(np.uint8), strict=True):
            scores[row] += MASK_OFFSETS.take(octets, axis=0).ravel()[: scores.shape[1]]

    def sample(self, logits: Tensor, slots: Tensor, tables: Tables) -> Tensor:
        num_rows, vocab_size = logits.shape
        chosen = self.empty(num_rows, dtype=torch.int32)
        given = (tables.tokens, tables.num_tokens, tables.seeds, tables.sampling, tables.tokens.stride(0))
        sample = arguments.SampleArgs(chosen, logits, slots, *given, vocab_size)
        self.launch(Launch(sample, num_rows, scratch_floats=2 * vocab_size))
        return chosen

    def _pack(
        self, parts: list[Tensor], bias: Tensor | None, gate: Activation | None, quantization: Element | None
    ) -> packing.PackedMatrix:
        exact = reduce(torch.promote_types, (part.dtype for part in parts))
        element = quantization or ELEMENTS[exact if self.dtype == torch.float32 else self.dtype]
        load_kernels(KernelVariant(kernel, element) for kernel in MATRIX_KERNELS)  # so that no request waits for them
        return packing.pack(parts, bias, gate, element, self._slabs)

    def _multiply(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, out: Tensor | None, cap: float | None, adds: bool = False
    ) -> Tensor:
        assert isinstance(matrix, packing.PackedMatrix)
        if norm and (norm.centered or matrix.order is not None):
            x, norm = self.normalize(x, norm), None
        if matrix.order is not None:
            x = self.reorder(x, matrix.order)
        num_rows, num_panels, num_groups = len(x), matrix.num_panels, matrix.num_groups
        num_tiles = max(-(-num_rows // TARGET.tile_rows), 1)
        tile_rows = -(-num_rows // num_tiles)
        staged = self.empty(num_tiles * tile_rows * num_groups * matrix.form.staged_words)
        out = self.empty(num_rows, matrix.num_outputs) if out is None else out
        stage = arguments.StageArgs(staged, x, *_norm_args(norm), matrix.num_inputs, tile_rows)
        fair_share = num_tiles * num_panels // (attention_schedule.TASKS_PER_THREAD * self.thread_pool.num_threads)
        task_tiles = min(max(fair_share, 1), TILES_PER_TASK)
        shape = (num_rows, tile_rows, task_tiles, num_groups, num_panels, matrix.num_outputs, out.stride(0))
        finish = (GATES[matrix.gate], cap or 0.0, adds, GATES[matrix.activation])
        matmul = arguments.MatmulArgs._make((out, staged, matrix.panels, matrix.bias, *shape, *finish))
        num_tasks = num_panels * -(-num_tiles // task_tiles) if num_rows else 0
        self.launch(
            Launch(stage, num_rows, matrix.element), Launch(matmul, num_tasks, matrix.element, tile_rows * PANEL)
        )
        return out

    def reorder(self, x: Tensor, orders: Tensor, picks: Tensor | None = None, num_picks: int = 1) -> Tensor:
        """Permute each row's inputs for an act-order matrix. With `picks`, once for each of the row's experts."""
        out = self.empty(len(x) * num_picks, x.shape[1])
        self.launch(Launch(arguments.ReorderArgs(out, x, orders, picks, num_picks, x.shape[1]), len(out)))
        return out

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype) if self._recording is None else self._arena.take(shape, dtype)

    def launch(self, *launches: Launch) -> None:
        graph = self._recording or CpuGraph()
        for launch in launches:
            graph.add(*launch)
        if graph is not self._recording:
            self.thread_pool.run(graph)


def _list_variants(floats: Element, cache: Element, quantization: Element | None) -> list[KernelVariant]:
    """The kernels to compile first. It assumes bfloat16 for unquantized weights; `pack` compiles for other types."""
    weights: list[Element] = [quantization, "int8"] if quantization else ["bfloat16" if floats == "float32" else floats]
    return [
        *(KernelVariant(kernel, cache) for kernel in CACHE_KERNELS),
        *(KernelVariant(kernel) for kernel in PLAIN_KERNELS),
        *(KernelVariant(kernel, element) for element in weights for kernel in MATRIX_KERNELS),
    ]


def _normalize(x: Tensor, norm: Norm, out: Tensor, adds: bool, scale: Tensor | None = None) -> Launch:
    """A launch that normalises the first `norm.weight.numel()` columns of each row."""
    width = norm.weight.shape[-1]
    num_groups = norm.weight.numel() // width
    shape = (width, num_groups, x.stride(0))
    normalize = arguments.NormalizeArgs(out, x, norm.weight, norm.bias, norm.eps, *shape, norm.centered, adds, scale)
    return Launch(normalize, len(x) * num_groups, scratch_floats=width if norm.centered else 0)


def _norm_args(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, norm.eps) if norm else (None, 0)


def cache_args(rows: Rows, kv: KVView) -> arguments.PagedKV:
    _, num_pages, _, page_size, _ = kv.pool.shape
    sizes = (kv.pages.stride(0), page_size, num_pages * page_size)
    return arguments.PagedKV(rows.slots, rows.positions, kv.pool, kv.pages, *sizes)
