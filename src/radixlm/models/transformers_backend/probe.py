"""Runs a transformers model on a few tokens to learn its attention layers, and refuses it if paging would be wrong."""

from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from radixlm.errors import StartupError
from radixlm.kernels.operands import Heads
from radixlm.models.transformers_backend.attention import PAGED, PROBED, AttentionCall, AttentionHook, MaskRule

NUM_ROWS = 8
# Options that layers pass along to the interface, and that have no effect on its result.
HARMLESS_OPTIONS = frozenset(
    ("dropout", "position_ids", "cache_position", "use_cache", "return_dict", "position_embeddings")
)


def refuse(config: Any, reason: str) -> StartupError:
    name = (config.architectures or [config.model_type])[0]
    return StartupError(f"transformers' {name} cannot be served: {reason}; docs/models.md lists the models that can")


class SplitModel(NamedTuple):
    body: nn.Module  # from tokens to final hidden states
    head: nn.Module  # from those, as `inputs_embeds`, to logits
    calls: list[AttentionCall]
    called: set[nn.Module]  # the modules that ran


class IdentityBody(nn.Module):
    """Replaces the model's body, so that the model's own head code turns given hidden states into logits."""

    def __init__(self, body: nn.Module, output: type) -> None:
        super().__init__()
        self.__dict__.update(_body=body, _output=output)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_body"], name)

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self.__dict__["_output"](last_hidden_state=inputs_embeds)


class ProbeAttention:
    """An attention function that records each call, and lets each token see only itself."""

    def __init__(self, config: Any, context_length: int) -> None:
        self._config, self._context_length = config, context_length
        self.calls: list[AttentionCall] = []
        self.seen: list[Tensor] = []  # queries and keys, [row, feature]

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        if any(part.shape[::2] != (1, NUM_ROWS) for part in (query, key, value)) or key.shape[1] != value.shape[1]:
            raise refuse(self._config, "its attention does not have one query, key and value for each token")
        scale, cap, sinks, window, is_causal = (
            options.pop(name, None) for name in ("scaling", "softcap", "s_aux", "sliding_window", "is_causal")
        )
        for name, given in options.items():
            if name not in HARMLESS_OPTIONS and given is not None and given is not False:
                raise refuse(self._config, f"its attention takes the unsupported argument {name}")
        if attention_mask is not None:
            window = self._find_window(attention_mask)
        elif not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise refuse(self._config, "its attention is not causal")

        dim, scale = max(key.shape[3], value.shape[3]), query.shape[3] ** -0.5 if scale is None else float(scale)
        heads = Heads(query.shape[1], key.shape[1], dim + dim % 2, scale, window, float(cap) if cap else None)
        self.calls.append(AttentionCall(heads, None if sinks is None else sinks.detach().float().flatten()))
        self.seen += [part[0].transpose(0, 1).flatten(1) for part in (query, key)]
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).transpose(1, 2).contiguous()

    def _find_window(self, mask: Any) -> int | None:
        if not isinstance(mask, MaskRule):
            raise refuse(self._config, "it builds its own attention mask or bias")
        count, zero = self._context_length, torch.tensor(0)
        queries, keys = torch.tensor([0, count // 3, count // 2, count - 2, count - 1])[:, None], torch.arange(count)
        visible = mask.is_visible(zero, zero, queries, keys).expand(len(queries), count)
        window = int(visible[-1].sum())
        if not torch.equal(visible, (keys <= queries) & (queries - keys < window)):
            raise refuse(self._config, "its attention is neither causal nor a causal sliding window")
        return window if window < count else None


def probe_and_split(model: Any, attention: AttentionHook, context_length: int) -> SplitModel:
    """Split `model` into its body and its head, and leave it set to paged attention.

    The same tokens run forwards and then backwards, with attention disabled. Each must give the same result.
    """
    config, positions = model.config, torch.arange(NUM_ROWS)[None]
    tokens = (positions * 7 + 5) % config.get_text_config().vocab_size
    first, second = ProbeAttention(config, context_length), ProbeAttention(config, context_length)

    outputs: dict[nn.Module, Any] = {}
    hooks = [module.register_forward_hook(lambda m, _, out: outputs.update({m: out})) for module in model.modules()]
    config._attn_implementation = PROBED
    with attention.use(first):
        expected = model(input_ids=tokens, use_cache=False).logits  # at the positions that it would choose
    for hook in hooks:
        hook.remove()
    if not first.calls:
        raise refuse(config, "its attention does not use transformers' attention interface")
    bodies = (pair for pair in model.named_modules() if hasattr(outputs.get(pair[1]), "last_hidden_state"))
    path, body = next(pair for pair in bodies if pair[1] is not model)  # the outermost
    head = _copy_with(model, path, IdentityBody(body, type(outputs[body])))

    config._attn_implementation = PAGED
    with attention.use(second):  # the same rows backwards, in two halves as a step computes them
        hidden = body(input_ids=tokens.flip(1), position_ids=positions.flip(1), use_cache=False).last_hidden_state
        logits = head(inputs_embeds=hidden, use_cache=False).logits
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.05
    for before, after in zip([*first.seen, expected[0]], [*second.seen, logits[0]], strict=True):
        errors = (after.flip(0) - before).float().norm(dim=1) / before.float().norm(dim=1)
        if errors.median() > tolerance:
            raise refuse(config, "it mixes tokens outside attention, or does not go by their position_ids")
    if logits.shape[2] != config.get_text_config().vocab_size:
        raise refuse(config, "it does not have one logit for each token of its vocabulary")
    return SplitModel(body, head, first.calls, set(outputs))


def _copy_with(module: nn.Module, path: str, replacement: nn.Module) -> nn.Module:
    """A shallow copy of `module` in which the submodule at `path` is replaced."""
    name, _, rest = path.partition(".")
    twin = copy(module)
    child = _copy_with(module.get_submodule(name), rest, replacement) if rest else replacement
    twin._modules = module._modules | {name: child}
    return twin
