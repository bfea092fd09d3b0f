"""`Kernels` for a CPU. Each operation becomes steps of a `Program`, which runs at once or is recorded for replay.

Activations and arithmetic are float32. `dtype` is what the cache is stored in, and the weights too if it has 16 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.cpu import arguments, bundles, packing
from radixlm.kernels.cpu.arguments import GATES, GROUP, LANES, PANEL, TILES_PER_TASK, Element, Variant
from radixlm.kernels.cpu.cores import count_cores
from radixlm.kernels.cpu.library import load_kernels
from radixlm.kernels.cpu.program import Arena, Program
from radixlm.kernels.cpu.target import TARGET
from radixlm.kernels.cpu.team import Team
from radixlm.kernels.operands import Activation, Frequencies, Heads, Ints, KVView, Layout, Matrix, Norm, Rows, Tables
from radixlm.kernels.quantized import Quantized, Weight
from radixlm.kernels.reference import Kernels, alibi_slopes, list_lookahead

ELEMENTS = {dtype: element for element, dtype in packing.FLOAT_TYPES.items()}
ELEMENTS |= {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
MATRIX_KERNELS = (arguments.Multiply, arguments.Stage, arguments.Embed)
CACHE_KERNELS = (arguments.Attend, arguments.Rotate)
PLAIN_KERNELS = (
    arguments.Select,
    arguments.Sample,
    arguments.Locate,
    arguments.Work,
    arguments.Rotations,
    arguments.Normalize,
)
# For each byte of a mask, what to add to its eight logits.
MASK_OFFSETS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Step(NamedTuple):
    arguments: tuple[Any, ...]
    num_tasks: int
    stored: Element = "float32"
    scratch_floats: int = 0


class CpuKernels(Kernels):
    backend = "cpu"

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
        self.bytes_per_weight = arguments.count_group_bytes(quantization or "bfloat16") / (PANEL * GROUP)
        self._quantization = quantization
        load_kernels(_list_variants(ELEMENTS[dtype], ELEMENTS[self.cache_dtype], quantization))
        self.team = Team(num_threads or count_cores())
        self._slabs = packing.Slabs()
        self._arena = Arena()
        self._recording: Program | None = None

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._recording = program = Program()
        try:
            result = compute()
        finally:
            self._recording = None

        def replay() -> Tensor:
            self.team.run(program)
            return result

        return replay

    def interject(self, action: Callable[..., None], *tensors: Tensor) -> None:
        if self._recording is None:
            action(*tensors)
        else:
            self._recording.pause(action, tensors)

    def share_device(self, num_users: int) -> None:
        self.team = Team(max(self.team.num_threads // num_users, 1))

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        if not isinstance(first := parts[0], Quantized):
            return self._pack(cast(list[Tensor], parts), bias, gate, self._quantization)
        element = packing.KINDS[first.kind]
        needed = [Variant(arguments.Multiply, element), Variant(arguments.Stage, element)]
        load_kernels(needed if first.order is None else [*needed, Variant(arguments.Reorder)])
        return packing.pack(parts, bias, gate, element, self._slabs)

    def pack_vocabulary(self, weight: Tensor) -> Matrix:
        """Never in 4 bits, which cost these matrices much more accuracy than they do the others."""
        return self._pack([weight], None, None, self._quantization and "int8")

    def allocate_pool(self, num_layers: int, num_pages: int, page_size: int, heads: Heads) -> Tensor:
        """In memory a head's positions follow each other, each with its key and its value side by side."""
        shape = (num_layers, heads.num_kv, num_pages, page_size, 2, heads.dim)
        return torch.empty(shape, dtype=self.cache_dtype).permute(0, 4, 2, 1, 3, 5)

    def schedule(self, layout: Layout, heads: Heads) -> dict[str, Ints]:
        return bundles.form_bundles(layout, heads, self.team.num_threads) | list_lookahead(layout, heads)

    def locate(self, tables: Tables, slots: Tensor, starts: Tensor, offsets: Tensor) -> Rows:
        found = self.empty(3, len(slots), dtype=torch.int32).unbind()
        given = (slots, starts, offsets, tables.tokens, tables.num_tokens, tables.num_prompt_tokens)
        self.launch(Step(arguments.Locate._make((*found, *given, tables.tokens.stride(0), len(slots))), 1))
        return Rows(slots, *found)

    def embed(self, token_ids: Tensor, matrix: Matrix, scale: float, add_to: Tensor | None = None) -> Tensor:
        assert isinstance(matrix, packing.Panels)
        out = self.empty(len(token_ids), matrix.num_inputs) if add_to is None else add_to
        embed = arguments.Embed(out, token_ids, *_spell_panels(matrix), matrix.num_inputs, scale, out is add_to)
        self.launch(Step(embed, len(out), matrix.element, LANES))
        return out

    def select(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(len(rows), x.shape[1]) if out is None else out
        self.launch(Step(arguments.Select(out, x, rows, x.shape[1]), len(out)))
        return out

    def rotations(self, rows: Rows, frequencies: Frequencies) -> Tensor:
        num_rows, half = frequencies.table.shape
        out = self.empty(len(rows.slots), 2 * half)
        given = (frequencies.table, num_rows - 1, half, frequencies.switch, frequencies.scale)
        self.launch(Step(arguments.Rotations(out, rows.positions, rows.horizons, *given), len(out)))
        return out

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        out = self.empty(*x.shape) if add_to is None else add_to
        self.launch(_normalize(x, norm, out, out is add_to))
        return out

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        return self._multiply(x, matrix, norm, add_to, None)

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
        query, key = (_spell_norm(norm) for norm in norms or (None, None))
        turns = (rotations, 0 if rotations is None else rotations.shape[1] // 2, heads.interleaved, heads.clip or 0)
        rotate = arguments.Rotate(
            qkv, *turns, *query, *key, _spell_cache(rows, kv), heads.num_query, heads.num_kv, heads.dim
        )
        self.launch(Step(rotate, len(qkv), ELEMENTS[self.cache_dtype]))

    def attend(self, qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None = None) -> Tensor:
        out = self.empty(len(qkv), heads.num_query * heads.dim)
        self.launch(self.attend_step(out, qkv, heads, _spell_cache(rows, kv), kv.work, heads.dim, heads.dim, sinks))
        return out

    def attend_step(
        self, out: Tensor, qkv: Tensor, heads: Heads, cache: arguments.Cache, work: dict[str, Tensor],
        value_offset: int, value_dim: int, sinks: Tensor | None = None,
    ) -> Step:  # fmt: skip
        lists = (work["bundles"], work["members"], num_bundles := len(work["bundles"]))
        scoring = (heads.scale, heads.window or bundles.EVERY_POSITION, heads.logit_cap or 0)
        extras = (work.get("lookahead"), sinks, alibi_slopes(heads, self.device) if heads.alibi else None)
        shape = (heads.num_query, heads.num_kv, heads.dim, value_offset, value_dim)
        attend = arguments.Attend(out, qkv, *lists, *scoring, *extras, cache, *shape)
        return Step(attend, num_bundles * heads.num_kv, ELEMENTS[self.cache_dtype], bundles.count_scratch_floats(heads))

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """In NumPy, since PyTorch would wake its own threads for every row."""
        scores = logits.numpy()
        for row, octets in zip(rows.tolist(), bits.numpy().view(np.uint8), strict=True):
            scores[row] += MASK_OFFSETS.take(octets, axis=0).ravel()[: scores.shape[1]]

    def sample(self, logits: Tensor, slots: Tensor, tables: Tables) -> Tensor:
        num_rows, vocab_size = logits.shape
        chosen = self.empty(num_rows, dtype=torch.int32)
        given = (tables.tokens, tables.num_tokens, tables.seeds, tables.sampling, tables.tokens.stride(0))
        sample = arguments.Sample(chosen, logits, slots, *given, vocab_size)
        self.launch(Step(sample, num_rows, scratch_floats=2 * vocab_size))
        return chosen

    def _pack(
        self, parts: list[Tensor], bias: Tensor | None, gate: Activation | None, quantization: Element | None
    ) -> packing.Panels:
        exact = reduce(torch.promote_types, (part.dtype for part in parts))
        element = quantization or ELEMENTS[exact if self.dtype == torch.float32 else self.dtype]
        load_kernels(Variant(kernel, element) for kernel in MATRIX_KERNELS)  # so that no request waits for them
        return packing.pack(parts, bias, gate, element, self._slabs)

    def _multiply(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, add_to: Tensor | None, cap: float | None
    ) -> Tensor:
        assert isinstance(matrix, packing.Panels)
        if norm and (norm.centered or matrix.order is not None):
            x, norm = self.normalize(x, norm), None
        if matrix.order is not None:
            x = self.reorder(x, matrix.order)
        num_rows, (_, num_panels, num_groups, _) = len(x), matrix.weight.shape
        num_tiles = max(-(-num_rows // TARGET.tile_rows), 1)
        tile_rows = -(-num_rows // num_tiles)
        staged = self.empty(num_tiles * tile_rows * num_groups * arguments.count_staged_words(matrix.element))
        out = self.empty(num_rows, matrix.num_outputs) if add_to is None else add_to
        stage = arguments.Stage(staged, x, *_spell_norm(norm), matrix.num_inputs, tile_rows)
        shape = (num_rows, tile_rows, num_groups, num_panels, matrix.num_outputs)
        finish = (GATES[matrix.gate], cap or 0.0, out is add_to, GATES[matrix.activation])
        multiply = arguments.Multiply._make((out, staged, *_spell_panels(matrix), matrix.bias, *shape, *finish))
        num_tasks = num_panels * -(-num_tiles // TILES_PER_TASK) if num_rows else 0
        self.launch(Step(stage, num_rows, matrix.element), Step(multiply, num_tasks, matrix.element, tile_rows * PANEL))
        return out

    def reorder(self, x: Tensor, orders: Tensor, picks: Tensor | None = None, num_picks: int = 1) -> Tensor:
        """Each row's inputs in the order of a matrix's columns. With `picks`, once for each of its experts."""
        out = self.empty(len(x) * num_picks, x.shape[1])
        self.launch(Step(arguments.Reorder(out, x, orders, picks, num_picks, x.shape[1]), len(out)))
        return out

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype) if self._recording is None else self._arena.take(shape, dtype)

    def launch(self, *steps: Step) -> None:
        program = self._recording or Program()
        for step in steps:
            program.add(*step)
        if program is not self._recording:
            self.team.run(program)


def _list_variants(floats: Element, cache: Element, quantization: Element | None) -> list[Variant]:
    """Unquantized weights are most often bfloat16. If they are not, their kernels follow when they are packed."""
    weights: list[Element] = [quantization, "int8"] if quantization else ["bfloat16" if floats == "float32" else floats]
    return [
        *(Variant(kernel, cache) for kernel in CACHE_KERNELS),
        *(Variant(kernel) for kernel in PLAIN_KERNELS),
        *(Variant(kernel, element) for element in weights for kernel in MATRIX_KERNELS),
    ]


def _normalize(x: Tensor, norm: Norm, out: Tensor, adds: bool) -> Step:
    """For as many of the first columns as the norm has weights."""
    width = norm.weight.shape[-1]
    num_groups = norm.weight.numel() // width
    shape = (width, num_groups, x.stride(0))
    normalize = arguments.Normalize(out, x, norm.weight, norm.bias, norm.eps, *shape, norm.centered, adds)
    return Step(normalize, len(x) * num_groups, scratch_floats=width if norm.centered else 0)


def _spell_panels(matrix: packing.Panels) -> tuple[Tensor, int]:
    return matrix.weight, matrix.weight.stride(0)


def _spell_norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, norm.eps) if norm else (None, 0)


def _spell_cache(rows: Rows, kv: KVView) -> arguments.Cache:
    _, num_pages, _, page_size, _ = kv.pool.shape
    sizes = (kv.pages.stride(0), page_size, num_pages * page_size)
    return arguments.Cache(rows.slots, rows.positions, kv.pool, kv.pages, *sizes)
