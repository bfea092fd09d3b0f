"""Logit processors that the operator registers at start-up, and that requests choose by name.

A processor has the interface of transformers' `LogitsProcessor`. A request supplies only its class's arguments.
"""

import json
import logging
import pkgutil
from collections.abc import Callable

import torch
from torch import Tensor

from radixlm.errors import StartupError, first_line
from radixlm.sampling.adjust import LIMIT
from radixlm.types import Finish, Request

logger = logging.getLogger(__name__)

Processor = Callable[[Tensor, Tensor], Tensor]  # from int64 [1, token] and float32 [1, vocabulary] to new logits


class LogitProcessors:
    def __init__(self, targets: dict[str, str]) -> None:
        """`targets` maps each name to a `module:class`, which is imported now."""
        self._classes = {name: _import(target) for name, target in targets.items()}
        self._requests: dict[int, Request] = {}  # by slot, like the next
        self._built: dict[int, list[Processor]] = {}

    def check(self, request: Request) -> Finish | None:
        """Why a request's arguments are refused, if they are."""
        try:
            self._build(request)
        except Exception as error:
            problem = f"a logit processor refused its arguments ({first_line(error)[:200]})"
            return Finish("abort", message=problem, status_code=400, field="custom_params")
        return None

    def admit(self, slot: int, request: Request) -> None:
        self._requests.pop(slot, None)
        self._built.pop(slot, None)
        if request.sampling.processors:
            self._requests[slot] = request

    def apply(self, logits: Tensor, slots: list[int], places: Tensor, lengths: Tensor, tokens: Tensor) -> None:
        """In place. A row follows the first `lengths[places[row]]` of its slot's `tokens`."""
        rows = [row for row, slot in enumerate(slots) if slot in self._requests]
        counts = lengths[places].tolist() if rows else []  # the host waits for the device
        for row in rows:
            slot, scores = slots[row], logits[row : row + 1]
            try:
                if slot not in self._built:
                    self._built[slot] = self._build(self._requests[slot])
                for processor in self._built[slot]:
                    scores = processor(tokens[slot : slot + 1, : counts[row]].long(), scores)
                logits[row] = scores.view(logits.shape[1]).clamp(-2 * LIMIT, 2 * LIMIT)
            except Exception:
                logger.exception("A logit processor failed on request %r", self._requests[slot].rid)
                logits[row] = torch.nan  # which ends this request alone

    def _build(self, request: Request) -> list[Processor]:
        return [self._classes[name](**json.loads(arguments)) for name, arguments in request.sampling.processors]


def _import(target: str) -> Callable[..., Processor]:
    try:
        found: Callable[..., Processor] = pkgutil.resolve_name(target)
    except Exception as error:
        problem = f"{target} in --logit-processors cannot be imported ({first_line(error)})"
        raise StartupError(f"{problem}; install its module, or add its folder to PYTHONPATH") from error
    if not callable(found):
        raise StartupError(f"{target} in --logit-processors is not a class or a function; name one")
    return found
