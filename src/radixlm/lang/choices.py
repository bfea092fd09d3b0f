"""The ways in which `select` picks a choice from logprobs. Ties go to the earliest choice."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

__all__ = ["ChoicesDecision", "ChoicesSamplingMethod"]

Rows = list[list[Any]]  # for each choice, its tokens' [logprob, token id, text]


@dataclass
class ChoicesDecision:
    decision: str
    meta_info: dict[str, Any] | None = None


class ChoicesSamplingMethod(ABC):
    @property
    def requires_unconditional_logprobs(self) -> bool:
        """Must the choices' tokens also be scored without the text before them?"""
        return False

    @abstractmethod
    def __call__(
        self,
        *,
        choices: list[str],
        normalized_prompt_logprobs: list[float],
        input_token_logprobs: Rows,
        output_token_logprobs: Rows,
        unconditional_token_logprobs: Rows | None = None,
    ) -> ChoicesDecision: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Ranking(ChoicesSamplingMethod):
    """Picks the choice with the highest score."""

    def __call__(
        self,
        *,
        choices: list[str],
        normalized_prompt_logprobs: list[float],
        input_token_logprobs: Rows,
        output_token_logprobs: Rows,
        unconditional_token_logprobs: Rows | None = None,
    ) -> ChoicesDecision:
        meta_info = {
            "normalized_prompt_logprobs": normalized_prompt_logprobs,
            "input_token_logprobs": input_token_logprobs,
            "output_token_logprobs": output_token_logprobs,
        }
        scores, own = self._score(normalized_prompt_logprobs, input_token_logprobs, unconditional_token_logprobs)
        return ChoicesDecision(choices[scores.index(max(scores))], meta_info | own)

    @abstractmethod
    def _score(self, means: list[float], rows: Rows, alone: Rows | None) -> tuple[list[Any], dict[str, Any]]:
        """Each choice's score, and what to add to the meta info."""


class TokenLengthNormalized(_Ranking):
    """The highest mean logprob of a token."""

    def _score(self, means: list[float], rows: Rows, alone: Rows | None) -> tuple[list[Any], dict[str, Any]]:
        return means, {}


class GreedyTokenSelection(_Ranking):
    """The best first token, then the best second among those left, and so on: the order of Python's lists."""

    def _score(self, means: list[float], rows: Rows, alone: Rows | None) -> tuple[list[Any], dict[str, Any]]:
        width = max(map(len, rows))
        matrix = [[at[0] for at in row] + [pad] * (width - len(row)) for row, pad in zip(rows, means, strict=True)]
        return matrix, {"greedy_logprob_matrix": matrix}


class UnconditionalLikelihoodNormalized(_Ranking):
    """The choice whose tokens gain most from the text before them."""

    @property
    def requires_unconditional_logprobs(self) -> bool:
        return True

    def _score(self, means: list[float], rows: Rows, alone: Rows | None) -> tuple[list[Any], dict[str, Any]]:
        if alone is None:
            raise ValueError("this method needs unconditional_token_logprobs")
        gains = [
            mean([at[0] - (base[0] or 0.0) for at, base in zip(row, bases, strict=True)])
            for row, bases in zip(rows, alone, strict=True)
        ]
        return gains, {"unconditional_token_logprobs": alone, "normalized_unconditional_prompt_logprobs": gains}


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


token_length_normalized = TokenLengthNormalized()
greedy_token_selection = GreedyTokenSelection()
unconditional_likelihood_normalized = UnconditionalLikelihoodNormalized()
