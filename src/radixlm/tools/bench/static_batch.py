"""Runs a fixed batch on the worker, a step at a time, without the engine core, overlap or detokenising.

A scheduler only allots the pages and cuts the chunks, outside the time that is measured. It holds every sequence back
until all the prompts are computed, so each decoding step has the whole batch.
"""

import sys
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from radixlm.config import ServerArgs
from radixlm.engine.core.profiler import Profiler
from radixlm.engine.core.startup import create_scheduler
from radixlm.errors import StartupError
from radixlm.models.registry import open_model
from radixlm.types import Request, Sampling, Stopping
from radixlm.worker.startup import build_worker


class TimedStep(NamedTuple):
    is_prefill: bool
    seconds: float  # until its tokens were on the host
    token_ids: list[int]  # of the sequences that got one
    logits: torch.Tensor | None  # a row for each, if they were asked for


class DoesNotFit(StartupError):
    pass


class StaticModel:
    """For use under `torch.inference_mode`."""

    def __init__(self, args: ServerArgs) -> None:
        checkpoint = open_model(args)
        self._args = replace(args, disable_radix_cache=True, disable_auto_speculation=True)
        self._setup = build_worker(self._args, checkpoint)
        self._worker = self._setup.worker
        if self._setup.pooling:
            raise StartupError("this model generates nothing, so it has no decoding to time")
        self.vocab_size: int = checkpoint.text_config.vocab_size
        self.profiler = Profiler(self._setup.device)

    def run(
        self, prompts: Sequence[list[int]], output_len: int, *, cut: int | None = None, with_logits: bool = False
    ) -> Iterator[TimedStep]:
        """Greedy steps. The first computes only `cut` tokens, if that is given."""
        self._check_room(len(prompts), max(map(len, prompts)) + output_len)
        scheduler = create_scheduler(self._args, self._setup)
        limits = replace(scheduler.limits, max_held_steps=sys.maxsize, conservativeness=0)
        scheduler.limits = replace(limits, chunk_tokens=cut) if cut else limits
        for index, prompt in enumerate(prompts):
            scheduler.add(Request(str(index), array("i", prompt), Sampling(temperature=0), Stopping(output_len)), None)

        num_unstarted = len(prompts)
        while plan := scheduler.plan():
            self.profiler.begin_step(plan)
            began = time.perf_counter()
            launched = self._worker.forward(plan)
            logits = launched.logits.float().cpu().clone() if with_logits and launched.logits is not None else None
            self.profiler.mark("sample")
            result = self._worker.sample(launched).wait()
            seconds = time.perf_counter() - began
            self.profiler.end_step()
            scheduler.commit(plan, result)
            scheduler.limits = limits
            yield TimedStep(num_unstarted > 0, seconds, list(result.token_ids.values()), logits)
            num_unstarted -= len(result.token_ids)

    def _check_room(self, batch_size: int, length: int) -> None:
        sizes = self._worker.sizes
        if batch_size > sizes.num_slots:
            raise DoesNotFit(f"only {sizes.num_slots} sequences can run at once; raise --max-running-requests")
        if length > sizes.context_length:
            raise DoesNotFit(f"the context holds only {sizes.context_length} tokens")
        for group in self._setup.groups:
            num_pages, num_held = group.num_pages, group.count_held_tokens(length, sizes.chunk_tokens)
            if not group.is_recurrent and batch_size * -(-num_held // sizes.page_size) > num_pages:
                advice = "raise --max-total-tokens or --mem-fraction-static"
                raise DoesNotFit(f"the KV pool holds only {num_pages * sizes.page_size} tokens; {advice}")
