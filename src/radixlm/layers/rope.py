"""Rotary position embeddings: the frequencies of each scaling, as transformers defines them."""

from __future__ import annotations

from typing import Any

import torch

from radixlm.errors import StartupError
from radixlm.kernels.operands import Frequencies

SCALINGS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


class Rope:
    def __init__(self, config: Any, dim: int) -> None:
        self._config, self._dim = config, dim
        self._parameters = config.rope_parameters
        self._scaling = self._parameters.get("rope_type", "default")
        if self._scaling not in SCALINGS:
            raise StartupError(f"the RoPE scaling {self._scaling!r} is not supported; use one of {', '.join(SCALINGS)}")
        if self._parameters.get("partial_rotary_factor", 1.0) != 1.0 or dim % 2:
            raise StartupError("RoPE over part of a head is not supported; use a model that rotates whole heads")

    def frequencies(self, context_length: int, device: torch.device) -> Frequencies:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters, dim = self._parameters, self._dim
        switch, scale = 0, 1.0
        if self._scaling in ("default", "dynamic"):
            bases = torch.tensor([parameters["rope_theta"]], dtype=torch.float64)
            if self._scaling == "dynamic":  # the base grows with every position past the trained length
                switch, factor = self._config.max_position_embeddings, parameters["factor"]
                horizons = torch.arange(switch, max(context_length, switch) + 1, dtype=torch.float64)
                bases = bases * (factor * horizons / switch - (factor - 1)) ** (dim / (dim - 2))
            table = 1.0 / bases.float()[:, None] ** (torch.arange(0, dim, 2).float() / dim)
        else:
            compute = ROPE_INIT_FUNCTIONS[self._scaling]
            row, scale = compute(self._config)
            table = row[None]
            if self._scaling == "longrope":
                switch = parameters["original_max_position_embeddings"]
                table = torch.stack([row, compute(self._config, seq_len=switch + 1)[0]])
        return Frequencies(table.to(device), switch, float(scale))
