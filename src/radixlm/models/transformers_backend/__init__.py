"""The transformers backend: runs transformers' own implementation of a decoder over our paged attention.

A step's tokens, from all requests, pass through the model as one sequence with explicit position_ids. That is correct
only if tokens interact nowhere but in attention, which `probe.py` checks at start-up.
"""

from radixlm.models.transformers_backend.decoder import TransformersDecoder

__all__ = ["TransformersDecoder"]
