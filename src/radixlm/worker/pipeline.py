"""Pipeline parallelism: keeps a different step in each stage, and moves all of them on together.

    turn        1   2   3   4
    stage 0     A   B   C   D      In a turn, all ranks look up the embeddings of the step that enters. Each stage
    stage 1         A   B   C      then computes its own step, and sends the output to the later stages. The step that
    leaves          A   B   C      leaves goes to all ranks, since they divide the output head.

Every rank takes every turn, so all make their collective calls in one order.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from radixlm.distributed.pipeline_stage import PipelineStage, StageBuffer, StageKernels
from radixlm.kernels import Kernels
from radixlm.layers import Batch
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.plan import Plan
from radixlm.worker.step import ForwardPass, LaunchedStep


@dataclass
class StagedStep:
    plan: Plan
    forward_pass: ForwardPass | None  # None if the plan has only copies
    num_rows: int = 0
    inputs: dict[StageBuffer, Tensor] = field(default_factory=dict)  # for this rank's stage, until that has run
    hidden: Tensor | None = None  # once it has: the final hidden states, or memory in which to receive them


class Pipeline:
    def __init__(self, stage: PipelineStage, runner: ModelRunner, features: Tensor | None) -> None:
        """`features` is where a forward pass leaves what a draft head reads of it."""
        self._stage, self._runner, self._features = stage, runner, features
        self._last_stage = len(stage.outputs)
        self._steps: deque[StagedStep | None] = deque([None] * self._last_stage)  # by the stage that they have passed
        self._model_fn, runner.model_fn = runner.model_fn, self._run_model

    @property
    def is_busy(self) -> bool:
        return any(self._steps)

    def advance(
        self, plan: Plan | None, forward_pass: ForwardPass | None, compute: Callable[[ForwardPass], Tensor]
    ) -> tuple[Plan, LaunchedStep] | None:
        """Take one turn, in which `plan` enters if there is one. Returns the step that leaves."""
        self._steps.appendleft(plan and self._enter(plan, forward_pass))
        if (own := self._steps[self._stage.index]) and own.forward_pass:
            while own.inputs:
                StageBuffer.write(*own.inputs.popitem())
            hidden = compute(own.forward_pass)
            own.hidden = hidden if self._stage.index == self._last_stage else torch.empty_like(hidden)
        leaving = self._steps.pop()
        for sender, step in enumerate(self._steps):
            if step and step.forward_pass:
                self._send_on(step, sender)
        return (leaving.plan, self._leave(leaving)) if leaving else None

    def _run_model(self, batch: Batch) -> Tensor:
        kernels = cast(Kernels, StageKernels(batch.kernels, self._stage.embeddings))
        return self._model_fn(replace(batch, kernels=kernels))

    def _enter(self, plan: Plan, forward_pass: ForwardPass | None) -> StagedStep:
        if forward_pass is None:
            return StagedStep(plan, None)
        runner, tables = self._runner, self._stage.embeddings.items()
        token_ids = runner.find_token_ids(forward_pass.rows)
        token_ids = token_ids % runner.model.embedding.num_outputs[0]  # see `Pooling.has_segments`
        inputs = {buffer: runner.kernels.embed(token_ids, table.matrix, 1.0) for table, buffer in tables}
        return StagedStep(plan, forward_pass, len(token_ids), inputs)

    def _send_on(self, step: StagedStep, sender: int) -> None:
        for buffer in self._stage.outputs[sender]:
            values = buffer.view(step.num_rows)
            values = values if sender == self._stage.index else torch.empty_like(values)
            self._stage.communicator.broadcast(values, sender)
            if sender < self._stage.index:
                step.inputs[buffer] = values

    def _leave(self, step: StagedStep) -> LaunchedStep:
        if step.forward_pass is None or step.hidden is None:
            return LaunchedStep()
        self._stage.communicator.broadcast(step.hidden, self._last_stage)
        if self._features is not None:
            self._stage.communicator.broadcast(self._features[: step.num_rows], self._last_stage)
        return step.forward_pass.finish(step.hidden)
