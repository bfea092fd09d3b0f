"""Prefill and decode on separate servers: a prefix hit whose pages arrive from elsewhere.

The prefill server computes a prompt and keeps its pages in its host tier. The decode server pulls those that it lacks
into its own, and only then schedules the request, which finds them there and computes the rest, at least one token.
Neither scheduler knows of the other, and no page of a device is held while a peer is waited for.
"""

from radixlm.disaggregation.base import Handover, Local, describe_server
from radixlm.disaggregation.decode import Decode
from radixlm.disaggregation.prefill import Prefill

__all__ = ["Decode", "Handover", "Local", "Prefill", "describe_server"]
