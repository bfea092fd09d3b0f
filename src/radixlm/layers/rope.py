"""Rotary position embeddings: the frequencies of each scaling, as transformers defines them."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from radixlm.errors import StartupError
from radixlm.kernels.operands import Frequencies

SCALINGS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


class Rope:
    def __init__(
        self,
        config: Any,
        dim: int,
        *,
        partial: bool = False,
        restarts: bool = False,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        """Rotates `dim` dimensions, or with `partial` the config's share. `parameters` replace the config's."""
        self._longest = config.max_position_embeddings
        self._parameters = dict(parameters or _find_parameters(config))
        self._parameters.setdefault("original_max_position_embeddings", self._longest)
        self.scaling = self._parameters.get("rope_type", "default")
        if self.scaling not in SCALINGS:
            raise StartupError(f"the RoPE scaling {self.scaling!r} is not supported; use one of {', '.join(SCALINGS)}")
        self._restarts = restarts and self.scaling == "longrope"  # see `Frequencies`
        # The proportional scaling keeps the whole head, and gives the pairs past its share a frequency of zero.
        share = (self.scaling != "proportional" and self._parameters.pop("partial_rotary_factor", None)) or 1.0
        self.dim = int(dim * share)
        if share != 1.0 and not partial:
            raise StartupError("partial_rotary_factor is not supported for this architecture; fix config.json")
        if self.dim % 2 or not 0 < self.dim <= dim:
            raise StartupError(f"RoPE cannot turn {self.dim} of a head's {dim} dimensions in pairs; fix config.json")

    def frequencies(self, context_length: int, device: torch.device) -> Frequencies:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters, dim = self._parameters, self.dim
        if not isinstance(base := parameters.get("rope_theta"), int | float):
            raise StartupError(f"rope_theta must be a number, and is {base!r:.40}; fix config.json or its overrides")
        switch, scale = 0, 1.0
        if self.scaling in ("default", "dynamic"):
            bases = torch.tensor([parameters["rope_theta"]], dtype=torch.float64)
            if self.scaling == "dynamic":  # the base grows with every position past the trained length
                switch, factor = self._longest, parameters["factor"]
                horizons = torch.arange(switch, max(context_length, switch) + 1, dtype=torch.float64)
                bases = bases * (factor * horizons / switch - (factor - 1)) ** (dim / (dim - 2))
            table = 1.0 / bases.float()[:, None] ** (torch.arange(0, dim, 2).float() / dim)
        else:
            config = SimpleNamespace(  # all that transformers' functions read
                rope_parameters=parameters, max_position_embeddings=self._longest, standardize_rope_params=lambda: None,
                head_dim=dim, hidden_size=dim, num_attention_heads=1,
            )  # fmt: skip
            compute = ROPE_INIT_FUNCTIONS[self.scaling]
            row, scale = compute(config)
            table = row[None]
            if self.scaling == "longrope":
                switch = parameters["original_max_position_embeddings"]
                table = torch.stack([row, compute(config, seq_len=switch + 1)[0]])
        return Frequencies(table.to(device), switch, float(scale), self._restarts)


@dataclass(frozen=True)
class NoRope:
    """For a model with learned positions or ALiBi."""

    num_positions: int | None = None  # the limit of a learned position embedding

    def frequencies(self, context_length: int, device: torch.device) -> Frequencies:
        if self.num_positions is not None and context_length > self.num_positions:
            raise StartupError(f"the model has weights for only {self.num_positions} positions; lower --context-length")
        return Frequencies(torch.empty(1, 0, device=device))


def _find_parameters(config: Any) -> dict[str, Any]:
    """A config that transformers has no class for may still use rope_scaling and rope_theta."""
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    older = {"rope_theta": getattr(config, "rope_theta", 10000.0), "rope_type": given.get("type", "default")}
    return older | given
