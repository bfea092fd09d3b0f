"""Prefill and decode on separate servers, as two KV connectors over the host tier.

The prefill server computes a prompt and keeps its pages in its host tier. The decode server pulls those that it lacks
into its own, and only then schedules the request. That is then a prefix hit, which computes the rest: at least one
token. Neither scheduler knows of the other, and no page of a device is held while a peer is waited for.
"""

from radixlm.disaggregation.decode import DecodeConnector
from radixlm.disaggregation.local_server import LocalServer, describe_server
from radixlm.disaggregation.prefill import PrefillConnector

__all__ = ["DecodeConnector", "LocalServer", "PrefillConnector", "describe_server"]
