"""A step on its way through the worker: before the model runs, after its forward pass, and after its sampling."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import Fence
from radixlm.layers import Embeddings
from radixlm.model_runner.mrope import GivenRotations
from radixlm.plan import NOT_FINITE, Result
from radixlm.sampling import Readout
from radixlm.speculative.verifier import DraftRows, list_spans
from radixlm.types import Logprob
from radixlm.worker.host_pools import HostPools
from radixlm.worker.routed_experts import ExpertsReadout


@dataclass
class LaunchedStep:
    """A forward pass that the device has been given. The tensors other than `logits` are on their way to the host."""

    layout: Layout | None = None  # None if the plan has only copies
    slots: list[int] = field(default_factory=list)  # for each row that is to be sampled
    logits: Tensor | None = None  # of those rows
    drafts: DraftRows | None = None
    prompt_readouts: list[tuple[int, Readout]] = field(default_factory=list)
    hidden_states: list[tuple[int, Tensor]] = field(default_factory=list)  # by slot, in order of position
    finite_checks: list[tuple[list[int], Tensor]] = field(default_factory=list)  # for slots that sample nothing
    routed_experts: ExpertsReadout | None = None


Finisher = Callable[[Tensor], LaunchedStep]  # takes the final hidden states of a step's output rows


class ForwardPass(NamedTuple):
    """A step whose plan has been applied, and that the model has yet to compute."""

    layout: Layout  # of the plan's spans
    rows: Layout  # the same as the model computes them, with the rows whose hidden states are wanted
    embeddings: Embeddings | None
    rotations: GivenRotations | None
    finish: Finisher


@dataclass
class PendingStep:
    """A whole step that the device has been given."""

    launched: LaunchedStep  # without its logits
    token_ids: Tensor | None  # None in a step that samples nothing
    readouts: list[tuple[list[int], Readout]]
    num_accepted: Tensor | None  # by span that samples, in a step with drafts
    fence: Fence
    host_pools: HostPools | None

    def wait(self) -> Result:
        self.fence.wait()  # the host waits for the device
        step = self.launched
        result = Result({}, {}, {}, {}, {}, {}, self.host_pools.find_done() if self.host_pools else 0)
        # A model that pools reports token 0, which ends the request and is not kept.
        chosen = [0] * len(step.slots) if self.token_ids is None else self.token_ids.tolist()
        logprobs: dict[int, list[Logprob]] = {}
        for slots, readout in self.readouts:
            for slot, logprob in zip(slots, readout.collect(), strict=True):
                logprobs.setdefault(slot, []).append(logprob)

        if self.num_accepted is None or step.drafts is None:
            result.token_ids.update(zip(step.slots, chosen, strict=True))
        else:
            spans = zip(list_spans(step.drafts.layout), self.num_accepted.tolist(), strict=True)
            for (slot, first, length), count in spans:
                result.token_ids[slot] = chosen[first + count]
                if length > 1:
                    result.accepted[slot] = chosen[first : first + count]
        for slot, own in logprobs.items():
            count = len(result.accepted.get(slot, ()))
            result.accepted_logprobs[slot], result.logprobs[slot] = own[:count], own[count]
        for slots, is_finite in step.finite_checks:
            checked = zip(slots, is_finite.tolist(), strict=True)
            result.token_ids.update((slot, NOT_FINITE) for slot, ok in checked if not ok)
        for slot, readout in step.prompt_readouts:
            result.prompt_logprobs.setdefault(slot, []).extend(readout.collect())
        for slot, vectors in step.hidden_states:
            result.hidden_states.setdefault(slot, []).extend(vector.tobytes() for vector in vectors.numpy())
        if step.routed_experts:
            return replace(result, routed_experts=step.routed_experts.collect(result.accepted))
        return result
