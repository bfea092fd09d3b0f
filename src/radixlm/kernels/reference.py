"""The `Kernels` interface in plain PyTorch. It specifies the tuned kernels, and other devices run it.

Activations are [row, feature], with a row for each token. An operation computes in float32 where that costs nothing,
and rounds once at its end.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels import noise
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
from radixlm.kernels.quantized import QuantConfig, Quantized, Weight, dequantize, describe_format
from radixlm.plan import NOT_FINITE

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu2": lambda x: functional.relu(x).square_(),
}
MAX_SCORES = 1 << 24  # attention scores held at once


class Ops:
    """A group of operations that only some models need, such as MoE or LoRA. Subclasses here are plain PyTorch.

    `Kernels.ops` finds the tuned version by name: for `MoeOps` in `kernels/moe.py`, it is `CudaMoeOps` in
    `kernels/cuda/moe.py` or `CpuMoeOps` in `kernels/cpu/moe.py`. Only the models that use a group import and compile
    it. A group that has no tuned version runs as it is, without CUDA graphs or CPU recordings.
    """

    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels


K = TypeVar("K", bound=Ops)


class Kernels:
    backend: str | None = None  # the package of a tuned subclass
    can_capture = False  # whether a step makes no host decision from device data, and so fits a CUDA graph
    can_record = False  # whether a step is made only of launches and host callbacks, which `record` can replay

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations
        self.cache_dtype = dtype
        self.bytes_per_weight: float = dtype.itemsize
        self.quant_config: QuantConfig | None = None  # if set, layers quantize their matrices at load
        self._ops: dict[type[Ops], Ops] = {}

    def ops(self, kind: type[K]) -> K:
        """This backend's version of `kind`."""
        if kind not in self._ops:
            tuned, module = kind, f"radixlm.kernels.{self.backend}.{kind.__module__.rpartition('.')[2]}"
            if self.backend and find_spec(module):
                tuned = getattr(import_module(module), self.backend.title() + kind.__name__)
            else:
                self.can_capture = self.can_record = False
            self._ops[kind] = tuned(self)
        return cast(K, self._ops[kind])

    def prepare(self, warm_up: Callable[[], None]) -> None:
        """Compile every kernel that `warm_up` launches. A backend may call it with the launches turned off."""

    def record(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `compute`. The result replays it on the same tensors' current contents, and may skip its Python."""
        return compute

    def host_callback(self, action: Callable[..., None], *tensors: Tensor) -> None:
        """Run `action(*tensors)` on the host at this point of the step, in replays too. It must work in place."""
        action(*tensors)

    def share_device(self, num_users: int) -> None:
        """Tell the backend that `num_users` workers, including this one, run on the same device."""

    def empty(self, *shape: int) -> Tensor:
        """Uninitialised activations, for a `host_callback` to fill."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        """Stack checkpoint matrices, each [outputs, inputs], into one. Each keeps its format, in a tuned backend."""
        runs = [list(run) for _, run in groupby(parts, describe_format)]
        if len(runs) == 1 or not self.backend:
            return self.pack_alike(parts, bias, gate)
        biases = [None] * len(runs) if bias is None else bias.split([sum(map(len, run)) for run in runs])
        first, *rest = (self.pack_alike(run, own, None) for run, own in zip(runs, biases, strict=True))
        return MixedMatrix(torch.empty(0), None, gate, (replace(first, activation=gate), *rest))

    def pack_alike(self, parts: Sequence[Weight], bias: Tensor | None, gate: Activation | None) -> Matrix:
        """`pack` for parts of one format."""
        sizes = [len(part) for part in parts]
        weight = torch.empty(sum(sizes), parts[0].shape[1], dtype=self.dtype, device=self.device)
        for target, part in zip(weight.split(sizes), parts, strict=True):
            target.copy_(dequantize(part))
        return Matrix(weight, None if bias is None else bias.to(self.device, self.dtype), gate)

    def pack_vocabulary(self, weight: Weight) -> Matrix:
        """`pack` for the embedding and the output head. Their columns stay in order, and their inputs unrounded."""
        if isinstance(weight, Quantized):
            weight = replace(weight, rounds_inputs=False) if weight.order is None else weight.dequantize()
        return self.pack([weight])

    def view_floats(self, matrix: Matrix) -> Tensor | None:
        """A writable view of a packed matrix, with one float per weight in any order. None if it is quantized."""
        return matrix.weight if type(matrix) is Matrix else None

    def read_rows(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        """Rows of a packed matrix, numbered as in the parts given to `pack`. None if they cannot be read back."""
        return matrix.weight[list(rows)] if type(matrix) is Matrix else None

    def read_bias(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        return matrix.bias[list(rows)] if type(matrix) is Matrix and matrix.bias is not None else None

    def choose_cache_dtype(self, heads: Heads) -> torch.dtype:
        return self.dtype if heads.exact_cache else self.cache_dtype

    def allocate_pool(self, num_layers: int, num_pages: int, page_size: int, heads: Heads) -> Tensor:
        """The KV cache of all layers. It is not initialised, so kernels must mask the positions not yet written."""
        shape = (num_layers, 2, num_pages, heads.num_kv, page_size, heads.dim)
        return torch.empty(shape, dtype=self.choose_cache_dtype(heads), device=self.device)

    def schedule(self, layout: Layout, heads: Heads) -> dict[str, Ints]:
        """Divide a step's attention into work lists, which reach `attend` on the device."""
        work = {"slots": layout.slots, "first_rows": layout.first_rows, "lengths": layout.lengths}
        return work | list_lookahead(layout, heads)

    def locate(self, tables: Tables, slots: Tensor, starts: Tensor, offsets: Tensor) -> Rows:
        """Each row's true position and token, from its span's slot and start and its offset in that span."""
        positions = torch.minimum(starts, tables.num_tokens[slots] - 1) + offsets
        horizons = torch.maximum(positions + 1, tables.num_prompt_tokens[slots])
        return Rows(slots, tables.tokens[slots, positions], positions, horizons)

    def embed(self, token_ids: Tensor, matrix: Matrix, scale: float, add_to: Tensor | None = None) -> Tensor:
        y = matrix.weight[token_ids] * scale
        return y if add_to is None else add_to.add_(y)

    def select(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.index_select(x, 0, rows, out=out)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""
        return torch.cat(list(parts), dim=1)

    def rotations(self, rows: Rows, frequencies: Frequencies) -> Tensor:
        """RoPE's cosines, then its sines: float32 [row, rotary dimension]."""
        table = frequencies.table
        angles = rows.positions[:, None] * table[(rows.horizons - frequencies.switch).clamp(0, len(table) - 1)]
        return torch.cat([angles.cos(), angles.sin()], dim=1) * frequencies.scale

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        """norm(x), added in place to `add_to` if that is given. `scale`, one float32, multiplies the result."""
        y = rms_normalize(x.float().unflatten(-1, norm.weight.shape), norm).view(x.shape)
        y = (y if add_to is None else y + add_to) * (1 if scale is None else scale)
        return y.to(x.dtype) if add_to is None else add_to.copy_(y)

    def normalize_sum(
        self, parts: tuple[Tensor, Tensor], norms: Sequence[Norm], norm: Norm, add_to: Tensor, scale: Tensor | None
    ) -> Tensor:
        """`normalize` for the sum of two parts, each after its own of `norms`. All three are plain RMS norms."""
        total = self.normalize(parts[1], norms[1], add_to=self.normalize(parts[0], norms[0]))
        return self.normalize(total, norm, add_to, scale)

    def multiply(self, x: Tensor, factors: Tensor, first_column: int) -> None:
        """Multiply `x` in place by as many columns of `factors` as it has, from `first_column` on."""
        x.mul_(factors[:, first_column : first_column + x.shape[1]])

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        """matrix(norm(x)), added in place to `add_to` if that is given."""
        y = functional.linear(self.normalize(x, norm) if norm else x, matrix.weight, matrix.bias)
        if matrix.gate:
            a, b = y.float().chunk(2, dim=1)
            y = (ACTIVATIONS[matrix.gate](a) * b).to(x.dtype)
        elif matrix.activation:
            y = ACTIVATIONS[matrix.activation](y)
        return y if add_to is None else add_to.add_(y)

    def linear_pieces(self, x: Tensor, matrix: Matrix, norm: Norm | None) -> list[Tensor]:
        """`linear`, for a caller that can take the outputs of a `MixedMatrix` without joining them."""
        return [
            self.linear(x, piece, norm) for piece in (matrix.pieces if isinstance(matrix, MixedMatrix) else [matrix])
        ]

    def mlp(self, x: Tensor, up: Matrix, down: Matrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        """Two `linear`s. If `down` takes quantized inputs, a backend may quantize them as it computes them."""
        return self.linear(self.linear(x, up, norm), down, add_to=add_to)

    def mixed_linear(self, x: Tensor, matrix: MixedMatrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        """A tuned backend's `linear` for a `MixedMatrix`."""
        assert add_to is None and not matrix.activation, "no fused layer has these"
        ys = self.linear_pieces(x, matrix, norm)
        if not matrix.gate:
            return self.concatenate(ys)
        self.multiply(ys[0], ys[1], 0)
        return ys[0]

    def logits(self, x: Tensor, matrix: Matrix, norm: Norm | None, cap: float | None) -> Tensor:
        """matrix(norm(x)) in float32, soft-capped to (-cap, cap)."""
        return soft_cap(self.linear(x, matrix, norm).float(), cap)

    def rotate_and_store(
        self,
        qkv: Tensor,
        heads: Heads,
        norms: tuple[Norm, Norm] | None,
        rotations: Tensor | None,
        rows: Rows,
        kv: KVView,
    ) -> None:
        """Normalise, clip and rotate queries and keys. Queries stay in `qkv`; keys and values go to the cache.

        A norm's weight is [dim] for an RMS norm that all heads share, or [group, size] for a norm over groups of the
        whole projection. RoPE applies to the first `rotations.shape[1]` dimensions of each head.

        If `qkv` holds only queries, as in a layer that reads another's cache, nothing is stored.
        """
        num_kv = count_stored_heads(qkv, heads)
        q, k, v = qkv.view(len(qkv), -1, heads.dim).split([heads.num_query, num_kv, num_kv], dim=1)
        for index, x in enumerate((q, k) if num_kv else (q,)):
            y = x.float()
            if norms:
                y = rms_normalize(y.reshape(len(y), -1, norms[index].weight.shape[-1]), norms[index]).view(x.shape)
            if heads.clip:
                y = y.clamp(-heads.clip, heads.clip)
            if rotations is not None:
                rotate_in_place(y, rotations, heads.interleaved)
            if x is q and (t := heads.temperature):
                y *= 1 + t.gain * ((rows.positions + t.offset) // t.period).log1p()[:, None, None]
            if kv.scales:
                y = y * kv.scales.key if x is q else y / kv.scales.key
            x.copy_(y)
        if not num_kv:
            return
        if heads.value_eps:
            v = functional.rms_norm(v.float(), (heads.dim,), eps=heads.value_eps).to(v.dtype)
        if heads.clip:
            v = v.clamp(-heads.clip, heads.clip)
        page_size = kv.pool.shape[3]
        pages, within = kv.pages[rows.slots, rows.positions // page_size], rows.positions % page_size
        kv.pool[0][pages, :, within] = to_cache(k, kv.pool)
        kv.pool[1][pages, :, within] = to_cache(v.float() / kv.scales.value if kv.scales else v, kv.pool)

    def attend(self, qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None = None) -> Tensor:
        """Attention of the queries in `qkv` over the cache: [row, query head * dim].

        A sink, float32 [query head], is the score of one more key, which every query sees and whose value is zero.
        """
        queries = qkv[:, : heads.num_query * heads.dim]
        out = torch.empty_like(queries)
        positions = rows.positions.tolist()  # waits for the device
        last_seen = rows.positions + kv.work.get("lookahead", 0)
        for slot, first, length in zip(*(kv.work[n].tolist() for n in ("slots", "first_rows", "lengths")), strict=True):
            step = max(MAX_SCORES // (heads.num_query * (positions[first] + length)), 1)
            for row in range(first, first + length, step):
                block = slice(row, min(row + step, first + length))
                out[block] = _attend(
                    queries[block], positions[row], last_seen[block], heads, kv.pool, kv.pages[slot], sinks
                )
        return out.mul_(kv.scales.value) if kv.scales else out

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """Rule out tokens in `rows`. Each has int32 `bits`, of which bit t % 32 of word t // 32 keeps token t."""
        is_set = torch.arange(256, device=logits.device)[:, None] >> torch.arange(8, device=logits.device) & 1
        offsets = torch.where(is_set == 1, 0.0, -torch.inf)  # for each value of a byte
        for row, octets in zip(rows.tolist(), bits.view(torch.uint8).int(), strict=True):
            logits[row] += offsets.index_select(0, octets).view(-1)[: logits.shape[1]]

    def sample(self, logits: Tensor, slots: Tensor, tables: Tables) -> Tensor:
        """Choose a token for each row and append it to that slot's tokens. Returns int32 [row].

        The choice is the argmax of logit / temperature + noise over the tokens that pass all three filters. A token
        passes top-k and top-p by the count and probability of the strictly better ones, so ties pass together.

        A row with NaN, +inf or only -inf returns NOT_FINITE. Its slot still gets some token of the vocabulary, because
        the next step may already be queued.
        """
        positions = tables.num_tokens[slots]
        chosen, is_finite = logits.argmax(dim=1).int(), logits.amax(dim=1).isfinite()
        for row, (temperature, top_k, top_p, min_p) in enumerate(tables.sampling[slots].tolist()):
            if temperature and is_finite[row]:
                scaled = (logits[row] - logits[row].max()) / temperature
                scores = scaled + noise.gumbel(int(tables.seeds[slots[row]]), int(positions[row]), scaled)
                chosen[row] = scores.where(_passes(scaled, int(top_k), top_p, min_p), -torch.inf).argmax()
        tables.tokens[slots, positions] = chosen
        tables.num_tokens[slots] = positions + 1
        return chosen.where(is_finite, NOT_FINITE)


def to_cache(x: Tensor, pool: Tensor) -> Tensor:
    """Round to the pool's dtype. FP8 saturates."""
    limit = torch.finfo(pool.dtype).max
    return (x.clamp(-limit, limit) if pool.itemsize == 1 else x).to(pool.dtype)


def count_stored_heads(qkv: Tensor, heads: Heads) -> int:
    """The KV heads in `qkv`: all of them, or none."""
    return (qkv.shape[1] // heads.dim - heads.num_query) // 2


def list_lookahead(layout: Layout, heads: Heads) -> dict[str, Ints]:
    """The extra work list for a step whose attention is not causal; see `Layout.lookahead`."""
    if not heads.two_way:
        return {} if layout.lookahead is None or heads.always_causal else {"lookahead": layout.lookahead}
    assert layout.num_padded_rows is None, "graphs treat each token as a span"
    last_rows = (layout.first_rows + layout.lengths - 1).repeat(layout.lengths)
    lookahead = (last_rows - np.arange(len(last_rows))).astype(np.int32)
    return {"lookahead": np.minimum(lookahead, heads.window - 1) if heads.window else lookahead}


@cache
def alibi_slopes(heads: Heads, device: torch.device) -> Tensor:
    """ALiBi's slope for each query head of this rank. Heads past a power of two get the interleaved slopes."""
    first, num_heads = heads.among or (0, heads.num_query)
    count = 1 << num_heads.bit_length() - 1
    steps = [*range(2, 2 * count + 1, 2), *range(1, 2 * (num_heads - count), 2)][first : first + heads.num_query]
    return torch.tensor([2 ** (-4 * step / count) for step in steps], dtype=torch.float32, device=device)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x.div_(cap).tanh_().mul_(cap) if cap else x


def rms_normalize(x: Tensor, norm: Norm) -> Tensor:
    size = norm.weight.shape[-1:]
    y = functional.rms_norm(x - x.mean(dim=-1, keepdim=True) if norm.centered else x, size, eps=norm.eps) * norm.weight
    return y if norm.bias is None else y + norm.bias


def rotate_in_place(x: Tensor, rotations: Tensor, interleaved: bool) -> None:
    """[row, head, dim], in place."""
    cos, sin = rotations[:, None].chunk(2, dim=2)
    turning = x[..., : rotations.shape[1]]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=2)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def _attend(
    queries: Tensor, start: int, last_seen: Tensor, heads: Heads, pool: Tensor, pages: Tensor, sinks: Tensor | None
) -> Tensor:
    """Consecutive queries of one sequence, the first at position `start`."""
    window, page_size = heads.window or start + len(queries), pool.shape[3]
    seen = torch.arange(max(start - window + 1, 0), int(last_seen[-1]) + 1, device=pool.device)
    k, v = (half[pages[seen // page_size], :, seen % page_size].float() for half in pool)
    q = queries.float().unflatten(1, (heads.num_kv, -1, heads.dim))
    scores = soft_cap(torch.einsum("qhgd,khd->hgqk", q * heads.scale, k), heads.logit_cap)
    positions = torch.arange(start, start + len(queries), device=pool.device)[:, None]
    distance = positions - seen
    if heads.alibi:
        scores -= alibi_slopes(heads, pool.device).view(heads.num_kv, -1, 1, 1) * distance.abs()
    first_seen = positions // window * window if heads.chunked else positions - window + 1
    scores.masked_fill_((seen > last_seen[:, None]) | (seen < first_seen), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(heads.num_kv, -1, 1, 1).expand(-1, -1, len(queries), 1)], dim=3)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=3)[..., : len(seen)], v).flatten(1)


def _passes(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    keep = scaled.exp() >= min_p
    if top_k or top_p < 1:
        ranked = scaled.topk(min(top_k or len(scaled), len(scaled))).values
        mass = (ranked - scaled.logsumexp(dim=0)).exp().cumsum(dim=0)
        num_within = int((mass[:-1] < top_p).sum()) if top_p < 1 else len(ranked) - 1
        keep &= scaled >= ranked[num_within]
    return keep
