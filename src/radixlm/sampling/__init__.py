"""From logits to tokens and log-probabilities, with no wait for the device."""

from radixlm.sampling.logprobs import Readout, count_slice_rows
from radixlm.sampling.sampler import Masks, Sampler, SampleTargets

__all__ = ["Masks", "Readout", "SampleTargets", "Sampler", "count_slice_rows"]
